"""Builds the frozen sidecar with PyInstaller. It appears whole, after it has been seen to start, or not at all."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import peerloom.node
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.extras import require
from peerloom.node.cli.shipping import contents
from peerloom.node.cli.shipping.notices import NOTICES_FILE, notices
from peerloom.node.game.supervisor import FROZEN_NAME

_SOURCES = ("netflow", "datavault", "node")
_STATIC = "peerloom/node/http/dashboard/static"
_LAZY = ("attr", "anyio")  # These load more of themselves by name while they run.
_SPEC = """
from peerloom.node.cli.shipping.freezing import assemble
assemble(SPECPATH, DISTPATH, Analysis, PYZ, EXE, COLLECT)
"""


def build(output: Path) -> dict[str, Any]:
    """Make the folder `output / "peerloom-micro"`, in place of an earlier build, and describe it."""
    require("PyInstaller")
    target = output / FROZEN_NAME
    if target.exists() and not (target / "_internal").is_dir():
        raise UsageError(f"{target} is not an earlier build; move it, or choose another folder")
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output, prefix=".build-") as temporary:
        work = Path(temporary).resolve()
        for name in _SOURCES:  # PyInstaller cannot follow an editable install, so it is given a plain copy.
            source = Path(peerloom.node.__file__).parents[1] / name
            shutil.copytree(source, work / "source" / "peerloom" / name, ignore=shutil.ignore_patterns("__pycache__"))
        (work / "source" / "peerloom" / "__init__.py").touch()
        (spec := work / "sidecar.spec").write_text(_SPEC)
        _run(
            "PyInstaller failed",
            sys.executable,
            "-P",
            "-m",
            "PyInstaller",
            spec,
            "--distpath",
            work,
            "--workpath",
            work / "steps",
        )
        built = work / FROZEN_NAME
        for arguments in (["sidecar", str(work / "home")], ["native-sidecar"], ["--help"]):  # With no input, each ends.
            _run("the sidecar was built, and does not start", built / FROZEN_NAME, *arguments)
        if target.exists():
            shutil.rmtree(target)
        built.rename(target)
    files = [path for path in target.rglob("*") if path.is_file() and not path.is_symlink()]
    document = {"folder": str(target), "megabytes": round(sum(path.stat().st_size for path in files) / 1e6)}
    return document | ({"oldest_glibc": oldest_glibc(files)} if sys.platform == "linux" else {})


def _run(failure: str, *command: str | Path) -> None:
    # Modules that are stored as they are load faster, and pack better in a game's installer.
    environment = os.environ | {"PYINSTALLER_ZLIB_COMPRESSION_LEVEL": "0"}
    done = subprocess.run(command, env=environment, input="", capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise UsageError(f"{failure}:\n" + "\n".join(done.stderr.splitlines()[-12:]))


def oldest_glibc(files: Iterable[Path]) -> str:
    """The newest version of glibc that any of the programs and libraries asks for."""
    programs = (content for path in files if (content := path.read_bytes()).startswith(b"\x7fELF"))
    minors = [int(minor) for content in programs for minor in re.findall(rb"\0GLIBC_2\.(\d+)(?=[.\0])", content)]
    return f"2.{max(minors, default=0)}"


def assemble(work: str, dist: str, analyse: Any, archive: Any, executable: Any, collect: Any) -> None:
    """The body of the spec file, which runs inside PyInstaller and is given its classes."""
    from PyInstaller.utils.hooks import collect_submodules

    source = Path(work, "source")
    hidden = {
        "_cffi_backend",
        *contents.loaded_modules(),
        *(name for lazy in _LAZY for name in collect_submodules(lazy)),
    }
    found = analyse(
        [source / "peerloom" / "node" / "cli" / "shipping" / "entry.py"],
        pathex=[str(source)],
        datas=[(str(source / _STATIC), _STATIC)],
        hiddenimports=sorted(hidden),
        excludes=contents.excluded_modules(),
    )
    files = [entry for entry in (*found.binaries, *found.datas) if not contents.is_unused(Path(entry[0]).name)]
    libraries = contents.libraries()
    owners = {Path(str(file.locate())).resolve(): name for name, each in libraries.items() for file in each.files or ()}
    origins = {name: Path(path).resolve() for name, path, kind in (*files, *found.pure) if kind != "SYMLINK" and path}
    used = {owners[path] for path in origins.values() if path in owners} - {"peerloom"}
    system = [origins[name] for name, _, kind in files if kind == "BINARY" and origins[name] not in owners]
    text = notices([libraries[name] for name in ("peerloom", *sorted(used))], system)

    program = executable(archive(found.pure), found.scripts, exclude_binaries=True, name=FROZEN_NAME, upx=False)
    collect(program, files, name=FROZEN_NAME, upx=False)
    folder = Path(dist, FROZEN_NAME)
    (folder / NOTICES_FILE).write_text(text, encoding="utf-8")
    if sys.platform == "linux":
        # strip can break a library whose paths were rewritten to go into a wheel, as NumPy's were.
        compiled = [name for name, _, kind in files if kind in ("BINARY", "EXTENSION")]
        stripped = [folder / "_internal" / name for name in compiled if owners.get(origins[name]) != "numpy"]
        _run("strip failed", "strip", "--strip-unneeded", *stripped)
