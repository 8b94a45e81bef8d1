"""Successive checkpoints of several models, trained once and then kept in the user's cache folder.

Each model trains with AdamW, and is exported after its first steps and then every 100. The trainer's samples and the
test samples come from games that were not trained on, and from different ones.
"""

import gzip
import hashlib
import inspect
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.harness import shared_data
from peerloom.node.models import Version, apply_update, encode_snapshot
from peerloom.node.studio.project import read_project
from peerloom.simnet.demo.dungeon import MODEL, PROJECT_FILE, STREAM, Dungeon, Player, play
from peerloom.trainer.export import Exporter
from peerloom.trainer.tasks.networks import DefaultNetwork
from peerloom.trainer.tasks.preprocessing import Preprocessor

RELEASES = 10
STEPS_APART = 100
SAMPLES = 4000
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "peerloom-bench"

Columns = dict[str, np.ndarray]


@dataclass(frozen=True)
class Recipe:
    network: nn.Module  # Takes the inputs by name, and returns logits.
    train: Columns
    held_out: Columns
    target: str
    first_steps: int
    batch: int
    learning_rate: float = 1e-3
    exporter: Exporter | None = None  # For a model that a game runs differently from how it trains.


@dataclass(frozen=True)
class Series:
    folder: Path
    versions: list[Version]
    samples: Columns  # What the trainer may use.
    test: Columns  # What fidelity is judged on.


