"""Action distributions on tensors. SB3's distribution objects validate, synchronise and allocate on every step.

A head maps features to parameters, and parameters and noise to an action. Actions are in the head's own units
until `to_env_actions` converts them.
The noise is an input, so that a rollout draws all of it at once and an exported step needs no generator.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional as F

from recallrl.agents.networks.action_memory import make_output_layer
from recallrl.agents.networks.action_scale import MAX_FINITE_HALF_RANGE
from recallrl.agents.networks.options import PolicyOptions
from recallrl.common.spaces import get_action_choices
from recallrl.memory_cores import linear_scan, set_group
from recallrl.memory_cores.linear import Linear

MASKED_LOGIT = -1e8  # -inf would make the entropy NaN
MAX_FEEDBACK = 4.0
REWARD_GAIN = 10.0  # raises the effective learning rate of the scalar `reward_weight`


class ActionHead(nn.Module, ABC):
    linear: nn.Linear
    noise_shape: tuple[int, ...]
    feedback_dim: int

    @abstractmethod
    def sample_noise(self, shape: tuple[int, ...], generator: torch.Generator | None = None) -> Tensor: ...

    def make_zero_actions(self, rows: int) -> Tensor:
        """Return zeros with the shape and dtype of the result of `sample`."""
        return self.linear.weight.new_zeros(rows, self.feedback_dim)

    @abstractmethod
    def sample(self, parameters: Tensor, features: Tensor, noise: Tensor | None) -> Tensor:
        """Return actions [N, entries]; the most likely ones if `noise` is None."""

    @abstractmethod
    def score(self, parameters: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-probabilities and entropies, [N] each."""

    def log_prob(self, parameters: Tensor, actions: Tensor) -> Tensor:
        return self.score(parameters, actions)[0]

    @abstractmethod
    def encode_actions(self, actions: Tensor) -> Tensor:
        """Encode actions as inputs for the next step, [N, feedback_dim]."""

    def to_env_actions(self, actions: Tensor, clip: bool = True) -> Tensor:
        """Convert actions to the environment's units; with `clip`, also clip them to its bounds."""
        return actions

    def from_env_actions(self, actions: Tensor) -> Tensor:
        return actions

    def to_env_parameters(self, parameters: Tensor) -> Tensor:
        """Return the parameters of the same distribution in the environment's units."""
        return parameters


def make_policy_head(
    features_dim: int, space: spaces.Space, options: PolicyOptions, use_sde: bool = False
) -> ActionHead:
    """Return the default head for the action space `space`."""
    if isinstance(space, spaces.Box):
        return GaussianHead(features_dim, space, options, use_sde)
    is_joint = options.joint_actions and len(get_action_choices(space)) > 1
    return (JointHead if is_joint else CategoricalHead)(features_dim, space, options.predict_reward)


