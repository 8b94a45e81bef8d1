"""Typed streams: what a sample may hold, how it is laid out in bytes, and how a declaration may change."""

from peerloom.datavault.schema.declaration import evolve, parse_streams
from peerloom.datavault.schema.fields import DTYPES, ROW_BYTES_MAX, Field, FieldError, Schema, Stream
from peerloom.datavault.schema.rows import RowCodec
from peerloom.datavault.schema.sections import schema_of, schema_sections
from peerloom.datavault.schema.values import as_column, default_of, readable, unfit_rows

__all__ = [
    "DTYPES",
    "ROW_BYTES_MAX",
    "Field",
    "FieldError",
    "RowCodec",
    "Schema",
    "Stream",
    "as_column",
    "default_of",
    "evolve",
    "parse_streams",
    "readable",
    "schema_of",
    "schema_sections",
    "unfit_rows",
]
