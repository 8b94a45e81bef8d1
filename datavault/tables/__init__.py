"""Samples in other people's file formats: JSON Lines, CSV, Parquet, Minari and D4RL."""

from peerloom.datavault.tables.formats import read_rows, write_batches
from peerloom.datavault.tables.rows import Block, Dialect, Row, RowError

__all__ = ["Block", "Dialect", "Row", "RowError", "read_rows", "write_batches"]
