"""Which steps a release lists, and when its chain of diffs has grown long enough to need a fresh snapshot."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from peerloom.node.releases.format import Step

CHAIN_MAX = 32  # With six live versions at most, a release stays within its limit of steps.
# Every device downloads the list with each release, at about 200 bytes a step. That can outweigh a small model's diff.
# So a model that is released all the time lists one diff for every so many bytes of its weights, within these bounds.
FREQUENT_CHAIN_MIN, FREQUENT_BYTES_PER_STEP = 8, 8192

OriginOf = Callable[[str], Step | None]  # None for a version that has been forgotten.


def _chain(version: str, origin_of: OriginOf, budget_bytes: int, is_frequent: bool) -> Iterator[Step]:
    """The steps that made `version` and its ancestors, newest first, while the diffs cost less than a snapshot."""
    step = origin_of(version)
    length = max(FREQUENT_CHAIN_MIN, budget_bytes // FREQUENT_BYTES_PER_STEP) if is_frequent else CHAIN_MAX
    for _ in range(min(length, CHAIN_MAX)):
        if step is None or step.base is None:
            break
        budget_bytes -= step.size
        if budget_bytes < 0:
            return
        yield step
        step = origin_of(step.base)
    if step and step.base is None:
        yield step


def listed_steps(
    versions: Sequence[str],
    origin_of: OriginOf,
    snapshot_bytes_of: Callable[[str], int],
    snapshots: Sequence[Step],
    make_snapshot: Callable[[str], Step],
    is_dropped: Callable[[Step], bool] = lambda step: False,
    *,
    is_frequent: bool = False,
) -> tuple[tuple[Step, ...], tuple[Step, ...]]:
    """The steps that lead to `versions` from nothing or from a recent version, and the added snapshots among them.

    A newcomer downloads one snapshot, and diffs that together are no larger.
    """
    available = {step.target: step for step in snapshots if not is_dropped(step)}
    steps: dict[Step, None] = {}
    added: dict[Step, None] = {}
    for version in versions:
        ancestry = _chain(version, origin_of, snapshot_bytes_of(version), is_frequent)
        chain = list(itertools.takewhile(lambda step: not is_dropped(step), ancestry))
        diffs = [step for step in chain if step.base is not None]
        reachable = [version, *(step.base for step in diffs)]
        start = next((available[each] for each in reachable if each in available), None)
        if start is None and len(diffs) < len(chain):
            steps[chain[-1]] = None
        else:
            start = start or make_snapshot(version)
            available[start.target] = start
            steps[start] = added[start] = None
        steps |= dict.fromkeys(diffs)
    return tuple(steps), tuple(added)
