"""A rank after the first, under torchrun. It only trains: the first is the daemon, and says when to stop."""

import contextlib
import logging
import os
import signal
from pathlib import Path

import trio

from peerloom.netflow.base.errors import PeerloomError
from peerloom.node.studio import Studio
from peerloom.trainer.training.scheduler import TrainingScheduler

log = logging.getLogger(__name__)

_SYNC_S = 2.0


def run_rank(home: Path) -> None:
    with Studio(home) as studio, contextlib.closing(TrainingScheduler(studio)) as scheduler:
        scheduler.join_group()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)  # The main rank gets it too, and all then checkpoint together.
        trio.run(_follow, studio, scheduler)


async def _follow(studio: Studio, scheduler: TrainingScheduler) -> None:
    async with trio.open_nursery() as nursery:
        if os.environ.get("LOCAL_RANK") == "0":
            nursery.start_soon(_mirror, studio)
        while not scheduler.is_over:
            await studio.seams.offload(scheduler.turn)
        nursery.cancel_scope.cancel()


async def _mirror(studio: Studio) -> None:
    """Another machine has a home of its own, which its main rank keeps filled from the edges."""
    async with studio.visit() as peer:
        while True:
            try:
                await studio.vault.sync(peer)
            except PeerloomError as error:
                log.info("this machine's shards wait for the edges: %s", error)
            await studio.seams.offload(studio.catalog.refresh)
            await trio.sleep(_SYNC_S)
