"""A target whose classes are the places of a list. Its logits are a query's products with a key for each class.

A place's key is the item that is there, so the choice follows the item wherever it stands, and an empty place cannot be
chosen. Classes past the list's room, such as "wait", have learned keys.

Without `points_at`, a target may only happen to have as many classes as a list has places, like four directions beside
up to four ghosts. The samples then decide. Until they have, a place's key is the sum of its item's and a learned one.
"""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from peerloom.datavault.schema import Field
from peerloom.node.releases.model_fields import pointed_lists
from peerloom.trainer.data.examples import Examples
from peerloom.trainer.data.list_fields import list_groups

Tensors = Mapping[str, Tensor]

EVENTS_MIN = 20
OVERSHOOT_MAX = 0.03  # Choices of the first empty place, for each of the last item. False samples make a few.


class Pointer(nn.Module):
    """`lists` are the padded lists that the target may point at. With `is_certain`, there is one and it does."""

    points: Tensor  # For each list, whether the target is known to point at it.
    unrelated: Tensor  # And whether it is known not to.
    tallies: Tensor  # For each list, the five sums of `observe`.

    def __init__(self, target: Field, lists: Sequence[Field], width: int, *, is_certain: bool) -> None:
        super().__init__()
        self.target, self.lists, self._is_certain = target, list(lists), is_certain
        self.keys = nn.Parameter(torch.randn(target.classes or 0, width))
        self.register_buffer("points", torch.full((len(lists),), is_certain))
        self.register_buffer("unrelated", torch.zeros(len(lists), dtype=torch.bool))
        self.register_buffer("tallies", torch.zeros(len(lists), 5))

    def forward(self, items: Tensors, counts: Tensors) -> tuple[Tensor, Tensor]:
        """The keys as (rows, classes, width), and which classes can be chosen. Both arguments are by list."""
        classes = torch.arange(len(self.keys), device=self.keys.device).int()
        is_known = self.points.float().sum() > 0
        is_used = self.points | ~(is_known | self.unrelated)
        is_learned, keys, possible = torch.ones_like(classes, dtype=torch.bool), [], []
        for number, field in enumerate(self.lists):
            is_place = self.points[number] & (classes < field.shape[0])
            is_learned = is_learned & ~is_place
            possible.append(~is_place | (classes < counts[field.name][:, None]))
            room = nn.functional.pad(items[field.name], (0, 0, 0, len(classes) - field.shape[0]))
            keys.append(room * is_used[number].float())
        return sum(keys, self.keys * is_learned[:, None].float()), functools.reduce(torch.logical_and, possible)

    def legal(self, possible: Tensor, mask: Tensor | None, recorded: Tensor | None) -> Tensor:
        """The target's mask: the game's, without the empty places unless it allows nothing else.

        In training the `recorded` choice is always possible, so that a false sample's loss is finite.
        """
        alike = (-1, *[1] * len(self.target.shape), len(self.keys))  # The same for each element of the target.
        possible = possible.reshape(alike)
        if recorded is not None:
            possible = possible | nn.functional.one_hot(recorded.long(), len(self.keys)).bool()
        if mask is None:
            return possible
        mask = (mask if mask.dim() == len(alike) else mask.reshape(alike)).bool()
        return mask & (possible | ((mask & possible).float().sum(-1, keepdim=True) == 0))

    @torch.no_grad()
    def observe(self, chosen: Tensor, counts: Tensors) -> None:
        """A pointer picks a list's last item about as often as any other, and the place after it never.

        A target that has nothing to do with the list picks empty places as often as another sample's target would.
        """
        chosen = chosen.long().reshape(len(chosen), -1)
        for number, field in enumerate([] if self._is_certain else self.lists):
            room, count, others = field.shape[0], counts[field.name][:, None], chosen.roll(1, 0)
            telling = (count > 0) & (count < room) & (chosen < room)
            events = [chosen == count - 1, 1 / count.clamp(min=1), chosen == count, chosen > count]
            events.append((others > count) & (others < room))
            self.tallies[number] += torch.stack([(each * telling).sum().float() for each in events])
            last, by_chance, next_place, beyond, beyond_by_chance = self.tallies[number].tolist()
            if max(last, beyond) >= EVENTS_MIN:
                self.points[number] = by_chance / 2 < last < 2 * by_chance and next_place <= OVERSHOOT_MAX * last
                self.unrelated[number] = beyond >= max(EVENTS_MIN, beyond_by_chance / 2)


def pointers_of(examples: Examples, width: int) -> list[Pointer]:
    """Lists that are columns of one table are encoded together, and the first stands for them."""
    tables = {field.name: group[0] for group in list_groups(examples.inputs).values() for field in group}
    pointed, is_certain = pointed_lists(examples.spec, examples.stream), examples.spec.points_at is not None
    return [
        Pointer(target, list(dict.fromkeys(tables[each.name] for each in lists)), width, is_certain=is_certain)
        for target in examples.targets
        if (lists := pointed.get(target.name))
    ]
