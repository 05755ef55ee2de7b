"""The recurrence of the turning anchor."""

import torch
from torch import Tensor

from recallrl.memory_cores.ops.dispatch import Operation, Outputs, Role
from recallrl.memory_cores.ops.scan import compute_scan
from recallrl.memory_cores.ops.unit_scaling import EPSILON


def compute_turning_anchor(
    projected: Tensor, gamma: Tensor, turn: Tensor, anchor: Tensor, frequency: Tensor, starts: Tensor | None
) -> Outputs:
    """Return every x_t = γ_t e^(i ω u_t) x_{t-1} + (1 - γ_t) p_t, where p_t is `projected[t]` normalised per head.

    `projected` is [T, B, 2, modes] and `anchor` [B, 2, modes]: real parts, then imaginary parts. `gamma` and
    `turn` (u, from -1 to 1) are [T, B, heads], and mode m belongs to head m % heads. `frequency` (ω, from 0
    to π) is [modes] and has no gradient.
    """
    heads = gamma.shape[-1]
    points = projected.unflatten(-1, (-1, heads))  # [T, B, 2, modes per head, heads]
    norms = (points.square().sum(dim=(2, 3)) + EPSILON**2).sqrt()
    drive = (points * ((1 - gamma) / norms)[:, :, None, None]).flatten(3)
    angle = turn.unsqueeze(2) * frequency.view(-1, heads)
    decay = (gamma[:, :, None, None] * torch.stack([angle.cos(), angle.sin()], dim=2)).flatten(3)
    return (compute_scan(drive.mT, decay.mT, anchor.mT, starts, True)[0].mT,)


ROLES: list[Role] = ["sequence", "sequence", "sequence", "state", "constant", "starts"]
run_turning_anchor = Operation("turning_anchor", compute_turning_anchor, ROLES, lambda points, *_: points.shape[1:])
