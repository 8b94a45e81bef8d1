from collections.abc import Iterable
from typing import ClassVar

from peerloom.simnet.world.network import Network


class Invariant:
    """Each method yields a sentence for everything that is wrong. A run has one instance of each subclass."""

    name: ClassVar[str]

    def __init__(self, net: Network) -> None:
        self.net = net

    def always(self) -> Iterable[str]:
        """Asked every few virtual seconds, from the start."""
        return ()

    def eventually(self) -> Iterable[str]:
        """Asked after the faults, with every node up and all play flushed, until it yields nothing or time is up."""
        return ()
