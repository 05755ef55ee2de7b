"""A rollout cut into minibatches of whole chunks, and a minibatch cut into shards for threads."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from recallrl.agents.networks.memory import NetworkInput
from recallrl.agents.networks.state import AgentState, map_state
from recallrl.agents.ppo.buffer import RolloutBuffer
from recallrl.agents.ppo.losses import Targets

MIN_UNIQUE_ROWS = 128
MIN_SHARD_STEPS = 128  # below this, waking a thread takes longer than its work


class Minibatch(NamedTuple):
    """T steps of B chunks. Tensors are [T · B, ...] in time-major order, unless stated."""

    inputs: NetworkInput
    state: AgentState  # [B, ...], before the first step
    actions: Tensor
    masks: Tensor | None
    targets: Targets
    final_state: AgentState | None  # the state that the rollout had after these chunks


class MinibatchSampler:
    """Chunk c of environment b is column c · B + b.

    :param deduplicate: if most observations are duplicates, a minibatch lists each unique one once.
    """

    def __init__(self, buffer: RolloutBuffer, targets: Targets, deduplicate: bool, with_final_state: bool) -> None:
        length, n_envs, transitions = buffer.chunk_length, buffer.n_envs, buffer.transitions
        indices = torch.arange(buffer.n_steps * n_envs, device=buffer.values.device).view(-1, n_envs)
        self.step_indices = torch.cat([indices[start : start + length] for start in buffer.chunk_starts], dim=1)
        self.observations, self.actions = buffer.flat_observations, buffer.actions.flatten(0, 1)
        self.state_resets = buffer.state_resets.flatten()
        self.scalars = torch.stack([transitions.observed_rewards[:-1].flatten(), *targets])  # gathered in one call
        self.masks = None if transitions.action_masks is None else transitions.action_masks.flatten(0, 1)

        def concatenate_states(offset: int) -> AgentState:
            states = [buffer.states[start + offset] for start in buffer.chunk_starts]
            return map_state(lambda *tensors: torch.cat(tensors), *states)

        self.states = concatenate_states(0)
        self.final_states = concatenate_states(length) if with_final_state else None
        self.first_occurrences = None
        if deduplicate and (buffer.duplicates[0] == indices.flatten()).sum() < indices.numel() / 2:
            self.first_occurrences = buffer.duplicates[0]

    def sample_epoch(self, batch_size: int, generator: torch.Generator | None) -> Iterator[Minibatch]:
        length, column_count = self.step_indices.shape
        order = torch.randperm(column_count, generator=generator, device=self.step_indices.device)
        return map(self.select, order.tensor_split(math.ceil(column_count / max(1, batch_size // length))))

    def select(self, columns: Tensor) -> Minibatch:
        def select_columns(tensor: Tensor) -> Tensor:
            return tensor.index_select(0, columns)

        shape = (len(self.step_indices), len(columns))
        steps = observation_rows = self.step_indices.index_select(1, columns).view(-1)
        inverse_indices = None
        if self.first_occurrences is not None:
            unique_rows, inverse_indices = self.first_occurrences.index_select(0, steps).unique(return_inverse=True)
            # Padded to a power of two, since each shape is captured separately.
            row_count = min(max(1 << (len(unique_rows) - 1).bit_length(), MIN_UNIQUE_ROWS), len(steps))
            observation_rows = F.pad(unique_rows, (0, row_count - len(unique_rows)))
        observations = {name: rows.index_select(0, observation_rows) for name, rows in self.observations.items()}
        rewards, *targets = self.scalars.index_select(1, steps).unbind()
        state_resets = self.state_resets.index_select(0, steps).view(shape)
        return Minibatch(
            NetworkInput(observations, shape, state_resets, rewards.view(shape), inverse_indices),
            map_state(select_columns, self.states),
            self.actions.index_select(0, steps),
            None if self.masks is None else self.masks.index_select(0, steps),
            Targets(*targets),
            None if self.final_states is None else map_state(select_columns, self.final_states),
        )


def count_shards(batch: Minibatch, thread_count: int) -> int:
    length, chunk_count = batch.inputs.shape
    return max(1, min(thread_count, chunk_count, length * chunk_count // MIN_SHARD_STEPS))


def select_shard(batch: Minibatch, shard_index: int, shard_count: int) -> Minibatch:
    """Return one of `shard_count` nearly equal sets of whole chunks."""
    inputs, (length, chunk_count) = batch.inputs, batch.inputs.shape
    columns = slice(shard_index * chunk_count // shard_count, (shard_index + 1) * chunk_count // shard_count)

    def select_steps(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, inputs.shape)[:, columns].flatten(0, 1)

    if inputs.inverse_indices is not None:
        shard_inputs = inputs._replace(inverse_indices=select_steps(inputs.inverse_indices))
    else:
        assert isinstance(inputs.observations, dict)
        shard_inputs = inputs._replace(
            observations={name: select_steps(rows) for name, rows in inputs.observations.items()}
        )
    starts, rewards = (None if tensor is None else tensor[:, columns] for tensor in (inputs.starts, inputs.rewards))
    return Minibatch(
        shard_inputs._replace(shape=(length, columns.stop - columns.start), starts=starts, rewards=rewards),
        map_state(lambda tensor: tensor[columns], batch.state),
        select_steps(batch.actions),
        None if batch.masks is None else select_steps(batch.masks),
        Targets(*map(select_steps, batch.targets)),
        None if batch.final_state is None else map_state(lambda tensor: tensor[columns], batch.final_state),
    )
