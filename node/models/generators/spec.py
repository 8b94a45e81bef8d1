"""The `[models.NAME.generator]` table of a project file."""

from typing import Annotated, Literal

from msgspec import Meta, field

from peerloom.datavault.schema import Field, Stream
from peerloom.datavault.settings import suggest
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.wire import Label, Message
from peerloom.node.models.generators.slots import HOLE, SLOTS_MAX, VALUES_MAX

ENCODER = "Xenova/all-MiniLM-L6-v2"  # Its makers' weights, as ONNX.
TILES_MAX = 32
CELLS_MAX = 4096
CONTEXT_MAX = 16

Symbol = Annotated[str, Meta(min_length=1, max_length=1)]
Tiles = Annotated[tuple[Symbol, ...], Meta(max_length=TILES_MAX)]
Synonyms = Annotated[dict[Label, Label], Meta(max_length=512)]
Location = Annotated[str, Meta(max_length=1024)]
Weight = Annotated[float, Meta(ge=-100, le=100)]


class GeneratorSpec(Message):
    judge: Annotated[str, Meta(pattern=r"^[\w.]+:\w+$", max_length=256)]  # "module:name", beside the project file.
    tiles: Tiles = ()  # A symbol for each class of the grid. The first is the bare ground.
    pieces: tuple[Symbol, ...] = ()  # The tiles that stand on the ground, a few to a level.
    symmetry: Literal["none", "mirror", "all"] = "none"  # The turns that change neither verdict nor description.
    prompt: Label | None = None  # The text field with the prompt that a played level answered.
    feedback: dict[Label, Weight] = field(default_factory=dict)  # Outcome fields, and how much each counts.
    synonyms: Synonyms = field(default_factory=dict)
    width: Annotated[int, Meta(ge=8, le=256)] = 32
    steps: Annotated[int, Meta(ge=10, le=10**8)] = 4000  # Of training, for a wholly new set of examples.
    practice: bool = True  # Whether to run the reward loop.
    examples_max: Annotated[int, Meta(ge=1, le=10**6)] = 20_000
    release_every_steps: Annotated[int, Meta(ge=1)] = 1000
    encoder: Location = ENCODER  # A sentence encoder on Hugging Face or in a folder, or "" for none.
    parts: Location = ""  # For characters: a folder with SLOT/PART.png, beside the project file.
    choices: dict[Label, tuple[Label, ...]] = field(default_factory=dict)  # By slot, parts that have no picture.

    def __post_init__(self) -> None:
        if len(set(self.tiles)) < len(self.tiles) or HOLE in self.tiles or not "".join(self.tiles).isprintable():
            raise ValueError(f"tiles must be different printable symbols, and {HOLE!r} is reserved")
        if len(set(self.pieces)) < len(self.pieces) or not set(self.pieces) <= set(self.tiles[1:]):
            raise ValueError("pieces must be different tiles, and not the first, which is the ground")

    def check_slots(self, slots: list[Field]) -> None:
        if self.tiles or self.symmetry != "none":
            raise UsageError("generator.tiles and generator.symmetry are for levels, and a character has slots")
        if not 0 < len(set(slots)) == len(slots) <= SLOTS_MAX:
            raise UsageError(f"target must list 1 to {SLOTS_MAX} different fields, which are the character's slots")
        for slot in slots:
            span = 0 if slot.min is None or slot.max is None else slot.max - slot.min
            is_number = "int" in slot.dtype and 0 < span < VALUES_MAX
            if slot.shape or slot.max_items or not (is_number or slot.dtype == "text"):
                raise UsageError(
                    f"the slot {slot.name!r} must be text that names a part, or one whole number with a min and a max, "
                    f"less than {VALUES_MAX} apart"
                )
        texts = [slot.name for slot in slots if slot.dtype == "text"]
        if unknown := [name for name in self.choices if name not in texts]:
            raise UsageError(
                f"generator.choices names {unknown[0]!r}, which is no slot of text; {suggest(unknown[0], texts)}"
            )

    def check_grid(self, targets: list[Field]) -> None:
        if self.parts or self.choices:
            raise UsageError('generator.parts and generator.choices are for task = "characters"')
        if len(self.tiles) < 2:
            raise UsageError("generator.tiles must have a symbol for each class of the grid, and at least two")
        grid = targets[0] if len(targets) == 1 else None
        if grid is None or len(grid.shape) != 2 or grid.classes != len(self.tiles):
            raise UsageError(
                f"the target must be one field with shape = [ROWS, COLUMNS] and classes = {len(self.tiles)}, "
                "one for each of generator.tiles"
            )
        if grid.shape[0] * grid.shape[1] > CELLS_MAX:
            raise UsageError(f"a generator takes at most {CELLS_MAX} cells")

    def check_inputs(self, stream: Stream, context: list[Field]) -> None:
        if len(context) > CONTEXT_MAX:
            raise UsageError(f"a generator takes at most {CONTEXT_MAX} inputs")
        for each in context:
            if each.shape or each.min is None or each.max is None or each.min >= each.max:
                raise UsageError(f"the input {each.name!r} must be one number, declared with a min and a max")
        if self.prompt is not None and ((prompt := stream.field(self.prompt)).dtype != "text" or prompt.shape):
            raise UsageError(f"generator.prompt names {self.prompt!r}, which is not a text field")
