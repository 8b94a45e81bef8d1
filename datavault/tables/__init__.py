"""Samples in other people's file formats: JSON Lines, CSV, Parquet and Minari."""

from peerloom.datavault.tables.formats import FORMATS, read_rows, write_batches
from peerloom.datavault.tables.rows import Dialect, Row, RowError

__all__ = ["FORMATS", "Dialect", "Row", "RowError", "read_rows", "write_batches"]
