"""Dropout for training on a CPU, where PyTorch's own costs a small network a tenth of each step.

PyTorch draws a random double for each value. This cuts each random 64-bit number into four.
"""

import torch
from torch import Tensor, nn

LEVELS = 2**16


class QuickDropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        dropped = round(self.p * LEVELS)
        if not self.training or input.device.type != "cpu" or not 0 < dropped < LEVELS:
            return super().forward(input)
        bits = torch.empty(input.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        kept = bits.view(torch.int16)[: input.numel()].view(input.shape) >= dropped - LEVELS // 2
        return input * kept.view(torch.uint8).to(input.dtype).mul_(LEVELS / (LEVELS - dropped))


def quicken_dropout(network: nn.Module) -> None:
    """Replace each plain `nn.Dropout`, in the studio's own network too."""
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Dropout and not child.inplace:
                setattr(parent, name, QuickDropout(child.p))
