"""A GRU, an LSTM and an attention model for the diffs benchmark. They were chosen after the codec was finished."""

import gzip
import itertools
import json

import numpy as np
import torch
from torch import nn

from benchmarks.harness import shared_data
from benchmarks.support.checkpoints import SAMPLES, Columns, Recipe, dungeon_moves, flatten, hanabi_moves, windows
from peerloom.trainer.export import Exporter


def joined(moves: Columns, target: str) -> np.ndarray:
    return np.column_stack([column.reshape(len(column), -1) for name, column in moves.items() if name != target])


def hanabi_gru() -> Recipe:
    """A GRU of 96 that trains on windows of 12 moves, and plays one move at a time with its state carried."""
    parts = hanabi_moves("train"), hanabi_moves("test")
    states, actions = np.concatenate([joined(part, "action") for part in parts]), parts[0]["action"]
    end = len(actions) - SAMPLES
    mean, deviation = torch.tensor(states[:end].mean(0)).float(), torch.tensor(states[:end].std(0)).float()

    class Network(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.encoder = nn.Sequential(nn.Linear(states.shape[1], 128), nn.ReLU(), nn.Dropout(0.2))
            self.recurrent, self.head = nn.GRU(128, 96, batch_first=True), nn.Linear(96, 20)

        def remember(self, states: torch.Tensor, hidden: torch.Tensor | None = None) -> torch.Tensor:
            return self.recurrent(self.encoder((states.float() - mean) / deviation.clamp(min=0.1)), hidden)[1][0]

        def forward(self, states: torch.Tensor) -> torch.Tensor:
            return self.head(self.remember(states))

    class OneStep(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = Network()

        def forward(self, state: torch.Tensor, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            hidden = self.network.remember(state[:, None], hidden[None])
            return self.network.head(hidden).softmax(-1), hidden

    played, held_out = OneStep(), {"state": states[end:], "hidden": np.zeros((len(states) - end, 96), np.float32)}
    exporter = Exporter(played, held_out, ["probabilities", "next_hidden"], state={"hidden": "next_hidden"})
    train = {"states": windows(states[:end], 12), "action": actions[:end]}
    return Recipe(played.network, train, held_out, "action", first_steps=300, batch=64, exporter=exporter)


def dungeon_lstm() -> Recipe:
    """Two LSTM layers of 96 over the last six steps in the dungeon."""

    def moves(count: int, first_seed: int) -> Columns:
        played = dungeon_moves(count, first_seed)
        return {name: column if name == "move" else windows(column, 6) for name, column in played.items()}

    class Network(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tile, self.head = nn.Embedding(5, 3), nn.Linear(96, 5)
            self.recurrent = nn.LSTM(49 * 3 + 6, 96, 2, batch_first=True)

        def forward(self, view: torch.Tensor, **others: torch.Tensor) -> torch.Tensor:
            compass = flatten({name: value.flatten(0, 1) for name, value in others.items()}).unflatten(0, (-1, 6)) / 4
            return self.head(self.recurrent(torch.cat([self.tile(view.long()).flatten(2), compass], 2))[0][:, -1])

    return Recipe(Network(), moves(30000, 0), moves(2 * SAMPLES, 10**6), "move", first_steps=300, batch=64)


def steam_attention() -> Recipe:
    """Item embeddings of 64 and two attention layers, which predict a Steam player's next game from the last eight."""

    def plays(part: str) -> Columns:
        with gzip.open(shared_data("steam") / f"{part}.jsonl.gz") as lines:
            players = itertools.groupby(map(json.loads, lines), lambda row: row["player"])
            rows = np.concatenate([windows(np.array([row["item"] for row in each]), 9)[1:] for _, each in players])
        return {"items": rows[:, :-1], "item": rows[:, -1]}

    class Network(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embedding, self.head = nn.Embedding(1053, 64), nn.Linear(64, 1053)
            self.among = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
            self.pool = nn.MultiheadAttention(64, 4, batch_first=True)

        def forward(self, items: torch.Tensor) -> torch.Tensor:
            tokens = self.among(self.embedding(items))
            return self.head(self.pool(tokens[:, -1:], tokens, tokens, need_weights=False)[0][:, 0])

    held_out = {name: column[: 2 * SAMPLES] for name, column in plays("test").items()}
    return Recipe(Network(), plays("train"), held_out, "item", first_steps=300, batch=128)
