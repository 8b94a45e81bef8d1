"""Typed structs for a project's streams, in C and in C#.

They hand their members to the library by name, and the library checks those against network.json. So a struct that
is out of date gives an error that names the field, and never a wrong sample.
"""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence

from peerloom.datavault.schema import Field, Stream
from peerloom.datavault.schema.fields import COUNT_PREFIX

FIRST_LINE = "Written by `peerloom codegen`. Change the project file, and run it again."

# By dtype: the type in C, its peerloom_type, and the type in C#.
_TYPES = {
    "bool": ("bool", "BOOL", "bool"),
    "int8": ("int8_t", "INT8", "sbyte"),
    "int16": ("int16_t", "INT16", "short"),
    "int32": ("int32_t", "INT32", "int"),
    "int64": ("int64_t", "INT64", "long"),
    "uint8": ("uint8_t", "UINT8", "byte"),
    "uint16": ("uint16_t", "UINT16", "ushort"),
    "uint32": ("uint32_t", "UINT32", "uint"),
    "uint64": ("uint64_t", "UINT64", "ulong"),
    "float16": ("float", "FLOAT32", "float"),
    "float32": ("float", "FLOAT32", "float"),
    "float64": ("double", "FLOAT64", "double"),
    "text": ("const char *", "TEXT", "string"),
    "identifier": ("const char *", "TEXT", "string"),
    "timestamp": ("int64_t", "INT64", "long"),
}
# Keywords of C and C++, and lower-case macros of common headers.
_C_RESERVED = """
alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char char8_t char16_t char32_t class
co_await co_return co_yield compl complex concept const const_cast consteval constexpr constinit continue decltype
default delete do double dynamic_cast else enum errno explicit export extern false far float for friend goto if inline
int interface linux long mutable namespace near new noexcept not not_eq nullptr operator or or_eq private protected
public register reinterpret_cast requires restrict return short signed sizeof small static static_assert static_cast
stderr stdin stdout struct switch template this thread_local throw true try typedef typeid typename typeof union unix
unsigned using virtual void volatile wchar_t while xor xor_eq
"""
_CSHARP_RESERVED = "AddTo Equals Finalize GetHashCode GetType MemberwiseClone ReferenceEquals Stream ToString"


def _words(name: str) -> list[str]:
    """A name's parts in ASCII. An accent is dropped, and any other character is spelled by its number."""
    plain = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    return re.findall(r"[A-Za-z0-9]+", "".join(c if c.isascii() else f"u{ord(c):04x}" for c in plain))


def _snake_case(name: str) -> str:
    return "_".join(_words(name))


def _pascal_case(name: str) -> str:
    return "".join(word[0].upper() + word[1:] for word in _words(name))


def _identifiers(names: Iterable[str], spell: Callable[[str], str], reserved: str = "") -> list[str]:
    """One for each name. One that is taken gets underscores at its end."""
    taken, identifiers = set(reserved.split()), []
    for name in names:
        identifier = spell(name)
        while identifier in taken:
            identifier += "_"
        taken.add(identifier)
        identifiers.append(identifier)
    return identifiers


def _remark(field: Field) -> str:
    remarks = [
        f"0 to {field.classes - 1}" if field.classes else "",
        f"at most {field.storage.itemsize} bytes of UTF-8" if field.dtype == "text" else "",
        {"float16": "stored as float16", "identifier": "an identifier", "timestamp": "seconds since 1970"}.get(
            field.dtype, ""
        ),
    ]
    return ", ".join(filter(None, remarks))


def _c_text(text: str) -> str:
    return '"' + "".join(chr(byte) if byte < 128 else f"\\{byte:o}" for byte in text.encode()) + '"'


def _c_struct(name: str, fields: Sequence[Field]) -> Iterator[str]:
    """The struct, and a function that lists its members."""
    lists = [field.name for field in fields if field.max_items]
    names = [*(field.name for field in fields), *(f"{each}_count" for each in lists)]
    members = _identifiers(names, _snake_case, _C_RESERVED)
    counts, values = dict(zip(lists, members[len(fields) :], strict=True)), []
    yield "typedef struct {"
    for field, member in zip(fields, members, strict=False):
        declaration = f"{_TYPES[field.dtype][0]} {member}".replace("* ", "*") + "".join(
            f"[{n}]" for n in field.padded_shape
        )
        yield f"    {declaration};" + (f" /* {remark} */" if (remark := _remark(field)) else "")
        values.append((field.name, _TYPES[field.dtype][1], member, math.prod(field.padded_shape)))
        if field.max_items:
            yield f"    uint32_t {counts[field.name]}; /* How many items of {member} are in use. */"
            values.append((COUNT_PREFIX + field.name, "UINT32", counts[field.name], 1))
    yield f"}} {name};\n"
    yield f"static inline void {name}_values(const {name} *from, peerloom_value values[{len(values)}]) {{"
    yield "    const peerloom_value all[] = {"
    for value, kind, member, count in values:
        yield f"        {{{_c_text(value)}, PEERLOOM_{kind}, &from->{member}, {count}, sizeof *from}},"
    yield "    };\n    memcpy(values, all, sizeof all);\n}\n"


