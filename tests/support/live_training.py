"""Runs the trainer, its ranks and its workers as real processes on loopback."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from peerloom.netflow.home import Home
from peerloom.netflow.invite import accept_invite
from peerloom.node.models import Version
from peerloom.node.studio import Studio
from peerloom.node.studio.local_network import LocalNetwork
from peerloom.trainer.registry import Registry
from tests.support.training import OfflineStudio

PATIENCE_S = 1800


def network_of(room: OfflineStudio, *, trainer: bool = True) -> LocalNetwork:
    return LocalNetwork(room.folder / "peerloom.toml", room.folder, 1, trainer=trainer)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for_training(
    home: Home, model: str, condition: Callable[[dict[str, Any]], Any], processes: Sequence[Any] = ()
) -> dict[str, Any]:
    """The model's status, once it meets the condition."""
    deadline = time.monotonic() + PATIENCE_S
    while True:
        status = home.read_status().get("training", {}).get(model, {})
        if "steps" in status and condition(status):
            return status
        if any(process.poll() is not None for process in processes):
            raise RuntimeError(LocalNetwork.log_file(home).read_text())
        if status.get("state") == "failed" or time.monotonic() > deadline:
            raise RuntimeError(f"training has stopped short: {status}")
        time.sleep(0.02)


def is_done(status: dict[str, Any]) -> bool:
    return status["state"] == "idle" and status["candidates"] > 0 and not status["candidate_waits"]


def released(home: Home, model: str) -> Version:
    with Studio(home.path) as studio, contextlib.closing(Registry(studio)) as registry:
        return registry.version(model)


@contextlib.contextmanager
def torchrun(*homes: Home, ranks: int) -> Iterator[list[subprocess.Popen[bytes]]]:
    """One launcher for each home, as on that many machines, each with `ranks` ranks."""
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", f"--nnodes={len(homes)}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    launchers = []
    try:
        for number, home in enumerate(homes):
            launch = [sys.executable, "-P", "-m", "torch.distributed.run", *meeting, f"--node-rank={number}"]
            command = [*launch, f"--nproc-per-node={ranks}", "-m", "peerloom.node.cli", "run", f"--home={home.path}"]
            with LocalNetwork.log_file(home).open("ab") as log:
                launchers.append(subprocess.Popen(command, env=environment, cwd=home.path, stdout=log, stderr=log))
        yield launchers
    finally:
        for launcher in launchers:
            launcher.terminate()
        for launcher in launchers:
            launcher.wait()


def invite_worker(room: OfflineStudio, name: str) -> Home:
    home = Home(room.folder / name)
    accept_invite(home.path, room.studio.invite(name, "worker", [f"/ip4/127.0.0.1/tcp/{free_port()}"]))
    return home
