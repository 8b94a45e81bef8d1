"""What a generator's numbers mean. It travels inside each version, so the two cannot disagree."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Annotated, Any

import msgspec
import numpy as np

from peerloom.datavault.settings import suggest
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.wire import Label, Message, check_format, decode_json
from peerloom.node.models.generators.amounts import ABOUT, TOLERANCE, amount_phrase
from peerloom.node.models.generators.sampling import GROUND, HIDDEN, OPEN, Array
from peerloom.node.models.generators.slots import HOLE, SLOTS_MAX, Slot, record_of
from peerloom.node.models.generators.spec import Symbol, Synonyms, Tiles

LEGEND_FORMAT = 1
PHRASES_MAX = 255
_PAGE_BYTES = 1024  # A legend is padded to whole pages, so that a new phrase seldom changes the graph.

Side = Annotated[int, msgspec.Meta(ge=1, le=4096)]


class Trait(Message):
    """One number of the player's context, such as skill."""

    name: Label
    low: float
    high: float
    default: float

    def __post_init__(self) -> None:
        if not self.low < self.high:
            raise ValueError(f"the input {self.name!r} has no range")


class Legend(Message):
    shape: tuple[Side, Side]
    tiles: Tiles = ()
    pieces: tuple[Symbol, ...] = ()
    phrases: Annotated[tuple[Label, ...], msgspec.Meta(max_length=PHRASES_MAX)] = ()  # From number 1; "" is unused.
    synonyms: Synonyms = msgspec.field(default_factory=dict)
    traits: tuple[Trait, ...] = ()
    format: int = LEGEND_FORMAT  # Games of version 0.2.0 refuse any other, and skip the keys below.
    measures: Annotated[tuple[Label, ...], msgspec.Meta(max_length=PHRASES_MAX)] = ()  # Names of the judge's numbers.
    has_critic: bool = False  # Whether the graph gives what `search` needs. Those of version 0.2.0 do not.
    slots: Annotated[tuple[Slot, ...], msgspec.Meta(max_length=SLOTS_MAX)] = ()  # A character's, in place of tiles.

    def __post_init__(self) -> None:
        if self.shape != (1, len(self.slots)) if self.slots else len(self.tiles) < 2:
            raise ValueError("it needs two tiles or more, or else a slot for each cell")

    def encode(self) -> bytes:
        data = msgspec.json.encode(self)
        return data + b" " * (-len(data) % _PAGE_BYTES)

    @classmethod
    def parse(cls, data: bytes) -> "Legend":
        legend = decode_json("the generator's legend", data, cls)
        check_format("the generator's legend", legend.format, LEGEND_FORMAT)
        return legend

    @property
    def known_phrases(self) -> tuple[str, ...]:
        return tuple(sorted(filter(None, self.phrases)))

    @property
    def wishes(self) -> list[str]:
        """What a prompt can ask for, in short: the phrases, each number's range, and the slots."""
        amounts = self.amounts
        ranges = {name: [value for of, value in amounts.values() if of == name] for name, _ in amounts.values()}
        ranges |= {slot.name: [slot.low, slot.high] for slot in self.slots if not slot.options}
        return [
            *(phrase for phrase in self.known_phrases if phrase not in amounts),
            *(f"{name} {min(values):g} to {max(values):g}" for name, values in ranges.items()),
            *(f"{slot.name} (such as {slot.options[-1]})" for slot in self.slots if slot.options),
        ]

    @property
    def amounts(self) -> dict[str, tuple[str, float]]:
        """For each phrase that states one of the judge's numbers, its name and value."""
        found = {}
        for phrase in self.phrases:
            name, _, value = phrase.rpartition(ABOUT)
            if name in self.measures:
                with contextlib.suppress(ValueError):  # The judge's own phrase may be "path about right".
                    found[phrase] = name, float(value)
        return found

    def about(self, name: str, value: float) -> str | None:
        """The phrase that asks for this number. None if no example came near it."""
        if not math.isfinite(value):
            return None
        gaps = {phrase: abs(known - value) for phrase, (of, known) in self.amounts.items() if of == name}
        if (rounded := amount_phrase(name, value)) in gaps:
            return rounded
        return min((each for each in gaps if gaps[each] <= TOLERANCE * abs(value)), key=gaps.__getitem__, default=None)

    @property
    def piece_numbers(self) -> list[int]:
        return [number for number, tile in enumerate(self.tiles) if tile in self.pieces]

    @property
    def classes(self) -> int:
        """How many values a cell can have."""
        return max((len(slot.values) for slot in self.slots), default=len(self.tiles))

    def for_judge(self, grid: Array) -> Any:
        """A level's rows, or a character's record."""
        return record_of(self.slots, grid) if self.slots else self.rows(grid)

    def rows(self, grid: Array) -> list[str]:
        return ["".join([self.tiles[tile] for tile in row]) for row in grid.tolist()]

    def context(self, values: Mapping[str, Any]) -> Array:
        """Each trait from -1 to 1, after a constant, since a graph's input cannot be empty."""
        names, scaled = [trait.name for trait in self.traits], [0.0]
        if unknown := [name for name in values if name not in names]:
            raise UsageError(f"the generator has no input {unknown[0][:80]!r}; {suggest(unknown[0], names)}")
        for trait in self.traits:
            value: Any = values.get(trait.name, trait.default)
            if not (isinstance(value, Real) and trait.low <= value <= trait.high):  # type: ignore[operator]
                raise UsageError(
                    f"{trait.name} must be a number from {trait.low:g} to {trait.high:g}, not {value!r:.80}"
                )
            scaled.append(2 * (float(value) - trait.low) / (trait.high - trait.low) - 1)
        return np.array(scaled, np.float32)

    def start(self, keep: str | Sequence[str] | Array | None) -> Array:
        """The masked grid to generate from. A level with no holes is kept whole, and may gain pieces on its ground."""
        if keep is None:
            return np.full(self.shape, HIDDEN)
        if isinstance(keep, str):
            keep = keep.splitlines()
        is_drawn = isinstance(keep, Sequence) and all(isinstance(row, str) for row in keep)
        grid = self._read_rows(list(keep)) if is_drawn else self._read_numbers(keep)
        return np.where(grid < 0, HIDDEN, grid) if (grid < 0).any() else np.where(grid == GROUND, OPEN, grid)

    def _read_rows(self, rows: list[str]) -> Array:
        height, width = self.shape
        if " " not in self.tiles:
            rows = [row for row in ("".join(row.split()) for row in rows) if row]
        else:  # Editors drop trailing spaces, so an empty line is a row unless there are too many.
            rows = [row.rstrip().ljust(width) for row in rows if row or len(rows) == height]
        if len(rows) != height:
            raise UsageError(f"keep has {len(rows)} rows, and a level has {height}")
        numbers = {tile: number for number, tile in enumerate(self.tiles)} | {HOLE: -1}
        numbers = {tile.swapcase(): number for tile, number in numbers.items()} | numbers
        for place, row in enumerate(rows, 1):
            if len(row) != width:
                raise UsageError(f"row {place} of keep has {len(row)} cells, and a level has {width}")
            if strange := [symbol for symbol in row if symbol not in numbers]:
                known = "".join(self.tiles)
                raise UsageError(
                    f"row {place} of keep has {strange[0]!r}; use one of {known!r}, or {HOLE!r} for a hole"
                )
        return np.array([[numbers[symbol] for symbol in row] for row in rows])

    def _read_numbers(self, keep: Any) -> Array:
        try:
            grid = np.asarray(keep)
        except ValueError:
            grid = np.empty(0)
        if grid.shape != self.shape or grid.dtype.kind not in "iu" or grid.min() < -1 or grid.max() >= len(self.tiles):
            raise UsageError(
                f"keep must be a level, its rows as text, or {self.shape[0]}×{self.shape[1]} tile numbers "
                f"below {len(self.tiles)} with -1 for a hole"
            )
        return grid.astype(np.int64)
