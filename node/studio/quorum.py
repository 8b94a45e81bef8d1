"""Asking all edges one question, so that the studio knows what the network holds before it signs.

A home may have been restored from a backup, or copied, so its own numbers prove nothing. It counts as informed once
at least half of the edges have answered. Edges that it invited and has never heard from are not waited for.
"""

import contextlib
import math
from collections.abc import Awaitable, Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import trio

from peerloom.netflow.base.disk import Disk
from peerloom.netflow.base.errors import PeerloomError
from peerloom.netflow.base.wire import encode, read_stored

if TYPE_CHECKING:
    from peerloom.netflow.peer import Peer

T = TypeVar("T")

_STRAGGLER_S = 0.5  # How long the other edges get, once enough have answered.


class ReadQuorum:
    def __init__(self, home: Path, disk: Disk) -> None:
        self._path = home / "unstarted-edges.bin"
        self._disk = disk

    def note_invited(self, key: bytes) -> None:
        self._disk.write(self._path, encode(sorted({*self._unstarted(), key})))

    def is_met(self, peer: "Peer", answered: Collection[bytes], ignoring: Collection[bytes] = ()) -> bool:
        edges = set(peer.edges())
        heard = edges.intersection(answered)
        return len(heard) >= len(edges.difference(heard, ignoring, self._unstarted()))

    async def ask(
        self, peer: "Peer", question: Callable[[bytes], Awaitable[T]], ignoring: Collection[bytes] = ()
    ) -> dict[bytes, T]:
        """The answers, by edge. An answer that brings a newer charter can add edges, which are then asked too."""
        answers: dict[bytes, T] = {}
        asked: set[bytes] = set()
        waiting: set[bytes] = set()

        def ask_the_rest() -> None:
            for edge in peer.edges():
                if edge not in asked:
                    asked.add(edge)
                    waiting.add(edge)
                    nursery.start_soon(ask_one, edge)

        async def ask_one(edge: bytes) -> None:
            with contextlib.suppress(PeerloomError):
                answers[edge] = await question(edge)
            waiting.remove(edge)
            ask_the_rest()
            scope = nursery.cancel_scope
            if answers and self.is_met(peer, answers, ignoring):
                patience_s = 0.0 if all(map(peer.down_for_s, waiting)) else _STRAGGLER_S
                scope.deadline = min(scope.deadline, trio.current_time() + patience_s)
            else:
                scope.deadline = math.inf

        async with trio.open_nursery() as nursery:
            ask_the_rest()
        if not (unstarted := self._unstarted()).isdisjoint(answers):
            with contextlib.suppress(OSError):  # The next answer tries again.
                self._disk.write(self._path, encode(sorted(unstarted.difference(answers))))
        return answers

    def _unstarted(self) -> set[bytes]:
        return set(read_stored(self._path, list[bytes]) or ())
