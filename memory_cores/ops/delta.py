"""The gated delta rule."""

import torch
from torch import Tensor

from recallrl.memory_cores.contract import forget
from recallrl.memory_cores.ops.dispatch import Operation, Outputs, Role


def compute_delta_rule(
    queries: Tensor, keys: Tensor, values: Tensor, decay: Tensor, rate: Tensor, memory: Tensor, starts: Tensor | None
) -> Outputs:
    """Apply S ← α S, then S ← S + β k (v - Sᵀ k)ᵀ at each step. Return every read Sᵀ q, and the final S.

    `queries`, `keys` and `values` are [T, B, heads, N], `decay` (α) and `rate` (β) are [T, B, heads], and
    `memory` is [B, heads, N, N].
    """
    reads = []
    for t in range(len(values)):
        key, query = keys[t].unsqueeze(-1), queries[t].unsqueeze(-1)
        memory = decay[t, :, :, None, None] * forget(memory, None if starts is None else starts[t])
        error = values[t] - (key * memory).sum(dim=-2)
        memory = memory + key * (rate[t].unsqueeze(-1) * error).unsqueeze(-2)
        reads.append((query * memory).sum(dim=-2))
    return torch.stack(reads), memory


ROLES: list[Role] = ["sequence", "sequence", "sequence", "sequence", "sequence", "state", "starts"]
run_delta_rule = Operation("delta", compute_delta_rule, ROLES, lambda q, *_: (*q.shape[1:], q.shape[-1]))
