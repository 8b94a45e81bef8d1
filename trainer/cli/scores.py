"""Scores and their intervals, as a table of text."""

from typing import Any


def score_table(columns: list[tuple[str, dict[str, Any]]], difference: dict[str, Any]) -> list[str]:
    """A row for each measure of the first column. A column is a heading, and an interval for each measure."""
    cells = [["", *columns[0][1]]]
    for heading, intervals, sign in [(*column, "") for column in columns] + [("difference", difference, "+")]:
        if intervals:
            cells.append([heading, *(_interval(intervals[m], sign) if m in intervals else "" for m in cells[0][1:])])
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in cells]
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def _interval(interval: dict[str, float | None], sign: str = "") -> str:
    bounds = (
        "no interval" if interval["low"] is None else f"{interval['low']:{sign}.3f} to {interval['high']:{sign}.3f}"
    )
    return f"{interval['mean']:{sign}.3f} ({bounds})"
