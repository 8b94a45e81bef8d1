"""What the network is told of a grid, besides its tiles.

A few convolutions cannot follow a path, and most tile games turn on paths and regions. So the graph runs a flood fill
from each landmark, which is a rare kind of tile, and from one anchor cell. Which tiles are landmarks and which can be
walked on differs between games, and `survey.py` finds both.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from peerloom.node.models.generators.legend import PHRASES_MAX, Legend
from peerloom.node.models.generators.prompts import PROMPT_PHRASES_MAX
from peerloom.node.models.generators.sampling import HIDDEN

COUNTED = 12  # Up to this many of a tile are told apart exactly.
_LANDMARKS_MAX = 5
_REACH_MAX = 48  # Steps. What is farther looks out of reach.
_DENSE_CELLS_MAX = 200  # Up to here, one product with the adjacency matrix is the quickest step of a flood fill.


class Measures(NamedTuple):
    cells: Tensor  # By cell: its tile, those of its mirror images, and its distance from each source.
    counts: Tensor  # Of each tile, in unary.
    paths: Tensor  # Distances between sources, and what each cannot reach.
    regions: Tensor  # Amounts of each tile: in all, near each source, and nearer to one than to another.
    contrasts: Tensor  # How unequal each two sources are, in their regions and in their distances to a third.
    lengths: Tensor  # The distances between sources again, in unary, so that a rule's threshold is one weight.

    @property
    def whole(self) -> Tensor:
        return torch.cat(self[1:], 1)


class Features(nn.Module):
    passable: Tensor  # By state, which is a mask or a tile.
    landmarks: Tensor  # By state and landmark.
    anchors: Tensor  # By state, whether the anchor goes on such a cell. Otherwise it is the roomiest.
    usual: Tensor  # The mean of `Measures.whole`.
    amounts: Tensor  # By phrase number. Each of the judge's numbers has two columns: 1, and the standardized value.
    states: Tensor
    ramp: Tensor
    twins: Tensor
    pairs: Tensor
    order: Tensor
    adjacent: Tensor
    down: Tensor
    across: Tensor

    def __init__(self, legend: Legend) -> None:
        super().__init__()
        self._shape, cells = legend.shape, math.prod(legend.shape)
        self._reach = min(cells // 3 + 6, _REACH_MAX)
        states = torch.arange(HIDDEN, len(legend.tiles))
        landmarks = min(max(len(legend.tiles) - 2, len(legend.pieces), 1), _LANDMARKS_MAX)
        numbers = torch.arange(cells).reshape(legend.shape)
        down, across = (torch.ones(side, side).triu(-1).tril(1) for side in legend.shape)
        rows, columns = (torch.eye(side) for side in legend.shape)
        buffers = {
            "passable": torch.ones(len(states)),
            "landmarks": torch.zeros(len(states), landmarks),
            "anchors": torch.zeros(len(states)),
            "amounts": torch.zeros(PHRASES_MAX + 1, 2 * PROMPT_PHRASES_MAX),
            "states": states,
            "ramp": torch.arange(float(max(self._reach, COUNTED))),
            "twins": torch.stack([numbers, numbers.flip(0), numbers.flip(1), numbers.flip(0, 1)], 2).flatten(),
            "pairs": torch.ones(landmarks + 1, landmarks + 1).triu(1).flatten().nonzero()[:, 0],
            "order": numbers.flatten().float(),
        }
        if cells <= _DENSE_CELLS_MAX:
            buffers["adjacent"] = torch.kron(down, columns) + torch.kron(rows, across)
        else:
            buffers |= {"down": down, "across": across}
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)
        blank = self(torch.zeros(1, *legend.shape, dtype=torch.long))
        self.register_buffer("usual", torch.zeros(blank.whole.shape[1]))
        self.cell_width, self.counts_width = blank.cells.shape[2], blank.counts.shape[1]

    def forward(self, grid: Tensor) -> Measures:
        flat = grid.flatten(1)
        holds = (flat[..., None] == self.states).float()
        ground, marks = (holds @ self.passable)[:, None], (holds @ self.landmarks).transpose(1, 2)
        around = self._spread(ground) * ground  # Two for the cell, and one for each way out of it.
        room = self._spread(self._spread(around) * ground) * ground
        preference = (room + 256 * (holds @ self.anchors)[:, None]) * len(self.order) + self.order
        sources = torch.cat([marks, (preference == preference.amax(2, keepdim=True)).float()], 1)
        distances = self._distances(sources, ground)
        reached = (distances <= self._reach).float()
        finite = distances * reached

        targets = torch.cat([marks, ground], 1)[:, None]
        between = (
            (distances[:, :, None] + (self._reach + 1) * (1 - sources[:, None])).amin(3).clamp(max=self._reach + 1)
        )
        nearest, farthest = between.flatten(1)[:, self.pairs], (finite[:, :, None] * targets).amax(3)
        cut_off = ((1 - reached) @ targets[:, 0].transpose(1, 2)).flatten(1)
        paths = [nearest * (nearest <= self._reach) / 4, farthest.flatten(1) / 8, cut_off.clamp(max=1), cut_off.log1p()]
        lengths = (torch.cat([nearest, farthest[:, -1]], 1)[..., None] > self.ramp[: self._reach + 1]).float() / 2

        counts = holds.sum(1)
        nearer = (distances[:, :, None] < distances[:, None]).flatten(1, 2)
        zones = torch.cat([nearer, distances <= 2, distances <= 4], 1).float() @ holds[..., 2:]
        exits = (around.transpose(1, 2) == self.ramp[2:7]).float().sum(1)  # Dead ends, forks and, in sum, loops.
        regions = [counts * (3 / len(self.order) ** 0.5), exits / 3, zones.flatten(1).log1p() / 2]

        twins = (flat[:, self.twins, None] == self.states).float().reshape(-1, len(self.order), 4 * len(self.states))
        planes = torch.cat([reached, finite / 4, distances.clamp(max=4) / 2 - 2], 1).transpose(1, 2)
        exact = (counts[..., None] > self.ramp[:COUNTED]).float().flatten(1)
        return Measures(
            torch.cat([holds, twins, planes], 2),
            exact,
            torch.cat(paths, 1),
            torch.cat(regions, 1),
            self._contrasts(zones, between),
            lengths.flatten(1),
        )

    def _contrasts(self, zones: Tensor, between: Tensor) -> Tensor:
        """Rules of balance turn on the size of a difference between two inputs, which a network is slow to learn."""
        count = between.shape[1]
        first, second = self.pairs // count, self.pairs % count
        ours, theirs = zones[:, self.pairs], zones[:, second * count + first]
        walkable = self.passable[2:, None]
        imbalance = ((ours - theirs) @ walkable).abs() / ((ours + theirs) @ walkable).clamp(min=1)
        leads, gaps = (ours - theirs).abs(), (between[:, first] - between[:, second]).abs()
        graded = (12 * imbalance - self.ramp[:6]).clamp(0, 1)
        return torch.cat([graded, leads.clamp(max=2) / 2, gaps.clamp(max=1) / 2, (gaps - 1).clamp(0, 1)], 2).flatten(1)

    def _distances(self, sources: Tensor, ground: Tensor) -> Tensor:
        """Steps from each source to each cell. The last step may end on a cell that cannot be walked on."""
        reached, room, touched = sources, torch.maximum(ground, sources), [sources]
        for _ in range(self._reach):
            touched.append(self._spread(reached))
            reached = torch.minimum(touched[-1], room)
        steps = torch.unflatten(torch.cat(touched, 1).clamp(max=1), 1, (len(touched), -1))
        return len(touched) - steps.sum(1)

    def _spread(self, planes: Tensor) -> Tensor:
        """For each cell, its neighbours' values and twice its own."""
        if len(self.order) <= _DENSE_CELLS_MAX:
            return planes @ self.adjacent
        images = torch.unflatten(planes, 2, self._shape)
        return ((images.transpose(2, 3) @ self.down).transpose(2, 3) + images @ self.across).flatten(2)
