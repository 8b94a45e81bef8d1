"""A worker's training: from a version's weights and a segment, to a diff. It blocks."""

import dataclasses
from collections.abc import Iterator

import lz4.block
import numpy as np
import torch

from peerloom.netflow.base.errors import MalformedError, UsageError
from peerloom.node.models import apply_update
from peerloom.node.models.checks import with_probes
from peerloom.trainer.data.balance import TrainingBatch
from peerloom.trainer.data.sequence_shuffle import shuffle_buffer_of
from peerloom.trainer.diffs import make_diff
from peerloom.trainer.tasks.deployed import TENSOR_PREFIX
from peerloom.trainer.tasks.example_task import ExampleTask
from peerloom.trainer.training.fitting import fit
from peerloom.trainer.training.refinement.protocol import SEGMENT_BYTES_MAX, Job
from peerloom.trainer.training.state import TrainState

STEPS_A_REPORT = 16


def refine(job: Job, task: ExampleTask) -> Iterator[int | bytes]:
    """Yields the steps so far, often, and last a diff. It is lossless, because the studio's own diff follows."""
    examples = task.examples
    size = job.count * examples.dtype.itemsize
    if job.layout != str(examples.dtype) or size > SEGMENT_BYTES_MAX:
        raise MalformedError("the segment is too large, or its rows are not those of this worker's charter")
    try:
        rows = np.frombuffer(lz4.block.decompress(job.rows, size), examples.dtype)
    except (lz4.block.LZ4BlockError, ValueError) as error:
        raise MalformedError(f"the segment does not decompress: {error}") from error
    base, state = apply_update(None, job.snapshot), TrainState(task, job.seed)
    shared = {
        name: torch.tensor(base.tensors[TENSOR_PREFIX + name])
        for name, ours in state.live.state_dict().items()
        if TENSOR_PREFIX + name in base.tensors and base.tensors[TENSOR_PREFIX + name].shape == ours.shape
    }
    released = [name for name, _ in state.live.named_parameters() if not name.startswith("critic.")]
    if missing := [name for name in released if name not in shared]:
        raise UsageError(f"the live version has no weight {missing[0]!r}, so it is not this model's network in float")
    state.start_from(shared, TrainingBatch(rows[:: len(rows) // 1024 + 1]))
    shuffle_buffer = shuffle_buffer_of(examples, rows.nbytes, lambda _: (), job.seed)
    shuffle_buffer.add(rows)
    yield from fit(state, shuffle_buffer, job.steps, examples.spec.training.batch_size, job.steps // STEPS_A_REPORT + 1)
    trained = {TENSOR_PREFIX + name: value.numpy(force=True) for name, value in state.average.state_dict().items()}
    tensors = {name: trained.get(name, tensor) for name, tensor in base.tensors.items()}
    yield make_diff(base, with_probes(dataclasses.replace(base, tensors=tensors))[0], None).payload
