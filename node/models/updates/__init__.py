"""Snapshots and diffs: the bytes that bring a node from the version it holds to another."""
