"""The optimizers that `training.optimizer` can name."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path

from torch import nn, optim

from peerloom.netflow.base.errors import UsageError
from peerloom.node.releases.model_spec import TrainingSpec
from peerloom.trainer import user_code

_BUILT_IN: dict[str, Callable[..., optim.Optimizer]] = {
    "adamw": functools.partial(optim.AdamW, fused=True),
    "sgd": functools.partial(optim.SGD, momentum=0.9, nesterov=True),
    "rmsprop": optim.RMSprop,
}


def build_optimizer(parameters: Iterable[nn.Parameter], settings: TrainingSpec, folder: Path) -> optim.Optimizer:
    """The studio's own, written "module:name", is looked for in `folder` and called as PyTorch's are."""
    name = settings.optimizer
    build = _BUILT_IN.get(name) or user_code.load(name, folder)
    try:
        optimizer = build(list(parameters), lr=settings.learning_rate, weight_decay=settings.decay)
    except TypeError as error:
        raise UsageError(f"{name!r} must take the parameters, `lr` and `weight_decay`: {error}") from error
    if not isinstance(optimizer, optim.Optimizer):
        raise UsageError(f"{name!r} must return a torch.optim.Optimizer")
    return optimizer
