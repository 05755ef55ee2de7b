"""The backbone's stateless layers, and the initialisation of gates."""

import math

import torch
from torch import Tensor, nn

from recallrl.memory_cores.groups import set_group


class Dropout(nn.Dropout):
    """Splits each 64-bit random number into four samples. One number per element costs a fifth of CPU training time."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p and input.is_cpu):
            return super().forward(input)
        samples = torch.empty(input.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
        mask = samples[: input.numel()].to(input.dtype).ge_(2**16 * (self.p - 0.5))
        return input * mask.view(input.shape).div_(1 - self.p)


def make_layer_norm(width: int) -> nn.LayerNorm:
    norm = nn.LayerNorm(width)
    set_group(norm, "weight", weight_decay=True)  # otherwise it could grow to cancel the next layer's weight decay
    return norm


def make_retention_logits(count: int, max_time_constant: float, min_time_constant: float = 2.0) -> Tensor:
    """Return biases b with σ(b) = 1 - 1/τ, for time constants τ with τ - 1 spaced log-uniformly.

    A gate g retains g^n of a value after n steps, so g = 1/2 decays fast.
    """
    high = math.log(max(max_time_constant, min_time_constant) - 1)
    return torch.linspace(high, math.log(min_time_constant - 1), count)
