"""Coded bytes of ten successive releases of each model, beside NNC at equal fidelity.

The models that the codec was tuned on have one mean, and the others another.

Both codecs take each difference against what their own nodes hold. Fidelity is the mean KL divergence from the
checkpoint, on test samples that our codec never sees. For every release NNC is given the test samples to find its
coarsest step that is as faithful as ours was, and its size is interpolated down to exactly our divergence. Its other
settings are searched for each model, on the middle release, and each release uses its temporal contexts where they
help. Its tensors get names of one or two characters, and it carries no hash or known answers, which our payloads
include. Encoding is in CPU time. Applying is in wall time: NumPy's idle threads spin here, and not in a sidecar.

The first run trains the checkpoints, which takes a few minutes.
"""

import dataclasses
import statistics
import sys
import time
from collections.abc import Callable

from benchmarks.harness import Row
from benchmarks.support import nnc
from benchmarks.support.checkpoints import RELEASES, Series, demo, gru, hanabi, overcooked, pixels, series, transformer
from benchmarks.support.sequence_models import dungeon_lstm, hanabi_gru, steam_attention
from peerloom.node.models import Version, apply_update
from peerloom.node.models.version import Arrays
from peerloom.trainer.diffs import Fidelity, make_diff
from peerloom.trainer.diffs.fidelity import FidelityCheck

APPLY_MS_MAX = 50  # For each million parameters.
TUNED_ON = (demo, hanabi, pixels, transformer, gru)
OTHERS = (overcooked, hanabi_gru, dungeon_lstm, steam_attention)  # No choice in the codec was made on these.


def divergence_from(target: Version, test: Arrays) -> Callable[[Arrays], float]:
    judge = FidelityCheck(target, test, Fidelity())
    return lambda tensors: judge.verdict(dataclasses.replace(target, tensors=tensors)).errors["probabilities"]


def our_releases(checkpoints: Series, judges: list[Callable]) -> list[tuple[int, float, float, float]]:
    """Bytes, divergence, seconds to encode and seconds to apply."""
    held, hint, releases = checkpoints.versions[0], 1.0, []
    for target, kl_of in zip(checkpoints.versions[1:], judges, strict=True):
        started = time.process_time()
        diff = make_diff(held, target, checkpoints.samples, hint=hint)
        payload, hint = diff.payload, diff.hint
        encode_s, started = time.process_time() - started, time.perf_counter()
        held = apply_update(held, payload)
        apply_s = time.perf_counter() - started
        releases.append((len(payload), kl_of(held.tensors), encode_s, apply_s))
    return releases


def nnc_sizes(peer: nnc.Nnc, checkpoints: Series, judges: list[Callable], kls: tuple[float, ...]) -> list[float]:
    weights, middle = [version.tensors for version in checkpoints.versions], RELEASES // 2
    settings, qp = peer.best_settings(kls[middle], weights[middle], weights[middle + 1], judges[middle])
    print(f"  NNC's best settings: {settings}", file=sys.stderr)
    held, sizes = weights[0], []
    for target, kl, kl_of in zip(weights[1:], kls, judges, strict=True):
        coded = peer.code_to(kl, held, target, qp, settings, kl_of)
        temporal, plain = (
            peer.size_bytes(held, target, coded.qp, settings, chain) for chain in (checkpoints.folder.name, "")
        )
        sizes.append(coded.size_bytes * min(temporal / plain, 1))
        held, qp = coded.tensors, coded.qp
    return sizes


def run() -> list[Row]:
    rows, means = [], {}
    with nnc.started() as peer:
        for recipe in (*TUNED_ON, *OTHERS):
            name, checkpoints = recipe.__name__, series(recipe)
            first = checkpoints.versions[0]
            print(f"{name}: {first.parameters:,} parameters", file=sys.stderr)
            judges = [divergence_from(target, checkpoints.test) for target in checkpoints.versions[1:]]
            sizes, kls, encode_s, apply_s = zip(*our_releases(checkpoints, judges), strict=True)
            ours, theirs = statistics.mean(sizes), statistics.mean(nnc_sizes(peer, checkpoints, judges, kls))
            means[recipe] = ours, theirs
            apply_ms = statistics.median(apply_s) * 1e9 / first.parameters
            rows += [
                Row(f"diffs: {name}", "bytes", ours, nnc.NAME, theirs, 2 if recipe in OTHERS else 1),
                Row(f"diffs: {name}, beside full weights", "bytes", ours, "float32 weights", first.size_bytes, 1),
                Row(
                    f"diffs: {name}, on test samples", "mean KL", statistics.mean(kls), "the gate", Fidelity().kl_max, 1
                ),
                Row(f"diffs: {name}, encode", "s", statistics.median(encode_s), "default release period", 20, 1),
                Row(f"diffs: {name}, apply", "ms per million parameters", apply_ms, "limit", APPLY_MS_MAX, 1),
            ]
    for label, group in (("models that the codec was tuned on", TUNED_ON), ("other models", OTHERS)):
        ours, theirs = map(statistics.geometric_mean, zip(*(means[recipe] for recipe in group), strict=True))
        rows.append(Row(f"diffs: geometric mean of {label}", "bytes", ours, nnc.NAME, theirs, 2))
    return rows
