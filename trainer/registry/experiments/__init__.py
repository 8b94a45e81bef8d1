"""Experiments over model versions and plain values: orders, the count of outcomes, and the report."""
