"""A line on standard error that shows a long command's progress. It needs no library, so every install has it."""

import contextlib
import shutil
import sys
import threading
import time
from collections.abc import Iterator

_FIRST_DRAWN_S = 0.5  # A quick command shows nothing.
_DRAWN_EVERY_S = 0.25
_BAR_CELLS = 20


class ProgressLine:
    """Call it with the share that is done, where that is known. Otherwise it shows the time that has passed."""

    def __init__(self, label: str) -> None:
        self.label = label
        self._share = 0.0

    def __call__(self, share: float) -> None:
        self._share = min(share, 1.0)

    def text(self, elapsed_s: float) -> str:
        if not (share := self._share):
            return f"{self.label}  {_clock(elapsed_s)}"
        bar = ("#" * round(share * _BAR_CELLS)).ljust(_BAR_CELLS, "-")
        left = f", about {_clock(elapsed_s * (1 - share) / share)} left" if 0.02 <= share < 1 else ""
        return f"{self.label}  [{bar}] {share:.0%}  {_clock(elapsed_s)}{left}"


def _clock(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(round(seconds), 60))


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[ProgressLine]:
    """The line is drawn only on a terminal, and is blanked at the end."""
    line, done, terminal = ProgressLine(label), threading.Event(), sys.stderr

    def draw() -> None:
        began, width = time.monotonic(), 0
        while not done.wait(_DRAWN_EVERY_S if width else _FIRST_DRAWN_S):
            text = line.text(time.monotonic() - began)[: shutil.get_terminal_size().columns - 1]
            width = max(width, len(text))
            print(text.ljust(width), end="\r", file=terminal, flush=True)  # Whatever else is printed overwrites it.
        print(" " * width, end="\r" if width else "", file=terminal, flush=True)

    if not terminal.isatty():
        yield line
        return
    (drawer := threading.Thread(target=draw, daemon=True)).start()
    try:
        yield line
    finally:
        done.set()
        drawer.join()
