"""Where the checkout and the real data are, and the Python environments in which other tools run."""

import hashlib
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SHARED_DATA = ROOT.parent / "shared" / "data"


def peer_python(*installs: Sequence[str]) -> Path:
    """The interpreter of an environment made once, by one `pip install` for each list of arguments."""
    folder = ROOT / f".venv-peer-{hashlib.sha256(repr(installs).encode()).hexdigest()[:8]}"
    python = folder / "bin" / "python"
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        for arguments in installs:
            subprocess.run([python, "-m", "pip", "install", "-q", *arguments], check=True, stdout=sys.stderr)
        (folder / "ready").touch()
    return python
