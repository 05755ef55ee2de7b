"""Mixed-precision training: matmuls in bfloat16, which is several times as fast on hardware that supports it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class MixedPrecisionModule(nn.Module):
    """A layer whose matmuls run in `training_dtype` in training mode. Its outputs stay in full precision.

    `torch.autocast` would cast the gates too, and bfloat16 has no value between 0.996 and 1.
    """

    training_dtype: torch.dtype | None = None

    def cast(self, x: Tensor) -> Tensor:
        return x if self.training_dtype is None or not self.training else x.to(self.training_dtype)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        cast_bias = None if bias is None else self.cast(bias)
        return F.linear(self.cast(x), self.cast(weight), cast_bias).to(weight.dtype)

    def run_rounded(self, module: nn.Module, *inputs: Any) -> Tensor:
        """Return `module(*inputs)` under autocast. For stateless third-party modules, such as a CNN."""
        if self.training_dtype is None or not self.training or (weight := next(module.parameters(), None)) is None:
            return module(*inputs)
        # A CUDA graph cannot replay autocast's weight cache.
        with torch.autocast(weight.device.type, self.training_dtype, cache_enabled=False):
            return module(*inputs).to(weight.dtype)


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` supports bfloat16 natively. Emulation is slow."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def round_products(model: nn.Module, dtype: torch.dtype | None) -> None:
    """Run the matmuls of `model` in `dtype` in training mode; None restores full precision."""
    for layer in model.modules():
        if isinstance(layer, MixedPrecisionModule):
            layer.training_dtype = dtype
