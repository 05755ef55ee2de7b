"""The interface of a memory core. `testing.check_core` verifies an implementation."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

State = tuple[Tensor, ...]
CACHED_ROWS = 2048  # steps x batch: chunks of this size fit in the CPU cache


class MemoryCore(nn.Module, ABC):
    """A causal map from a stream of inputs to a stream of outputs, with explicit state.

    The state is a flat tuple of real, fixed-shape tensors with the batch on axis 0, and all zeros is
    empty memory. Acting is `forward` with one time step, so that step must not branch on tensor values.
    """

    output_dim: int
    triton = True
    """Whether to use Triton's kernels on a CUDA device. `use_triton` sets it."""
    _origin: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("_origin", torch.zeros(()), persistent=False)

    @abstractmethod
    def initial_state(self, batch_size: int) -> State:
        """Return the all-zero state for `batch_size` independent rows."""

    @abstractmethod
    def forward(self, x: Tensor, state: State, starts: Tensor | None = None) -> tuple[Tensor, State]:
        """Map `x` [T, B, D] to an output [T, B, output_dim] and a new state; `state` is not modified.

        Where the boolean `starts` [T, B] is true, the row's state is reset before it reads `x[t]`.
        """

    def final_state(self, x: Tensor, state: State, starts: Tensor | None = None) -> State:
        """Return the state that `forward` would. A core with expensive outputs can override this to skip them."""
        chunk_size = max(CACHED_ROWS // x.shape[1], 16) if x.is_cpu else len(x)
        for index, chunk in enumerate(x.split(chunk_size)):
            chunk_starts = None if starts is None else starts.narrow(0, index * chunk_size, len(chunk))
            _, state = self(chunk, state, chunk_starts)
        return state

    def gates(self, x: Tensor, state: State) -> Tensor | None:
        """Return the fraction of each unit that is retained on reading `x` [B, D], or None. For diagnostics."""
        return None

    def contents(self, state: State) -> State:
        """Return the tensors of `state` that hold memories, without counters and flags. For diagnostics."""
        return state

    def flatten_contents(self, state: State, rows: int) -> Tensor:
        """Return `contents` concatenated to [rows, units]. A stateless core has zero units."""
        return torch.cat([self.zeros(rows, 0), *(tensor.flatten(1) for tensor in self.contents(state))], dim=1)

    def activations_per_step(self) -> int:
        """Estimate how many elements one step of one row saves for the backward pass."""
        return 8 * self.output_dim

    def zeros(self, *shape: int) -> Tensor:
        """Return zeros with this core's device and dtype."""
        return self._origin.new_zeros(shape)


def use_triton(model: nn.Module, enabled: bool) -> None:
    """Set `triton` on every core of `model`. It has no effect on a CPU."""
    for core in model.modules():
        if isinstance(core, MemoryCore):
            core.triton = enabled


def forget(memory: Tensor, starts: Tensor | None) -> Tensor:
    """Return `memory` [B, ...] with zeros in the rows where `starts` [B] is true."""
    if starts is None:
        return memory
    return memory.masked_fill(starts.view(-1, *[1] * (memory.dim() - 1)), 0)
