"""Which of Peerloom's extras brings each library that a plain install lacks, and what to tell a user who needs one."""

import importlib.util

from peerloom.netflow.base.errors import UsageError

EXTRAS = {  # By the name under which the library is imported. A test holds this table to pyproject.toml.
    **dict.fromkeys(["dns", "libp2p", "multiaddr"], "edge"),
    **dict.fromkeys(["PIL", "duckdb", "fsspec", "h5py", "pyarrow", "rich"], "data"),
    **dict.fromkeys(
        ["huggingface_hub", "onnx", "onnxscript", "scipy", "tensorboardX", "tokenizers", "torch"], "trainer"
    ),
    "gymnasium": "gym",
    "mlflow": "mlflow",
    "pettingzoo": "pettingzoo",
    "PyInstaller": "sidecar",
    "packaging": "sidecar",
}


def install_advice(module: str | None) -> str | None:
    """What to do about a module that is missing, or None if no extra brings it."""
    library = (module or "").partition(".")[0]
    if library not in EXTRAS:
        return None
    extra = EXTRAS[library]
    return f"this needs {library}: install Peerloom with its `{extra}` extra (in a checkout: pip install '.[{extra}]')"


def require(library: str, otherwise: str = "") -> None:
    """Refuse at once where a library is missing, rather than after work has begun. It is not imported."""
    if importlib.util.find_spec(library) is None:
        raise UsageError(f"{install_advice(library)} {otherwise}".strip())
