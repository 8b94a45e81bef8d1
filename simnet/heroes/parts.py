"""Draws the heroes' parts, 32 pixels square, from rectangles and triangles."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw

SIDE = 32
COLOURS = {
    "red": "#c8372d", "blue": "#2f62c9", "green": "#2f8a45", "white": "#ecece6", "black": "#2b2b33", "brown": "#7b4d28",
    "blond": "#ecc850", "steel": "#a4adb8", "gold": "#e0ac22", "wood": "#a9763f", "shade": "#606975",
    "human": "#e2ac84", "elf": "#f4d9b8", "dwarf": "#d9946c", "orc": "#79a855", "centaur": "#c98f62",
}  # fmt: skip

# A shape is a colour with the corners of a rectangle, or with the points of a polygon.
Shape = tuple[str, Sequence[int]]


def _body(race: str, sex: str) -> list[Shape]:
    width = 1 if race in ("dwarf", "orc") else 0
    legs: list[Shape] = [(race, (12, 21, 14, 30)), (race, (17, 21, 19, 30)), ("brown", (12, 19, 19, 22))]
    if race == "centaur":
        legs = [("brown", (11, 20, 27, 25)), *(("brown", (x, 25, x + 1, 30)) for x in (11, 15, 22, 26))]
    ears: list[Shape] = [(race, (9, 5, 12, 8, 12, 10)), (race, (22, 5, 19, 8, 19, 10))]
    features: dict[str, list[Shape]] = {
        "elf": ears,
        "orc": [("white", (13, 10, 13, 11)), ("white", (18, 10, 18, 11))],
        "dwarf": [("wood", (12, 10, 19, 10, 16, 15, 15, 15))] * (sex == "man"),
    }
    return [
        *legs,
        (race, (12 - width, 13, 19 + width, 18)),
        *((race, (x, 13, x + 1, 20)) for x in (9, 21)),
        (race, (9, 13, 22, 14)),
        (race, (12, 5, 19, 12)),
        *(("black", (x, 8, x, 8)) for x in (14, 17)),
        *([("red", (15, 11, 16, 11)), ("brown", (12, 15, 19, 16))] if sex == "woman" else []),
        *features.get(race, []),
    ]


def _coat(colour: str, trim: str) -> list[Shape]:
    return [(colour, (11, 13, 20, 22)), (colour, (9, 13, 22, 16)), (trim, (11, 20, 20, 20))]


def _held(*head: Shape, top: int = 6) -> list[Shape]:
    return [("wood", (7, top, 8, 27)), *head]


PARTS: dict[str, dict[str, list[Shape]]] = {
    "cloak": {each: [(each, (10, 12, 21, 12, 25, 28, 6, 28))] for each in ("red", "blue", "green", "black")},
    "body": {
        f"{race}_{sex}": _body(race, sex)
        for race in ("human", "elf", "dwarf", "orc", "centaur")
        for sex in ("man", "woman")
    },
    "boots": {each: [(each, (11, 27, 14, 30)), (each, (17, 27, 20, 30))] for each in ("brown", "black", "steel")},
    "armour": {
        **{
            f"robe_{each}": [(each, (12, 18, 19, 18, 21, 27, 10, 27)), *_coat(each, "gold")]
            for each in ("red", "blue", "green", "white", "black")
        },
        **{f"leather_{each}": _coat(each, "wood") for each in ("brown", "green", "black")},
        "chain_mail": [*_coat("steel", "brown"), *(("shade", (11, y, 20, y)) for y in (14, 16, 18, 22))],
        **{
            f"plate_{each}": [*_coat(each, "shade"), (each, (8, 12, 23, 14)), ("white", (13, 15, 14, 17))]
            for each in ("steel", "gold", "black")
        },
    },
    "hair": {
        each: [(each, (12, 4, 19, 6)), (each, (11, 5, 11, 7)), (each, (20, 5, 20, 7))]
        for each in ("black", "blond", "red", "white", "brown")
    },
    "hat": {
        **{f"wizard_{each}": [(each, (16, 0, 20, 5, 11, 5)), (each, (9, 5, 22, 6))] for each in ("red", "blue")},
        **{
            f"hood_{each}": [(each, (12, 3, 19, 6)), (each, (11, 4, 12, 12)), (each, (19, 4, 20, 12))]
            for each in ("green", "black")
        },
        **{f"helmet_{each}": [(each, (11, 3, 20, 6)), (each, (15, 2, 16, 9))] for each in ("steel", "gold")},
        "crown": [("gold", (12, 4, 19, 5)), *(("gold", (x, 2, x + 1, 4)) for x in (12, 15, 18))],
    },
    "weapon": {
        "sword": [("steel", (7, 6, 8, 18)), ("gold", (5, 18, 10, 18)), ("brown", (7, 19, 8, 22))],
        "dagger": [("steel", (7, 14, 8, 18)), ("shade", (6, 18, 9, 18)), ("brown", (7, 19, 8, 21))],
        "axe": _held(("steel", (2, 7, 7, 10, 7, 12, 2, 15)), top=9),
        "hammer": _held(("shade", (3, 6, 10, 11))),
        "spear": _held(("steel", (7, 0, 8, 0, 10, 6, 5, 6))),
        "staff": _held(("blue", (6, 3, 9, 6)), ("white", (7, 4, 7, 4))),
        "bow": [("wood", (8, 8, 3, 14, 3, 22, 8, 28, 4, 22, 4, 14)), ("shade", (8, 8, 8, 28))],
    },
    "shield": {
        **{
            f"round_{each}": [(each, (21, 16, 26, 23)), (each, (20, 17, 27, 22)), ("shade", (23, 19, 24, 20))]
            for each in ("wood", "red")
        },
        **{
            f"kite_{each}": [(each, (20, 15, 27, 15, 27, 21, 24, 26, 23, 26, 20, 21)), ("gold", (23, 16, 24, 23))]
            for each in ("blue", "steel")
        },
    },
}


def draw_parts(folder: Path) -> None:
    """Write FOLDER/SLOT/NAME.png for every part."""
    for slot, parts in PARTS.items():
        (folder / slot).mkdir(parents=True, exist_ok=True)
        for name, shapes in parts.items():
            pen = ImageDraw.Draw(picture := Image.new("RGBA", (SIDE, SIDE)))
            for colour, points in shapes:
                (pen.rectangle if len(points) == 4 else pen.polygon)(points, COLOURS[colour])
            picture.save(folder / slot / f"{name}.png")
