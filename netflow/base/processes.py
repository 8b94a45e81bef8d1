"""Starting a child process and hearing a parent, in the same way on every system."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any


def python_command(function: str, *arguments: str) -> list[str]:
    """Calls "module:function" in a new interpreter.

    This one's import path goes last there. It may be how Peerloom was found, but a game's files must not shadow a
    library.
    """
    module, name = function.split(":")
    end = 1 + len(arguments)
    code = f"import sys; sys.path += sys.argv[{end}:]; from {module} import {name}; {name}(*sys.argv[1:{end}])"
    return [sys.executable, "-P", "-c", code, *arguments, *(str(Path(entry).absolute()) for entry in sys.path)]


def detached() -> dict[str, Any]:
    """Options of `Popen` for a child with no window. Ctrl-C reaches its parent alone, which decides when it leaves."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW}
    return {"start_new_session": True}


def take_stdin() -> int:
    """A descriptor for standard input, which all other code then finds empty.

    On Windows, loading a library may look at standard input, and would wait for a thread that is reading it.
    """
    descriptor = os.dup(0)
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    return descriptor
