"""An L1 penalty on the default network's hidden layers, applied between optimizer steps as in proximal descent.

In a game's table of inputs, few columns bear on any one decision. Weight decay and dropout treat all directions alike,
so with little data a network learns chance patterns from the rest. The penalty removes the weights that the data does
not clearly ask for. As in the lasso, it shrinks with the square root of the dataset's size, so much data is unaffected.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from peerloom.node.releases.model_spec import TrainingSpec
from peerloom.trainer.tasks.objective import REGULARIZE_EVERY

SPARSITY = 0.5


@torch.no_grad()
def shrink(weights: Iterable[Tensor], settings: TrainingSpec, batch_share: float, *, by_default: bool) -> None:
    """`batch_share` is a batch's share of the dataset.

    AdamW scales a gradient's noise in one batch to 1, and so that of its mean over the dataset to √`batch_share`. A
    weight stays at zero unless its mean gradient is `sparsity` times as large as that.
    """
    sparsity = SPARSITY * by_default if settings.sparsity is None else settings.sparsity
    threshold = REGULARIZE_EVERY * settings.learning_rate * sparsity * math.sqrt(min(batch_share, 1))
    for weight in weights if threshold and settings.optimizer == "adamw" else ():
        weight.copy_(functional.softshrink(weight, threshold))
