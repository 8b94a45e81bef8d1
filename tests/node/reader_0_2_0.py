"""What a game or daemon of version 0.2.0 demands of a charter. Those have shipped, so never change this file.

It imports nothing of Peerloom's, so that it stays as it is while the product moves on.
"""

import math
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct, field
from msgspec.msgpack import decode

Label = Annotated[str, Meta(max_length=128)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
SAMPLE_BYTES_MAX = 7 * 2**19


class Member(Struct):
    name: Label
    role: Literal["edge", "trainer", "worker"]
    key: Annotated[bytes, Meta(min_length=32, max_length=32)]
    addresses: Annotated[list[Annotated[str, Meta(max_length=300)]], Meta(max_length=8)] = []


class Charter(Struct):
    root_number: int
    number: int
    name: Label
    members: Annotated[list[Member], Meta(max_length=1024)]
    sections: dict[Label, bytes]
    format: Literal[1] = 1


class Field(Struct, forbid_unknown_fields=True):
    """Version 0.2.0 skips a key that it does not know, and then records the field in the wrong layout."""

    name: Annotated[str, Meta(pattern=r"\A[^\W\d_][\w.-]{0,63}\Z")]
    dtype: Literal[
        "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
        "float16", "float32", "float64", "text", "identifier", "timestamp",
    ]  # fmt: skip
    shape: Annotated[list[Annotated[int, Meta(ge=1)]], Meta(max_length=8)] = []
    classes: int | None = None
    min: int | float | None = None
    max: int | float | None = None
    default: Any = None
    max_bytes: Annotated[int, Meta(ge=1, le=2**16)] | None = None
    resolution_s: int | None = None

    @property
    def size(self):
        special = {"text": self.max_bytes or 256, "identifier": 16, "timestamp": 8}
        return (special.get(self.dtype) or np.dtype(self.dtype).itemsize) * math.prod(self.shape)


class Stream(Struct):
    name: str
    fields: Annotated[list[Field], Meta(min_length=1, max_length=1024)]
    outcome: Annotated[list[Field], Meta(max_length=1024)] = []
    drop_repeats: bool | list[str] = False
    drop_replays: Annotated[int, Meta(ge=1)] | None = None

    def __post_init__(self):
        assert sum(each.size for each in self.fields + self.outcome) <= SAMPLE_BYTES_MAX
        assert isinstance(self.drop_repeats, bool) or set(self.drop_repeats) <= {each.name for each in self.fields}


class Schema(Struct):
    version: int
    streams: Annotated[dict[str, Stream], Meta(max_length=256)]
    format: Literal[1] = 1


class Generator(Struct, forbid_unknown_fields=True):
    judge: Annotated[str, Meta(pattern=r"^[\w.]+:\w+$", max_length=256)]
    tiles: Annotated[list[Annotated[str, Meta(min_length=1, max_length=1)]], Meta(min_length=2, max_length=32)]


class Model(Struct, forbid_unknown_fields=True):
    """Stricter than 0.2.0, which takes more keys, but fails for every model on one value that it does not know."""

    generator: Generator | None = None


class Policy(Struct):
    copies: Annotated[int, Meta(ge=2, le=16)] = 3
    repair_grace_s: Annotated[float, Meta(ge=0, le=1e9)] = 300.0
    announce_s: Annotated[float, Meta(ge=0.05, le=3600)] = 1.0
    scrub_mb_per_s: Positive = 4.0
    edge_quota_gb: Positive | None = None
    upload_mb_per_s: Positive = 4.0
    require_tickets: bool = False
    ticket_keys: Annotated[list[str], Meta(max_length=8)] = field(default_factory=list)
    keep_days: Positive | None = None
    keep_gb: Positive | None = None
    format: Literal[1] = 1


def read_charter(encoded):
    """The schema and the models. Raises where 0.2.0 would fail or misread."""
    sections = decode(encoded, type=Charter).sections
    decode(sections["vault"], type=Policy)
    return decode(sections["schema"], type=Schema), decode(sections["models"], type=dict[str, Model])