class CategoricalHead(ActionHead):
    """Discrete, MultiDiscrete and MultiBinary. The logits are [N, entries, max choices per entry].

    :param predict_reward: also predict each choice's immediate reward. The predictions are added to the logits with
        a learned scalar weight, so the policy uses them only in tasks where they are informative.
    """

    offsets: Tensor
    logit_indices: Tensor
    is_valid: Tensor
    choice_range: Tensor

    def __init__(self, features_dim: int, space: Any, predict_reward: bool = False) -> None:
        super().__init__()
        counts, offsets = torch.tensor(get_action_choices(space)), get_choice_offsets(space)
        choices = torch.arange(int(counts.max()))
        self.choice_counts: list[int] = counts.tolist()
        self.noise_shape = (len(counts), len(choices))
        self.feedback_dim = math.prod(self.noise_shape)
        self.is_ragged, self.has_offsets = bool((counts != len(choices)).any()), bool(offsets.any())
        self.linear = Linear(features_dim, int(counts.sum()))
        set_group(self.linear, "weight", weight_decay=True, muon=False)
        self.rewards = make_output_layer(features_dim, int(counts.sum())) if predict_reward else None
        if predict_reward:
            self.reward_weight = nn.Parameter(torch.zeros(()))
        is_valid = choices < counts[:, None]
        logit_indices = ((counts.cumsum(0) - counts)[:, None] + choices) * is_valid
        register_constants(self, offsets=offsets, choice_range=choices, is_valid=is_valid, logit_indices=logit_indices)

    def forward(self, features: Tensor, masks: Tensor | None = None, scores: Tensor | None = None) -> Tensor:
        """`masks` and `scores` are [N, all choices]; the scores are added to the logits."""
        logits = self.linear(features)
        if scores is not None:
            logits = logits + scores
        if self.rewards is not None:
            with torch.no_grad():
                predicted = self.rewards(features)
            logits = logits + REWARD_GAIN * self.reward_weight * predicted
        if masks is not None:
            logits = logits.where(masks, MASKED_LOGIT)
        if self.is_ragged:
            return logits[:, self.logit_indices].where(self.is_valid, 2 * MASKED_LOGIT)
        return logits.view(-1, *self.noise_shape)

    def predict_reward(self, features: Tensor, actions: Tensor) -> Tensor:
        """Return the predicted reward [N], summed over the entries of each action."""
        assert self.rewards is not None
        return self.rewards(features).gather(1, self.get_choice_indices(actions) + self.logit_indices[:, 0]).sum(dim=1)

    def make_zero_actions(self, rows: int) -> Tensor:
        return self.choice_range.new_zeros(rows, self.noise_shape[0])

    def decode_action_indices(self, encoded_actions: Tensor) -> Tensor:
        """Invert `encode_actions` for `encoded_actions` [..., feedback_dim]. The head must have one entry."""
        return encoded_actions.argmax(dim=-1)

    def sample_noise(self, shape: tuple[int, ...], generator: torch.Generator | None = None) -> Tensor:
        samples = torch.empty(shape + self.noise_shape, device=self.offsets.device).exponential_(generator=generator)
        return samples.clamp_(min=1e-20).log_()  # negated Gumbel noise

    def sample(self, parameters: Tensor, features: Tensor, noise: Tensor | None) -> Tensor:
        choice = (parameters if noise is None else parameters - noise).argmax(dim=-1)
        return choice + self.offsets if self.has_offsets else choice

    def get_choice_indices(self, actions: Tensor) -> Tensor:
        """Return zero-based choices. They are clamped, because RecurrentPPO pads with zeros."""
        return (actions.long() - self.offsets).clamp(0, self.noise_shape[1] - 1) if self.has_offsets else actions.long()

    def score(self, parameters: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = parameters.log_softmax(dim=-1)
        return self._gather_log_probs(log_probs, actions), -(log_probs.exp() * log_probs).sum(dim=(1, 2))

    def log_prob(self, parameters: Tensor, actions: Tensor) -> Tensor:
        return self._gather_log_probs(parameters.log_softmax(dim=-1), actions)

    def _gather_log_probs(self, log_probs: Tensor, actions: Tensor) -> Tensor:
        return log_probs.gather(-1, self.get_choice_indices(actions).unsqueeze(-1)).sum(dim=(1, 2))

    def compute_barrier(self, parameters: Tensor, weights: Tensor) -> Tensor:
        """Return the mean of -log π over allowed actions. Unlike the entropy's, its gradient persists as π -> 0."""
        allowed = parameters > MASKED_LOGIT
        return -((parameters.log_softmax(dim=-1) * allowed).sum(dim=(1, 2)) * weights).sum() / allowed.sum()

    def encode_actions(self, actions: Tensor) -> Tensor:
        return (self.get_choice_indices(actions).unsqueeze(-1) == self.choice_range).flatten(1).float()


class JointHead(CategoricalHead):
    """A small MultiDiscrete action as one choice among all its combinations, indexed in row-major order.

    A combination's logit is a joint term plus one term per entry, so that the effect of a single entry is
    learned once. The previous action is encoded per entry.
    """

    combinations: Tensor
    one_hots: Tensor
    strides: Tensor

    def __init__(self, features_dim: int, space: Any, predict_reward: bool = False) -> None:
        choice_counts = get_action_choices(space)
        super().__init__(features_dim, spaces.Discrete(math.prod(choice_counts)), predict_reward)
        self.choice_counts, self.feedback_dim = choice_counts, sum(choice_counts)
        self.entries = make_output_layer(features_dim, sum(choice_counts))
        choices = torch.tensor(np.indices(choice_counts).reshape(len(choice_counts), -1))
        one_hots = torch.cat([F.one_hot(row, count) for row, count in zip(choices, choice_counts, strict=True)], dim=1)
        combinations = choices.T + get_choice_offsets(space)
        strides = torch.cat([torch.arange(n) * math.prod(choice_counts[i + 1 :]) for i, n in enumerate(choice_counts)])
        register_constants(self, combinations=combinations, one_hots=one_hots.float(), strides=strides.float())

    def forward(self, features: Tensor, masks: Tensor | None = None, scores: Tensor | None = None) -> Tensor:
        entry_logits = F.linear(self.entries(features), self.one_hots)
        if masks is not None:  # the masks are per entry
            masks = F.linear(masks.float(), self.one_hots) == len(self.choice_counts)
        return super().forward(features, masks, entry_logits if scores is None else entry_logits + scores)

    def encode_actions(self, actions: Tensor) -> Tensor:
        return self.one_hots.index_select(0, actions[:, 0])

    def decode_action_indices(self, encoded_actions: Tensor) -> Tensor:
        return (encoded_actions * self.strides).sum(dim=-1).long()

    def to_env_actions(self, actions: Tensor, clip: bool = True) -> Tensor:
        return self.combinations.index_select(0, actions[:, 0])

    def from_env_actions(self, actions: Tensor) -> Tensor:
        return (actions[:, None] == self.combinations).all(dim=-1).int().argmax(dim=1, keepdim=True)


def get_choice_offsets(space: Any) -> Tensor:
    return torch.tensor(np.broadcast_to(getattr(space, "start", 0), space.shape).ravel()).long()


def register_constants(module: nn.Module, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor, persistent=False)


class GaussianHead(ActionHead):
    """Box actions. The parameters are [N, (mean, log standard deviation), entries].

    With `rescale_actions` or `squash_output`, the head works on [-1, 1] for any bounds. With `use_sde`, the
    noise is a linear function of the features (gSDE).
    """

    low: Tensor
    high: Tensor
    centre: Tensor
    scale: Tensor
    scale_limit: Tensor | None  # in the environment's units; 0 until it has been measured
    min_feedback: Tensor
    max_feedback: Tensor

    def __init__(self, features_dim: int, space: spaces.Box, options: PolicyOptions, use_sde: bool = False) -> None:
        super().__init__()
        if options.squash_output and not space.is_bounded():
            raise ValueError(f"actions that a tanh squashes need finite bounds, got {space}")
        self.feedback_dim = size = math.prod(space.shape)
        self.use_sde, self.use_expln, self.squash = use_sde, options.use_expln, options.squash_output
        self.is_rescaled = options.rescale_actions or self.squash
        self.noise_shape = (features_dim, size) if use_sde else (size,)
        self.linear = Linear(features_dim, size)
        set_group(self.linear, "weight", weight_decay=True, muon=False)
        std_shape = (features_dim, 1) if use_sde and not options.full_std else self.noise_shape
        self.log_std = nn.Parameter(torch.full(std_shape, float(options.log_std_init)))

        low, high = (torch.tensor(bound).double().flatten() for bound in (space.low, space.high))
        is_too_narrow = ((high > low) & (high - low < 1e-4 * (high + low).abs())).any()
        dtype = torch.float64 if is_too_narrow and self.is_rescaled else torch.float32
        self.bounds = space.low.ravel().tolist(), space.high.ravel().tolist()
        register_constants(self, low=low.to(dtype), high=high.to(dtype))
        self.register_buffer("scale_limit", torch.zeros(()) if options.fit_action_scale and self.is_rescaled else None)
        self.register_load_state_dict_post_hook(GaussianHead._update_units)
        self._update_units()

    @property
    def needs_scale_limit(self) -> bool:
        return self.scale_limit is not None and not self.scale_limit

    def set_scale_limit(self, limit: float) -> None:
        assert self.scale_limit is not None
        self.scale_limit.fill_(limit)
        self._update_units()

    def _update_units(self, *_: Any) -> None:
        """Map [-1, 1] to the bounds, or else to a narrower interval within them that is as near to 0 as it can be."""
        low, high = torch.tensor(self.bounds, dtype=torch.float64)
        half_range = high / 2 - low / 2
        scale = half_range.where(half_range < MAX_FINITE_HALF_RANGE, 1)
        if self.scale_limit is not None and not self.scale_limit.is_meta and self.scale_limit:
            scale = scale.clamp(max=self.scale_limit.item())
        centre = torch.where(scale < half_range, (0 * scale).clamp(low + scale, high - scale), low / 2 + high / 2)
        register_constants(self, centre=centre.to(self.low), scale=scale.to(self.low))
        # The previous action is an input, and is clipped to the bounds or to a few times the scale.
        limit = torch.where(scale < half_range, MAX_FEEDBACK, 1.0).to(self.low.device)
        register_constants(self, min_feedback=-limit, max_feedback=limit)

    def forward(self, features: Tensor, masks: Tensor | None = None) -> Tensor:
        mean = self.linear(features)
        log_std: Tensor = self.log_std
        if self.use_sde:
            variance = features.detach().square() @ self._compute_weight_std().square()
            log_std = (variance + 1e-6).log() / 2
        return torch.stack([mean, log_std.expand_as(mean)], dim=1)

    def _compute_weight_std(self) -> Tensor:
        if self.use_expln:
            return torch.where(self.log_std > 0, self.log_std.clamp(min=0).log1p() + 1, self.log_std.exp())
        return self.log_std.exp()

    def sample_noise(self, shape: tuple[int, ...], generator: torch.Generator | None = None) -> Tensor:
        return torch.randn(*shape, *self.noise_shape, generator=generator, device=self.low.device)

    def sample(self, parameters: Tensor, features: Tensor, noise: Tensor | None) -> Tensor:
        action = parameters[:, 0]
        if noise is not None and self.use_sde:
            action = action + (features.unsqueeze(-1) * noise * self._compute_weight_std()).sum(dim=1)
        elif noise is not None:
            action = torch.addcmul(action, noise, parameters[:, 1].exp())
        return action.tanh() if self.squash else action

    def score(self, parameters: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = parameters.unbind(dim=1)
        if self.squash:
            actions = actions.clamp(-1 + 1e-6, 1 - 1e-6).atanh()
        log_normaliser = log_std + math.log(2 * math.pi) / 2
        log_probs = -((actions - mean) / log_std.exp()).square() / 2 - log_normaliser
        if self.squash:
            log_probs = log_probs - 2 * (math.log(2) - actions - F.softplus(-2 * actions))  # log(1 - tanh²)
            return log_probs.sum(dim=1), -log_probs.sum(dim=1)  # no closed form: a one-sample estimate
        return log_probs.sum(dim=1), (log_normaliser + 0.5).sum(dim=1)

    def encode_actions(self, actions: Tensor) -> Tensor:
        return (actions if self.is_rescaled else self._to_unit(actions)).clamp(self.min_feedback, self.max_feedback)

    def to_env_actions(self, actions: Tensor, clip: bool = True) -> Tensor:
        if self.is_rescaled:
            actions = self.centre + self.scale * actions
        return actions.clamp(self.low, self.high) if clip else actions

    def from_env_actions(self, actions: Tensor) -> Tensor:
        return self._to_unit(actions) if self.is_rescaled else actions

    def to_env_parameters(self, parameters: Tensor) -> Tensor:
        if self.squash or not self.is_rescaled:  # under a tanh, the parameters have no units
            return parameters
        mean, log_std = parameters.unbind(dim=1)
        return torch.stack([self.to_env_actions(mean, clip=False), log_std + self.scale.log()], dim=1)

    def _to_unit(self, actions: Tensor) -> Tensor:
        return ((actions - self.centre) / self.scale.clamp(min=1e-30)).float()


def correlate_noise(noise: Tensor, correlation: float) -> Tensor:
    """e_t = ρ e_{t-1} + √(1 - ρ²) noise_t for `noise` [T, B, entries]. Each step is still standard normal."""
    innovations = torch.cat([noise[:1], noise[1:] * math.sqrt(1 - correlation**2)])
    return linear_scan(noise.new_full((1, 1, 1), correlation), innovations, torch.zeros_like(noise[0]))
