"""The cheapest way from the versions that a node holds to the one that it wants."""

import heapq
from collections.abc import Collection, Sequence

from peerloom.node.releases.format import Step

STEP_COST_BYTES = 2048  # A step also costs a request and a rebuild. A guess.


def cost(steps: Sequence[Step]) -> int:
    return sum(step.size + STEP_COST_BYTES for step in steps)


def cheapest_path(steps: Sequence[Step], held: Collection[str], target: str) -> list[Step] | None:
    """Steps to apply in order, starting from a held version or a snapshot. None if there is no way."""
    # Dijkstra's algorithm, backwards from the target. Paths hold indexes, which also break ties.
    frontier: list[tuple[int, tuple[int, ...], str | None]] = [(0, (), target)]
    settled = set()
    while frontier:
        spent, path, version = heapq.heappop(frontier)
        if version is None or version in held:
            return [steps[index] for index in path]
        if version not in settled:
            settled.add(version)
            for index, step in enumerate(steps):
                if step.target == version:
                    heapq.heappush(frontier, (spent + cost([step]), (index, *path), step.base))
    return None
