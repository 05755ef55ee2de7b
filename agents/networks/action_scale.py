"""The useful range of continuous actions, where their bounds are far wider."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from recallrl.envs.tensor_env import Transition

MIN_WIDE_HALF_RANGE, MAX_FINITE_HALF_RANGE = 4.0, 1e9  # beyond the latter, a bound stands for infinity
CANDIDATE_COUNT, MAX_FEATURES, MIN_STEPS = 16, 64, 256
MIN_SATURATION_FRACTION = 0.25
PENALTY = 0.02  # the relative drop in the residual that makes up for a smaller scale, per e-fold


def has_wide_bounds(space: spaces.Space) -> bool:
    if not isinstance(space, spaces.Box):
        return False
    half_ranges = space.high.astype(np.float64) / 2 - space.low.astype(np.float64) / 2
    return bool(((half_ranges > MIN_WIDE_HALF_RANGE) & (half_ranges < MAX_FINITE_HALF_RANGE)).any())


def vary_noise_scale(noise: Tensor, max_scale: Tensor, generator: torch.Generator) -> Tensor:
    """Shrink each step's `noise` [T, B, ...] log-uniformly, from `max_scale` down to 1 in the action's units."""
    shape = (*noise.shape[:2], *[1] * (noise.dim() - 2))
    return noise * max_scale.float() ** -torch.rand(shape, generator=generator, device=noise.device)


def fit_action_scale(transitions: Transition, actions: Tensor, max_scale: float) -> float:
    """Return a scale below the saturation point of `actions` [T, B, entries], or `max_scale` if none is found.

    That point is the s for which the observation and the actions clipped to ±s best predict the observation's change.
    """
    vectors = [
        rows.reshape(*rows.shape[:2], -1) for rows in transitions.observations.values() if rows.is_floating_point()
    ]
    is_valid = ~transitions.dones[1:]
    if not vectors or is_valid.sum() < MIN_STEPS:
        return max_scale
    rows = torch.cat(vectors, dim=2)
    rows = rows[..., :: rows.shape[2] // MAX_FEATURES + 1].double()
    rows = (rows - rows.mean(dim=(0, 1))) / rows.std(dim=(0, 1)).clamp(min=1e-30)
    before, changes, actions = rows[:-1][is_valid], rows.diff(dim=0)[is_valid], actions[is_valid]
    changes = changes[:, changes.std(dim=0) > 1e-6]

    def compute_cost(scale: float) -> float:
        features = torch.cat([before, (actions / scale).clamp(-1, 1), torch.ones_like(before[:, :1])], dim=1)
        residuals = changes - features @ (torch.linalg.pinv(features) @ changes)
        unexplained = residuals.var(dim=0) / changes.var(dim=0)
        return (unexplained + 0.01).log().sum().item() / max(1, len(unexplained)) + PENALTY * math.log(
            max_scale / scale
        )

    saturation = float(min(np.geomspace(max_scale, 1, CANDIDATE_COUNT), key=compute_cost))
    return saturation * max(MIN_SATURATION_FRACTION, saturation / max_scale)
