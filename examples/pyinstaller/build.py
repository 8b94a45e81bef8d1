"""Build `peerloom-micro` for this system, as a folder to ship with a game: `python build.py DIST`."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import PyInstaller.__main__

import peerloom.node

LEFT_OUT = (
    *("peerloom.trainer", "peerloom.simnet", "torch", "onnx", "pyarrow", "h5py", "pandas", "scipy", "matplotlib"),
    *("PIL", "gymnasium", "pygame", "fsspec", "tkinter", "sympy", "mypy", "pytest", "hypothesis", "setuptools"),
)
LAZY = ("attr", "multiaddr", "anyio")  # These load more by name while they run.
STATIC = "peerloom/node/http/dashboard/static"
SOURCES = ("netflow", "datavault", "node")


def loaded_modules() -> list[str]:
    """What the daemon's libraries really import. Reading their source, as PyInstaller does, misses some."""
    code = (
        "import sys, peerloom.node.daemon.roles, peerloom.node.http.dashboard.service;"
        "print(*{module.__spec__.name for module in list(sys.modules.values()) if getattr(module, '__spec__', None)})"
    )
    names = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split()
    return [name for name in names if name.partition(".")[0] not in (*sys.stdlib_module_names, "__main__", *LEFT_OUT)]


def build(dist: Path) -> None:
    with tempfile.TemporaryDirectory() as work:
        # PyInstaller cannot follow an editable install, so it is given a plain copy of the package.
        for name in SOURCES:
            source = Path(peerloom.node.__file__).parents[1] / name
            shutil.copytree(source, Path(work, "source", "peerloom", name), ignore=shutil.ignore_patterns("*.pyc"))
        Path(work, "source", "peerloom", "__init__.py").touch()
        PyInstaller.__main__.run(
            [
                str(Path(__file__).with_name("peerloom_micro.py")),
                *("--name", "peerloom-micro", "--noconfirm", "--log-level", "WARN"),
                *("--distpath", str(dist), "--workpath", work, "--specpath", work),
                *("--paths", str(Path(work, "source")), "--copy-metadata", "peerloom", "--copy-metadata", "libp2p"),
                *("--add-data", f"{Path(work, 'source', STATIC)}:{STATIC}"),
                *(f"--collect-submodules={name}" for name in LAZY),
                *(f"--hidden-import={name}" for name in loaded_modules()),
                *(f"--exclude-module={name}" for name in LEFT_OUT),
            ]
        )


if __name__ == "__main__":
    build(Path(sys.argv[1] if len(sys.argv) > 1 else "dist"))
