"""Erasure for `peerloom forget`, which does the sidecar's work itself when no sidecar or daemon has the home."""

import contextlib
import sqlite3

import trio

from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.base.tasks import background
from peerloom.netflow.home import Home
from peerloom.netflow.peer import Peer
from peerloom.netflow.trust_store import TrustStore
from peerloom.node.sidecar.device import Device
from peerloom.node.spool.outside import request_erasure
from peerloom.node.spool.privacy import PrivacyRequests


def forget_in(home: Home, player: str | None, timeout_s: float) -> bool:
    """True once the network has accepted the erasure."""

    def take_over(remaining_s: float) -> bool | None:
        try:
            lock = home.lock(wait_s=0)
        except UsageError:
            return None
        with lock:
            return trio.run(_carry_out, home, Seams(), remaining_s)

    return request_erasure(home.path, player, timeout_s, take_over)


async def _carry_out(home: Home, seams: Seams, timeout_s: float) -> bool:
    peer = Peer(TrustStore(home.network_file, seams.disk), seams)
    with contextlib.closing(Device(home.path, peer)) as device:
        with contextlib.suppress(sqlite3.DatabaseError):  # `run` rebuilds a damaged outbox, and tries again.
            await device.erase_here()
        async with background() as nursery:
            await nursery.start(peer.run)
            nursery.start_soon(device.run, False)
            with trio.move_on_after(timeout_s):
                await device.forgotten()
        return not device.erasing and not PrivacyRequests(home.path, seams.disk).erasures()
