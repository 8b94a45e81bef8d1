"""Trains a generator of characters through the trainer's own learner."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from peerloom.node.models import Session, Version
from peerloom.node.models.generators.generator import Sampler
from tests.support.training import OfflineStudio


def columns_of(room: OfflineStudio, records: Sequence[dict]) -> dict[str, np.ndarray]:
    return {each.name: np.array([one.get(each.name, each.default) for one in records]) for each in room.stream.fields}


def studio_with_characters(folder: Path, records: Sequence[dict], settings: str = "") -> OfflineStudio:
    """`folder` has the project file, which ends in its generator table, with its judge and parts."""
    room = OfflineStudio(folder, (folder / "peerloom.toml").read_text() + settings)
    room.add([(columns_of(room, records), {})])
    return room


def trained_version(room: OfflineStudio) -> Version:
    learner = room.learner()
    try:
        return room.finish(learner).version
    finally:
        learner.close()


def sampler_of(version: Version) -> Sampler:
    return Sampler(Session(version), version.hash)
