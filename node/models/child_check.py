"""Checks a version in a child process that then exits.

A sidecar runs no model itself. This way it never holds ONNX Runtime's memory, and a model that crashes the runtime
does not stop it. The child reads a length and a stored version, and prints its verdict as one line. It leaves
when its input ends, so it cannot outlive a sidecar that is killed.
"""

import contextlib
import os
import subprocess
import sys
import threading
from typing import NoReturn

from peerloom.netflow.base.errors import MalformedError, PeerloomError
from peerloom.netflow.base.processes import detached, python_command, take_stdin
from peerloom.node.models.checks import check_version
from peerloom.node.models.store import pack_version, unpack_version
from peerloom.node.models.version import BadModelError, Version

_FROZEN_ARGUMENT = "check-model"  # With which the frozen sidecar starts itself as the child.
_TIMEOUT_S = 600.0  # A guess at the largest model on a slow machine.
_PASSED, _REFUSED, _FAILED = "passed", "refused: ", "failed: "


def check_in_child(version: Version) -> None:
    """As `check_version`. A child that ends with no verdict raises a plain PeerloomError, since it may work later."""
    frozen = getattr(sys, "frozen", False)
    command = [sys.executable, _FROZEN_ARGUMENT] if frozen else python_command(f"{__name__}:main")
    parts = pack_version(version)
    child = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **detached()
    )
    assert child.stdin
    assert child.stdout
    timer = threading.Timer(_TIMEOUT_S, child.kill)
    timer.daemon = True
    timer.start()
    with contextlib.suppress(OSError):  # It has died, and its output says why.
        child.stdin.writelines([sum(map(len, parts)).to_bytes(8), *parts])
        child.stdin.flush()
    verdict = ""
    with child.stdout:
        for line in child.stdout:  # Not to its end: a process that the system starts for the child may hold it open.
            verdict = line.decode(errors="replace").strip() or verdict
            if verdict == _PASSED or verdict.startswith((_REFUSED, _FAILED)):
                break
    with contextlib.suppress(OSError):
        child.stdin.close()
    child.wait()
    timer.cancel()
    if verdict.startswith(_REFUSED):
        raise BadModelError(verdict.removeprefix(_REFUSED))
    if verdict != _PASSED:
        raise PeerloomError(f"the process that checks models ended with code {child.returncode}. {verdict}".strip())


def main() -> NoReturn:
    source = os.fdopen(take_stdin(), "rb")
    data = source.read(int.from_bytes(source.read(8)))

    def leave_with_parent() -> None:
        source.read()
        os._exit(1)

    threading.Thread(target=leave_with_parent, daemon=True).start()
    try:
        check_version(unpack_version(data, "the version"))
        verdict = _PASSED
    except MalformedError as error:
        verdict = _REFUSED + " ".join(str(error).split())
    except Exception as error:  # Such as a library that the system lacks.
        verdict = _FAILED + " ".join(f"{type(error).__name__}: {error}".split())
    os.write(1, f"\n{verdict}\n".encode(errors="replace"))
    os._exit(0)
