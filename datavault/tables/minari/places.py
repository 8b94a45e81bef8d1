"""Which array of a Minari episode is which field."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from peerloom.datavault.schema import Field, Stream
from peerloom.datavault.schema.values import integer_range
from peerloom.datavault.tables.rows import plain_name, standard_name
from peerloom.netflow.base.errors import UsageError

Place = tuple[str, ...]

NOTE = "peerloom"  # The key of our own additions, in a dataset's metadata and in an episode's.
NOTE_FORMAT = 1

_ROOT_NAMES = {
    "observations": ("observation", "observations", "obs", "state"),
    "actions": ("action", "actions", "act"),
    "rewards": ("reward", "rewards"),
    "terminations": ("terminated", "terminations", "termination", "done"),
    "truncations": ("truncated", "truncations", "truncation"),
    "infos": ("info", "infos"),
}


def _family(root: str, names: Sequence[str]) -> dict[str, Place]:
    """One field is the space itself. Dotted names with one stem nest, and other names are the keys of a Dict."""
    if len(names) == 1 and "." not in names[0] and (root == "actions" or names[0] in _ROOT_NAMES[root]):
        return {names[0]: (root,)}
    paths = {name: tuple(name.split(".")) for name in names}
    inner = {path[:length] for path in paths.values() for length in range(1, len(path))}
    nests = all(path not in inner and all(path) and len(path) > 1 for path in paths.values())
    if nests and len({path[0] for path in paths.values()}) == 1:
        return {name: (root, *path[1:]) for name, path in paths.items()}
    return {name: (root, name) for name in names}


def export_places(stream: Stream, actions: Sequence[str]) -> dict[str, Place]:
    """Where a stream names its observation, its other fields are infos. Otherwise they are the observation."""

    def named(root: str, names: Sequence[str]) -> list[str]:
        return [name for name in names if name.split(".")[0] in _ROOT_NAMES[root][:3]]

    spaced = [field.name for field in stream.fields if not (field.is_text and field.shape)]
    chosen = [stream.field(name).name for name in actions if name in spaced] or named("actions", spaced)
    places = _family("actions", chosen)
    for field in sorted(stream.fields, key=lambda field: field.name != "reward"):
        if standard_name(field.name) == "reward" and field.name not in places and not (field.shape or field.is_text):
            places[field.name] = ("rewards",)
            break
    rest = [name for name in spaced if name not in places]
    places |= _family("observations", named("observations", rest) or rest)
    return {field.name: places.get(field.name, ("infos", field.name)) for field in stream.fields}


def is_tuple(keys: Collection[str]) -> bool:
    return set(keys) == {str(number) for number in range(len(keys))}


class Seen(NamedTuple):
    """What the samples held, by field. A space must contain it."""

    letters: Mapping[str, set[str]]
    extremes: Mapping[str, tuple[int, int]]


def discrete_range(field: Field) -> tuple[int, int] | None:
    """The first and last value of a field that is declared as the Gymnasium wrapper declares a discrete space."""
    if field.classes:
        return 0, field.classes - 1
    if "int" in field.dtype and isinstance(field.min, int) and isinstance(field.max, int) and field.min:
        return field.min, field.max
    return None


def space_of(leaves: Mapping[Place, Field], seen: Seen) -> dict[str, Any]:
    """The Gymnasium space of the fields at these places, as Minari serializes it. With none, it has one value."""
    if () in leaves:
        return _leaf_space(leaves[()], seen)
    if not leaves:
        return {"type": "Discrete", "dtype": "int64", "start": 0, "n": 1}
    parts = {
        key: space_of({place[1:]: field for place, field in leaves.items() if place[0] == key}, seen)
        for key in dict.fromkeys(place[0] for place in leaves)
    }
    if is_tuple(parts):
        return {"type": "Tuple", "subspaces": [parts[str(number)] for number in range(len(parts))]}
    return {"type": "Dict", "subspaces": parts}


def _leaf_space(field: Field, seen: Seen) -> dict[str, Any]:
    if field.is_text:
        charset = "".join(sorted(seen.letters[field.name])) or " "
        return {"type": "Text", "max_length": field.storage.itemsize, "min_length": 0, "charset": charset}
    # A declared range may have been narrowed since older samples were accepted. So it is widened, or left out.
    if declared := discrete_range(field):
        ends = (*declared, *seen.extremes.get(field.name, ()))
        start, count = min(ends), max(ends) - min(ends) + 1
        if not field.shape:
            return {"type": "Discrete", "dtype": "int64", "start": start, "n": count}
        if (field.dtype, field.classes) == ("int8", 2):
            return {"type": "MultiBinary", "n": field.shape[0] if len(field.shape) == 1 else list(field.shape)}
        starts, counts = (np.full(field.shape, each).tolist() for each in (start, count))
        return {"type": "MultiDiscrete", "dtype": "int64", "nvec": counts, "start": starts}
    bounds = (-np.inf, np.inf) if field.storage.kind == "f" else integer_range(field)
    low, high = (np.full(field.shape, bound, field.storage).tolist() for bound in bounds)
    return {"type": "Box", "dtype": field.storage.name, "shape": list(field.shape), "low": low, "high": high}


def _spellings(place: Place) -> list[str]:
    """The names that a field may have, the most exact first."""
    stems, path = _ROOT_NAMES.get(place[0], place[:1]), place[1:]
    names = ["_".join((stem, *path)) for stem in stems] + (["_".join(path), path[-1]] if path else [])
    return [plain_name(name) for name in names]


def import_places(stream: Stream, found: Collection[Place], noted: Mapping[str, Sequence[str]]) -> dict[str, Place]:
    """Match fields to arrays by name, or as our own export noted. A lone observation also fits a lone field."""
    places = {field.name: place for field in stream.fields if (place := tuple(noted.get(field.name, ()))) in found}
    spelled = {place: _spellings(place) for place in found}
    for field in stream.fields:
        name = plain_name(field.name)
        ranked = sorted(
            (place[0] == "infos", spellings.index(name), place)
            for place, spellings in spelled.items()
            if field.name not in places and name in spellings
        )
        if len(ranked) > 1 and ranked[0][:2] == ranked[1][:2]:
            choices = " or ".join(repr(dotted(place)) for *_, place in ranked[:2])
            raise UsageError(
                f"field {field.name!r} could be the dataset's {choices}; give the field one of those names"
            )
        if ranked:
            places[field.name] = ranked[0][2]
    missing = [field.name for field in stream.fields if field.name not in places and field.default is None]
    spare = [place for place in (("observations",), ("actions",)) if place in found and place not in places.values()]
    if len(missing) == len(spare) == 1:
        return places | {missing[0]: spare[0]}
    if missing:
        names = ", ".join(dotted(place) for place in list(found)[:40])
        raise UsageError(f"the dataset has nothing for field {missing[0]!r}; it has {names}")
    return places


def dotted(place: Place) -> str:
    """The usual name of the field at a place."""
    return ".".join((_ROOT_NAMES.get(place[0], place)[0], *place[1:]))
