"""The state that one character carries from call to call."""

from collections.abc import Hashable

import numpy as np

from peerloom.node.models.episodes import Owner, Span
from peerloom.node.models.slot import ModelSlot
from peerloom.node.models.version import Array, Port


class CarriedState:
    """It outlives a swap unless its shape changed, and never outlives its episode. See `episodes.py`."""

    def __init__(self, slot: ModelSlot, player: Hashable | None = None, episode: Owner | None = None) -> None:
        self.values: dict[str, Array] = {}  # By input, each as a batch of one.
        self._slot, self._player = slot, None if player is None else str(player)
        self._episode = None if episode is None else Span([episode])
        self._owner: Owner | None = self._episode

    def reset(self) -> None:
        self.values, self._owner = {}, self._episode

    def follow_episodes(self) -> None:
        """Before a call, drop what belongs to an episode that is over."""
        owner = self._slot.episodes.owner(self._slot.stream, self._player, self._owner)
        if owner is not self._owner:
            self.values, self._owner = {}, owner

    def of(self, port: Port) -> Array:
        value = self.values.get(port.name)
        if value is None or value.shape[1:] != port.shape or value.dtype != port.dtype:
            return np.zeros((1, *port.shape), port.dtype)
        return value
