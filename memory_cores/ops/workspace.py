"""The workspace recurrence. The state vector starts with the write ports and ends with the read ports."""

import torch
from torch import Tensor

from recallrl.memory_cores.contract import forget
from recallrl.memory_cores.ops.dispatch import Operation, Outputs, Role


def compute_workspace(
    encoded: Tensor,
    rule: Tensor,
    rule_bias: Tensor,
    reset_state: Tensor,
    offset: Tensor,
    gate_input: Tensor | None,
    pool: Tensor | None,
    starts: Tensor | None,
    microsteps: int,
) -> Outputs:
    """Return the read ports [T, B, P] and the final `offset` = s - `reset_state` [B, H], for `encoded` [T, B, P].

    The retention gate is σ(s @ `pool` + `gate_input[t]`), or 1 if both are None.
    """
    reads, port_count = [], encoded.shape[-1]
    for t, step_input in enumerate(encoded):
        s = reset_state + forget(offset, None if starts is None else starts[t])
        s = iterate_rule(write_ports(s, step_input), rule, rule_bias, microsteps)
        reads.append(s[:, -port_count:])
        offset = s - reset_state
        if gate_input is not None and pool is not None:
            offset = torch.addmm(gate_input[t], s, pool).sigmoid() * offset
    return torch.stack(reads), offset


def write_ports(s: Tensor, encoded: Tensor) -> Tensor:
    return torch.cat([encoded, s[:, encoded.shape[-1] :]], dim=-1)


def iterate_rule(s: Tensor, rule: Tensor, rule_bias: Tensor, microsteps: int) -> Tensor:
    """Apply s ← s + σ(u) (tanh(c) - s) `microsteps` times, where [u, c] = s @ `rule` + `rule_bias`."""
    for _ in range(microsteps):
        step_size, candidate = torch.addmm(rule_bias, s, rule).chunk(2, dim=-1)
        s = torch.lerp(s, candidate.tanh(), step_size.sigmoid())
    return s


ROLES: list[Role] = ["sequence", "weight", "weight", "weight", "state", "sequence", "weight", "starts", "constant"]
run_workspace = Operation(
    "workspace", compute_workspace, ROLES, lambda encoded, rule, *_: (encoded.shape[1], len(rule))
)
