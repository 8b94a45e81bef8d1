"""A character's slots and their pictures, from the stream's fields and the project's folder of parts."""

import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from peerloom.datavault.schema import Field
from peerloom.netflow.base.errors import UsageError
from peerloom.node.models.generators.sampling import Array
from peerloom.node.models.generators.slots import VALUES_MAX, Slot
from peerloom.node.models.generators.spec import GeneratorSpec
from peerloom.node.models.generators.sprites import SIDE_MAX, SpriteSheet
from peerloom.node.models.generators.verdict import PHRASE_LENGTH_MAX

SHEET_BYTES_MAX = 16 * 2**20


def slots_of(fields: Sequence[Field], settings: GeneratorSpec, project_folder: Path) -> tuple[Slot, ...]:
    return tuple(
        _part_slot(field, settings, project_folder)
        if field.dtype == "text"
        else Slot(field.name, low=int(field.min or 0), high=int(field.max or 0))
        for field in fields
    )


def _part_slot(field: Field, settings: GeneratorSpec, project_folder: Path) -> Slot:
    names = {*_files(field.name, settings, project_folder), *settings.choices.get(field.name, ())} - {""}
    if not names:
        place = f"PNG files in {project_folder / settings.parts / field.name}, or " if settings.parts else ""
        raise UsageError(f"the slot {field.name!r} has no parts; it needs {place}a list in generator.choices")
    room = min(field.storage.itemsize, PHRASE_LENGTH_MAX)
    if long := sorted(name for name in names if len(name.encode()) > room):
        raise UsageError(f"the name of the part {long[0]!r} is longer than the {room} bytes that {field.name!r} holds")
    options = ("",) * (field.default == "") + tuple(sorted(names))
    if len(options) > VALUES_MAX:
        raise UsageError(f"the slot {field.name!r} has {len(options)} values, and the limit is {VALUES_MAX}")
    return Slot(field.name, options)


def _files(slot: str, settings: GeneratorSpec, project_folder: Path) -> dict[str, Path]:
    found = sorted((project_folder / settings.parts / slot).glob("[!.]*")) if settings.parts else []
    return {path.stem: path for path in found if path.suffix.lower() == ".png"}


def sprite_sheet(slots: Sequence[Slot], settings: GeneratorSpec, project_folder: Path) -> SpriteSheet | None:
    """The pictures must all have one size, since they are laid over each other as they are."""
    pictures: dict[str, dict[str, bytes]] = {}
    first: tuple[Path, tuple[int, int]] | None = None
    total_bytes = 0
    for slot in slots:
        for name, path in _files(slot.name, settings, project_folder).items() if slot.options else ():
            picture = _open(path)
            first = first or (path, picture.size)
            if picture.size != first[1]:
                raise UsageError(f"parts must have one size, and {path} is {picture.size} but {first[0]} is {first[1]}")
            pictures.setdefault(slot.name, {})[name] = data = zlib.compress(picture.tobytes(), 9)
            if (total_bytes := total_bytes + len(data)) > SHEET_BYTES_MAX:
                raise UsageError(f"the parts take more than {SHEET_BYTES_MAX} bytes, compressed, which is the limit")
    return SpriteSheet(first[1][1], first[1][0], pictures) if first else None


def _open(path: Path) -> Image.Image:
    try:
        with Image.open(path, formats=["PNG"]) as picture:
            if max(picture.size) > SIDE_MAX:
                raise UsageError(f"the part {path} is {picture.size}, and the limit is {SIDE_MAX} pixels a side")
            return picture.convert("RGBA")
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(f"the part {path} is not a readable PNG file: {error}") from error


def record_grids(slots: Sequence[Slot], columns: Mapping[str, Array]) -> Array:
    """A grid of one row for each sample, with -1 where its slot has no such part or number."""
    cells = []
    for slot in slots:
        numbers = {value.encode() if slot.options else value: number for number, value in enumerate(slot.values)}
        cells.append([numbers.get(value, -1) for value in columns[slot.name].tolist()])
    return np.array(cells, np.int64).T[:, None]