class Classifier(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, **inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logits = self.network(**inputs)
        return logits.argmax(-1), logits.softmax(-1)


def dungeon_moves(count: int, first_seed: int) -> Columns:
    rows: list[dict] = []
    seed = first_seed
    while len(rows) < count:
        rows += play(Dungeon(seed), Player(0.9, seed))
        seed += 1
    return {name: np.array([row[name] for row in rows[:count]]) for name in rows[0] if name != "reward"}


def hanabi_moves(part: str) -> Columns:
    with gzip.open(shared_data("hanabi") / f"{part}.jsonl.gz") as lines:
        rows = [json.loads(line) for line in lines]
    names = [name for name in rows[0] if name not in ("game", "player_name", "turn", "reward", "done")]
    return {name: np.array([row[name] for row in rows], np.uint8) for name in names}


def flatten(inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    return torch.cat([(value if value.dim() > 1 else value[:, None]).float() for value in inputs.values()], 1)


def hanabi() -> Recipe:
    """The MLP that is the baseline for this data: 512 by 512, dropout 0.3, standardized inputs."""
    train, test = hanabi_moves("train"), hanabi_moves("test")
    held_out = {name: np.concatenate([train[name][-SAMPLES:], test[name]]) for name in train}
    train = {name: column[:-SAMPLES] for name, column in train.items()}
    features = flatten({name: torch.tensor(column) for name, column in train.items() if name != "action"})

    class Network(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("mean", features.mean(0))
            self.register_buffer("spread", features.std(0).clamp(min=0.1))
            hidden = [nn.Linear(features.shape[1], 512), nn.ReLU(), nn.Dropout(0.3), nn.Linear(512, 512), nn.ReLU()]
            self.layers = nn.Sequential(*hidden, nn.Dropout(0.3), nn.Linear(512, 20))

        def forward(self, **inputs: torch.Tensor) -> torch.Tensor:
            return self.layers((flatten(inputs) - self.mean) / self.spread)

    return Recipe(Network(), train, held_out, "action", first_steps=500, batch=256)


def pixels() -> Recipe:
    """A CNN that plays the dungeon from noisy 28 by 32 colour frames, with the compass drawn along one side."""

    def draw(moves: Columns) -> Columns:
        colours = np.array([[30, 30, 30], [120, 120, 130], [230, 200, 30], [40, 200, 60], [220, 30, 30]], np.uint8)
        goal = np.where(moves["has_key"][:, None], moves["door"], moves["key"]).astype(int)
        compass = np.zeros((len(goal), 7, 1, 3), np.uint8)
        compass[:, :4, 0, 2] = np.clip(np.stack([-goal[:, 0], goal[:, 0], -goal[:, 1], goal[:, 1]], 1), 0, 3) * 75
        frames = np.concatenate([colours[moves["view"]], compass], 2).repeat(4, 1).repeat(4, 2).transpose(0, 3, 1, 2)
        return {
            "frame": frames + np.random.default_rng(0).integers(0, 16, frames.shape, np.uint8),
            "move": moves["move"],
        }

    class Network(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            convolutions = [nn.Conv2d(3, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()]
            head = [nn.Flatten(), nn.Linear(32 * 7 * 8, 384), nn.ReLU(), nn.Linear(384, 5)]
            self.layers = nn.Sequential(*convolutions, nn.Conv2d(32, 32, 3, 1, 1), nn.ReLU(), *head)

        def forward(self, frame: torch.Tensor) -> torch.Tensor:
            return self.layers(frame.float() / 255)

    train, held_out = draw(dungeon_moves(40000, 0)), draw(dungeon_moves(2 * SAMPLES, 10**6))
    return Recipe(Network(), train, held_out, "move", first_steps=300, batch=64)


def transformer() -> Recipe:
    """Two encoder layers that play the dungeon, with a token for each row of the view and one for the compass."""

    class Network(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tile, self.row, self.compass = nn.Embedding(5, 8), nn.Linear(56, 96), nn.Linear(6, 96)
            self.position = nn.Parameter(0.1 * torch.randn(8, 96))
            layers = (nn.TransformerEncoderLayer(96, 4, 256, 0.0, batch_first=True, norm_first=True) for _ in range(2))
            self.encoder, self.head = nn.Sequential(*layers), nn.Sequential(nn.LayerNorm(96), nn.Linear(96, 5))

        def forward(self, view: torch.Tensor, **others: torch.Tensor) -> torch.Tensor:
            tokens = [self.compass(flatten(others) / 4)[:, None], self.row(self.tile(view.long()).flatten(2))]
            return self.head(self.encoder(torch.cat(tokens, 1) + self.position)[:, 0])

    train, held_out = dungeon_moves(40000, 0), dungeon_moves(2 * SAMPLES, 10**6)
    return Recipe(Network(), train, held_out, "move", first_steps=300, batch=64)


def demo() -> Recipe:
    """The default network, with the settings of the dungeon's project file."""
    project = read_project(PROJECT_FILE)
    spec, stream = project.models[MODEL], project.streams[STREAM]
    train, held_out = dungeon_moves(60000, 0), dungeon_moves(2 * SAMPLES, 10**6)
    preprocessor = Preprocessor(spec, [field for field in stream.fields if field.name in spec.inputs], [])
    preprocessor.observe({name: torch.tensor(column) for name, column in train.items()})

    class Network(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            settings = spec.training
            default = DefaultNetwork(preprocessor.shapes, 5, settings.width, settings.dropout)
            self.layers = nn.Sequential(preprocessor, default)

        def forward(self, **inputs: torch.Tensor) -> torch.Tensor:
            return self.layers(inputs)

    return Recipe(Network(), train, held_out, "move", 300, spec.training.batch_size, spec.training.learning_rate)


def windows(column: np.ndarray, length: int) -> np.ndarray:
    """Each row with those before it, oldest first."""
    return column[np.maximum(np.arange(len(column))[:, None] + np.arange(1 - length, 1), 0)]


def overcooked_moves(part: str, window: int) -> Columns:
    """Each move, with the one-hot states of the `window` steps up to it."""
    with gzip.open(shared_data("overcooked") / f"{part}.jsonl.gz") as lines:
        rows = sorted(map(json.loads, lines), key=lambda row: row["player"])
    classes = {"me_cell": 6, "me_dir": 4, "me_held": 4, "mate_cell": 6, "mate_dir": 4, "mate_held": 4, "pot_onions": 4}
    columns = [np.eye(count)[[row[name] for row in rows]] for name, count in classes.items()]
    states = np.column_stack([*columns, [row["pot_time"] / 20 for row in rows]]).astype(np.float32)
    return {"states": windows(states, window), "action": np.array([row["action"] for row in rows])}


def overcooked_recipe(network: nn.Module, window: int) -> Recipe:
    held_out = {name: column[: 2 * SAMPLES] for name, column in overcooked_moves("test", window).items()}
    return Recipe(network, overcooked_moves("train", window), held_out, "action", first_steps=300, batch=128)


def overcooked() -> Recipe:
    """An MLP of 256 by 256 that imitates people in Overcooked."""

    class Network(nn.Sequential):
        def forward(self, states: torch.Tensor) -> torch.Tensor:
            return super().forward(states[:, 0])

    layers = nn.Linear(33, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 6)
    return overcooked_recipe(Network(*layers), window=1)


def gru() -> Recipe:
    """A GRU of 128 over the last eight steps of Overcooked."""

    class Network(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.recurrent, self.head = nn.GRU(33, 128, batch_first=True), nn.Linear(128, 6)

        def forward(self, states: torch.Tensor) -> torch.Tensor:
            return self.head(self.recurrent(states)[0][:, -1])

    return overcooked_recipe(Network(), window=8)


def series(recipe: Callable[[], Recipe]) -> Series:
    name, source = recipe.__name__, inspect.getsource(recipe) + inspect.getsource(_train)
    folder = CACHE / f"{name}-{hashlib.sha256(source.encode()).hexdigest()[:8]}"
    if not (folder / "held_out.npz").exists():
        torch.manual_seed(0)
        _train(recipe(), folder)
    versions = [apply_update(None, (folder / f"{index}.snapshot").read_bytes()) for index in range(RELEASES + 1)]
    held_out = dict(np.load(folder / "held_out.npz"))
    samples, test = ({key: column[rows] for key, column in held_out.items()} for rows in np.s_[:SAMPLES, SAMPLES:])
    return Series(folder, versions, samples, test)


def _train(recipe: Recipe, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    inputs = {name: torch.tensor(column) for name, column in recipe.train.items() if name != recipe.target}
    labels = torch.tensor(recipe.train[recipe.target]).long()
    held_out = {name: column for name, column in recipe.held_out.items() if name != recipe.target}
    exporter = recipe.exporter or Exporter(Classifier(recipe.network), held_out, [recipe.target, "probabilities"])
    optimizer = torch.optim.AdamW(recipe.network.parameters(), recipe.learning_rate)
    for index in range(RELEASES + 1):
        for _ in range(STEPS_APART if index else recipe.first_steps):
            rows = torch.randint(len(labels), (recipe.batch,))
            logits = recipe.network(**{name: column[rows] for name, column in inputs.items()})
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, labels[rows]).backward()
            optimizer.step()
        (folder / f"{index}.snapshot").write_bytes(encode_snapshot(exporter.export(held_out)))
    np.savez(folder / "held_out.npz", **held_out)
