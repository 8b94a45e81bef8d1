"""The studio at work: its authority, with the vault and the datasets that its keys open."""

import contextlib
import functools
import logging
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Self

import trio

from peerloom.datavault.datasets import Catalog
from peerloom.datavault.studio import StudioVault
from peerloom.netflow.errors import UsageError, first_cause
from peerloom.netflow.peer import Peer
from peerloom.netflow.seams import Seams
from peerloom.node.studio.authority import Authority

log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def running(peer: Peer) -> AsyncIterator[Peer]:
    """Run `peer` for the length of a block. Errors leave the block unwrapped."""
    try:
        async with trio.open_nursery() as nursery:
            await nursery.start(peer.run)
            yield peer
            nursery.cancel_scope.cancel()
    except ExceptionGroup as group:
        error = first_cause(group)
        raise error from error.__cause__


class Studio(Authority):
    """Any number of processes may open one studio home, beside its daemon."""

    def __init__(self, home: Path | str, seams: Seams | None = None) -> None:
        super().__init__(home, seams)
        self.keys = self.keyring.online_keys(self.trust.trust)
        self.trust.listeners.append(self._follow_rotation)
        self._opened = contextlib.ExitStack()

    @functools.cached_property
    def vault(self) -> StudioVault:
        vault = StudioVault(self.home / "vault", self.trust, self.keys, self.seams)
        return self._opened.enter_context(contextlib.closing(vault))

    @functools.cached_property
    def catalog(self) -> Catalog:
        catalog = Catalog(self.home / "datasets", self.vault, self.trust, self.keys.data, self.seams)
        return self._opened.enter_context(contextlib.closing(catalog))

    def visit(self) -> contextlib.AbstractAsyncContextManager[Peer]:
        """A short-lived peer that the edges treat as the studio."""
        return running(Peer(self.trust, self.seams, vouch=self.keys.member))

    def close(self) -> None:
        self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _follow_rotation(self) -> None:
        try:
            fresh = self.keyring.online_keys(self.trust.trust)
        except UsageError as error:
            log.error("the network's keys were rotated on another machine: %s", error)
            return
        self.keys.member, self.keys.admission, self.keys.release = fresh.member, fresh.admission, fresh.release
        self.keys.data[:] = fresh.data
