"""CPython for Windows under Wine, with a venv that holds Peerloom and its `edge` extra. It is made once.

It needs Debian 12, micromamba and mingw-w64, and installs nothing on the system. Wine is Debian's amd64 build, and
runs through qemu on every processor. To run any Windows program: `python -m tests.support.wine PROGRAM [ARGUMENTS]`.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from tests.support.environments import ROOT

FOLDER = Path(os.environ.get("PEERLOOM_WINE", ROOT / ".venv-wine"))
TOOLS = ("apt-get", "dpkg-deb", "micromamba", "x86_64-w64-mingw32-gcc")
PYTHON = FOLDER / "venv" / "Scripts" / "python.exe"

_SYSTEM, _PREFIX, _BASE = FOLDER / "system", FOLDER / "prefix", FOLDER / "python"
_SITE = FOLDER / "venv" / "Lib" / "site-packages"
_WINE = _SYSTEM / "usr" / "lib" / "wine"
_DEBIAN = ("wine64", "libwine", "libc6", "libgcc-s1", "liblzma5", "libunwind8", "zlib1g")
_NO_WHEEL = ("varint", "python-baseconv")  # Pure Python.
_FOR_TESTS = ("colorama", "hypothesis", "pytest", "pytest-timeout", "pytest-trio", "tzdata")
# Wine 8 answers only one of the two questions with which trio looks for other programs' socket filters.
_SITE_CUSTOMIZE = """
import importlib.machinery

