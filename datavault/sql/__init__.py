"""SQL on a dataset, run by DuckDB: whole queries, and the `where` conditions that pick samples."""

from peerloom.datavault.sql.engine import MEMORY_MB
from peerloom.datavault.sql.query import Query, json_of
from peerloom.datavault.sql.where import SampleFilter

__all__ = ["MEMORY_MB", "Query", "SampleFilter", "json_of"]
