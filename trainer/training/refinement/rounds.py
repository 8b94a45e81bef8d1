"""The studio's side of a round: cut, send, verify, merge, and pass the result through the usual gate. No torch."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import lz4.block
import numpy as np
import trio

from peerloom.datavault.datasets import Catalog
from peerloom.netflow.base.errors import MalformedError, PeerloomError, UntrustedError, UsageError
from peerloom.netflow.base.wire import decode, encode
from peerloom.netflow.charter import Member, Trust
from peerloom.netflow.peer import Peer
from peerloom.netflow.signing import verify
from peerloom.node.models import Version, apply_update, check_version, encode_snapshot
from peerloom.node.models.checks import with_probes
from peerloom.node.releases.model_spec import trained_model
from peerloom.node.studio import Studio
from peerloom.trainer.candidate import Candidate
from peerloom.trainer.data.examples import EPISODE, SOURCE, Array, Examples, joined
from peerloom.trainer.data.held_out import held_out_of
from peerloom.trainer.data.reading import ExampleReader
from peerloom.trainer.registry import Registry
from peerloom.trainer.tasks.example_task import load_example_task
from peerloom.trainer.training.refinement import protocol
from peerloom.trainer.training.refinement.protocol import Answer, Job, JobEvent, JobPart, JobStart
from peerloom.trainer.user_code import project_folder_of

SILENCE_S = 300.0  # A worker reports every few steps, so one that says nothing for this long has hung.


@dataclass(frozen=True)
class RoundSettings:
    model: str
    workers: Sequence[str] = ()  # By name. None named is all of them.
    dataset: str | None = None  # None is the current dataset.
    steps: int = 1000


def cut(examples: Examples, catalog: Catalog, dataset: str, count: int, seed: int) -> list[Array]:
    """Whole episodes for each worker, none of them held out. Past the model's memory limit, random shards."""
    spec, reader = examples.spec, ExampleReader(examples, catalog, dataset)
    pinned = reader.pinned()
    rows_max = min(spec.buffers.memory_mb * 2**20, protocol.SEGMENT_BYTES_MAX) // examples.dtype.itemsize
    parts: list[list[Array]] = [[] for _ in range(count)]
    sizes = np.zeros(count, np.int64)
    for seq in np.random.default_rng(seed).permutation([seq for seq, cid in reader.listing() if cid not in pinned]):
        for rows in reader.read_training(int(seq)):
            owners = rows[EPISODE] % np.uint64(count)
            for owner in range(count):
                parts[owner].append(rows.compress(owners == owner)[: rows_max - sizes[owner]])
                parts[owner][-1][SOURCE] = 0  # A worker need not know which episodes are one player's.
                sizes[owner] += len(parts[owner][-1])
        if sizes.min() >= rows_max:
            break
    return [joined(own, examples.dtype) for own in parts]


def opened_answer(signed: bytes, worker: Member, network: bytes, job: bytes, base: Version) -> Version:
    """The version that a worker has signed for this job. It may differ from `base` in its weights only."""
    answer = decode(verify(worker.key, protocol.PURPOSE, network, signed), Answer)
    if answer.job != job:
        raise UntrustedError("the answer is for another job")
    version = apply_update(base, answer.diff)
    if version.layout != base.layout:
        raise UntrustedError("the answer changes the model's graph")
    check_version(version)
    return version


def merged(base: Version, versions: Sequence[Version], samples: Sequence[int]) -> Version:
    """The mean of the weights, by each worker's number of samples (McMahan and others' federated averaging, 2017)."""
    tensors = dict(base.tensors)
    for name, tensor in base.tensors.items():
        if tensor.dtype.kind == "f" and any((each.tensors[name] != tensor).any() for each in versions):
            mean = np.average([each.tensors[name] for each in versions], axis=0, weights=np.array(samples, np.float64))
            tensors[name] = np.asarray(mean, tensor.dtype)
    return with_probes(dataclasses.replace(base, tensors=tensors))[0]


def _chosen(trust: Trust, names: Sequence[str]) -> list[Member]:
    workers = {member.name: member for member in trust.charter.members if member.role == "worker"}
    if not workers:
        raise UsageError("the network has no worker; admit one with `peerloom network invite NAME --role worker`")
    if unknown := [name for name in names if name not in workers]:
        raise UsageError(f"{unknown[0]!r} is not a worker; the workers are: {', '.join(workers)}")
    return [worker for name, worker in workers.items() if name in names or not names]


