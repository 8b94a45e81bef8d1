"""Turns a table that a person typed into typed settings, or says which key is wrong and what was probably meant."""

import difflib
import types
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, cast

import msgspec

from peerloom.netflow.base.errors import UsageError

T = TypeVar("T")

TOML_BYTES_MAX = 2**20
_LISTED_MAX = 24
_SYNONYMS = {  # Words of other tools, whose spelling is no guide.
    "str": "text", "string": "text", "float": "float32", "double": "float64", "int": "int32", "integer": "int32",
    "byte": "uint8", "date": "timestamp", "datetime": "timestamp", "time": "timestamp", "id": "identifier",
}  # fmt: skip


def suggest(word: object, valid: Iterable[str]) -> str:
    """The end of a message about an unknown `word`: the nearest valid one, or else the choices."""
    choices = {choice.casefold(): choice for choice in valid}
    typed = str(word).strip().casefold()[:200]
    typed = _SYNONYMS[typed] if typed not in choices and _SYNONYMS.get(typed) in choices else typed
    nearest = difflib.get_close_matches(typed, choices, n=1, cutoff=0.55)
    if nearest:
        return f"did you mean {choices[nearest[0]]!r}?"
    if not choices:
        return "there are none"
    return "choose from " + ", ".join(list(choices.values())[:_LISTED_MAX]) + ", ..." * (len(choices) > _LISTED_MAX)


def read_toml(path: Path) -> dict[str, Any]:
    import tomllib  # The game's process reads no TOML.

    try:
        if path.stat().st_size > TOML_BYTES_MAX:
            raise UsageError(f"{path} is larger than the limit of {TOML_BYTES_MAX:,} bytes")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text, which TOML requires: {error}") from error
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from error
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply") from None


def convert(table: object, kind: type[T], where: str) -> T:
    """`table` as a `kind`. `where` is its dotted place in the file, such as "models.partner"."""
    _check_parts(table, kind, where)
    try:
        return msgspec.convert(table, kind)
    except (msgspec.ValidationError, OverflowError) as error:
        problem = str(error).replace("`", "").replace("object", "table").replace(" | null", "")
        raise UsageError(_at(where, problem.replace("Expected", "expected"))) from None


def _at(where: str, problem: str) -> str:
    return f"{where}: {problem}" if where else problem


def _inside(where: str, key: str) -> str:
    return f"{where}.{key}" if where else key


def _alternatives(kind: Any) -> list[Any]:
    origin = typing.get_origin(kind)
    if origin is Annotated:
        return _alternatives(typing.get_args(kind)[0])
    if origin in (typing.Union, types.UnionType):
        return [plain for member in typing.get_args(kind) for plain in _alternatives(member)]
    return [kind]


def _check_parts(value: object, kind: Any, where: str) -> None:
    """Convert the parts first, because msgspec ignores unknown keys and leaves a table's keys out of its messages."""
    alternatives = _alternatives(kind)
    for plain in alternatives:
        origin, arguments = typing.get_origin(plain), typing.get_args(plain)
        if isinstance(value, dict) and isinstance(plain, type) and issubclass(plain, msgspec.Struct):
            _check_keys(value, plain, where)
        elif isinstance(value, dict) and origin is dict:
            for key, item in value.items():
                convert(item, arguments[1], _inside(where, key))
        elif isinstance(value, list) and (origin is list or (origin is tuple and arguments[-1] is ...)):
            for index, item in enumerate(value):
                convert(item, arguments[0], f"{where}[{index}]")
        elif isinstance(value, str) and origin is Literal and value not in arguments and str not in alternatives:
            raise UsageError(_at(where, f"{value[:80]!r} is not known; {suggest(value, map(str, arguments))}"))


def _check_keys(table: dict[str, object], kind: type[msgspec.Struct], where: str) -> None:
    fields = {field.encode_name: field for field in msgspec.structs.fields(kind)}
    for key, item in table.items():
        if key not in fields:
            raise UsageError(_at(where, f"unknown key {key[:80]!r}; {suggest(key, fields)}"))
        convert(item, cast(Any, fields[key].type), _inside(where, key))
    for key, field in fields.items():
        if field.required and key not in table:
            raise UsageError(_at(where, f"the key {key!r} is missing"))
