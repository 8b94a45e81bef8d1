"""Hanabi through the network with `memory = true` and otherwise default settings, as a mean of five seeds.

Ours: a MicroNode records the training games into three edges and a trainer, all real processes. When the trainer
rests, the model that the client holds is called once for each test move, as a game would call it. It is not told the
previous action. Each run has its own episode ids, held-out split and first weights. A run takes about eight minutes.

The baseline is a plain PyTorch GRU of 96 over whole games, which is told the previous action. It trains on the same
share of the games, and keeps the moving average of its weights that does best on the rest.
"""

import copy
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from benchmarks.harness import Row, shared_data
from peerloom.node import MicroNode
from peerloom.node.studio.local_network import LocalNetwork
from peerloom.node.studio.project import read_project
from tests.support.live_training import is_done, released, wait_for_training
from tests.support.training import Played, hanabi_games

SEEDS, TARGET = 5, 47.0
PADDING = -100  # Which cross_entropy ignores.


class PlainGru(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(inputs, 256), nn.ReLU(), nn.Dropout(0.3))
        self.gru = nn.GRU(256, 96, batch_first=True)
        self.head = nn.Sequential(nn.Linear(256 + 96, 256), nn.ReLU(), nn.Dropout(0.3), nn.Linear(256, 20))

    def forward(self, games: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """The logits and the action of each move."""
        actions = pad_sequence([actions for _, actions in games], True, PADDING)
        encoded = self.encode(pad_sequence([seen for seen, _ in games], True))
        return self.head(torch.cat([encoded, self.gru(encoded)[0]], 2)[actions != PADDING]), actions[actions != PADDING]


def baseline(train: list[Played], test: list[Played], inputs: tuple[str, ...], seed: int) -> float:
    def matrix(columns: dict[str, np.ndarray]) -> Tensor:
        parts = [np.eye(21)[columns[name]] if name == "partner_move" else columns[name] for name in inputs]
        previous = np.eye(21)[np.append(20, columns["action"][:-1])]
        return torch.tensor(np.column_stack([*parts, previous]), dtype=torch.float32)

    torch.manual_seed(seed)
    rng, seen = np.random.default_rng(seed), torch.cat([matrix(columns) for columns, _ in train])
    mean, deviation = seen.mean(0), seen.std(0).clamp(min=1e-3)
    games, test_games = (
        [((matrix(columns) - mean) / deviation, torch.tensor(columns["action"])) for columns, _ in each]
        for each in (train, test)
    )
    games = [games[index] for index in rng.permutation(len(games))]
    held_out, games = games[: len(games) * 8 // 100], games[len(games) * 8 // 100 :]
    network = PlainGru(seen.shape[1])
    average = copy.deepcopy(network).eval().requires_grad_(False)
    optimizer = torch.optim.AdamW(network.parameters(), 2e-3, weight_decay=0.1, fused=True)
    best_loss, best, step = np.inf, average, 0
    while True:
        for batch in np.array_split(rng.permutation(len(games)), len(games) // 10):
            optimizer.zero_grad()
            nn.functional.cross_entropy(*network([games[index] for index in batch])).backward()
            optimizer.step()
            step += 1
            for ours, live in zip(average.parameters(), network.parameters(), strict=True):
                ours.lerp_(live.detach(), 1 / (1 + step / 10))
        if (loss := float(nn.functional.cross_entropy(*average(held_out)))) > best_loss:
            logits, actions = best(test_games)
            return float((logits.argmax(1) == actions).float().mean())
        best_loss, best = loss, copy.deepcopy(average)


def through_the_network(text: str, games: list[Played], test: list[Played], inputs: tuple[str, ...]) -> float:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "peerloom.toml").write_text(text)
        with (
            LocalNetwork(folder / "peerloom.toml", folder / "network") as network,
            MicroNode(network.network_file, home=folder / "game", consent=True) as node,
        ):
            for columns, _ in games:
                with node.episode("moves") as episode:
                    episode.record_batch(**{name: columns[name] for name in (*inputs, "action", "reward")})
            assert node.flush(timeout=240)
            total = sum(len(columns["action"]) for columns, _ in games)
            wait_for_training(
                network.studio,
                "partner",
                lambda now: is_done(now) and now["samples"] + now["held_out_samples"] == total,
            )
            partner, final = node.model("partner"), released(network.studio, "partner").hash
            while partner.version != final:
                time.sleep(0.1)
            right = []
            for columns, _ in test:
                partner.reset()
                for move, action in enumerate(columns["action"]):
                    right.append(partner(**{name: columns[name][move] for name in inputs})["action"] == action)
            return float(np.mean(right))


def run() -> list[Row]:
    torch.set_num_threads(1)
    data = shared_data("hanabi")
    games, test = hanabi_games(data / "train.jsonl.gz"), hanabi_games(data / "test.jsonl.gz")
    inputs = read_project(data / "peerloom.toml").models["partner"].inputs
    text = (data / "peerloom.toml").read_text().replace("[models.partner]", "[models.partner]\nmemory = true")
    results = []
    for seed in range(SEEDS):
        results.append((through_the_network(text, games, test, inputs), baseline(games, test, inputs, seed)))
        print(f"seed {seed}: ours {results[-1][0]:.2%}, plain GRU {results[-1][1]:.2%}", flush=True)
    ours, theirs = 100 * np.mean(results, 0)
    name, unit = "learning: Hanabi with memory", "% of test moves"
    return [
        Row(name, unit, ours, "target", TARGET, 1.0, higher_is_better=True),
        Row(f"{name}, against PyTorch", unit, ours, "a plain GRU, told the previous action", theirs, 1.0, True),
    ]
