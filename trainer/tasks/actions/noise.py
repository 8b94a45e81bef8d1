"""Random numbers from a seed, in operators that every ONNX runtime has, and the same on all of them.

It is tabulation hashing. The seed's remainders by five primes pick five rows of a table of random integers, and their
sum, modulo `RANGE`, is uniform. Nothing overflows 32 bits, and neighbouring seeds give unrelated numbers.
"""

import hashlib

import numpy as np
import torch
from torch import Tensor, nn

PRIMES = (61, 59, 53, 47, 43)  # Seeds that differ by their product, 385 million, draw the same numbers.
RANGE = 2**23
STRIDE, SEEDS = 238_228_409, 2**30  # A carried seed moves on by a stride, so that seeds 0, 1, 2 start unlike runs.


class GumbelNoise(nn.Module):
    """Gives `count` values for each seed. The largest logit plus such a value is a draw from the logits' softmax."""

    primes: Tensor
    table: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        words = np.frombuffer(hashlib.shake_128(b"peerloom noise").digest(4 * PRIMES[0] * count), "<u4")
        odd = (words % RANGE | 1).astype(np.int32)  # Five of them never sum to a multiple of the range.
        self.register_buffer("primes", torch.tensor(PRIMES, dtype=torch.int32), persistent=False)
        self.register_buffer("table", torch.from_numpy(odd.reshape(PRIMES[0], count)), persistent=False)

    def forward(self, seeds: Tensor) -> Tensor:
        rows = nn.functional.embedding(seeds.unsqueeze(1) % self.primes, self.table)
        uniform = (rows.sum(1, dtype=torch.int32) % RANGE).float()
        return -torch.div(float(RANGE), uniform).log().log()


def next_seeds(seeds: Tensor) -> Tensor:
    return seeds % SEEDS + STRIDE
