"""Benchmarks, each beside its best peer. Run them with `./run bench`."""
