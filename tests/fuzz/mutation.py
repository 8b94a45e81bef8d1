"""Changes one value of a MessagePack or JSON document and keeps the rest well formed.

Changed bytes alone seldom get past the decoder, which is compiled and so gives a fuzzer no coverage to follow.
"""

import contextlib
import math

import msgspec

_NUMBERS = [
    *(0, 1, 2, 3, -1, 0.5, -0.0, 1e39, 1e308, math.inf, -math.inf, math.nan),
    *(2**bits + step for bits in (7, 8, 16, 20, 31, 32, 53, 63) for step in (-1, 0)),
    *(2**64 - 1, -(2**63)),
]
_WORDS = [
    "",
    " ",
    "\0",
    "é",
    "²",
    "../x",
    "1",
    "x" * 200,
    "text",
    "bool",
    "float16",
    "uint64",
    "timestamp",
    "identifier",
]
_ANYTHING = [None, True, False, b"", [], {}, [[]], *_NUMBERS, *_WORDS]


def mutate(data, rng):
    for codec in (msgspec.msgpack, msgspec.json):
        with contextlib.suppress(ValueError, TypeError, OverflowError, RecursionError):
            if len(data) > 1 and isinstance(document := codec.decode(data), list | dict):
                return codec.encode(_changed(document, rng))
    start = rng.randint(0, len(data))
    pieces = [b"", rng.randbytes(1), bytes([rng.choice([0, 1, 2, 127, 128, 255])]), data[rng.randint(0, start) : start]]
    return data[:start] + rng.choice(pieces) + data[start + rng.choice([0, 1, 1, 1, 8]) :]


def _changed(value, rng):
    if isinstance(value, bytes) and rng.random() < 0.9:
        return mutate(value, rng)
    if isinstance(value, str) and rng.random() < 0.8:
        return rng.choice([mutate(value.encode(), rng).decode(errors="ignore"), rng.choice(_WORDS)])
    if isinstance(value, int | float) and rng.random() < 0.8:
        return rng.choice([value + 1, value - 1, rng.choice(_NUMBERS)])
    if not isinstance(value, list | dict) or not value or rng.random() < 0.03:
        return rng.choice(_ANYTHING)
    items = list(value.items() if isinstance(value, dict) else enumerate(value))
    [place] = rng.choices(range(len(items)), [math.sqrt(len(repr(item))) for _, item in items])
    key, item = items[place]
    choices = [[(key, _changed(item, rng))], [], [(key, item), (_changed(key, rng), item)]]
    items[place : place + 1] = rng.choices(choices, [18, 1, 1])[0]
    return dict(items) if isinstance(value, dict) else [item for _, item in items]
