"""Flower, in an environment of its own."""

from pathlib import Path

from tests.support.environments import peer_python

FLOWER = "Flower 1.42"


def flower_python() -> Path:
    return peer_python(["flwr==1.42.*"])
