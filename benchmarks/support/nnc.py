"""nncodec, the MPEG NNC standard, in its own environment, coding the same differences as we do."""

import json
import math
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from peerloom.node.models.version import Arrays
from tests.support.environments import ROOT, peer_python

NAME = "nncodec 2.1"
QP_DENSITY = 2  # The step doubles with every 4 of qp.
# One of each list is chosen. "offset" is that of the vectors' qp from the matrices'.
CHOICES = {
    "opt_qp": [False, True],
    "offset": [-4, -8, -12, 0, 4],
    "row_skipping": [False, True],
    "use_dq": [True, False],
    "lambda_scale": [0, 0.1],
    "scan_order": [0, 1],
}


@dataclass(frozen=True)
class Coded:
    tensors: Arrays
    qp: int
    size_bytes: float
    kl: float


def changed(held: Arrays, target: Arrays) -> list[str]:
    return [name for name in target if not np.array_equal(held[name], target[name])]


class Nnc:
    def __init__(self, process: subprocess.Popen, file: Path) -> None:
        self._process, self._file = process, file

    def size_bytes(self, held: Arrays, target: Arrays, qp: int, settings: dict, chain: str = "") -> int:
        """Naming a `chain` turns on temporal contexts, and makes this difference the context of the next."""
        np.savez(
            self._file, **{str(index): target[name] - held[name] for index, name in enumerate(changed(held, target))}
        )
        options = {key: value for key, value in settings.items() if key != "offset"}
        options |= {"qp": qp, "nonweight_qp": qp + settings["offset"], "qp_density": QP_DENSITY}
        request = {"file": str(self._file), "settings": options, "chain": chain}
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())["bytes"]

    def code(self, held: Arrays, target: Arrays, qp: int, settings: dict, kl_of: Callable[[Arrays], float]) -> Coded:
        size_bytes, names = self.size_bytes(held, target, qp, settings), changed(held, target)
        with np.load(self._file) as decoded:  # It leaves out a difference that is all zeros.
            tensors = {**held, **{name: held[name] + decoded.get(str(index), 0) for index, name in enumerate(names)}}
        return Coded(tensors, qp, size_bytes, kl_of(tensors))

    def code_to(self, kl: float, held: Arrays, target: Arrays, qp: int, settings: dict, kl_of: Callable) -> Coded:
        """The coarsest qp within `kl`, searched from `qp`. Its size is lowered to what exactly `kl` would take."""
        fine = coarse = self.code(held, target, qp, settings, kl_of)
        while fine.kl > kl:
            coarse, fine = fine, self.code(held, target, fine.qp - 1, settings, kl_of)
        while coarse.kl <= kl:
            fine, coarse = coarse, self.code(held, target, coarse.qp + 1, settings, kl_of)
        size_bytes = np.interp(math.log(kl), np.log([fine.kl, coarse.kl]), [fine.size_bytes, coarse.size_bytes])
        return Coded(fine.tensors, fine.qp, min(float(size_bytes), fine.size_bytes), fine.kl)

    def best_settings(self, kl: float, held: Arrays, target: Arrays, kl_of: Callable) -> tuple[dict, int]:
        """Each option in turn, keeping what is smaller at equal fidelity."""
        settings = {key: values[0] for key, values in CHOICES.items()}
        best = self.code_to(kl, held, target, -29, settings, kl_of)
        for key, values in CHOICES.items():
            for value in values[1:]:
                coded = self.code_to(kl, held, target, best.qp, settings | {key: value}, kl_of)
                if coded.size_bytes < best.size_bytes:
                    best, settings = coded, settings | {key: value}
        return settings, best.qp


@contextmanager
def started() -> Iterator[Nnc]:
    python = peer_python(["numpy<2", "setuptools", "wheel", "pybind11", "tqdm"], ["--no-deps", "nncodec==2.1.*"])
    command = [python, ROOT / "benchmarks" / "peers" / "nnc_server.py"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process,
    ):
        yield Nnc(process, Path(folder) / "differences.npz")
