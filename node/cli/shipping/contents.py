"""What goes into the frozen sidecar. Nothing gets in because it happens to be installed where the build runs."""

import re
import sys
from importlib.metadata import Distribution, distribution, packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

# Of Peerloom's requirements and theirs, those that only members and other programs' commands call.
_UNUSED_LIBRARIES = {"protobuf", "lz4", "orjson", "pip", "tabulate"}
_UNUSED_MODULES = (
    *(f"peerloom.{name}" for name in ("node.studio", "node.imports", "node.gym", "netflow.overlay.gossip")),
    *(f"numpy.{name}" for name in ("f2py", "fft", "polynomial", "testing", "_core._multiarray_tests")),
    *("zstandard._cffi", "zstandard.backend_cffi", *(("cffi", "pycparser") if sys.platform != "win32" else ())),
    # Python's own. They would bring in system libraries, of which readline and gdbm are under the GPL.
    *("readline", "curses", "dbm", "tkinter", "_uuid", "_bz2", "_lzma", "xml", "xmlrpc", "pyexpat"),
    *("pdb", "pydoc", "doctest", "unittest", "distutils", "multiprocessing", "_pydecimal", "tarfile"),
    *(f"_codecs_{name}" for name in ("cn", "hk", "iso2022", "jp", "kr", "tw") if sys.platform != "win32"),
)
_UNUSED_FILES = re.compile(
    r"(lib)?onnxruntime[.\d]*\.(so|dll|dylib)"  # The C library. The Python module has its own copy inside.
    r"|libstdc\+\+\.so|libgcc_s\.so"  # Every Linux has them, as every wheel assumes.
)


def libraries() -> dict[str, Distribution]:
    """The installed libraries that the sidecar may hold, by canonical name."""
    found: dict[str, Distribution] = {}
    waiting = ["peerloom"]
    while waiting:
        name = canonicalize_name(waiting.pop())
        if name not in found and name not in _UNUSED_LIBRARIES:
            found[name] = distribution(name)
            needs = map(Requirement, found[name].requires or ())
            waiting += [each.name for each in needs if each.marker is None or each.marker.evaluate({"extra": ""})]
    return found


def excluded_modules() -> list[str]:
    allowed = libraries().keys()
    others = (
        module
        for module, owners in packages_distributions().items()
        if not allowed & set(map(canonicalize_name, owners)) and module not in sys.stdlib_module_names
    )
    return sorted({*filter(str.isidentifier, others), *_UNUSED_MODULES})


def is_unused(file_name: str) -> bool:
    return _UNUSED_FILES.match(file_name) is not None
