"""JSON Lines: one object for each sample. Arrays are nested lists."""

import json
from collections.abc import Iterable, Iterator
from typing import IO, Any

import msgspec
import orjson

from peerloom.datavault.batch import Batch
from peerloom.datavault.schema import Stream, readable
from peerloom.datavault.tables.exporting import EpisodeKeys, json_values, small_parts
from peerloom.datavault.tables.rows import Row, RowError


def _objects(batch: Batch, keys: EpisodeKeys) -> list[dict[str, Any]]:
    """A batch's rows. Every segment has at least one."""
    names = [field.name for field in batch.stream.fields]
    columns = [json_values(readable(field, batch.columns[field.name])) for field in batch.stream.fields]
    rows = [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]
    for segment, span in batch.spans():
        episode, context = segment.episode.hex(), keys.context(segment, batch.schema_version)
        for offset, row in enumerate(rows[span], start=segment.offset):
            row["_episode"] = episode
            row["_offset"] = offset
            row.update(context)
        rows[span.stop - 1].update(keys.last_row(segment))
    return rows


def write_jsonl(file: IO[bytes], stream: Stream, batches: Iterable[Batch]) -> None:
    keys, options = EpisodeKeys(stream), orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
    for batch in small_parts(batches):
        file.writelines(orjson.dumps(row, option=options) for row in _objects(batch, keys))


def parse_json(text: str) -> Any:
    """Raises ValueError. NaN and Infinity, which Python writes, are read, so that the error can name their field."""
    try:
        try:
            return msgspec.json.decode(text)
        except msgspec.DecodeError:
            return json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read_jsonl(lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, start=1):
        if line.isspace():
            continue
        if line.lstrip(" ").startswith("["):
            raise RowError(
                number, "it starts a JSON array, and each line must hold one object; `jq -c '.[]'` converts it"
            )
        try:
            row = parse_json(line)
        except ValueError as error:
            why = f"{error.msg} at column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            raise RowError(number, f"it is not valid JSON ({why}); each line must hold one whole object") from None
        if not isinstance(row, dict):
            raise RowError(number, "each line must hold one JSON object, with a key for each field")
        yield number, row
