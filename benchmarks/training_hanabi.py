"""Hanabi through the network with default settings, against plain offline PyTorch, as a mean of five seeds.

Ours: a MicroNode records the training games into three edges and a trainer, all real processes. When the trainer
rests, the model that the client holds predicts the test moves. Each run has its own episode ids, held-out split and
first weights. The baseline is an MLP (512, 512, dropout 0.3) on standardized inputs, with AdamW at 1e-3 and 2,000
batches of 256, trained on all the training games. It takes about eight minutes.
"""

import itertools

import numpy as np
import torch
from torch import nn

from benchmarks.harness import Row, shared_data
from benchmarks.learning_parts.hanabi import through_the_network
from peerloom.node.studio.project import read_project
from tests.support.training import hanabi_games, merged

SEEDS = 5


def baseline(train: dict[str, np.ndarray], test: dict[str, np.ndarray], inputs: tuple[str, ...], seed: int) -> float:
    def matrix(columns: dict[str, np.ndarray]) -> torch.Tensor:
        parts = [np.eye(21)[columns[name]] if name == "partner_move" else columns[name] for name in inputs]
        return torch.tensor(np.column_stack(parts), dtype=torch.float32)

    torch.manual_seed(seed)
    x, y = matrix(train), torch.tensor(train["action"])
    mean, spread = x.mean(0), x.std(0).clamp(min=1e-3)
    x = (x - mean) / spread
    hidden = [(nn.Linear(size, 512), nn.ReLU(), nn.Dropout(0.3)) for size in (x.shape[1], 512)]
    network = nn.Sequential(*itertools.chain(*hidden), nn.Linear(512, 20))
    optimizer = torch.optim.AdamW(network.parameters(), 1e-3, fused=True)
    for _ in range(2000):
        chosen = torch.randint(len(x), (256,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(x[chosen]), y[chosen]).backward()
        optimizer.step()
    return float((network.eval()((matrix(test) - mean) / spread).argmax(1).numpy() == test["action"]).mean())


def run() -> list[Row]:
    torch.set_num_threads(1)
    data = shared_data("hanabi")
    games, test = hanabi_games(data / "train.jsonl.gz"), hanabi_games(data / "test.jsonl.gz")
    inputs = read_project(data / "peerloom.toml").models["partner"].inputs
    results = []
    for seed in range(SEEDS):
        ours = through_the_network((data / "peerloom.toml").read_text(), games, test, inputs)
        results.append((ours, baseline(merged(games), merged(test), inputs, seed)))
        print(f"seed {seed}: ours {results[-1][0]:.2%}, offline {results[-1][1]:.2%}", flush=True)
    ours, theirs = 100 * np.mean(results, 0)
    name = "training: Hanabi through the network, five seeds"
    return [Row(name, "% of test moves", float(ours), "offline PyTorch MLP", float(theirs), 1.0, higher_is_better=True)]
