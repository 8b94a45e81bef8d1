"""Writes CSV a column at a time. With the `csv` module, an export takes three to five times as long."""

from collections.abc import Iterable, Sequence
from typing import IO, Any

from peerloom.datavault.batch import Batch
from peerloom.datavault.schema import Field, Stream, readable
from peerloom.datavault.schema.values import Array
from peerloom.datavault.tables.cells import escape
from peerloom.datavault.tables.exporting import EpisodeKeys, json_bytes, json_text, json_values, small_parts
from peerloom.datavault.tables.rows import CONTEXT_KEYS, ENDING_KEYS


def _quoted(text: str) -> bytes:
    """All text is quoted, so a spreadsheet that expects another separator is less apt to find a formula inside it."""
    return b'"%b"' % escape(text).encode().replace(b'"', b'""')


def _cell(value: object) -> bytes:
    if type(value) in (int, float):
        return json_bytes(value)
    return _quoted(value if isinstance(value, str) else json_text(value))


def _cells(field: Field, column: Array) -> list[bytes]:
    column = readable(field, column)
    if field.is_text:
        return list(map(_cell, json_values(column)))
    if field.shape or field.max_items or field.dtype == "bool":
        return [b'"%b"' % json_bytes(value) for value in json_values(column)]
    return json_bytes(column.tolist())[1:-1].split(b",")


def write_csv(file: IO[bytes], stream: Stream, batches: Iterable[Batch], delimiter: str = ",") -> None:
    keys, join = EpisodeKeys(stream), delimiter.encode().join
    last_keys = [*ENDING_KEYS, *keys.outcomes.columns]
    header = [*(field.name for field in stream.fields), "_episode", "_offset", *CONTEXT_KEYS, *last_keys]
    file.write(delimiter.join(header).encode() + b"\r\n")

    def spelled(values: dict[str, Any], names: Sequence[str]) -> bytes:
        return join([_cell(values[name]) if name in values else b'""' for name in names])

    unended = spelled({}, last_keys) + b"\r\n"
    for batch in small_parts(batches):
        rows = list(map(join, zip(*(_cells(field, batch.columns[field.name]) for field in stream.fields), strict=True)))
        lines, context, context_cells = list[bytes](), None, b""
        for segment, span in batch.spans():
            if segment.context != context:
                context = segment.context
                context_cells = spelled(keys.context(segment, batch.schema_version), CONTEXT_KEYS)
            episode = b'"%b"' % segment.episode.hex().encode()
            lines += [
                join((row, episode, b"%d" % offset, context_cells, unended))
                for offset, row in enumerate(rows[span], segment.offset)
            ]
            lines[-1] = lines[-1].removesuffix(unended) + spelled(keys.last_row(segment), last_keys) + b"\r\n"
        file.writelines(lines)
