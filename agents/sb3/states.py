"""Conversion between `AgentState` and the state formats of sb3-contrib and its users."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from recallrl.agents.networks.network import ActorCritic
from recallrl.agents.networks.state import AgentState, flatten_state, map_state, unflatten_state
from recallrl.memory_cores import State
from recallrl.memory_cores.lstm import LSTM


class StateConverter:
    """Converts to and from three formats.

    - Packed: two tensors [1, B, packed_size] that hold the whole state. `RecurrentPPO` stores this for each step.
    - Flat: the tensors of one memory, batch first, as `predict` returns the actor's.
    - Layered, for an LSTM: `nn.LSTM`'s hidden and cell states, [layers, B, size] each.
    """

    def __init__(self, network: ActorCritic) -> None:
        state, cores = network.initial_state(1), network.memory.backbone.cores
        self.template = map_state(lambda _: 0, state)
        self.shapes = [part.shape[1:] for part in flatten_state(state)]
        self.sizes = list(map(math.prod, self.shapes))
        self.packed_size = sum(self.sizes) // 2 + 1
        self.critic_part_count = len(flatten_state(state.critic or ()))
        self.is_lstm = isinstance(cores[0], LSTM) and len(self.shapes) - self.critic_part_count == 2 * len(cores)

    def pack(self, state: AgentState, rows: int, device: torch.device) -> State:
        parts = [part.reshape(rows, -1) for part in flatten_state(state)]
        flat = torch.cat([torch.zeros(rows, 0, device=device), *parts], dim=1)
        return F.pad(flat, (0, 2 * self.packed_size - flat.shape[1]))[None].chunk(2, dim=-1)

    def is_packed(self, state: Sequence[Any]) -> bool:
        return len(state) == 2 and all(part.ndim == 3 and part.shape[::2] == (1, self.packed_size) for part in state)

    def is_layered(self, state: Sequence[Any]) -> bool:
        return self.is_lstm and len(state) == 2 and state[0].ndim == 3 and not self.is_packed(state)

    def count_rows(self, state: Sequence[Any], step_count: int) -> int:
        """Return the batch size of `state`, or `step_count` if the network is stateless."""
        if not len(state):
            return step_count
        return state[0].shape[1 if self.is_packed(state) or self.is_layered(state) else 0]

    def to_agent_state(self, actor: Sequence[Any], critic: Sequence[Any], device: torch.device) -> AgentState:
        """Convert from any format. As in sb3-contrib, a separate critic reads `critic` as its own state."""
        actor, critic = ([torch.as_tensor(part, device=device).float() for part in parts] for parts in (actor, critic))
        if self.is_packed(actor):
            flat = torch.cat(actor, dim=-1)[0]
            chunks = flat.split([*self.sizes, flat.shape[1] - sum(self.sizes)], dim=1)[:-1]
            parts = [chunk.reshape(len(flat), *shape) for chunk, shape in zip(chunks, self.shapes, strict=True)]
        else:
            actor, critic = self._flatten_layers(actor), self._flatten_layers(critic)
            parts = [*actor, *critic[len(critic) - self.critic_part_count :]]
            if [part.shape[1:] for part in parts] != self.shapes:
                shapes = [tuple(part.shape) for part in actor]
                raise ValueError(f"the state has shapes {shapes}; pass all of the state that predict returned")
        return unflatten_state(self.template, parts)

    def _flatten_layers(self, state: list[Tensor]) -> list[Tensor]:
        return [part for layer in zip(*state, strict=True) for part in layer] if self.is_layered(state) else state

    def match_format(self, state: AgentState, example: Sequence[Any], rows: int, device: torch.device) -> State:
        """Convert `state` to the format of `example`."""
        if self.is_packed(example):
            return self.pack(state, rows, device)
        actor = flatten_state(state._replace(critic=None))
        return (torch.stack(actor[::2]), torch.stack(actor[1::2])) if self.is_layered(example) else actor
