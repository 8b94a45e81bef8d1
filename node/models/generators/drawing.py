"""Draws for a terminal or as a picture. A level's terrain fills its cell, and a piece is a disc with its symbol."""

import click
from PIL import Image, ImageDraw, ImageFont

from peerloom.node.models.generators.legend import Legend
from peerloom.node.models.generators.results import Character, Level

Colour = tuple[int, int, int]

_TERRAIN = ((236, 231, 219), (62, 68, 84), (120, 170, 210), (130, 175, 110), (190, 150, 110), (205, 120, 90))
_PIECES = ((37, 99, 235), (190, 130, 0), (22, 140, 80), (214, 48, 49), (140, 70, 200), (0, 140, 150))
_WHITE = (255, 255, 255)
_PICTURE_PIXELS_MAX = 4096
_COLUMNS_MAX = 80


def colours_of(legend: Legend) -> dict[str, Colour]:
    pieces = legend.pieces
    terrain = [tile for tile in legend.tiles if tile not in pieces]
    return {
        tile: palette[number % len(palette)]
        for tiles, palette in ((terrain, _TERRAIN), (pieces, _PIECES))
        for number, tile in enumerate(tiles)
    }


def as_text(level: Level | Character) -> str:
    """Two columns to a cell, which makes it about square."""
    if isinstance(level, Character):
        return "\n".join([*_sprite_lines(level), str(level)])
    cells = {
        tile: click.style(f"{tile} ", bg=colour, fg=_WHITE if tile in level.legend.pieces else (150, 150, 150))
        for tile, colour in colours_of(level.legend).items()
    }
    return "\n".join("".join(cells[tile] for tile in row) for row in level.rows)


def _sprite_lines(character: Character) -> list[str]:
    """Two pixels to a character, one above the other. A large sprite shows only some of its pixels."""
    if (sprite := character.sprite) is None:
        return []
    step = -(-sprite.shape[1] // _COLUMNS_MAX)
    rows = [
        [tuple(rgb) if alpha > 127 else _TERRAIN[0] for *rgb, alpha in row] for row in sprite[::step, ::step].tolist()
    ]
    pairs = zip(rows[::2], rows[1::2], strict=False)
    return ["".join(click.style("▀", fg=up, bg=down) for up, down in zip(*pair, strict=True)) for pair in pairs]


def as_picture(level: Level, cell_pixels: int = 32) -> Image.Image:
    height, width = level.grid.shape
    size = min(cell_pixels, _PICTURE_PIXELS_MAX // max(height, width))
    colours, font = colours_of(level.legend), ImageFont.load_default(size * 0.6)
    picture = Image.new("RGB", (width * size, height * size), _TERRAIN[0])
    pen = ImageDraw.Draw(picture)
    for y, row in enumerate(level.rows):
        for x, tile in enumerate(row):
            box = (x * size, y * size, (x + 1) * size - 1, (y + 1) * size - 1)
            if tile in level.legend.pieces:
                pen.ellipse(box, colours[tile])
                pen.text(((x + 0.5) * size, (y + 0.5) * size), tile, _WHITE, font, "mm")
            else:
                pen.rectangle(box, colours[tile])
    return picture
