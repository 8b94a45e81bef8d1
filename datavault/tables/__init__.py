"""Samples in other people's file formats: JSON Lines, CSV, Parquet, Minari and D4RL."""

from peerloom.datavault.tables.formats import read_rows, write_batches
from peerloom.datavault.tables.rows import Dialect, Row, RowBlock, RowError

__all__ = ["Dialect", "Row", "RowBlock", "RowError", "read_rows", "write_batches"]
