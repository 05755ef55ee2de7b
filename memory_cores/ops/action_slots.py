"""The recurrence of a memory with one slot per discrete action."""

import torch
from torch import Tensor

from recallrl.memory_cores.ops.dispatch import Operation, Outputs
from recallrl.memory_cores.ops.scan import compute_scan


def compute_slot_reads(
    values: Tensor, rates: Tensor, queries: Tensor, slots: Tensor, actions: Tensor, starts: Tensor | None
) -> Outputs:
    """Apply m[a] += rate · (value - m[a]) for a = `actions[t]`, then read query · m[a] for every action.

    `values` and `rates` are [T, B, K], `queries` [T, B, Q, K], `slots` [B, K, A] and `actions` [T, B]. An episode
    starts with empty slots and writes nothing on its first step. Returns the reads [T, B, Q, A] and the final slots.
    """
    write_mask = actions.unsqueeze(-1) == torch.arange(slots.shape[-1], device=slots.device)
    if starts is not None:
        write_mask = write_mask & ~starts.unsqueeze(-1)
    slot_rates = rates.unsqueeze(-1) * write_mask.unsqueeze(-2)  # [T, B, K, A]
    drive, decay = (slot_rates * values.unsqueeze(-1)).flatten(2), (1 - slot_rates).flatten(2)
    history = compute_scan(drive, decay, slots.flatten(1), starts, False)[0].unflatten(-1, slots.shape[1:])
    return queries @ history, history[-1]


read_slots = Operation(
    "action_slots",
    compute_slot_reads,
    ["sequence", "sequence", "sequence", "state", "constant", "starts"],
    lambda values, rates, queries, slots, *_: (*values.shape[1:], slots.shape[-1]),
)
