"""The ranks that train one model together. Each call is collective: every rank makes it, in the same order."""

import os
import platform
from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from peerloom.trainer.data.examples import Array


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    if platform.machine() == "aarch64":
        # There it is slower on small layers, and ignores the thread limit.
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    return torch.device("cpu")


class ProcessGroup:
    """The default process group, or a group of one."""

    def __init__(self, *, alone: bool = False) -> None:
        joined = not alone and dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        self.is_main = self.rank == 0

    @classmethod
    def join(cls) -> "ProcessGroup":
        """Form the group that torchrun has described in the environment."""
        if (device := best_device()).type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        return cls()

    def leave(self) -> None:
        dist.destroy_process_group()

    def gather(self, numbers: Sequence[float]) -> Array:
        """Each rank's numbers, a row for each. No rank goes on before all have called."""
        table = np.zeros((self.size, len(numbers)))
        table[self.rank] = numbers
        if self.size > 1:
            dist.all_reduce(torch.from_numpy(table))
        return table

    def copy(self, tensors: Iterable[Tensor], source: int = 0) -> None:
        """Overwrite each rank's tensors with those of one."""
        for tensor in tensors if self.size > 1 else ():
            dist.broadcast(tensor.detach(), source)

    def broadcast(self, data: bytes) -> bytes:
        """The main rank's bytes."""
        buffer = torch.zeros(int(self.gather([len(data)])[0, 0]), dtype=torch.uint8)
        if self.is_main:
            buffer.numpy()[:] = np.frombuffer(data, np.uint8)
        self.copy([buffer])
        return buffer.numpy().tobytes()
