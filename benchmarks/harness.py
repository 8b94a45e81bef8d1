"""What every benchmark shares: the result row, and peers' environments."""

import contextlib
import hashlib
import importlib
import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SHARED_DATA = ROOT.parent / "shared" / "data"


class SkippedError(Exception):
    """The benchmark cannot run here, for the reason given."""


@dataclass(frozen=True)
class Row:
    name: str
    unit: str
    ours: float
    peer_name: str  # With its version. A stated limit or a floor stands in where no peer exists.
    peer: float
    target: float  # The ratio to reach.
    higher_is_better: bool = False

    def __post_init__(self) -> None:
        for figure in ("ours", "peer", "target"):  # JSON cannot hold NumPy's numbers.
            object.__setattr__(self, figure, float(getattr(self, figure)))

    @property
    def ratio(self) -> float:
        """Above 1, we are ahead."""
        better, worse = (self.ours, self.peer) if self.higher_is_better else (self.peer, self.ours)
        return better / max(worse, 1e-9)

    @property
    def met(self) -> bool:
        return self.ratio >= self.target


def rows_of(name: str) -> list[Row]:
    with contextlib.redirect_stdout(sys.stderr):
        return importlib.import_module(f"benchmarks.{name}").run()


def shared_data(name: str) -> Path:
    if not (SHARED_DATA / name).exists():
        raise SkippedError(f"the data is not at {SHARED_DATA / name}")
    return SHARED_DATA / name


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


def run_script(python: Path | str, script: str, *arguments: object) -> object:
    """Run a script of `benchmarks/peers/`, and return the JSON on the last line that it prints."""
    command = [python, ROOT / "benchmarks" / "peers" / script, *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()[-1])
