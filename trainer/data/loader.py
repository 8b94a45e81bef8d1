"""What the training loop needs of a task's data."""

import abc
from collections.abc import Mapping
from typing import Any

from peerloom.trainer.data.examples import Array


class Loader(abc.ABC):
    """Reads the catalog and makes batches. It is the only part of training that holds samples."""

    samples = 0  # How many this rank has read for training.
    busy = False  # `next` gave nothing, but asking again at once may bring a batch.
    is_repeating = False  # The last batch was part of a further epoch.

    @property
    @abc.abstractmethod
    def is_filling(self) -> bool:
        """Whether it is gathering samples before training goes on."""

    @property
    def held_out_samples(self) -> int:
        return 0

    @property
    def held_out_changes(self) -> int:
        """Rises whenever the held-out samples change, which outdates the scores on them."""
        return 0

    @abc.abstractmethod
    def follow(self) -> bool:
        """Look for new shards, and drop the samples of those that were removed. Returns whether any was."""

    @abc.abstractmethod
    def next(self, *, may_repeat: bool) -> Any | None:
        """A batch for the task's `Objective`, if there is one now. Only with `may_repeat` is a sample used again."""

    def drop_prepared(self) -> None:  # noqa: B027
        """The weights have been replaced, so drop the batches that were worked out from the old ones."""

    def filler(self) -> Any:
        """Any batch, with which a rank that has none takes part in a step at no weight."""
        raise NotImplementedError

    @abc.abstractmethod
    def holders(self) -> dict[str, Array]:
        """For each thing in memory that holds samples, `source_of` their shards. Erasure is checked against this."""

    def saved_holders(self, snapshot: Mapping[str, Array]) -> dict[str, Array]:
        """As `holders`, for what a snapshot put on disk."""
        return {}

    def snapshot(self) -> dict[str, Array]:
        """What a checkpoint keeps. A loader that keeps nothing reads the catalog again after a restart."""
        return {}

    def after_checkpoint(self) -> None:  # noqa: B027
        """The last snapshot is now on disk, so files that only earlier ones need can go."""

    def restore(self, snapshot: Mapping[str, Array]) -> None:  # noqa: B027
        """Raises MalformedError if the snapshot cannot be used."""

    @abc.abstractmethod
    def status(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def close(self) -> None: ...
