"""A studio's own modules and losses. Only files in the project's folder can be named, so a spec alone runs nothing."""

import hashlib
import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from peerloom.netflow.base.errors import UsageError

if TYPE_CHECKING:  # A process that only plays a game starts sooner without these.
    from peerloom.node.releases.model_spec import ModelSpec
    from peerloom.node.studio import Studio


def project_folder_of(studio: "Studio") -> Path:
    """Where the studio's own modules are."""
    return studio.project_file.parent if studio.project_file else studio.home


def source(reference: str, folder: Path) -> tuple[Path, bytes]:
    path = folder.joinpath(*reference.partition(":")[0].split(".")).with_suffix(".py")
    try:
        return path, path.read_bytes()
    except OSError as error:
        raise UsageError(f"{reference!r} needs the file {path}: {error.strerror}") from error


def load(reference: str, folder: Path) -> Any:
    """The object that "module:name" names. An edited file is read again."""
    path, code = source(reference, folder)
    key = f"peerloom_project_{hashlib.sha256(bytes(path) + code).hexdigest()[:16]}"
    if key not in sys.modules:
        if str(folder) not in sys.path:
            sys.path.append(str(folder))  # For the file's own imports.
        spec = importlib.util.spec_from_file_location(key, path)
        assert spec is not None
        module = sys.modules[key] = importlib.util.module_from_spec(spec)
        try:
            exec(compile(code, path, "exec"), module.__dict__)  # Cached bytecode can miss an edit within a second.
        except Exception as error:
            del sys.modules[key]
            raise UsageError(f"{path} does not load: {type(error).__name__}: {error}") from error
    name = reference.partition(":")[2]
    if not hasattr(sys.modules[key], name):
        raise UsageError(f"{path} defines no {name!r}")
    return getattr(sys.modules[key], name)


def code_digest(spec: "ModelSpec", folder: Path) -> str:
    """Changes when a file that the spec names does."""
    references = filter(None, (spec.network, spec.loss, *spec.features))
    return hashlib.sha256(b"".join(source(each, folder)[1] for each in references)).hexdigest()
