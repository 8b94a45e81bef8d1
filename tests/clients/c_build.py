"""Compiles the C library, and programs that use it. Each result is kept until its sources change."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

C = Path(__file__).resolve().parents[2] / "clients" / "c"
WARNINGS = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Werror"]
ADDRESS = ("-g", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")
THREAD = ("-g", "-fsanitize=thread")
_KEPT = C / "build" / "tests"


def compile_c(name, inputs, flags, compiler="cc"):
    if shutil.which(compiler) is None:
        pytest.skip(f"there is no {compiler}")
    sources = [*inputs, C / "peerloom.h", C / "peerloom.c", *Path(inputs[0]).parent.glob("*.h")]
    key = hashlib.sha256(repr([compiler, flags, [Path(source).read_bytes() for source in sources]]).encode())
    output = _KEPT / key.hexdigest()[:16] / name
    if not output.exists():
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.parent) as folder:  # Another test process may be building it too.
            command = [compiler, *WARNINGS, f"-I{C}", *inputs, *flags, "-o", Path(folder, name)]
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            os.replace(Path(folder, name), output)  # noqa: PTH105
    return output


def program(source, flags=ADDRESS):
    """A program, by default with AddressSanitizer and UBSan, which make it fail on a leak too."""
    library = compile_c("peerloom.o", [C / "peerloom.c"], (*flags, "-c"))
    return compile_c(Path(source).stem, [source, library], (*flags, "-pthread"))


def shared_library():
    flags = ("-O1", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-DPEERLOOM_EXPORT")
    return compile_c("libpeerloom.so", [C / "peerloom.c"], flags)
