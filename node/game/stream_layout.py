"""A stream's codecs, worked out once for all its episodes."""

import warnings
from collections.abc import Mapping
from typing import Any

from peerloom.datavault.schema import RowCodec, Stream
from peerloom.datavault.settings import suggest
from peerloom.netflow.base.wire import encode
from peerloom.node.spool.trimming import RowTrimmer

_WARNINGS_MAX = 100


class StreamLayout:
    def __init__(self, stream: Stream, schema_version: int) -> None:
        self.stream = stream
        self.schema_version = schema_version
        self.encoded = encode(stream)
        self.codec = RowCodec(stream.fields)
        self.outcome_codec = RowCodec(stream.outcome)
        self.trimmer = RowTrimmer(stream.fields) if any(field.max_items for field in stream.fields) else None
        # Where no field has a default, a sample that packs and has this many values has no undeclared one.
        self.exact_count = len(stream.fields) if all(field.default is None for field in stream.fields) else -1
        self._warned: set[tuple[str, str]] = set()

    def warn_undeclared(self, values: Mapping[str, Any], codec: RowCodec) -> None:
        kind = "field" if codec is self.codec else "outcome"
        for name in values.keys() - codec.fields.keys():
            if (kind, name) not in self._warned and len(self._warned) < _WARNINGS_MAX:
                self._warned.add((kind, name))
                hint = suggest(name, codec.fields)
                warnings.warn(
                    f"stream {self.stream.name!r} declares no {kind} {name[:80]!r}, so it is dropped"
                    + f"; {hint}" * hint.startswith("did you mean"),
                    stacklevel=3,
                )
