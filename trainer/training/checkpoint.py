"""A model's training folder.

    checkpoint.npz               weights, optimizer and progress; replacing it commits a generation
    samples/RANK/GENERATION.npz  what one rank's buffers held then
    samples/RANK/rows/           their rows
    curves/                      TensorBoard files
    run.msgpack                  when the weights were drawn afresh, and the last erasure before that

Only `samples/` holds players' data. It can be deleted while no trainer runs, and is then read from the vault again.
"""

import io
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from peerloom.netflow.base.disk import Disk
from peerloom.netflow.base.errors import MalformedError
from peerloom.netflow.base.wire import Message, check_format, decode, encode
from peerloom.trainer.data.examples import Array
from peerloom.trainer.tasks.schedules import Progress
from peerloom.trainer.training.process_group import ProcessGroup

CHECKPOINT_FORMAT = 1
CHECKPOINT_FILE = "checkpoint.npz"
_HEADER = "_header"


class CheckpointHeader(Message):
    generation: int
    settings: dict[str, str]  # What the model was trained under, by the project file's key.
    progress: Progress
    format: int = CHECKPOINT_FORMAT


class Checkpoints:
    def __init__(self, folder: Path, group: ProcessGroup) -> None:
        self._group, self._disk = group, Disk()
        self._file, self._samples = folder / CHECKPOINT_FILE, folder / "samples" / str(group.rank)
        self.rows_folder = self._samples / "rows"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for other in (folder / "samples").glob("*"):
            if other.name.isdigit() and int(other.name) >= group.size:
                shutil.rmtree(other, ignore_errors=True)

    def read(self) -> tuple[CheckpointHeader, dict[str, Array]] | None:
        """The header and the arrays of the `TrainState` and the task. Raises MalformedError if the file is damaged."""
        if not self._file.exists():
            return None
        arrays = _read(self._file)
        header = decode(arrays.pop(_HEADER, np.empty(0)).tobytes(), CheckpointHeader)
        check_format("the checkpoint", header.format, CHECKPOINT_FORMAT)
        return header, arrays

    def read_samples(self, generation: int) -> dict[str, Array]:
        return _read(self._samples / f"{generation}.npz")

    def discard_samples(self) -> None:
        shutil.rmtree(self._samples, ignore_errors=True)

    def write(self, header: CheckpointHeader, state: Mapping[str, Array], samples: Mapping[str, Array]) -> None:
        """Returns once the generation is committed for every rank."""
        kept = self._samples / f"{header.generation}.npz"
        self._samples.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._disk.write(kept, pack_arrays(samples))
        self._group.gather([0])
        if self._group.is_main:
            self._disk.write(self._file, pack_arrays({**state, _HEADER: np.frombuffer(encode(header), np.uint8)}))
        self._group.gather([0])
        for path in self._samples.iterdir():
            if path.is_file() and path != kept:
                path.unlink()


def pack_arrays(arrays: Mapping[str, Array]) -> bytes:
    data = io.BytesIO()
    np.savez(data, allow_pickle=False, **arrays)
    return data.getvalue()


def unpack_arrays(data: bytes) -> dict[str, Array]:
    with np.load(io.BytesIO(data), allow_pickle=False) as archive:
        return dict(archive)


def _read(path: Path) -> dict[str, Array]:
    try:
        return unpack_arrays(path.read_bytes())
    except (OSError, ValueError, EOFError, TypeError, NotImplementedError, RuntimeError, zipfile.BadZipFile) as error:
        raise MalformedError(f"{path} cannot be read: {error}") from error
