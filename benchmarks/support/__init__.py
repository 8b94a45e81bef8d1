"""Inputs and fixtures that benchmarks share."""
