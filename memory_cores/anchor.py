"""Bounded exponential anchor memory, as its authors describe it."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recallrl.common.checks import check_choice, check_counts, check_multiple, check_range
from recallrl.memory_cores.attention import WindowAttention
from recallrl.memory_cores.contract import MemoryCore, State
from recallrl.memory_cores.linear import Linear
from recallrl.memory_cores.ops.scan import linear_scan
from recallrl.memory_cores.ops.unit_scaling import scale_to_lengths


def compute_default_gamma(horizon: int) -> float:
    """Return γ = 1 - N^(-1/2) + 1/(2N), which minimises the expected squared attachment cost of N points."""
    return 1 - horizon**-0.5 + 0.5 / horizon


def compute_cost_bound(gamma: float, alpha: float = 2.0) -> float:
    """Return (2 / (1 + γ))^α, the upper bound on the long-run mean of ‖p_t - x_{t-1}‖^α, for 0 < α ≤ 3."""
    return (2 / (1 + gamma)) ** alpha


def make_continuation_mask(started: Tensor, starts: Tensor | None, step_count: int) -> Tensor:
    """Return [T, B, 1] with 0 on an episode's first step and 1 after it. Multiplying γ by it gives x_0 = p_0."""
    continues = started[None] if step_count == 1 else F.pad(started[None], (0, 0, 0, 0, 0, step_count - 1), value=1)
    return continues if starts is None else continues.masked_fill(starts.unsqueeze(-1), 0)


def update_anchors(projected: Tensor, gamma: Tensor, anchor: Tensor, starts: Tensor | None, triton: bool) -> Tensor:
    """Return every x_t = γ_t x_{t-1} + (1 - γ_t) p_t, where p_t is `projected[t]` normalised per head."""
    return linear_scan(gamma, scale_to_lengths(projected, 1 - gamma, triton), anchor, starts, triton=triton)


class Anchor(MemoryCore):
    """x_0 = p_0 and x_t = γ x_{t-1} + (1 - γ) p_t. Step t reads x_{t-1} (p_0 on the first step) and its input.

    :param gamma: defaults to `compute_default_gamma(horizon)`.
    :param heads: the number of anchors, each bounded by its own unit ball.
    :param read: "context" concatenates the anchor with the input; "key-value" makes it one key/value pair,
        which is attended together with the last `window` inputs, the current one included.
    """

    def __init__(
        self,
        input_dim: int,
        hidden_size: int,
        horizon: int = 256,
        gamma: float | None = None,
        heads: int = 1,
        read: str = "context",
        window: int = 1,
    ) -> None:
        super().__init__()
        self.gamma = compute_default_gamma(horizon) if gamma is None else gamma
        check_range(0, 1, gamma=self.gamma)
        check_counts(heads=heads, window=window)
        check_multiple("hidden_size", hidden_size, heads, "the number of heads")
        check_choice("read mode", read, ["context", "key-value"])
        if read == "context" and window > 1:
            raise ValueError("window > 1 requires read='key-value'")
        self.heads, self.unit_variance = heads, math.sqrt(hidden_size / heads)
        self.output_dim = hidden_size
        self.project = Linear(input_dim, hidden_size)
        self.read: ContextRead | KeyValueRead = (
            ContextRead(input_dim, hidden_size)
            if read == "context"
            else KeyValueRead(input_dim, hidden_size, heads, window)
        )

    def initial_state(self, batch_size: int) -> State:
        anchor, started = self.zeros(batch_size, self.output_dim), self.zeros(batch_size, 1)
        return anchor, started, *(self.zeros(batch_size, *shape) for shape in self.read.state_shapes)

    def contents(self, state: State) -> State:
        return state[:1]

    def activations_per_step(self) -> int:
        scores = self.read.attention.scores_per_step if isinstance(self.read, KeyValueRead) else 0
        return super().activations_per_step() + scores

    def gates(self, x: Tensor, state: State) -> Tensor:
        return self.gamma * state[1].expand(-1, self.heads)

    def forward(self, x: Tensor, state: State, starts: Tensor | None = None) -> tuple[Tensor, State]:
        anchor, started, *cache = state
        continues = make_continuation_mask(started, starts, len(x))
        gamma = self.gamma * continues.expand(-1, -1, self.heads)
        anchors = update_anchors(self.project(x), gamma, anchor, starts, self.triton)
        previous = torch.lerp(anchors, torch.cat([anchor[None], anchors[:-1]]), continues)
        output, new_cache = self.read(x, previous * self.unit_variance, tuple(cache), starts)
        return output, (anchors[-1], torch.ones_like(started), *new_cache)


class ContextRead(nn.Module):
    state_shapes: tuple[tuple[int, ...], ...] = ()

    def __init__(self, input_dim: int, hidden_size: int) -> None:
        super().__init__()
        self.mix = Linear(input_dim + hidden_size, hidden_size)

    def forward(self, x: Tensor, anchors: Tensor, cache: State, starts: Tensor | None) -> tuple[Tensor, State]:
        return self.mix(torch.cat([x, anchors], dim=-1)), cache


class KeyValueRead(nn.Module):
    def __init__(self, input_dim: int, hidden_size: int, heads: int, window: int) -> None:
        super().__init__()
        self.attention = WindowAttention(input_dim, hidden_size, heads, window)
        self.state_shapes = self.attention.state_shapes
        self.key_value = Linear(hidden_size, 2 * hidden_size, bias=False)

    def forward(self, x: Tensor, anchors: Tensor, cache: State, starts: Tensor | None) -> tuple[Tensor, State]:
        return self.attention(x, cache, starts, extra_key_value=self.key_value(anchors))
