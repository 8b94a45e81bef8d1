"""What a change of the project file means for a model that has already trained. Every change is adopted."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from peerloom.trainer.data.examples import Examples
from peerloom.trainer.tasks.user_code import code_digest

# The held-out share is among these because a model must not be judged on episodes that it has trained on.
_NEW_MODEL = {"task", "stream", "inputs", "target", "history", "differences", "features", "network", "fields"}
_NEW_MODEL |= {"benchmark", "training.held_out", "split_by"}
_NEW_SAMPLES = {"reward", "discount", "bots", "buffers.by", "buffers.bins", "buffers.capacity", "buffers.memory_mb"}
_NEW_SAMPLES |= {"buffer keys", "ranks", "examples"}


@dataclass(frozen=True)
class Change:
    keys: tuple[str, ...]

    @property
    def needs_new_model(self) -> bool:
        return not _NEW_MODEL.isdisjoint(self.keys)

    @property
    def needs_new_samples(self) -> bool:
        return self.needs_new_model or not _NEW_SAMPLES.isdisjoint(self.keys)


def settings_of(examples: Examples, project_folder: Path, ranks: int) -> dict[str, str]:
    """All that training depends on, by the project file's key."""
    settings = msgspec.to_builtins(examples.spec)
    for table in ("buffers", "training"):
        settings |= {f"{table}.{key}": value for key, value in settings.pop(table).items()}
    del settings["rollout"], settings["diffs"]
    settings["fields"] = [
        (each.name, each.dtype, each.shape, each.classes) for each in (*examples.inputs, *examples.targets)
    ]
    settings |= {"buffer keys": examples.key_shape, "ranks": ranks, "code": code_digest(examples.spec, project_folder)}
    settings["examples"] = examples.revision
    return {key: msgspec.json.encode(value).decode() for key, value in settings.items()}


def change_between(old: dict[str, str], new: dict[str, str]) -> Change:
    return Change(tuple(key for key in new if old.get(key, "null") != new[key]))
