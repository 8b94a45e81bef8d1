"""A game with up to 32 units and a mask, through the network with default settings, against a padded MLP.

Ours: a MicroNode records 300 games of a scripted player into three edges and a trainer. When the trainer rests, the
model that the game holds predicts 100 other games, and draws 100,000 actions in them. Each of five seeds has its own
games, held-out split and first weights.

The MLP gets the same games: the hero, the padded units, which places are used, and the mask, all standardized. Its
illegal logits are masked, and it is trained with and without shuffling the places. Each run stops when a held-out tenth
stops improving, and the better of the two on the test games counts.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.harness import Row
from peerloom.node import MicroNode
from peerloom.node.studio.local_network import LocalNetwork
from tests.support.live_training import is_done, released, wait_for_training
from tests.support.skirmish import PROJECT, UNITS_MAX, skirmishes
from tests.support.training import Played

SEEDS, GAMES, TEST_GAMES, DRAWS = 5, 300, 100, 100_000
EVALUATE_EVERY, PATIENCE = 250, 3


def joined(games: list[Played]) -> dict[str, list]:
    return {name: [value for columns, _ in games for value in columns[name]] for name in games[0][0]}


def padded_mlp(games: list[Played], test_games: list[Played], seed: int, *, shuffle: bool) -> float:
    """Its share of the test choices."""

    def tensors(some: list[Played]) -> list[torch.Tensor]:
        columns = joined(some)
        places = np.zeros((len(columns["units"]), UNITS_MAX, 8), np.float32)
        for row, units in zip(places, columns["units"], strict=True):
            row[: len(units), :6], row[: len(units), 6] = units, 1
        places[:, :, 7] = columns["legal"]
        return [torch.tensor(np.array(each)) for each in (columns["hero"], places, columns["target"])]

    def logits(hero: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        scaled = [(hero - hero_mean) / hero_std, ((places - place_mean) / place_std).flatten(1)]
        return network(torch.cat(scaled, 1)).masked_fill(places[:, :, 7] == 0, -1e9)

    @torch.no_grad()
    def accuracy(hero: torch.Tensor, places: torch.Tensor, target: torch.Tensor) -> float:
        return float((logits(hero, places).argmax(1) == target).float().mean())

    torch.manual_seed(seed)
    train, held_out, test = map(tensors, (games[len(games) // 10 :], games[: len(games) // 10], test_games))
    (hero_std, hero_mean), (place_std, place_mean) = torch.std_mean(train[0], 0), torch.std_mean(train[1], (0, 1))
    sizes = [(4 + 8 * UNITS_MAX, 256), (256, 256)]
    hidden = [layer for size in sizes for layer in (nn.Linear(*size), nn.ReLU())]
    network = nn.Sequential(*hidden, nn.Linear(256, UNITS_MAX))
    optimizer = torch.optim.AdamW(network.parameters(), 1e-3, weight_decay=0.1, fused=True)
    scores: list[tuple[float, float]] = []
    while len(scores) <= PATIENCE or max(scores) in scores[-PATIENCE:]:
        for _ in range(EVALUATE_EVERY):
            chosen = torch.randint(len(train[0]), (256,))
            hero, places, target = (each[chosen] for each in train)
            if shuffle:
                order = (torch.rand(256, UNITS_MAX) - places[:, :, 6]).argsort(1)  # Unused places stay at the end.
                places, target = places.take_along_dim(order[:, :, None], 1), (order == target[:, None]).int().argmax(1)
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits(hero, places), target).backward()
            optimizer.step()
        scores.append((accuracy(*held_out), accuracy(*test)))
    return max(scores)[1]


def through_the_network(games: list[Played], test_games: list[Played], seed: int) -> tuple[float, int]:
    """The share of the test choices, and the illegal actions among the draws."""
    test = joined(test_games)
    target, legal = np.array(test.pop("target")), np.array(test["legal"])
    with tempfile.TemporaryDirectory() as name:
        (project := Path(name) / "peerloom.toml").write_text(f"{PROJECT}training.seed = {seed}\n")
        with (
            LocalNetwork(project, Path(name)) as network,
            MicroNode(network.network_file, home=Path(name) / "game", consent=True) as node,
        ):
            for columns, _ in games:
                with node.episode("play") as episode:
                    episode.record_batch(**columns)
            assert node.flush(timeout=240)
            total = sum(len(columns["target"]) for columns, _ in games)
            status = wait_for_training(
                network.studio, "bot", lambda now: is_done(now) and now["samples"] + now["held_out_samples"] == total
            )
            bot, final = node.model("bot"), released(network.studio, "bot").hash
            while (running := bot.version) != final:
                assert bot.wait(240, newer_than=running)
            print(f"seed {seed}: {status['steps']:,} steps on {total:,} samples")
            illegal = 0
            for rows in np.array_split(np.arange(DRAWS) % len(target), 200):
                drawn = bot.act_batch(**{name: [column[row] for row in rows] for name, column in test.items()})
                illegal += int((~legal[rows, drawn["target"]]).sum())
            return float((bot.batch(**test)["target"] == target).mean()), illegal


def run() -> list[Row]:
    torch.set_num_threads(1)
    results = []
    for seed in range(SEEDS):
        games, test = skirmishes(GAMES, 2 * seed), skirmishes(TEST_GAMES, 2 * seed + 1)
        ours, illegal = through_the_network(games, test, seed)
        plain, shuffled = (padded_mlp(games, test, seed, shuffle=shuffle) for shuffle in (False, True))
        print(f"seed {seed}: ours {ours:.2%}, {illegal} illegal; MLP {plain:.2%}, shuffled {shuffled:.2%}", flush=True)
        results.append((ours, illegal, max(plain, shuffled)))
    ours, illegal, theirs = np.mean(results, 0)
    return [
        Row("learning: units, a scripted player's choices", "%", 100 * ours, "stated floor", 95, 1, True),
        Row("learning: units, legal draws", "of 100,000", DRAWS - illegal, "all of them", DRAWS, 1, True),
        Row("learning: units, errors", "% of choices", 100 - 100 * ours, "padded MLP", 100 - 100 * theirs, 2),
    ]
