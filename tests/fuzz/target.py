"""The table of targets. A target's function is given a folder, and yields its parser and some valid inputs."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from peerloom.netflow.base.errors import PeerloomError

TARGETS = {}


class Target(NamedTuple):
    parse: Callable[[bytes], object]  # Also uses what it has parsed, as the product would.
    seeds: list[bytes]
    refusals: type | tuple[type, ...] = PeerloomError  # Any other exception is a crash.

    def attempt(self, data):
        """Whether `data` was accepted."""
        try:
            self.parse(data)
        except self.refusals:
            return False
        return True


def target(function):
    TARGETS[function.__name__] = contextlib.contextmanager(function)
    return function


def text(data):
    """As a command line would give it."""
    return data.decode(errors="surrogateescape")


def written(path, data):
    path.write_bytes(data)
    return path
