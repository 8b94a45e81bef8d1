"""A studio with no edges, whose vault is filled with sealed shards directly, and what drives a Learner on it."""

import gzip
import itertools
import json
import random
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from peerloom.datavault.batch import Batch, Context, Segment
from peerloom.datavault.schema import RowCodec, as_column, schema_of
from peerloom.datavault.shard import seal_shard
from peerloom.datavault.tokens import erasure_tag
from peerloom.node.models import Session, Version
from peerloom.node.releases.model_spec import models_of
from peerloom.node.studio import Studio, create_network
from peerloom.simnet.demo.dungeon import Dungeon, Player, play, win_rate
from peerloom.simnet.transport.hpke import seeded_sender
from peerloom.trainer.candidate import Candidate
from peerloom.trainer.tasks import load_task

Played = tuple[Mapping[str, Any], Mapping[str, Any]]  # An episode's columns, and its outcome.


class OfflineStudio:
    def __init__(self, folder: Path, project: str | Studio, seed: int = 0) -> None:
        """`project` is the text of a project file, or a studio that exists."""
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.rng, self.now = folder, random.Random(seed), 0.0
        if isinstance(project, str):
            (folder / "peerloom.toml").write_text(project)
            project = create_network(folder / "peerloom.toml", folder / "studio")
        self.studio = project
        self.catalog = self.studio.catalog
        self.stream = next(iter(schema_of(self.studio.trust_store.current).streams.values()))

    def change(self, project: str) -> None:
        (self.folder / "peerloom.toml").write_text(project)
        self.studio.update(self.folder / "peerloom.toml")

    def batch(self, episodes: Sequence[Played], *, bot: bool = False) -> Batch:
        fields, codec = self.stream.fields, RowCodec(self.stream.outcome)
        columns = {f.name: np.concatenate([as_column(f, each[f.name]) for each, _ in episodes]) for f in fields}
        segments = [
            Segment(
                self.rng.randbytes(16),
                0,
                len(each[fields[0].name]),
                Context(bot=bot),
                "terminated",
                {},
                codec.pack_some(outcome),
            )
            for each, outcome in episodes
        ]
        return Batch(self.stream, schema_of(self.studio.trust_store.current).version, columns, segments)

    def store(self, batches: Iterable[Batch]) -> list[bytes]:
        tokens = self.seal(batches)
        self.catalog.refresh()
        return tokens

    def seal(self, batches: Iterable[Batch]) -> list[bytes]:
        """One shard for each batch, in order. Returns their erasure tokens."""
        trust, tokens = self.studio.trust_store.current, []
        for batch in batches:
            tokens.append(self.rng.randbytes(32))
            tag = erasure_tag(tokens[-1])
            self.studio.vault.add_shards(
                [
                    seal_shard(
                        batch,
                        network=trust.network,
                        data_key=trust.root.data_key,
                        tag=tag,
                        sender=seeded_sender(self.rng),
                    )
                ]
            )
        return tokens

    def add(self, episodes: Sequence[Played], *, shard_rows: int = 4096, bot: bool = False) -> list[bytes]:
        return self.store(self.batch(episodes, bot=bot).split(shard_rows))

    def task(self, name: str | None = None) -> Any:
        models = models_of(self.studio.trust_store.current)
        name = name or next(iter(models))
        return load_task(name, models[name], self.catalog.stream(models[name].stream), self.folder)

    def learner(self, name: str | None = None, seed: int = 0, **options: Any) -> Any:
        """Its clock is `now`, which `finish` moves on whenever it waits."""
        from peerloom.trainer.training.learner import Learner

        task, ticks = self.task(name), itertools.count()
        folder = self.studio.home / "training" / task.name
        return Learner(task, self.catalog, folder, seed=seed, clock=lambda: self.now + next(ticks) * 4e-3, **options)

    def finish(self, learner: Any) -> Candidate | None:
        """Step until there is nothing left to learn. Returns the last candidate."""
        last = None
        while True:
            last = learner.step() or last
            if learner.idle and learner.status()["state"] != "filling":
                return last
            self.now += learner.idle

    def __enter__(self) -> "OfflineStudio":
        return self

    def __exit__(self, *_: object) -> None:
        self.studio.close()


def columns_of(samples: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    return {name: np.array([sample[name] for sample in samples]) for name in samples[0]}


def dungeon_games(count: int, skills: Sequence[float] = (1.0,), seed: int = 0) -> list[Played]:
    games = []
    for number in range(seed * 10**6, seed * 10**6 + count):
        game = Dungeon(number)
        games.append((columns_of(list(play(game, Player(skills[number % len(skills)], number)))), {"won": game.won}))
    return games


def dungeon_win_rate(version: Version, games: int = 500) -> float:
    session = Session(version)
    return win_rate(lambda **inputs: session.run_batch(inputs), games, batched=True)


def hanabi_games(path: Path) -> list[Played]:
    with gzip.open(path, "rt") as lines:
        moves = map(json.loads, lines)
        return [(columns_of(list(game)), {}) for _, game in itertools.groupby(moves, lambda move: move["game"])]


def merged(episodes: Sequence[Played]) -> dict[str, np.ndarray]:
    return {name: np.concatenate([each[name] for each, _ in episodes]) for name in episodes[0][0]}


def accuracy(version: Version, columns: Mapping[str, np.ndarray], target: str) -> float:
    return float((Session(version).run_batch(columns)[target] == columns[target]).mean())
