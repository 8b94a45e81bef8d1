"""TorchRL's balanced, use-once batches: an ensemble of buffers, each with a ConsumingSampler. Prints samples a second.

Arguments: an .npz file with `rows` and `keys`, the capacity, the batch size, and the seconds to run.
"""

import json
import sys
import time

import numpy as np
import torch
import torchrl
from torchrl.data import LazyTensorStorage, ReplayBuffer, ReplayBufferEnsemble
from torchrl.data.replay_buffers import ConsumingSampler

torch.set_num_threads(1)
data, (capacity, batch, seconds) = np.load(sys.argv[1]), map(int, sys.argv[2:])
rows, keys = torch.from_numpy(data["rows"]), torch.from_numpy(data["keys"])
count = int(keys.max()) + 1
buffers = [ReplayBuffer(storage=LazyTensorStorage(capacity), sampler=ConsumingSampler()) for _ in range(count)]
ensemble = ReplayBufferEnsemble(*buffers, sample_from_all=True, batch_size=batch)


def add():
    for key, buffer in enumerate(buffers):
        buffer.extend(rows[keys == key])


for _ in range(capacity * count // len(rows)):
    add()
drawn, started = 0, time.perf_counter()
while time.perf_counter() - started < seconds:
    for _ in range(len(rows) // batch):
        sample = ensemble.sample()
        drawn += batch
    add()
rate = drawn / (time.perf_counter() - started)
print(json.dumps({"version": torchrl.__version__, "rate": rate}))
