"""Minari has no space for a list, so a list is two arrays there: its items, padded with zeros, and `NAME_count`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from peerloom.datavault.batch import Batch
from peerloom.datavault.schema import Field, Stream
from peerloom.datavault.schema.fields import COUNT, COUNT_BYTES, ITEMS
from peerloom.datavault.tables.rows import RowBlock


class PaddedLists:
    """Converts between a stream and `self.stream`, which has fields of fixed shape in place of its lists."""

    def __init__(self, stream: Stream) -> None:
        self.count_names: dict[str, str] = {}  # By list.
        taken, fields = {field.name for field in stream.fields}, []
        for field in stream.fields:
            if field.max_items:
                name = f"{field.name[:50]}_count"
                while name in taken:
                    name += "_"
                taken.add(name)
                self.count_names[field.name] = name
                default = None if field.default is None else "" if field.is_text else 0  # It marks it as optional.
                fields.append(msgspec.structs.replace(field.item, shape=field.padded_shape, default=default))
                fields.append(Field(name, "uint32", default=0))  # Another tool's dataset has whole arrays only.
            else:
                fields.append(field)
        self.stream = Stream(stream.name, tuple(fields), stream.outcome)

    def padded(self, batch: Batch) -> Batch:
        if not self.count_names:
            return batch
        columns = dict(batch.columns)
        for name, count_name in self.count_names.items():
            columns[name], columns[count_name] = columns[name][ITEMS], columns[name][COUNT]
        segments = [msgspec.structs.replace(each, final=self._padded_final(each.final)) for each in batch.segments]
        return replace(batch, stream=self.stream, columns=columns, segments=segments)

    def trimmed(self, block: RowBlock) -> RowBlock:
        columns = dict(block.columns)
        for name, count_name in self.count_names.items():
            if name in columns and count_name in columns:
                pairs = zip(columns[name], columns.pop(count_name), strict=True)
                columns[name] = [items[:count] for items, count in pairs]
        if "_final" in columns:
            columns["_final"] = [final and self._trimmed_final(final) for final in columns["_final"]]
        return RowBlock(block.numbers, columns)

    def _padded_final(self, packed: Mapping[str, bytes]) -> dict[str, bytes]:
        final = dict(packed)
        for name, count_name in self.count_names.items():
            if name in packed:
                final[count_name] = packed[name][:COUNT_BYTES]
                final[name] = packed[name][COUNT_BYTES:].ljust(self.stream.field(name).size, b"\0")
        return final

    def _trimmed_final(self, values: Mapping[str, Any]) -> dict[str, Any]:
        final = dict(values)
        for name, count_name in self.count_names.items():
            if name in final:
                final[name] = final[name][: final.pop(count_name, None)]
        return final
