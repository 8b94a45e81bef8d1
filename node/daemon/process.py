"""What every role needs to be a process: its home's lock, a status report, and a clean way out."""

import contextlib
import gc
import logging
import os
import signal
from collections.abc import Callable
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import trio

from peerloom.netflow.base.disk import patiently
from peerloom.netflow.base.processes import take_stdin
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.home import Home
from peerloom.netflow.process import Node, full_status, until_process_ends
from peerloom.node.daemon.roles import WithApi, role_factory
from peerloom.node.daemon.settings import Settings

log = logging.getLogger(__name__)

_REPORT_INTERVAL_S = 0.5


async def until_signal() -> None:
    """Return on SIGINT or SIGTERM, or on Ctrl-Break, which is how a Windows program asks a child to stop."""
    with trio.open_signal_receiver(signal.SIGINT, getattr(signal, "SIGBREAK", signal.SIGTERM)) as signals:
        await anext(aiter(signals))


async def _until_input_ends() -> None:
    source = take_stdin()
    while await trio.to_thread.run_sync(os.read, source, 1024, abandon_on_cancel=True):
        pass


async def _report(home: Home, role: str, node: Node) -> None:
    last = None
    while True:
        status = full_status(role, node)
        if status != last:
            home.write_status(last := status)
        await trio.sleep(_REPORT_INTERVAL_S)


async def _serve(home: Home, role: str, settings: Settings, with_parent: bool, with_process: int | None) -> None:
    async with trio.open_nursery() as nursery:

        async def stop_after(condition: Callable[[], Any]) -> None:
            await condition()
            log.info("stopping")
            nursery.cancel_scope.cancel()

        nursery.start_soon(stop_after, until_signal)
        if with_parent:
            nursery.start_soon(stop_after, _until_input_ends)
        if with_process is not None:
            nursery.start_soon(stop_after, lambda: until_process_ends(with_process))
        with contextlib.closing(role_factory(role)(home.path, Seams(), settings)) as node:
            async with trio.open_nursery() as tasks:
                await tasks.start(node.run)
                log.info("running as %s of %r", role, node.peer.trust_store.current.charter.name)
                if role != "micro" or settings.dashboard_port is not None or settings.metrics:
                    from peerloom.node.http.dashboard.service import serve_dashboard

                    edge, stop = node.edge if isinstance(node, WithApi) else None, nursery.cancel_scope.cancel
                    port = settings.dashboard_port or 0
                    await tasks.start(serve_dashboard, home, role, node, edge, port, settings.metrics, stop)
                gc.freeze()  # Full collections need not visit what start-up made.
                tasks.start_soon(_report, home, role, node)


def run_daemon(
    path: Path, role: str, settings: Settings, *, with_parent: bool = False, with_process: int | None = None
) -> None:
    """Run until SIGINT or SIGTERM, or until standard input (`with_parent`) or the process `with_process` ends."""
    if role == "trainer" and os.environ.get("RANK", "0") != "0":  # Under torchrun, the first rank is the daemon.
        entry_points(group="peerloom.roles")["rank"].load()(path)
        return
    home = Home(path)
    with home.lock():
        patiently(home.dashboard_file.unlink, missing_ok=True)
        trio.run(_serve, home, role, settings, with_parent, with_process)
