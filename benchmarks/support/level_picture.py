"""Draws the manual's picture from the benchmark's dungeon generator: python -m benchmarks.support.level_picture FILE"""

import sys

from PIL import Image, ImageDraw, ImageFont

from benchmarks.levels import trained_on
from peerloom.node.models.generators.drawing import as_picture

PROMPTS = (
    "no enemies, few walls,\nshort path",
    "a maze with\na long path",
    "lots of monsters,\nsome walls",
    "few enemies, many walls,\nshort path",
)
EDIT = "add enemies"
SEEDS = 5
CELL, GAP, LABEL = 18, 14, 230


def main(path: str) -> None:
    sampler = trained_on("dungeon").sampler
    rows = [[sampler.level(prompt, seed, None, {}) for seed in range(SEEDS)] for prompt in PROMPTS]
    rows.insert(1, [sampler.level(EDIT, level.seed, level, {}) for level in rows[0]])
    pitch = len(rows[0][0].rows) * CELL + GAP
    picture = Image.new("RGB", (LABEL + SEEDS * pitch, GAP + len(rows) * pitch), "white")
    for y, levels in enumerate(rows):
        label = f'"{levels[0].prompt}"' + "\nkeeping the row above" * (levels[0].prompt == EDIT)
        ImageDraw.Draw(picture).text((GAP, (y + 0.55) * pitch), label, "black", ImageFont.load_default(17), "lm")
        for x, level in enumerate(levels):
            picture.paste(as_picture(level, CELL), (LABEL + x * pitch, GAP + y * pitch))
    picture.save(path, optimize=True)


if __name__ == "__main__":
    main(sys.argv[1])
