"""Associative recall: a matrix memory that is updated with the gated delta rule."""

import math

import torch
from torch import Tensor

from recallrl.common.checks import check_counts, check_multiple
from recallrl.memory_cores.contract import MemoryCore, State
from recallrl.memory_cores.layers import make_retention_logits
from recallrl.memory_cores.legacy_names import LegacyNamesModule
from recallrl.memory_cores.linear import Linear
from recallrl.memory_cores.ops.delta import run_delta_rule
from recallrl.memory_cores.ops.unit_scaling import scale_to_lengths

MAX_HORIZONS = 100  # the upper bound on a time constant, in horizons


class Delta(MemoryCore, LegacyNamesModule):
    """Each step stores a value under a key, replacing the key's previous value, and then looks up a query.

    The key depends on the current and the previous input, so a query can retrieve an input's successor. Keys and
    values have unit norm and α < 1, so the norm of S stays below `MAX_HORIZONS` · `horizon`.

    :param heads: the number of matrices. Each holds about as many pairs as it has rows, `hidden_size / heads`.
    """

    legacy_names = (("keep", "decay_gate"), ("rate", "write_gate"))

    def __init__(self, input_dim: int, hidden_size: int, horizon: int = 256, heads: int = 2) -> None:
        super().__init__()
        check_counts(heads=heads)
        check_multiple("hidden_size", hidden_size, heads, "the number of heads")
        self.output_dim, self.heads, self.head_size = hidden_size, heads, hidden_size // heads
        self.max_decay = 1 - 1 / (MAX_HORIZONS * horizon)
        self.query = Linear(input_dim, hidden_size)
        self.key = Linear(input_dim, hidden_size)
        self.next_key = Linear(input_dim, hidden_size, bias=False)
        self.value = Linear(input_dim, hidden_size)
        self.decay_gate = Linear(input_dim, heads)
        self.write_gate = Linear(input_dim, heads)
        with torch.no_grad():
            self.decay_gate.bias.copy_(make_retention_logits(heads, 4 * horizon, min_time_constant=max(horizon / 2, 2)))
            # At initialisation, a query matches the values stored at a similar input and one step after it.
            self.key.weight.copy_(self.query.weight)
            self.next_key.weight.copy_(self.query.weight)

    def initial_state(self, batch_size: int) -> State:
        memory = self.zeros(batch_size, self.heads, self.head_size, self.head_size)
        return memory, self.zeros(batch_size, self.output_dim)

    def contents(self, state: State) -> State:
        return state[:1]

    def gates(self, x: Tensor, state: State) -> Tensor:
        return self.max_decay * self.decay_gate(x).sigmoid()

    def forward(self, x: Tensor, state: State, starts: Tensor | None = None) -> tuple[Tensor, State]:
        memory, last_key = state
        next_keys = self.next_key(x).tanh()
        previous_keys = torch.cat([last_key[None], next_keys[:-1]])
        if starts is not None:
            previous_keys = previous_keys.masked_fill(starts.unsqueeze(-1), 0)
        decay, rate = self.gates(x, state), self.write_gate(x).sigmoid()
        queries, keys, values = (
            scale_to_lengths(vectors, torch.ones_like(decay), self.triton).unflatten(-1, (self.heads, -1))
            for vectors in (self.query(x), self.key(x) + previous_keys, self.value(x))
        )
        reads, memory = run_delta_rule(queries, keys, values, decay, rate, memory, starts, triton=self.triton)
        return reads.flatten(2) * math.sqrt(self.head_size), (memory, next_keys[-1])
