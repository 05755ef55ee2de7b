"""The environment as every algorithm sees it: a batch of tensors with same-step autoreset."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from gymnasium import spaces
from torch import Tensor

Observations = dict[str, Tensor]
"""[B, ...] tensors by the names of the flat observation space. A lone array is named ""."""


class Transition(NamedTuple):
    """The result of one step of B environments. Tensors are [B] unless stated, and are never overwritten."""

    observations: Observations  # where `dones` is true, the first of the next episode
    rewards: Tensor  # to learn from
    observed_rewards: Tensor  # for the agent to read: the environment's own, before normalisation or shaping
    dones: Tensor
    truncated: Tensor  # ended by a time limit, with a final observation to bootstrap from
    is_padding: Tensor  # the step only reset the environment, and must not be learned from
    action_masks: Tensor | None = None  # [B, choices], for `observations`
    final_observations: Observations | None = None  # valid where `truncated`; None if that is known to be nowhere

    @property
    def terminated(self) -> Tensor:
        return self.dones & ~self.truncated & ~self.is_padding


class TensorEnv(ABC):
    num_envs: int
    device: torch.device
    observation_space: spaces.Space
    action_space: spaces.Space

    @abstractmethod
    def step(self, actions: Tensor) -> Transition:
        """Apply `actions` [B, entries], which are in the environment's units, and reset the episodes that end."""
