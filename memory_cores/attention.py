"""Causal attention over a key/value cache."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from recallrl.acceleration.numba_kernel import is_eager
from recallrl.common.checks import check_counts, check_multiple
from recallrl.memory_cores.contract import MemoryCore, State
from recallrl.memory_cores.linear import Linear
from recallrl.memory_cores.precision import MixedPrecisionModule

MIN_BLOCK_SIZE = 64


class WindowAttention(MixedPrecisionModule):
    """Each step attends to the last `window` steps of its own episode, itself included.

    Position embeddings are rotary. Every frequency completes an integer number of cycles in `period` steps, so a
    step counter modulo `period` gives exact relative positions on a stream of any length.
    """

    frequencies: Tensor

    def __init__(self, input_dim: int, hidden_size: int, heads: int, window: int) -> None:
        super().__init__()
        check_counts(heads=heads, window=window)
        check_multiple("hidden_size", hidden_size, 2 * heads, "two rotary channels for each head")
        self.heads, self.window, self.period = heads, window, 16 * window
        self.scores_per_step = heads * window
        self.cache_length = max(window - 1, 1)  # exporters reject empty tensors
        self.block_size = max(window // 8, MIN_BLOCK_SIZE)
        head_size = hidden_size // heads
        cache = (heads, self.cache_length, head_size)
        self.state_shapes: tuple[tuple[int, ...], ...] = (cache, cache, (1,))  # keys, values, step counter
        self.query_key_value = Linear(input_dim, 3 * hidden_size)
        self.output = Linear(hidden_size, hidden_size)
        cycles = torch.logspace(0, math.log10(self.period / 4), head_size // 2).round().long()
        # The first channel of each pair has the negated frequency, which gives its sine the sign that `_rotate` needs.
        self.register_buffer("frequencies", torch.cat([self.period - cycles, cycles]), persistent=False)

    def forward(
        self, x: Tensor, state: State, starts: Tensor | None, extra_key_value: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """`extra_key_value` [T, B, 2 · hidden_size] holds one more key/value pair per step, visible to it alone."""
        cached_keys, cached_values, counter = state
        position = self._compute_positions(counter, len(x), starts)  # [B, T]
        phase = (position.unsqueeze(-1) * self.frequencies % self.period).to(x.dtype)
        angle = phase.unsqueeze(1) * (2 * math.pi / self.period)
        rotation = angle.cos(), angle.sin()
        query, key, value = self._split_heads(self.query_key_value(x), 3)
        keys = torch.cat([cached_keys, _rotate(key, *rotation)], dim=2)
        values = torch.cat([cached_values, value], dim=2)
        # Once the window is full, only the position modulo the period matters.
        next_position = position[:, -1:] + 1
        counter = torch.minimum(next_position, next_position % self.period + self.period).to(x.dtype)
        state = (keys[:, :, -self.cache_length :], values[:, :, -self.cache_length :], counter)

        per_query = [_rotate(query, *rotation), position.clamp(max=self.window - 1)[:, None, :, None]]
        if extra_key_value is not None:
            key, value = self._split_heads(extra_key_value, 2)
            per_query += [_rotate(key, *rotation), value]
        keys, values, outputs = self.cast(keys), self.cast(values), []
        # A block of queries reads only the keys in its window, which keeps the cost linear in T.
        blocks = zip(*(tensor.split(self.block_size, dim=2) for tensor in per_query), strict=True)
        for index, block in enumerate(blocks):
            key_range = slice(index * self.block_size, (index + 1) * self.block_size + self.cache_length)
            attended = self._compute_attention(keys[:, :, key_range], values[:, :, key_range], *block)
            outputs.append(attended.permute(2, 0, 1, 3))
        packed = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return self.output(packed.flatten(2)), state

    def _compute_attention(
        self, keys: Tensor, values: Tensor, query: Tensor, max_distance: Tensor, *extra_key_value: Tensor
    ) -> Tensor:
        key_indices = torch.arange(keys.shape[2], device=query.device)
        query_indices = key_indices[self.cache_length :, None]
        distance = query_indices - key_indices
        visible = distance <= max_distance
        if len(query_indices) > 1:  # a single query has no future keys
            visible = visible & (distance >= 0)
        if extra_key_value:
            key, value = map(self.cast, extra_key_value)
            keys, values = torch.cat([keys, key], dim=2), torch.cat([values, value], dim=2)
            diagonal = query_indices == query_indices.T
            visible = torch.cat([visible, diagonal.expand(keys.shape[0], 1, -1, -1)], dim=3)
        # torch's fused CPU kernel is no faster in bfloat16, and its call overhead dominates for a single query.
        is_single_query = len(query_indices) == 1 and is_eager(query) and len(query) == 1
        if keys.is_cpu and (keys.dtype != query.dtype or is_single_query):
            scores = self.cast(query * query.shape[-1] ** -0.5) @ keys.mT
            return scores.add_(torch.where(visible, 0, scores.new_full((), -math.inf))).softmax(-1) @ values
        return F.scaled_dot_product_attention(self.cast(query), keys, values, attn_mask=visible)

    def _split_heads(self, packed: Tensor, tensor_count: int) -> tuple[Tensor, ...]:
        """Split [T, B, tensor_count · heads · size] into `tensor_count` tensors [B, heads, T, size]."""
        return packed.unflatten(-1, (tensor_count, self.heads, -1)).permute(2, 1, 3, 0, 4).unbind()

    @staticmethod
    def _compute_positions(counter: Tensor, length: int, starts: Tensor | None) -> Tensor:
        """Return each step's index within its episode, [B, T]."""
        position = counter.detach().long()
        if length == 1:  # ONNX has no cummax
            return position if starts is None else position.masked_fill(starts.T, 0)
        steps = torch.arange(length, device=position.device)
        if starts is None:
            return steps + position
        return steps - torch.where(starts.T, steps, -position).cummax(dim=1).values


def _rotate(vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply the rotary embedding, which pairs channel i with channel i + size / 2."""
    return torch.addcmul(vectors * cos, vectors.roll(vectors.shape[-1] // 2, dims=-1), sin)


class Attention(MemoryCore):
    """Multi-head attention over the last `window` inputs. The default, the horizon, is full attention."""

    def __init__(
        self, input_dim: int, hidden_size: int, horizon: int = 256, heads: int = 4, window: int | None = None
    ) -> None:
        super().__init__()
        self.output_dim = hidden_size
        self.attention = WindowAttention(input_dim, hidden_size, heads, horizon if window is None else window)

    def initial_state(self, batch_size: int) -> State:
        return tuple(self.zeros(batch_size, *shape) for shape in self.attention.state_shapes)

    def contents(self, state: State) -> State:
        return state[:2]

    def activations_per_step(self) -> int:
        return super().activations_per_step() + self.attention.scores_per_step

    def forward(self, x: Tensor, state: State, starts: Tensor | None = None) -> tuple[Tensor, State]:
        return self.attention(x, state, starts)