async def _ask(peer: Peer, worker: Member, job: Job, base: Version, on_steps: Callable[[int], None]) -> Version:
    name, data, signed = peer.seams.rng.randbytes(16), encode(job), bytearray()
    for offset in range(0, len(data), protocol.PART_BYTES):
        await peer.call(worker.key, protocol.SEND, JobPart(name, offset, data[offset : offset + protocol.PART_BYTES]))

    async def hear(event: JobEvent) -> None:
        silence.deadline = trio.current_time() + SILENCE_S
        signed.extend(event.data)
        if len(signed) > 2 * len(job.snapshot) + 2 * base.size_bytes + 2**20:
            raise MalformedError("the answer is far larger than the model")
        on_steps(min(event.steps, job.steps) or job.steps)

    with trio.move_on_after(SILENCE_S) as silence:
        await peer.read_feed(worker.key, protocol.RUN, JobStart(name), hear)
    if silence.cancelled_caught:
        raise MalformedError(f"it said nothing for {SILENCE_S:g} seconds")
    return await peer.seams.offload(opened_answer, bytes(signed), worker, peer.trust_store.current.network, name, base)


async def run_round(
    studio: Studio,
    peer: Peer,
    registry: Registry,
    order: RoundSettings,
    on_progress: Callable[[float], None] = lambda _: None,
) -> dict[str, Any]:
    """A worker that fails is left out of the merge. Raises UsageError if all do."""
    offload, catalog = studio.seams.offload, studio.catalog
    name, spec = trained_model(studio.trust_store.current, order.model)
    workers = _chosen(studio.trust_store.current, order.workers)
    await studio.vault.sync(peer)
    await registry.catch_up(peer)
    await offload(catalog.refresh)
    task = load_example_task(name, spec, catalog.stream(spec.stream), project_folder_of(studio))
    base, examples, seed = registry.version(name), task.examples, studio.seams.rng.randrange(2**31)
    dataset = (
        catalog.version(order.dataset) if order.dataset else await offload(catalog.commit, f"Refinement of {name}")
    ).name
    segments = await offload(cut, examples, catalog, dataset, len(workers), seed)
    held_out, snapshot = await offload(held_out_of, examples, catalog), await offload(encode_snapshot, base)
    if not len(held_out):
        raise UsageError(
            f"no episode of {spec.stream!r} is held out yet, so the gate could not judge the workers' result"
        )
    reports: list[dict[str, Any]] = [
        {"name": worker.name, "samples": len(rows), "error": None}
        for worker, rows in zip(workers, segments, strict=True)
    ]
    judge = functools.partial(task.score_version, held_out)
    answers: dict[int, Version] = {}
    steps = np.zeros(len(workers))

    async def work(index: int, rows: Array) -> None:
        def on_steps(count: int) -> None:
            steps[index] = count
            on_progress(float(steps.mean()) / order.steps)

        try:
            if not len(rows):
                raise UsageError(f"version {dataset} has no sample left for it")
            packed = await offload(lambda: lz4.block.compress(rows.view(np.uint8), store_size=False))
            job = Job(name, spec, str(examples.dtype), snapshot, packed, len(rows), order.steps, seed + index)
            answers[index] = await _ask(peer, workers[index], job, base, on_steps)
        except PeerloomError as error:
            reports[index]["error"] = str(error)

    async def scores_of(version: Version) -> dict[str, float]:
        score = await offload(judge, version)
        return score.means() if score else {}

    async with trio.open_nursery() as nursery:
        for index, rows in enumerate(segments):
            nursery.start_soon(work, index, rows)
    if not answers:
        raise UsageError(
            "no worker gave a result: " + "; ".join(f"{each['name']}: {each['error']}" for each in reports)
        )
    for index, version in answers.items():
        reports[index]["scores"] = await scores_of(version)
    used = sorted(answers)
    result = await offload(merged, base, [answers[index] for index in used], [len(segments[index]) for index in used])
    settings = {"refined_by": [workers[index].name for index in used], "steps": order.steps}
    candidate = Candidate(result, examples.samples(held_out.rows), await scores_of(result), settings, dataset)
    decision = await registry.submit(peer, name, candidate, judge)
    return {
        "model": name,
        "dataset_version": dataset,
        "from": {"version": base.hash, "scores": await scores_of(base)},
        "workers": reports,
        "scores": candidate.scores,
        "released": decision.released,
        "version": decision.version,
        "reason": decision.reason,
    }
