"""A small causal network in which only the memory cores mix information across time."""

from typing import Any

import torch
from torch import Tensor, nn

from recallrl.acceleration.capture import CapturedFunction
from recallrl.acceleration.numba_kernel import is_eager
from recallrl.memory_cores import Backbone, MemoryCore, State
from recallrl.memory_cores.footprint import count_bytes
from recallrl.memory_cores.layers import Dropout, make_layer_norm

# Above these sizes capture gains nothing: a replay copies the state, and torch multiplies large matrices faster.
MAX_CAPTURED_STATE_BYTES, MAX_CAPTURED_DIM = 2**22, 128
BLOCK_OPTIONS: dict[str, Any] = {"norm": True, "mlp": True}
LossAndState = tuple[Tensor, State | None]


class SequenceModel(nn.Module):
    """inputs [T, B, ...] -> `embed` -> pre-norm Transformer blocks -> features [T, B, width], the input of `head`.

    :param shared_memory: use one core, in the first block, instead of one per block.
    :param input_width: the output size of `embed`, if it differs from `width`.
    :param step_dropout: the fraction of steps whose whole input is zeroed in training.
    :param output_dropout: the dropout probability of the features.
    """

    def __init__(
        self,
        embed: nn.Module,
        head: nn.Module,
        core: str | type[MemoryCore],
        width: int,
        n_layers: int,
        dropout: float = 0.0,
        shared_memory: bool = False,
        *,
        input_width: int | None = None,
        step_dropout: float = 0.0,
        output_dropout: float = 0.0,
        **core_kwargs: Any,
    ) -> None:
        super().__init__()
        options: Any = BLOCK_OPTIONS | {"dropout": dropout, "shared_memory": shared_memory, "core_kwargs": core_kwargs}
        self.backbone = Backbone(core, input_width or width, n_layers, width=width, **options)
        self.embed, self.dropout, self.norm, self.head = embed, Dropout(dropout), make_layer_norm(width), head
        self.step_dropout, self.output_dropout = Dropout(step_dropout), Dropout(output_dropout)
        self.captured_step = CapturedFunction(SequenceModel._run_layers, self)

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    @property
    def width(self) -> int:
        return self.backbone.output_dim

    def initial_state(self, batch_size: int) -> State:
        return self.backbone.initial_state(batch_size)

    def forward(self, inputs: Tensor, state: State | None = None, last_only: bool = False) -> tuple[Tensor, State]:
        """Return the features and the final state. With `last_only`, the features are [1, B, width]."""
        inputs = inputs.to(self.device)
        if not self._is_streaming(inputs, state):
            return self._run_layers(inputs, state, last_only)
        with self.captured_step.lock:  # the next call overwrites the results
            features, next_state = self.captured_step(inputs, state)
            return features.clone(), tuple(map(Tensor.clone, next_state))

    def _is_streaming(self, inputs: Tensor, state: State | None) -> bool:
        """Return whether this is one small inference step, whose time would be dominated by Python overhead."""
        if self.training or torch.is_grad_enabled() or state is None or not is_eager(inputs):
            return False
        step_count, batch_size = inputs.shape[:2]
        has_small_state = count_bytes(state) <= MAX_CAPTURED_STATE_BYTES
        has_small_matmuls = batch_size == 1 or max(batch_size, self.width) <= MAX_CAPTURED_DIM
        return step_count == 1 and has_small_state and has_small_matmuls

    def _run_layers(self, inputs: Tensor, state: State | None, last_only: bool = False) -> tuple[Tensor, State]:
        x = self.dropout(self.embed(inputs))
        if self.training and self.step_dropout.p:
            x = x * self.step_dropout(torch.ones_like(x[..., :1]))
        x, state = self.backbone(x, self.initial_state(x.shape[1]) if state is None else state, last_only=last_only)
        return self.output_dropout(self.norm(x)), state


def make_vector_embedding(input_dim: int, width: int) -> nn.Linear:
    embed = nn.Linear(input_dim, width)
    nn.init.zeros_(embed.bias)  # a random bias would add a constant as large as the low-dimensional input
    return embed
