"""The base class of the LSTM and the GRU: the weight layout, and the interface to cuDNN and oneDNN."""

from typing import Any

import torch
from torch import Tensor, nn

from recallrl.acceleration.numba_kernel import is_eager
from recallrl.memory_cores.contract import MemoryCore, State
from recallrl.memory_cores.linear import Linear

MIN_FUSED_STEPS = 16


class GatedRNN(MemoryCore):
    def __init__(self, input_dim: int, hidden_size: int, gate_count: int) -> None:
        super().__init__()
        self.output_dim = hidden_size
        self.inputs = Linear(input_dim, gate_count * hidden_size)
        # [in, out], the transpose of torch's layout, which is the order in which the kernel reads it.
        bound = hidden_size**-0.5
        self.recurrent = nn.Parameter(torch.empty(hidden_size, gate_count * hidden_size).uniform_(-bound, bound))

    def gates(self, x: Tensor, state: State) -> Tensor:
        """Return the second gate: the LSTM's forget gate, or the GRU's update gate."""
        return (self.inputs(x) + state[0] @ self.recurrent).split(self.output_dim, -1)[1].sigmoid()

    @staticmethod
    def should_use_fused(x: Tensor, starts: Tensor | None) -> bool:
        """torch's fused layers do not support resets, and have a high call overhead."""
        return starts is None and len(x) >= MIN_FUSED_STEPS and is_eager(x)

    def make_fused_arguments(self) -> tuple[Any, ...]:
        """Return the arguments of `torch.lstm` and `torch.gru` after the state. cuDNN needs one flat weight buffer."""
        tensors = [self.inputs.weight, self.recurrent.T, self.inputs.bias, torch.zeros_like(self.inputs.bias)]
        flat = torch.cat([tensor.flatten() for tensor in tensors]).split([tensor.numel() for tensor in tensors])
        weights = [segment.view(tensor.shape) for segment, tensor in zip(flat, tensors, strict=True)]
        biases, layers, dropout, bidirectional, batch_first = True, 1, 0.0, False, False
        return weights, biases, layers, dropout, torch.is_grad_enabled(), bidirectional, batch_first
