"""Trains a new model on each of two dataset versions, with the same steps and seeds, and scores both on one benchmark.

An interval covers both sources of chance: which episodes the benchmark holds, and the seed of training.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from peerloom.datavault.datasets import Catalog
from peerloom.netflow.base.cid import cid_text
from peerloom.netflow.base.errors import UsageError
from peerloom.trainer.candidate import Interval, Score, t_95
from peerloom.trainer.data.examples import EPISODE, Examples, source_of
from peerloom.trainer.data.held_out import HeldOut
from peerloom.trainer.data.reading import ExampleReader
from peerloom.trainer.data.sequence_shuffle import shuffle_buffer_of
from peerloom.trainer.data.shuffle_buffer import ShuffleBuffer
from peerloom.trainer.tasks.example_task import ExampleTask
from peerloom.trainer.training.fitting import fit
from peerloom.trainer.training.state import TrainState

EVALUATIONS = 10  # Each run counts with its best score, so a small version is not punished for being overfitted.

PlainInterval = dict[str, float | None]  # `mean`, `low` and `high`, as JSON holds them. None is unbounded.


def compare_versions(
    catalog: Catalog,
    task: ExampleTask,
    versions: tuple[str, str],
    *,
    benchmark: str | None = None,
    steps: int = 1000,
    seeds: int = 3,
    on_progress: Callable[[float], None] = lambda share: None,
) -> dict[str, Any]:
    """The benchmark is a dataset version, by default the model's own, or else the first version's held-out episodes."""
    spec, examples, benchmark = task.spec, task.examples, benchmark or task.spec.benchmark
    readers = [ExampleReader(examples, catalog, catalog.version(name).name) for name in versions]
    judge = ExampleReader(examples, catalog, benchmark or versions[0])
    rows = HeldOut.read(examples, judge, whole=benchmark is not None).rows
    if not len(rows):
        raise UsageError(f"{benchmark or versions[0]} has no held-out episode of {spec.stream!r}; name a --benchmark")
    pinned = {cid for _, cid in judge.listing()} if benchmark else set()
    runs: list[list[Score]] = [[], []]
    for side, reader in enumerate(readers):
        for seed in range(seeds):
            state, shuffle_buffer = TrainState(task, seed), _shuffle_buffer(examples, reader, pinned, seed)
            scores = []
            try:
                for done in fit(state, shuffle_buffer, steps, spec.training.batch_size, EVALUATIONS):
                    scores.append(task.evaluate(state.average, rows))
                    on_progress((side * seeds + seed + done / steps) / (2 * seeds))
            except UsageError as error:
                raise UsageError(f"version {versions[side]}, outside the benchmark: {error}") from error
            best = max(scores, key=lambda score: score.value)
            runs[side].append(Score(best.episodes, best.weights, best.totals))
    difference = paired_gains(list(zip(runs[1], runs[0], strict=True)))
    verdict = verdict_of(next(iter(difference.values())))
    before = {cid for _, cid in readers[0].listing()}
    added = [cid for _, cid in readers[1].listing() if cid not in before and cid not in pinned]
    return {
        "benchmark": {
            "version": benchmark or versions[0],
            "whole": benchmark is not None,
            "samples": len(rows),
            "episodes": len(np.unique(rows[EPISODE])),
        },
        "steps": steps,
        "seeds": seeds,
        "a": {"version": versions[0], "scores": mean_scores(runs[0])},
        "b": {"version": versions[1], "scores": mean_scores(runs[1])},
        "difference": difference,
        "verdict": verdict,
        "flagged": [cid_text(cid) for cid in added] if verdict == "worse" else [],
    }


def mean_scores(runs: Sequence[Score]) -> dict[str, PlainInterval]:
    """Each measure's interval, over the runs of several seeds."""
    return {name: _over_seeds([run.interval(name) for run in runs]) for name in (runs[0].totals if runs else ())}


def paired_gains(runs: Sequence[tuple[Score, Score]]) -> dict[str, PlainInterval]:
    """The first score less the second, in each measure that both have on the same episodes."""
    measures = [name for new, old in runs[:1] for name in new.totals if name in old.totals]
    gains = {name: [gain for new, old in runs if (gain := new.gain_over(old, name))] for name in measures}
    return {name: _over_seeds(intervals) for name, intervals in gains.items() if intervals}


def verdict_of(gain: PlainInterval) -> str:
    return "worse" if (gain["high"] or 0) < 0 else "better" if (gain["low"] or 0) > 0 else "no clear difference"


def _shuffle_buffer(examples: Examples, reader: ExampleReader, pinned: Collection[bytes], seed: int) -> ShuffleBuffer:
    shuffle_buffer = shuffle_buffer_of(examples, examples.spec.buffers.memory_mb * 2**20, reader.read_training, seed)
    for seq, cid in reader.listing():
        if cid not in pinned:
            shuffle_buffer.enlist(seq, source_of(cid), read=True)
    return shuffle_buffer


def _over_seeds(intervals: Sequence[Interval]) -> PlainInterval:
    """The mean of the seeds, with the benchmark's error and the seeds' added in quadrature."""
    means, highs = np.array([(each.mean, each.high) for each in intervals]).T
    between = t_95(len(means)) * means.std(ddof=1) / math.sqrt(len(means)) if len(means) > 1 else 0.0
    mean, half = float(means.mean()), math.hypot((highs - means).mean(), between)
    interval = Interval(mean, mean - half, mean + half)
    return {name: value if math.isfinite(value) else None for name, value in asdict(interval).items()}
