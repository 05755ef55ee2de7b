"""Our extension of the anchor: each head's decay depends on the input."""

import math

import torch
from torch import Tensor

from recallrl.common.checks import check_counts, check_multiple
from recallrl.memory_cores.anchor import make_continuation_mask, update_anchors
from recallrl.memory_cores.contract import MemoryCore, State
from recallrl.memory_cores.layers import make_retention_logits
from recallrl.memory_cores.linear import Linear


class GatedAnchor(MemoryCore):
    """x_t = γ_t x_{t-1} + (1 - γ_t) p_t for each head, with γ_t = σ(W h_t + b) and x_0 = p_0.

    γ_t depends on the input alone, so this is still a linear scan, and x_t is still a convex combination
    of points in the unit ball. The initial time constants range from 2 steps to 2 horizons.
    """

    def __init__(self, input_dim: int, hidden_size: int, horizon: int = 256, heads: int = 8) -> None:
        super().__init__()
        check_counts(heads=heads)
        check_multiple("hidden_size", hidden_size, heads, "the number of heads")
        self.output_dim = hidden_size
        self.unit_variance = math.sqrt(hidden_size / heads)
        self.project = Linear(input_dim, hidden_size)
        self.gate = Linear(input_dim, heads)
        with torch.no_grad():
            self.gate.bias.copy_(make_retention_logits(heads, 2 * horizon))

    def initial_state(self, batch_size: int) -> State:
        return self.zeros(batch_size, self.output_dim), self.zeros(batch_size, 1)

    def contents(self, state: State) -> State:
        return state[:1]

    def gates(self, x: Tensor, state: State) -> Tensor:
        return self.gate(x).sigmoid() * state[1]

    def forward(self, x: Tensor, state: State, starts: Tensor | None = None) -> tuple[Tensor, State]:
        anchor, started = state
        gamma = self.gates(x, (anchor, make_continuation_mask(started, starts, len(x))))
        anchors = update_anchors(self.project(x), gamma, anchor, starts, self.triton)
        return anchors * self.unit_variance, (anchors[-1], torch.ones_like(started))
