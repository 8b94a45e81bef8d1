"""What every benchmark shares: the result row, the real data, and running a peer's script."""

import contextlib
import importlib
import json
import pkgutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from tests.support.environments import ROOT, SHARED_DATA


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


def rows_of_parts(package: ModuleType) -> list[Row]:
    """The rows of every module in a package of benchmarks. One whose data is absent is skipped."""
    rows = []
    for part in pkgutil.iter_modules(package.__path__):
        try:
            rows += rows_of(f"{package.__name__.removeprefix('benchmarks.')}.{part.name}")
        except SkippedError as reason:
            print(f"skipped {part.name}: {reason}", file=sys.stderr)
    return rows


def shared_data(name: str) -> Path:
    if not (SHARED_DATA / name).exists():
        raise SkippedError(f"the data is not at {SHARED_DATA / name}")
    return SHARED_DATA / name


def run_script(python: Path | str, script: str, *arguments: object) -> object:
    """Run a script of `benchmarks/peers/`, and return the JSON on the last line that it prints."""
    command = [python, ROOT / "benchmarks" / "peers" / script, *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()[-1])
