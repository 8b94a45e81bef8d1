"""The tasks that a model can be trained for. To add one, write its `Task` in `trainer/tasks/` and add a line here.

A line holds what is needed without the trainer: the project file is checked against it, and torch is not loaded.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple


class TaskEntry(NamedTuple):
    implementation: str  # "module:Class", which only the trainer imports.
    target: Literal["fields", "outcome"] | None = "fields"  # Where `target` is looked up. None if the task has none.
    needs: tuple[str, ...] = ("inputs",)  # Keys that must be set. `reward` and `generator` are refused unless listed.
    is_policy: bool = False  # Whether the model chooses a player's actions.
    learns_from_bots: bool = False  # The default of the key `bots`.
    # It releases every few seconds, with no held-out score. So its returns are watched, and old versions forgotten.
    learns_by_playing: bool = False
    training: Mapping[str, float] = {}  # Its own defaults for keys of the `training` table.
    # For a task that is solved at once and has no network: the only keys that it reads, besides every model's.
    takes: tuple[str, ...] | None = None


TASKS = {
    "imitation": TaskEntry("peerloom.trainer.tasks.supervised:Imitation", is_policy=True),
    "prediction": TaskEntry("peerloom.trainer.tasks.supervised:Prediction", target="outcome"),
    "reward": TaskEntry(
        "peerloom.trainer.tasks.supervised:RewardWeighted",
        needs=("inputs", "reward"),
        is_policy=True,
        learns_from_bots=True,
    ),
    "reinforcement": TaskEntry(
        "peerloom.trainer.tasks.reinforcement.task:Reinforcement",
        needs=("inputs", "reward"),
        is_policy=True,
        learns_from_bots=True,
        learns_by_playing=True,
        training={"width": 128, "learning_rate": 3e-3, "weight_decay": 0.0, "release_every_s": 5.0},
    ),
    "anomaly": TaskEntry("peerloom.trainer.tasks.anomaly:Anomaly", target=None),
    "recommendation": TaskEntry(
        "peerloom.trainer.tasks.recommendation:Recommendation", needs=(), takes=("target", "weight", "repeats")
    ),
    "segments": TaskEntry("peerloom.trainer.tasks.segments:Segments", target=None, takes=("inputs",)),
    "difficulty": TaskEntry(
        "peerloom.trainer.tasks.difficulty:Difficulty", needs=(), takes=("target", "inputs", "difficulty")
    ),
    "levels": TaskEntry("peerloom.trainer.tasks.levels.task:LevelGeneration", needs=("generator",)),
    "characters": TaskEntry("peerloom.trainer.tasks.levels.task:LevelGeneration", needs=("generator",)),
}
