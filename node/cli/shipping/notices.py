"""The sidecar's notices file. The build stops at a file whose licence is unknown, and at a library under the GPL."""

import platform
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.metadata import Distribution
from pathlib import Path

from peerloom.netflow.base.errors import UsageError

NOTICES_FILE = "NOTICES.txt"
_LICENCE_FILE = re.compile(r"(licen[cs]e|copying|notice|thirdpartynotices)(?!.*\.pyc?$)", re.IGNORECASE)
_APACHE = "Apache License 2.0, whose text is under peerloom above."
_BSD = "BSD 2-Clause License. Its notice is among Python's: https://docs.python.org/3/license.html"
_MIT = "MIT License. Its notice is among Python's: https://docs.python.org/3/license.html"
_SYSTEM_LIBRARIES = {  # What Python's own modules are linked with, by the start of the file's name.
    r"(lib)?python3?\d*|Python": None,
    r"lib(ssl|crypto)": f"OpenSSL. Copyright The OpenSSL Project Authors. {_APACHE}",
    r"(lib)?sqlite3": "SQLite. Public domain.",
    r"libz\.|zlib1?\.": "zlib. Copyright Jean-loup Gailly and Mark Adler. zlib License.",
    r"(lib)?ffi": f"libffi. Copyright Anthony Green, Red Hat, Inc and others. {_MIT}",
    r"libexpat": f"Expat. Copyright Thai Open Source Software Center Ltd, Clark Cooper and Expat's maintainers. {_MIT}",
    r"libmpdec": f"libmpdec. Copyright Stefan Krah. {_BSD}",
    r"vcruntime|msvcp|ucrtbase|api-ms-win": "Microsoft's C and C++ runtime, which Microsoft lets programs include.",
}
_HEAD = """\
peerloom-micro holds the software below, unchanged but for debugging symbols.

Its launcher is PyInstaller's bootloader. NumPy may bring GCC's Fortran runtime. Each is under the GPL with an
exception that sets no condition on a program that includes it. Where NumPy brings libquadmath, which is under the
LGPL, that is a separate file that you may replace, and NumPy's notice below says where its source is.
The source of each Python library is on the Python Package Index, under its name and version.
"""


def _licence_name(library: Distribution) -> str:
    about = library.metadata
    classifiers = [line.rpartition(":: ")[2] for line in about.get_all("Classifier", []) if line.startswith("License")]
    named = [*about.get_all("License-Expression", []), ", ".join(classifiers), *about.get_all("License", [])]
    return str(next(filter(None, named), "")).partition("\n")[0]


def _library_notice(library: Distribution) -> str:
    title, licence = f"{library.name} {library.version}", _licence_name(library)
    if "GPL" in licence:
        raise UsageError(f"{title} is under the {licence}, and the sidecar must hold no such code")
    files = [Path(str(file.locate())) for file in library.files or () if _LICENCE_FILE.match(file.name)]
    texts = dict.fromkeys(path.read_text("utf-8", "replace").strip() for path in files if path.is_file())
    if not licence and not texts:
        raise UsageError(f"{title} does not state its licence, so it cannot go into the sidecar")
    return "\n\n".join([f"{title}: {licence or 'see below'}", *texts])


def _python_notice() -> str:
    places = (
        Path(folder, name)
        for folder in (sysconfig.get_path("stdlib"), sys.base_prefix)
        for name in ("LICENSE.txt", "LICENSE_PYTHON.txt")
    )
    licence = next((path for path in places if path.is_file()), None)
    if licence is None:
        raise UsageError(f"the Python in {sys.base_prefix} has no LICENSE.txt; build with one from python.org")
    return f"Python {platform.python_version()}\n\n{licence.read_text('utf-8', 'replace').strip()}"


def _system_notices(files: Iterable[Path]) -> Iterator[str]:
    for path in files:
        known = [text for start, text in _SYSTEM_LIBRARIES.items() if re.match(start, path.name, re.IGNORECASE)]
        if not known:
            raise UsageError(
                f"the sidecar would hold {path}, whose licence is not known here. Build it in a new venv, "
                "with a Python from python.org or from the system's packages"
            )
        yield from filter(None, known)


def notices(libraries: Iterable[Distribution], system_files: Iterable[Path]) -> str:
    """`system_files` are the shared libraries that came with neither Python's modules nor a Python library."""
    parts = [
        _HEAD.strip(),
        *map(_library_notice, libraries),
        _python_notice(),
        *sorted(set(_system_notices(system_files))),
    ]
    return f"\n\n{'=' * 100}\n".join(parts) + "\n"
