"""One rollout as dense [T, B] tensors on the training device, with the state only where a chunk starts or ends."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from torch import Tensor

from recallrl.acceleration.block_copy import plan_copy
from recallrl.agents.collector import PolicyOutput
from recallrl.agents.networks.standardiser import SAMPLE_ROWS
from recallrl.agents.networks.state import AgentState, map_state
from recallrl.agents.novelty import find_duplicates, hash_observations
from recallrl.common.spaces import get_named_spaces, get_storage_dtype
from recallrl.envs.tensor_env import Observations, Transition


class RolloutLayout(NamedTuple):
    n_steps: int
    n_envs: int
    max_chunk_length: int
    has_masks: bool


def split_into_chunks(n_steps: int, max_length: int) -> tuple[int, list[int]]:
    """Return the length and the first steps of the fewest equal chunks that cover a rollout.

    Where the length does not divide `n_steps`, neighbours overlap by a step; nothing is padded or dropped.
    """
    chunk_count = math.ceil(n_steps / max_length)
    length = math.ceil(n_steps / chunk_count)
    return length, np.linspace(0, n_steps - length, chunk_count).round().astype(int).tolist()


class RolloutBuffer:
    """`transitions` has T + 1 rows: action t follows row t, and leads to row t + 1. The other tensors have T.

    :param transition: gives the shapes and types, as does `zero_actions` [B, entries].
    """

    def __init__(self, layout: RolloutLayout, transition: Transition, zero_actions: Tensor) -> None:
        self.layout, self.n_steps, self.n_envs = layout, layout.n_steps, layout.n_envs
        self.chunk_length, self.chunk_starts = split_into_chunks(layout.n_steps, layout.max_chunk_length)
        self.chunk_boundaries = {*self.chunk_starts, *(start + self.chunk_length for start in self.chunk_starts)}
        self.states: dict[int, AgentState] = {}  # before the steps at those boundaries

        def allocate(example: Tensor, row_count: int = layout.n_steps + 1) -> Tensor:
            return example.new_zeros(row_count, *example.shape)

        observations = {name: allocate(tensor) for name, tensor in transition.observations.items()}
        columns = [None if tensor is None else allocate(tensor) for tensor in transition[1:-1]]
        self.transitions = Transition(observations, *columns)  # type: ignore[arg-type]
        self.actions, self.state_resets = allocate(zero_actions, self.n_steps), allocate(transition.dones, self.n_steps)
        self.log_probs = allocate(transition.rewards, self.n_steps)
        self.values = allocate(transition.rewards)  # the last row bootstraps the rollout
        self.final_values = allocate(transition.rewards, self.n_steps)  # valid where the step was truncated
        self.episode_terms = self.values.new_zeros(self.n_steps + 1, self.n_envs, 2)  # as `values`
        transition_rows = list(zip(*_list_tensors(self.transitions), strict=True))
        outputs = zip(self.actions, self.state_resets, self.log_probs, self.values, self.episode_terms, strict=False)
        self.store_first = plan_copy(list(transition_rows[0]))
        self.store_row = [plan_copy([*output, *row]) for output, row in zip(outputs, transition_rows[1:], strict=True)]

    def start(self, transition: Transition, state: AgentState) -> None:
        self.store_first(_list_tensors(transition))
        self.states = {0: state}
        for name in ("hashes", "duplicates"):
            vars(self).pop(name, None)

    def store(self, t: int, output: PolicyOutput, transition: Transition) -> None:
        episode_terms = self.episode_terms[t] if output.episode_terms is None else output.episode_terms
        sources = [output.actions, output.state_resets, output.log_probs, output.values, episode_terms]
        self.store_row[t]([*sources, *_list_tensors(transition)])  # type: ignore[list-item]
        if t + 1 in self.chunk_boundaries:
            self.states[t + 1] = map_state(Tensor.clone, output.state)

    @property
    def rewards(self) -> Tensor:
        return self.transitions.rewards[1:]

    @property
    def dones(self) -> Tensor:
        return self.transitions.dones[1:]

    @property
    def flat_observations(self) -> Observations:
        """[T · B, ...], those that were acted on."""
        return {name: rows[:-1].flatten(0, 1) for name, rows in self.transitions.observations.items()}

    @cached_property
    def hashes(self) -> Tensor:
        """[T + 1, B], once the rollout is complete."""
        return hash_observations(self.transitions.observations)

    @cached_property
    def duplicates(self) -> tuple[Tensor, Tensor]:
        """For each of `flat_observations`, the index of its first occurrence and its number of occurrences."""
        return find_duplicates(self.hashes[:-1].flatten())

    def sample_consecutive_observations(self) -> list[Observations]:
        """Return evenly spaced observations, and those one step later."""
        stride = self.n_steps * self.n_envs // SAMPLE_ROWS | 1
        observations = self.transitions.observations
        slices = slice(0, -1, stride), slice(1, None, stride)
        return [{name: rows[steps].flatten(0, 1) for name, rows in observations.items()} for steps in slices]


def _list_tensors(transition: Transition) -> list[Tensor]:
    """Return all tensors but the final observations."""
    tensors = [*transition.observations.values(), *transition[1:-2]]
    return tensors if transition.action_masks is None else [*tensors, transition.action_masks]


def count_observation_bytes(space: spaces.Space) -> int:
    leaves = get_named_spaces(space).values()
    return sum(math.prod(leaf.shape) * np.dtype(get_storage_dtype(leaf)).itemsize for leaf in leaves)


def estimate_rollout_bytes(space: spaces.Space, layout: RolloutLayout, batch_size: int) -> dict[str, int]:
    """Return the bytes of observations and targets, by purpose. The network estimates its own."""
    observation_bytes = count_observation_bytes(space)
    return {
        "the rollout (lower n_steps or n_envs)": (2 * observation_bytes + 100) * layout.n_steps * layout.n_envs,
        "a minibatch's observations (lower batch_size)": 4 * observation_bytes * batch_size,
    }
