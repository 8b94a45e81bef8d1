"""Draws the manual's picture from the built-in heroes: python -m benchmarks.support.character_picture FILE"""

import itertools
import sys
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from benchmarks.level_parts.characters import HERO_EXAMPLES, trained
from peerloom.simnet.heroes.examples import example_heroes, write_project

PROMPTS = (
    "an elf in a red robe,\nwith a staff",
    "a mighty dwarf in golden\narmor, without a helmet",
    "a swift hooded thief",
    "a centaur with a blade\nand a shield",
)
EDIT = "give them a bow"
SEEDS = 6
SPRITE, GAP, LABEL = 96, 20, 250


def main(path: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_project(Path(folder), 0)
        sampler = trained(Path(folder), list(itertools.islice(example_heroes(), HERO_EXAMPLES)))[0]
    rows = [[sampler.level(prompt.replace("\n", " "), seed, None, {}) for seed in range(SEEDS)] for prompt in PROMPTS]
    rows.append([sampler.level(EDIT, hero.seed, hero, {}) for hero in rows[-1]])
    pitch = SPRITE + GAP
    pen = ImageDraw.Draw(picture := Image.new("RGBA", (LABEL + SEEDS * pitch, GAP + len(rows) * pitch), "#d9dde3"))
    for y, (prompt, heroes) in enumerate(zip((*PROMPTS, EDIT), rows, strict=True)):
        label = f'"{prompt}"' + "\nkeeping the row above" * (prompt == EDIT)
        pen.text((GAP, (y + 0.55) * pitch), label, "black", ImageFont.load_default(17), "lm")
        for x, hero in enumerate(heroes):
            left, top = LABEL + x * pitch, GAP // 2 + y * pitch
            sprite = Image.fromarray(hero.sprite).resize((SPRITE, SPRITE), Image.Resampling.NEAREST)
            picture.alpha_composite(sprite, (left, top))
            numbers = f"{hero['strength']} / {hero['speed']}"
            pen.text((left + SPRITE / 2, top + SPRITE), numbers, "black", ImageFont.load_default(13), "mt")
    picture.convert("RGB").save(path, optimize=True)


if __name__ == "__main__":
    main(sys.argv[1])
