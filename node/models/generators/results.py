"""What a generator makes: a level or a character, with an account of how its prompt was read."""

import base64
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from peerloom.netflow.base.errors import UsageError
from peerloom.node.models.generators.legend import Legend
from peerloom.node.models.generators.sampling import Array
from peerloom.node.models.generators.slots import Record
from peerloom.node.models.generators.sprites import SpriteSheet, as_png


@dataclass(frozen=True, eq=False, kw_only=True)
class Creation:
    prompt: str
    understood: tuple[str, ...]  # What was read from the prompt, in the game's words.
    unknown_words: tuple[str, ...]  # The words that had no effect.
    problems: tuple[str, ...]  # A sentence for each contradiction, and for each wish that the game cannot express.
    seed: int
    version: str
    legend: Legend = field(repr=False)

    def document(self) -> dict[str, Any]:
        names = ("prompt", "understood", "unknown_words", "problems", "seed", "version")
        return {name: getattr(self, name) for name in names}


@dataclass(frozen=True, eq=False)
class Level(Creation):
    grid: Array = field(repr=False)  # Tile numbers, as the stream takes them.
    rows: tuple[str, ...]

    def __str__(self) -> str:
        return "\n".join(self.rows)

    def __iter__(self) -> Iterator[str]:
        """With the next two, this lets a judge take a level for its rows."""
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: Any) -> Any:
        return self.rows[row]

    def document(self) -> dict[str, Any]:
        return {"grid": self.grid.tolist(), "rows": self.rows, **super().document()}


@dataclass(frozen=True, eq=False)
class Character(Creation, Mapping[str, Any]):
    """It reads as its record, so a judge can take it for one."""

    record: Record  # Each slot's part or number, as the stream takes them. An empty slot holds "".
    sheet: SpriteSheet | None = field(repr=False)

    def __str__(self) -> str:
        return "\n".join(f"{slot}: {value}" for slot, value in self.record.items() if value != "")

    def __iter__(self) -> Iterator[str]:
        return iter(self.record)

    def __len__(self) -> int:
        return len(self.record)

    def __getitem__(self, slot: str) -> Any:
        return self.record[slot]

    @cached_property
    def sprite(self) -> Array | None:
        """Height × width × RGBA, as uint8. None if the project has no pictures of parts."""
        return self.sheet.draw(self.record) if self.sheet else None

    def png(self) -> bytes:
        if self.sprite is None:
            raise UsageError("this generator draws no sprites, since its project names no folder of parts")
        return as_png(self.sprite)

    def document(self) -> dict[str, Any]:
        sprite = base64.b64encode(self.png()).decode() if self.sheet else None
        return {"record": self.record, "sprite": sprite, **super().document()}
