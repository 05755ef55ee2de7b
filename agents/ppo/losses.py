"""The mathematics of PPO, as pure functions."""

from typing import NamedTuple

import torch
from torch import Tensor

from recallrl.memory_cores import State, linear_scan


class Targets(NamedTuple):
    """What the update needs of each step, [N] each."""

    log_probs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor
    weights: Tensor  # 0 for a padding step, else 1
    rewards: Tensor  # the step's own, standardised, for the head to predict
    inverse_frequencies: Tensor  # of the step's observation in the rollout, scaled to a mean of 1
    remaining_times: Tensor  # see `compute_remaining_times`
    episode_returns: Tensor  # for the episodic critic


class Coefficients(NamedTuple):
    """Passed as one tensor in this order, so that schedules can change them without a new capture."""

    clip_range: float
    clip_range_vf: float  # infinite for no clipping
    ent_coef: float
    vf_coef: float
    kl_coef: float


class Statistics(NamedTuple):
    """PPO's three terms before their weights, and two diagnostics, under SB3's names."""

    policy_gradient_loss: Tensor
    value_loss: Tensor
    entropy_loss: Tensor
    approx_kl: Tensor
    clip_fraction: Tensor


def compute_advantages(rewards: Tensor, values: Tensor, dones: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """GAE: A_t = δ_t + γλ A_{t+1} with δ_t = r_t + γ V_{t+1} - V_t, cut at the end of each episode.

    `rewards` and `dones` are [T, B]; `values` is [T + 1, B].
    """
    deltas = rewards + gamma * values[1:] * ~dones - values[:-1]
    decay = gamma * gae_lambda * ~dones
    reversed_advantages = linear_scan(decay.flip(0)[:, None], deltas.flip(0)[:, None], torch.zeros_like(values[:1]))
    return reversed_advantages[:, 0].flip(0)


def compute_remaining_times(ages: Tensor, max_length: int, gamma: float) -> Tensor:
    """Return the discounted steps left until `max_length`, in hundreds. An older episode has no known limit."""
    gamma = min(gamma, 0.9999)
    return (1 - gamma ** torch.where(ages < max_length, max_length - ages, torch.inf)) / (1 - gamma) / 100


def compute_episode_values(episode_terms: Tensor, remaining_times: Tensor) -> Tensor:
    """slope · remaining time + intercept. The time is given, since a network would learn to count it only slowly."""
    slopes, intercepts = episode_terms.unbind(dim=-1)
    return slopes * remaining_times + intercepts


def compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1)


def standardise_advantages(advantages: Tensor, weights: Tensor) -> Tensor:
    count = weights.sum()
    centred = advantages - compute_weighted_mean(advantages, weights)
    std = ((centred.square() * weights).sum() / (count - 1).clamp(min=1)).sqrt()
    return torch.where(count > 1, centred / (std + 1e-8), advantages)


def standardise_rewards(rewards: Tensor) -> Tensor:
    """(r - mean) / (std + max |r| / 10). The second term keeps a sparse reward from becoming an outlier."""
    return (rewards - rewards.mean()) / (rewards.std(correction=0) + rewards.abs().max() / 10).clamp(min=1e-30)


def compute_ppo_loss(
    log_probs: Tensor, entropies: Tensor, values: Tensor, targets: Targets, coefficients: Tensor
) -> tuple[Tensor, Statistics]:
    """-min(r A, clip(r, 1 - ε, 1 + ε) A) + c_v (R - V)² - c_e H + c_k KL, as a weighted mean over steps.

    r is the probability ratio, and V is clipped to within `clip_range_vf` of the rollout's value.
    """
    clip_range, clip_range_vf, ent_coef, vf_coef, kl_coef = coefficients.unbind()
    log_ratio = log_probs - targets.log_probs
    ratio = log_ratio.exp()
    surrogate = torch.min(targets.advantages * ratio, targets.advantages * ratio.clamp(1 - clip_range, 1 + clip_range))
    clipped_values = targets.values + (values - targets.values).clamp(-clip_range_vf, clip_range_vf)
    weights = targets.weights / targets.weights.sum().clamp(min=1)
    terms = Statistics(
        policy_gradient_loss=-(surrogate * weights).sum(),
        value_loss=((targets.returns - clipped_values).square() * weights).sum(),
        entropy_loss=-(entropies * weights).sum(),
        approx_kl=((ratio - 1 - log_ratio) * weights).sum(),
        clip_fraction=(((ratio - 1).abs() > clip_range).float() * weights).sum(),
    )
    policy_loss = terms.policy_gradient_loss + ent_coef * terms.entropy_loss + kl_coef * terms.approx_kl
    return policy_loss + vf_coef * terms.value_loss, terms


def compute_state_distance(state: State, target: State | None = None) -> Tensor:
    """Return the mean over rows of ‖state - target‖². Without `target`, it is the empty state."""
    differences = state if target is None else [part - other for part, other in zip(state, target, strict=True)]
    return sum((part.square().sum() / len(part) for part in differences), torch.zeros(()))
