"""A memory with one slot per discrete action (our extension)."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from recallrl.agents.networks.encoders import to_named_tensors
from recallrl.agents.networks.memory import NetworkInput
from recallrl.common.spaces import get_named_spaces
from recallrl.memory_cores import set_group
from recallrl.memory_cores.linear import Linear
from recallrl.memory_cores.ops.action_slots import read_slots

SLOT_SIZE, MAX_CELL_CODES = 8, 64


def make_output_layer(input_dim: int, output_dim: int) -> Linear:
    """Return a zero-initialised layer. Muon skips it, because most of its rows rarely receive a gradient."""
    layer = Linear(input_dim, output_dim)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    set_group(layer, "weight", weight_decay=True, muon=False)
    return layer


class ActionMemory(nn.Module):
    """Writes the outcome of an action to that action's slot, and scores each action by its own and adjacent slots.

    The slots share their weights, so a rule such as "do not repeat an action" is learned once for all actions.

    :param choice_counts: per entry of the action. Two actions are adjacent if no entry differs by more than 1.
    """

    adjacency: Tensor

    def __init__(self, input_dim: int, query_dim: int, choice_counts: list[int]) -> None:
        super().__init__()
        self.action_count = math.prod(choice_counts)
        self.write = Linear(input_dim, 2 * SLOT_SIZE)
        set_group(self.write, "weight", weight_decay=True, muon=False)
        with torch.no_grad():  # alternate units initially mark the action as taken, each with a different write rate
            self.write.bias.copy_(torch.cat([(torch.arange(SLOT_SIZE) + 1) % 2, torch.linspace(-3, 3, SLOT_SIZE)]))
        self.query = make_output_layer(query_dim, 2 * SLOT_SIZE)
        self.neighbour_weights = nn.Parameter(torch.tensor([1.0, 0.5]))  # along an axis, and diagonal

        coordinates = torch.tensor(np.indices(choice_counts).reshape(len(choice_counts), -1).T)
        offsets = (coordinates[:, None] - coordinates[None]).abs()
        distance = offsets.sum(-1) * (offsets.amax(-1) == 1)
        adjacency = torch.stack([distance == 1, distance == 2]).float()
        self.register_buffer("adjacency", adjacency.flatten(1), persistent=False)

    def initial_state(self, batch_size: int) -> Tensor:
        return self.adjacency.new_zeros(batch_size, SLOT_SIZE, self.action_count)

    def forward(
        self, memory_features: Tensor, features: Tensor, slots: Tensor, previous_indices: Tensor, starts: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the scores [T · B, A] and the next slots. `previous_indices` [T, B] are the previous actions."""
        values, rates = self.write(memory_features).chunk(2, dim=-1)
        queries = self.query(features).view(*previous_indices.shape, 2, SLOT_SIZE)
        reads, slots = read_slots(values.tanh(), rates.sigmoid(), queries, slots, previous_indices, starts)
        direct_scores, neighbour_scores = reads.flatten(0, 1).unbind(dim=1)
        mixing_matrix = (self.neighbour_weights[None] @ self.adjacency).view(self.action_count, self.action_count)
        return torch.addmm(direct_scores, neighbour_scores, mixing_matrix), slots


def _get_cell_range(space: Any) -> tuple[int, int] | None:
    if isinstance(space, spaces.MultiDiscrete):
        return int(space.start.min()), int((space.start + space.nvec).max()) - 1
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    is_integer = isinstance(space, spaces.Box) and space.dtype is not None and space.dtype.kind in "biu"
    return (int(space.low.min()), int(space.high.max())) if is_integer else None


class Board(nn.Module):
    """Reads an observation that has one categorical cell per action, such as a game board.

    The memory receives the current code of the previous action's cell, and each action is scored by its own cell.
    """

    def __init__(self, name: str, min_code: int, max_code: int, width: int, query_dim: int) -> None:
        super().__init__()
        self.name, self.min_code, self.max_code = name, min_code, max_code
        self.embedding = Linear(max_code - min_code + 1, width, bias=False)
        nn.init.normal_(self.embedding.weight)
        self.query = make_output_layer(query_dim, max_code - min_code + 1)

    @classmethod
    def find(cls, space: spaces.Space, action_count: int, width: int, query_dim: int) -> "Board | None":
        """Return a board for the first leaf of `space` that has `action_count` categorical cells, or None."""
        for name, leaf in get_named_spaces(space).items():
            bounds = _get_cell_range(leaf)
            if bounds and math.prod(leaf.shape) == action_count and bounds[1] - bounds[0] < MAX_CELL_CODES:
                return cls(name, *bounds, width, query_dim)
        return None

    def get_cells(self, inputs: NetworkInput) -> Tensor:
        """Return the zero-based codes [T · B, A]. They are clamped, because RecurrentPPO pads with zeros."""
        cells = to_named_tensors(inputs.observations)[self.name].flatten(1).long()
        cells = cells.clamp(self.min_code, self.max_code) - self.min_code
        return cells if inputs.inverse_indices is None else cells.index_select(0, inputs.inverse_indices)

    def embed_selected_cell(self, cells: Tensor, previous_indices: Tensor, starts: Tensor | None) -> Tensor:
        """Return the embedding [T, B, width] of the previous action's cell, to add to the encoded observation."""
        codes = cells.gather(1, previous_indices.view(-1, 1)).view(previous_indices.shape)
        one_hot = codes.unsqueeze(-1) == torch.arange(self.embedding.in_features, device=codes.device)
        if starts is not None:
            one_hot = one_hot & ~starts.unsqueeze(-1)
        return self.embedding(one_hot.float())
