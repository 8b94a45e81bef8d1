"""The worker role. It takes one job at a time, from the studio only, and keeps the job's samples in memory only."""

import logging
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

import trio

from peerloom.datavault.schema import schema_of
from peerloom.netflow.base.errors import PeerloomError, RefusedError
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.base.wire import check_format, decode, encode
from peerloom.netflow.home import Home
from peerloom.netflow.methods import Caller, Empty
from peerloom.node.cli.common import require_trainer_extra
from peerloom.node.daemon.settings import Settings
from peerloom.node.edge.role import listening_peer
from peerloom.node.releases.model_spec import models_of
from peerloom.trainer.tasks.example_task import load_example_task
from peerloom.trainer.training.refinement import protocol
from peerloom.trainer.training.refinement.protocol import Answer, Job, JobEvent, JobPart, JobStart
from peerloom.trainer.training.scheduler import leave_cores_free

log = logging.getLogger(__name__)

ABANDONED_S = 60.0  # A job whose parts stop coming is dropped after this.


class Worker:
    def __init__(self, home: Path, seams: Seams, settings: Settings = Settings()) -> None:  # noqa: B008
        require_trainer_extra()
        leave_cores_free()
        self._folder = Home(home).worker_folder
        self.name, self.peer = listening_peer(home, seams, settings)
        self._job, self._received, self._heard_at = b"", bytearray(), 0.0
        self._running: dict[str, Any] | None = None
        self._jobs_done = 0
        self.peer.serve(protocol.SEND, self._take_part)
        self.peer.serve_feed(protocol.RUN, self._run_job)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as nursery:
            await nursery.start(self.peer.run)
            task_status.started()
            while True:
                await trio.sleep(ABANDONED_S / 4)
                if trio.current_time() - self._heard_at > ABANDONED_S:
                    self._job, self._received = b"", bytearray()

    def status(self) -> dict[str, Any]:
        return {"name": self.name, "job": self._running and dict(self._running), "jobs_done": self._jobs_done}

    def close(self) -> None:
        """A worker has no open files."""

    async def _take_part(self, caller: Caller, part: JobPart) -> Empty:
        if self._running is not None:
            raise RefusedError("busy", "it is running another job")
        if part.offset == 0:
            self._job, self._received = part.job, bytearray()
        if (part.job, part.offset) != (self._job, len(self._received)):
            raise RefusedError("missing", "another job has taken this one's place")
        self._received += part.data
        self._heard_at = trio.current_time()
        return Empty()

    async def _run_job(self, caller: Caller, start: JobStart, send: Callable[[JobEvent], Awaitable[None]]) -> None:
        if start.job != self._job:
            raise RefusedError("missing", "another job has taken this one's place")
        data, self._job, self._received, self._running = self._received, b"", bytearray(), {}
        try:
            diff = await self._train(decode(data, Job), send)
        except RefusedError:
            raise
        except Exception as error:  # The studio's own module or loss may raise anything.
            log.warning("a job failed: %s", error, exc_info=not isinstance(error, PeerloomError))
            raise RefusedError("failed", str(error)[:200]) from error
        finally:
            self._running = None
        assert self.peer.signing_key is not None
        signed = self.peer.signing_key.sign(
            protocol.PURPOSE, self.peer.trust_store.current.network, encode(Answer(start.job, diff))
        )
        for offset in range(0, len(signed), protocol.PART_BYTES):
            await send(JobEvent(data=signed[offset : offset + protocol.PART_BYTES]))
        self._jobs_done += 1

    async def _train(self, job: Job, send: Callable[[JobEvent], Awaitable[None]]) -> bytes:
        check_format("the job", job.format, protocol.JOB_FORMAT)
        trust = self.peer.trust_store.current
        if models_of(trust).get(job.model) != job.spec:
            raise RefusedError("unknown", f"its charter describes {job.model!r} otherwise")
        self._running = {"model": job.model, "samples": job.count, "steps": 0, "of": job.steps}

        def work() -> Iterator[int | bytes]:
            from peerloom.trainer.training.refinement.training import refine  # Loads torch, which takes seconds.

            stream = schema_of(trust).stream(job.spec.stream)
            yield from refine(job, load_example_task(job.model, job.spec, stream, self._folder))

        steps = work()
        while isinstance(result := await self.peer.seams.offload(steps.__next__), int):
            self._running["steps"] = result
            await send(JobEvent(result))
        return result
