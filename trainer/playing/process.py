"""A child process that runs the studio's game, and the messages between it and its parent.

A message is a length and that many bytes, over the child's standard input or output. What the game prints goes to a
file, so it cannot be taken for a message. The child leaves when its input ends, so it cannot outlive its parent.
"""

import contextlib
import faulthandler
import os
import queue
import subprocess
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO

import psutil

from peerloom.netflow.base.errors import PeerloomError
from peerloom.netflow.base.processes import detached, python_command, take_stdin

OUTPUT_BYTES_MAX = 8192  # How much of the end of a child's output is read.
_MESSAGES_AHEAD = 4  # A child that has sent this many unread messages waits.

Bytes = bytes | memoryview


class ChildEndedError(PeerloomError):
    """The child has exited, or has been killed."""


class ChildProcess:
    """The parent's side. Every method blocks."""

    def __init__(self, function: str, *arguments: str, folder: Path) -> None:
        """Call "module:function" with `arguments`, in `folder`. That function makes a `ParentConnection`."""
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._process = subprocess.Popen(
            python_command(function, *arguments),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            cwd=folder,
            env=os.environ | {"PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"},
            **detached(),
        )
        self._inbox: queue.Queue[bytes | None] = queue.Queue(_MESSAGES_AHEAD)
        self._outbox: queue.SimpleQueue[tuple[Bytes, ...] | None] = queue.SimpleQueue()
        self._is_closed = False
        for work in (self._read, self._write):
            threading.Thread(target=work, daemon=True).start()

    def send(self, *parts: Bytes) -> None:
        """Send these bytes as one message. It does not wait for the child to read them."""
        self._outbox.put(parts)

    def receive(self, timeout_s: float) -> bytes | None:
        """The next message, or None if none comes in time. Raises ChildEndedError once there can be no more."""
        with contextlib.suppress(queue.Empty):
            if (message := self._inbox.get(timeout=timeout_s)) is not None:
                return message
        if (code := self._process.poll()) is not None and self._inbox.empty():
            raise ChildEndedError(f"its process ended with code {code}")
        return None

    def take_output(self) -> str:
        """The end of what the child has printed since the last call."""
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - OUTPUT_BYTES_MAX))
        text = self._output.read().decode(errors="replace")
        self._output.truncate(0)
        return text

    def close(self) -> None:
        """Kill the child, and the processes that it has started."""
        self._is_closed = True
        if self._process.poll() is None:
            _kill_descendants(self._process.pid)
            self._process.kill()
        self._process.wait()
        self._outbox.put(None)
        while not self._inbox.empty():
            self._inbox.get()
        self._output.close()

    def _read(self) -> None:
        def deliver(message: bytes | None) -> None:
            if not self._is_closed:
                self._inbox.put(message)

        assert self._process.stdout
        with self._process.stdout as source:
            _read_messages(source, deliver)
        self._process.wait()
        deliver(None)

    def _write(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError), self._process.stdin as sink:  # `receive` tells of a child that has ended.
            while (parts := self._outbox.get()) is not None:
                _write_message(sink, parts)


class ParentConnection:
    """The child's side. Make it before the game's code is loaded."""

    def __init__(self) -> None:
        self._source, self._sink = os.fdopen(take_stdin(), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        faulthandler.enable()  # A crash in native code then prints where Python was.
        self._inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._sending = threading.Lock()
        threading.Thread(target=self._read, daemon=True).start()

    def send(self, *parts: Bytes) -> None:
        with self._sending:
            _write_message(self._sink, parts)

    def receive(self, timeout_s: float | None = None) -> bytes | None:
        """The next message, or None if none comes in time."""
        try:
            return self._inbox.get(timeout=timeout_s)
        except queue.Empty:
            return None

    def _read(self) -> None:
        _read_messages(self._source, self._inbox.put)
        _kill_descendants(os.getpid())
        os._exit(0)


def _write_message(sink: IO[bytes], parts: tuple[Bytes, ...]) -> None:
    sink.writelines([sum(memoryview(part).nbytes for part in parts).to_bytes(8), *parts])
    sink.flush()


def _read_messages(source: IO[bytes], deliver: Callable[[bytes], None]) -> None:
    while len(head := source.read(8)) == 8 and len(message := source.read(size := int.from_bytes(head))) == size:
        deliver(message)


def _kill_descendants(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        for descendant in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                descendant.kill()