class _Finder(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name == "trio._core._io_windows":
            spec = super().find_spec(name, path)
            load = spec.loader.exec_module

            def load_and_mend(module):
                load(module)
                ask = module._get_underlying_socket
                module._get_underlying_socket = lambda socket, which=None: ask(socket)

            spec.loader.exec_module = load_and_mend
            return spec

import sys
sys.meta_path.insert(0, _Finder)
"""


def windows_path(path):
    return "Z:" + str(Path(path).absolute()).replace("/", "\\")


def environment():
    return {
        "PATH": os.defpath,
        "HOME": str(FOLDER),
        "WINEPREFIX": str(_PREFIX),
        "WINELOADER": str(_WINE / "wine64"),
        "WINESERVER": str(_WINE / "wineserver64"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree=;mshtml=;winemenubuilder.exe=",
        "WINEPATH": f"{windows_path(_BASE)};{windows_path(_BASE / 'Library' / 'bin')}",
        "PYTHONPYCACHEPREFIX": windows_path(FOLDER / "bytecode"),
        "ORT_DISABLE_TELEMETRY": "1",
    }


def command(*arguments):
    """Each Path is given as Windows writes it. Under qemu, Wine cannot find the working folder, so none is relative."""
    return [str(_WINE / "wine64"), *(windows_path(each) if isinstance(each, Path) else str(each) for each in arguments)]


def run(*arguments):
    """Run a Windows program, which must succeed, and return its output. Python needs pipes for all three streams."""
    done = subprocess.run(
        command(*arguments), env=environment(), input="", capture_output=True, text=True, errors="replace"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def _run(*arguments, **options):
    subprocess.run(list(map(str, arguments)), check=True, stdin=subprocess.DEVNULL, **options)


def _unpack_wine():
    downloads = FOLDER / "apt"
    (downloads / "lists" / "partial").mkdir(parents=True, exist_ok=True)
    settings = [f"-oDir::{name}={downloads}" for name in ("State", "Cache")] + ["-oDir::State::status=/dev/null"]
    native = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
    apt = ["apt-get", "-qq", *settings, f"-oAPT::Architectures=amd64,{native}"]
    _run(*apt, "update")
    _run(*apt, "download", "qemu-user-static", "libz-mingw-w64", *(f"{name}:amd64" for name in _DEBIAN), cwd=downloads)
    for package in downloads.glob("*.deb"):
        _run("dpkg-deb", "-x", package, _SYSTEM)
    shutil.rmtree(downloads)
    loader = _SYSTEM / "lib64" / "ld-linux-x86-64.so.2"
    loader.unlink()  # Its target is absolute.
    loader.symlink_to(_SYSTEM / "lib" / "x86_64-linux-gnu" / loader.name)
    for name in ("wine64", "wineserver64"):
        program = (_WINE / name).replace(_WINE / f"{name}.real")
        qemu = f'"{_SYSTEM}/usr/bin/qemu-x86_64-static" -L "{_SYSTEM}"'
        (_WINE / name).write_text(f'#!/bin/sh\nWINELOADERNOEXEC=1 exec {qemu} -0 "$0" "{program}" "$@"\n')
        (_WINE / name).chmod(0o755)
    shutil.copy(_WINE / "wineserver64", _WINE / "wineserver")


def _make_prefix():
    shutil.rmtree(_PREFIX, ignore_errors=True)
    (libraries := _PREFIX / "drive_c" / "windows" / "system32").mkdir(parents=True)
    shutil.copy(_SYSTEM / "usr" / "x86_64-w64-mingw32" / "lib" / "zlib1.dll", libraries)
    run("winecfg", "-v", "win10")
    run("reg", "add", r"HKLM\SYSTEM\CurrentControlSet\Services\Tcpip\Parameters\Interfaces", "/f")  # For dnspython.
    # Libraries that are written in Rust take their randomness from here, and Wine 8 lacks it.
    (exports := FOLDER / "exports.def").write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
    _run("x86_64-w64-mingw32-gcc", "-shared", "-o", libraries / "bcryptprimitives.dll", exports)


def _install_python():
    create = ["micromamba", "create", "-qy", "-r", FOLDER / "conda", "-p", _BASE, "--platform=win-64", "--no-pyc"]
    _run(*create, "-c", "conda-forge", "python=3.11", env=os.environ | {"CONDA_OVERRIDE_WIN": "10"})
    shutil.rmtree(_BASE / "lib", True)  # It holds pip, laid out as for Linux, and Windows would take it for `Lib`.
    run(_BASE / "python.exe", "-m", "venv", "--without-pip", FOLDER / "venv")
    (_SITE / "sitecustomize.py").write_text(_SITE_CUSTOMIZE)


def _install_libraries():
    """pip reads markers as this system does, so it would want fastecdsa, which libp2p does without on Windows."""
    from importlib.metadata import requires

    from packaging.requirements import Requirement

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["edge"], *_FOR_TESTS]
    names, windows = set(), {"sys_platform": "win32", "os_name": "nt", "platform_system": "Windows", "extra": ""}
    while wanted:
        needed = Requirement(wanted.pop())
        if needed.name not in names and (needed.marker is None or needed.marker.evaluate(windows)):
            names.add(needed.name)
            with contextlib.suppress(ModuleNotFoundError):  # Only Windows needs it.
                wanted += requires(needed.name) or []
    pip = [sys.executable, "-m", "pip", "install", "-qU", "--no-deps", "--no-compile", "--target", _SITE]
    pip += ["-c", ROOT / "requirements.lock"]
    _run(*pip, *_NO_WHEEL)
    _run(*pip, "--platform=win_amd64", "--python-version=3.11", *sorted(names - set(_NO_WHEEL)))


def _link_peerloom():
    (package := _SITE / "peerloom").mkdir(exist_ok=True)
    for name in ("netflow", "datavault", "node", "trainer", "simnet"):
        (package / name).unlink(missing_ok=True)
        (package / name).symlink_to(ROOT / name)


def _compile():
    """Bytecode is the same on every system, and the emulator would take minutes to make it."""
    folders = [_BASE / "Lib", _SITE, *(_SITE / "peerloom").iterdir()]
    command = [sys.executable, f"-Xpycache_prefix={FOLDER / 'bytecode'}", "-m", "compileall", "-qq", "-j4"]
    subprocess.run(
        [*command, "-x", r"/(_?tests?|idlelib|pip|grpc|tools|transformers|SelfTest)/", *folders], check=False
    )


@contextlib.contextmanager
def running():
    """Set up what is missing. Every Windows process ends with the block."""
    FOLDER.mkdir(exist_ok=True)
    try:
        for step in (_unpack_wine, _make_prefix, _install_python, _install_libraries):
            done, wanted = FOLDER / step.__name__, b""
            if step is _install_libraries:
                wanted = (ROOT / "requirements.lock").read_bytes()
            if not done.exists() or done.read_bytes() != wanted:
                step()
                done.write_bytes(wanted)
        _link_peerloom()
        _compile()
        yield
    finally:
        if (FOLDER / _unpack_wine.__name__).exists():
            subprocess.run([_WINE / "wineserver64", "-k"], env=environment(), check=False)


if __name__ == "__main__":
    with running():
        print(run(Path(sys.argv[1]), *sys.argv[2:]))
