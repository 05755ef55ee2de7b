"""The mathematics of the off-policy algorithms, as pure functions."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from recallrl.agents.networks.heads import MASKED_LOGIT
from recallrl.agents.ppo.losses import compute_weighted_mean
from recallrl.memory_cores import linear_scan


def compute_lambda_returns(
    rewards: Tensor,
    values: Tensor,
    terminated: Tensor,
    continues: Tensor,
    gamma: float,
    traces: Tensor | float,
    n_steps: int | None = None,
) -> Tensor:
    """G_t = r_t + γ (V_{t+1} + λ_{t+1} (G_{t+1} - V_{t+1})). All tensors are [T, B], and `traces` is λ.

    `values` are those of the current policy. Nothing follows a step that terminated, and G_{t+1} counts only if
    its outcome is known, so a time limit or the end of a row leaves r + γV. With `n_steps`, no G reads more rewards.
    """
    discounts = gamma * continues
    decays = discounts * (traces * (continues | terminated)).roll(-1, 0)
    one_step = rewards + discounts * values.roll(-1, 0)
    if n_steps is None:
        drives = one_step - decays * values.roll(-1, 0)
        reversed_returns = linear_scan(decays.flip(0)[:, None], drives.flip(0)[:, None], torch.zeros_like(values[:1]))
        return reversed_returns[:, 0].flip(0)
    returns = one_step
    for _ in range(min(n_steps, len(rewards)) - 1):
        returns = one_step + decays * (returns - values).roll(-1, 0)
    return returns


def compute_q_values(values: Tensor, advantages: Tensor, choices: Tensor) -> Tensor:
    """Dueling: Q(a) = V + Σ_entries (A[a] - the mean of A over the allowed choices).

    `values` is [N], `advantages` [N, entries, choices] and `choices` [N, entries].
    """
    allowed = advantages > MASKED_LOGIT
    means = (advantages * allowed).sum(dim=-1) / allowed.sum(dim=-1)
    return values + (advantages.gather(-1, choices.unsqueeze(-1)).squeeze(-1) - means).sum(dim=-1)


def sample_squashed_gaussian(parameters: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """a = tanh(u) with u = μ + σε, and log π(a) = Σ log N(u; μ, σ) - log(1 - a²). Gradients pass through both."""
    mean, log_std = parameters.unbind(dim=1)
    unsquashed = torch.addcmul(mean, noise, log_std.exp())
    log_slope = 2 * (math.log(2) - unsquashed - F.softplus(-2 * unsquashed))  # finite where tanh rounds to 1
    log_probs = -noise.square() / 2 - log_std - math.log(2 * math.pi) / 2 - log_slope
    return unsquashed.tanh(), log_probs.sum(dim=1)


def compute_change_loss(predicted: Tensor, encoded: Tensor, continues: Tensor) -> Tensor:
    """‖predicted - Δ / rms(Δ)‖² for each entry, with Δ_t = e_{t+1} - e_t held fixed. The first two are [T, B, D].

    Predicting the next observation itself would mostly be copying. Its change depends on hidden state,
    such as a velocity. The scale makes predicting no change cost 1, however slowly the task moves.
    """
    changes = (encoded.roll(-1, 0) - encoded).detach()
    scale = compute_weighted_mean(changes.square().mean(dim=-1), continues).sqrt().clamp(min=1e-3)
    return compute_weighted_mean((predicted - changes / scale).square().mean(dim=-1), continues)