def _value_count(fields: Sequence[Field]) -> int:
    return sum(2 if field.max_items else 1 for field in fields)


def _c_function(name: str, parameters: str, *body: str) -> str:
    lines = [f"static inline peerloom_result {name}(peerloom_node *node, {parameters}) {{", *body]
    return "\n    ".join(lines) + "\n}\n"


def _c_stream(stream: Stream, name: str) -> Iterator[str]:
    episode, count = "peerloom_episode episode", _value_count(stream.fields)
    yield f"/* ---- {name} ---- */\n"
    yield from _c_struct(f"{name}_sample", stream.fields)
    yield _c_function(
        f"{name}_begin",
        "const char *player, int32_t bot, peerloom_episode *episode",
        f"return peerloom_begin(node, {_c_text(stream.name)}, player, bot, episode);",
    )
    yield _c_function(
        f"{name}_record_batch",
        f"{episode}, const {name}_sample *samples, size_t count",
        f"peerloom_value values[{count}];",
        "if (!samples) return peerloom_record_batch(node, episode, NULL, 1, count);",
        f"{name}_sample_values(samples, values);",
        f"return peerloom_record_batch(node, episode, values, {count}, count);",
    )
    yield _c_function(
        f"{name}_record",
        f"{episode}, const {name}_sample *sample",
        f"return {name}_record_batch(node, episode, sample, 1);",
    )
    if stream.outcome:
        yield from _c_struct(f"{name}_outcome", stream.outcome)
        yield _c_function(
            f"{name}_set_outcome",
            f"{episode}, const {name}_outcome *outcome",
            f"peerloom_value values[{_value_count(stream.outcome)}];",
            "if (!outcome) return peerloom_outcome(node, episode, NULL, 1);",
            f"{name}_outcome_values(outcome, values);",
            f"return peerloom_outcome(node, episode, values, {_value_count(stream.outcome)});",
        )


def c_header(streams: Sequence[Stream]) -> str:
    lines = [f"/* {FIRST_LINE} */", "#pragma once\n", '#include "peerloom.h"\n']
    lines += ["#include <stdbool.h>", "#include <string.h>\n"]
    names = _identifiers((stream.name for stream in streams), _snake_case, "peerloom")
    for stream, name in zip(streams, names, strict=True):
        lines += _c_stream(stream, name)
    return "\n".join(lines)


def _csharp_struct(name: str, stream: Stream, *, outcome: bool) -> Iterator[str]:
    """A member that may be left out is nullable, and is left out while it is null.

    A list is an array of any length. Its count member, if it is set, says how many items of the array are in use.
    """
    fields = stream.outcome if outcome else stream.fields
    names = [*(field.name for field in fields), *(f"{field.name}_count" for field in fields if field.max_items)]
    members = _identifiers(names, _pascal_case, f"{_CSHARP_RESERVED} {name}")
    counts = iter(members[len(fields) :])
    additions = []
    yield f"    public struct {name} : global::Peerloom.IValues\n    {{"
    yield f'        public const string Stream = "{stream.name}";\n'
    for field, member in zip(fields, members, strict=False):
        kind = _TYPES[field.dtype][2] + "[]" * bool(field.padded_shape)
        is_reference = bool(field.padded_shape) or field.is_text
        is_nullable = not is_reference and (outcome or field.default is not None)
        shape = f"{' x '.join(map(str, field.shape))} elements" if field.shape else ""
        if field.max_items:
            shape = f"up to {field.max_items} items" + f" of {shape}" * bool(shape)
        if remark := ", ".join(filter(None, (shape, _remark(field)))):
            yield f"        /// <summary>{remark}</summary>"
        yield f"        public {kind}{'?' * is_nullable} {member};"
        condition = f"if ({member} != null) " if is_reference or is_nullable else ""
        additions.append(f'            {condition}values.Add("{field.name}", {member}{".Value" * is_nullable});')
        if field.max_items:
            yield f"        /// <summary>How many items of {member} are in use, or null for all</summary>"
            yield f"        public int? {(count := next(counts))};"
            additions.append(
                f'            if ({count} != null) values.Add("{COUNT_PREFIX}{field.name}", {count}.Value);'
            )
    yield from (
        "\n        public void AddTo(global::Peerloom.Values values)\n        {",
        *additions,
        "        }\n    }\n",
    )


def csharp_file(streams: Sequence[Stream]) -> str:
    lines = [f"// <auto-generated>{FIRST_LINE}</auto-generated>", "namespace Peerloom.Streams\n{"]
    for stream, name in zip(streams, _identifiers((stream.name for stream in streams), _pascal_case), strict=True):
        lines += _csharp_struct(f"{name}Sample", stream, outcome=False)
        lines += _csharp_struct(f"{name}Outcome", stream, outcome=True) if stream.outcome else ()
    return "\n".join(lines).rstrip() + "\n}\n"


LANGUAGES = {".h": c_header, ".cs": csharp_file}
