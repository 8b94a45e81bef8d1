"""Forgetting from outside the game. The request is a file, so whichever process has the home carries it out."""

import contextlib
import sqlite3
import time
from pathlib import Path

import trio

from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.home import Home
from peerloom.netflow.peer import Peer
from peerloom.netflow.trust_store import TrustStore
from peerloom.node.sidecar.device import Device
from peerloom.node.spool.erasure_key import DATABASE_NAME
from peerloom.node.spool.players import player_id
from peerloom.node.spool.privacy import ErasureRequest, PrivacyRequests
from peerloom.node.spool.records import spool_folder

_POLL_S = 0.1


def forget_in(home: Home, player: str | None, timeout_s: float) -> bool:
    """True once the network has accepted the erasure."""
    if not spool_folder(home.path).exists():
        return True  # Nothing was ever recorded here.
    seams = Seams()
    privacy = PrivacyRequests(home.path, seams.disk)
    privacy.ask_erasure(ErasureRequest(None if player is None else player_id(player), None), seams.rng)
    deadline = time.monotonic() + timeout_s
    while True:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(home.lock(wait_s=0))
            except UsageError:
                if not privacy.erasures() and not _tokens_wait(home.path):
                    return True
            else:
                return trio.run(_carry_out, home, seams, max(0.0, deadline - time.monotonic()))
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_S)


def _tokens_wait(home: Path) -> bool:
    with (
        contextlib.suppress(sqlite3.DatabaseError),  # Its owner is making or rebuilding it.
        contextlib.closing(sqlite3.connect(spool_folder(home) / DATABASE_NAME, timeout=60)) as connection,
    ):
        return (
            connection.execute("SELECT 1 FROM tokens UNION ALL SELECT 1 FROM searches LIMIT 1").fetchone() is not None
        )
    return True


async def _carry_out(home: Home, seams: Seams, timeout_s: float) -> bool:
    peer = Peer(TrustStore(home.network_file, seams.disk), seams)
    with contextlib.closing(Device(home.path, peer)) as device:
        with contextlib.suppress(sqlite3.DatabaseError):  # `run` rebuilds a damaged outbox, and tries again.
            await device.erase_here()
        async with trio.open_nursery() as nursery:
            await nursery.start(peer.run)
            nursery.start_soon(device.run, False)
            with trio.move_on_after(timeout_s):
                await device.forgotten()
            nursery.cancel_scope.cancel()
        return not device.erasing and not PrivacyRequests(home.path, seams.disk).erasures()
