"""What goes into the frozen sidecar. Nothing gets in because it happens to be installed where the build runs."""

import re
import subprocess
import sys
from importlib.metadata import Distribution, distribution, packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from peerloom.netflow.base.errors import UsageError

# Of Peerloom's requirements and theirs, those that only members and other programs' commands call.
_UNUSED_LIBRARIES = {"protobuf", "lz4", "orjson", "pip", "tabulate"}
_UNUSED_MODULES = (
    *(f"peerloom.{name}" for name in ("node.studio", "node.imports", "node.gym", "netflow.overlay.gossip")),
    *(f"numpy.{name}" for name in ("f2py", "fft", "polynomial", "testing", "_core._multiarray_tests")),
    *("zstandard._cffi", "zstandard.backend_cffi", *(("cffi", "pycparser") if sys.platform != "win32" else ())),
    # Python's own. They would bring in system libraries, of which readline and gdbm are under the GPL.
    *("readline", "curses", "dbm", "tkinter", "_uuid", "_bz2", "_lzma", "xml", "xmlrpc", "pyexpat"),
    *("pdb", "pydoc", "doctest", "unittest", "distutils", "_pydecimal", "tarfile"),
    *(f"_codecs_{name}" for name in ("cn", "hk", "iso2022", "jp", "kr", "tw") if sys.platform != "win32"),
)
_UNUSED_FILES = re.compile(
    r"(lib)?onnxruntime[.\d]*\.(so|dll|dylib)"  # The C library. The Python module has its own copy inside.
    r"|libstdc\+\+\.so|libgcc_s\.so"  # Every Linux has them, as every wheel assumes.
)
_LOAD_ALL = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))
import peerloom.node.cli.run, peerloom.node.daemon.process, peerloom.node.http.dashboard.service
import peerloom.node.daemon.native.sidecar, peerloom.node.sidecar.process
print(*{module.__spec__.name for module in list(sys.modules.values()) if getattr(module, "__spec__", None)})
"""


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


def loaded_modules() -> set[str]:
    """What a device really imports as it starts. PyInstaller reads source, and misses what libraries load by name.

    The excluded modules cannot be imported meanwhile, so this also shows that a device starts without them.
    """
    command = [sys.executable, "-P", "-c", _LOAD_ALL, *excluded_modules()]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise UsageError(f"a device needs a module that the sidecar leaves out: {done.stderr.splitlines()[-1]}")
    return set(done.stdout.split())


def is_unused(file_name: str) -> bool:
    return _UNUSED_FILES.match(file_name) is not None
