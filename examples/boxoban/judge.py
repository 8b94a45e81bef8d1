"""Sokoban's rules. A level is playable if it has one player and four boxes, and the solver finds a solution.

A set of cells is one integer, a bit to a cell, so that a whole region moves with one shift.
"""

import heapq
from itertools import count

BOXES = 4
POSITIONS_MAX = 2000  # The solver gives up after this many, and the level counts as unplayable.
FAR = 1000


def judge(rows: list[str]) -> tuple[bool, list[str]]:
    walls = "".join(rows).count("#") / (len(rows) * len(rows[0]))
    return solve(rows) is not None, [
        "open rooms" if walls < 0.65 else "average rooms" if walls < 0.71 else "tight rooms"
    ]


def solve(rows: list[str], positions_max: int = POSITIONS_MAX, *, shortest: bool = False) -> int | None:
    """The number of pushes in a solution, or None. With `shortest`, the least number."""
    stride = len(rows[0]) + 1
    text = "#" * stride + "#".join(rows)
    floor, boxes, goals, player = (
        sum(1 << cell for cell, tile in enumerate(text) if tile in tiles) for tiles in (" $.@", "$", ".", "@")
    )
    if (boxes.bit_count(), goals.bit_count(), player.bit_count()) != (BOXES, BOXES, 1):
        return None
    to_goal = [_pushes_to(goal, floor, stride) for goal in _cells(goals)]
    nearest = {cell: min(each.get(cell, FAR) for each in to_goal) for each in to_goal for cell in each}
    alive = sum(nearest)
    if boxes & ~alive:
        return None

    estimates: dict[int, int] = {}

    def estimate(boxes: int) -> int:
        """Never too high: each box needs a goal, and each goal a box."""
        if boxes not in estimates:
            cells = _cells(boxes)
            filling = sum([min([each.get(cell, FAR) for cell in cells]) for each in to_goal])
            stuck = _stuck(boxes, floor, alive, stride) & ~goals
            estimates[boxes] = FAR if stuck else max(sum([nearest[cell] for cell in cells]), filling)
        return estimates[boxes]

    seen: dict[int, int] = {}  # For each placing of the boxes, the cells from which it has been tried.
    queue, order, tried = [(0, 0, 0, boxes, player)], count(), 0
    while queue and tried < positions_max:
        _, _, pushes, boxes, region = heapq.heappop(queue)
        if boxes == goals:
            return pushes
        if seen.get(boxes, 0) & region:
            continue
        tried += 1
        free = floor & ~boxes
        while (wider := (region | region << 1 | region >> 1 | region << stride | region >> stride) & free) != region:
            region = wider
        seen[boxes] = seen.get(boxes, 0) | region
        room = free & alive
        for step in (1, stride):
            moves = [(box, box << step) for box in _cells(region << step & boxes & room >> step)]
            moves += [(box, box >> step) for box in _cells(region >> step & boxes & room << step)]
            for box, target in moves:
                after = boxes ^ box | target
                if not seen.get(after, 0) & box and (left := estimate(after)) < FAR:
                    heapq.heappush(queue, (left + pushes * shortest, -next(order), pushes + 1, after, box))
    return None


def _cells(cells: int) -> list[int]:
    found = []
    while cells:
        found.append(cells & -cells)
        cells &= cells - 1
    return found


def _pushes_to(goal: int, floor: int, stride: int) -> dict[int, int]:
    """How many pushes take a lone box from each cell to `goal`."""
    pushes, reached, edge, distance = {}, goal, goal, 0
    while edge:
        pushes.update(dict.fromkeys(_cells(edge), distance))
        pulled = 0
        for step in (1, stride):
            pulled |= edge << step & floor >> step | edge >> step & floor << step
        edge = pulled & floor & ~reached
        reached |= edge
        distance += 1
    return pushes


def _stuck(boxes: int, floor: int, alive: int, stride: int) -> int:
    """The boxes that can never move again, or only to where no goal can be reached."""
    while True:
        free, movable = floor & ~boxes, 0
        for step in (1, stride):
            movable |= free << step & free >> step & (alive << step | alive >> step)
        if not boxes & movable:
            return boxes
        boxes &= ~movable
