"""The gated persistent workspace: write, iterate, read, retain."""

import torch
from torch import Tensor, nn

from recallrl.common.checks import check_counts, check_multiple, check_range
from recallrl.memory_cores.contract import MemoryCore, State
from recallrl.memory_cores.groups import set_group
from recallrl.memory_cores.layers import make_retention_logits
from recallrl.memory_cores.linear import Linear
from recallrl.memory_cores.ops.workspace import iterate_rule, run_workspace, write_ports


class Workspace(MemoryCore):
    """A ring of cells that repeats (write port, workspace cell, read port, workspace cell).

    For each input: s[write] ← E(x); s ← f(s), `microsteps` times; y = D(s[read]); then
    s ← g s + (1 - g) s_reset with g = σ(W [pool(s); E(x)] + b). The vector s lists the write ports, then
    the workspace cells, then the read ports. The state holds s - s_reset, so that zeros are empty memory.

    The authors do not specify f. Ours interpolates between each cell and a candidate. The step size and the candidate
    depend on the cell and its two neighbours through weights that all cells share. The biases of the step size and of
    g are per cell, and start from time constants of up to 4 horizons: at g = 1/2 nothing survives 16 steps.

    :param selectivity: scales the initial weights of the step size. Above 1, some slow cells initially respond to one
        kind of input only, which is needed to retain a single cue among hundreds of distractors.
    :param gated: False is the authors' ablation, g = 1.
    """

    neighbours: Tensor

    def __init__(
        self,
        input_dim: int,
        hidden_size: int,
        horizon: int = 256,
        cells: int = 4,
        microsteps: int = 2,
        gated: bool = True,
        selectivity: float = 1.0,
    ) -> None:
        super().__init__()
        check_counts(cells=cells, microsteps=microsteps)
        check_range(0, 100, selectivity=selectivity)
        check_multiple("cells", cells, 4, "a write port, a read port and two workspace cells")
        check_multiple("hidden_size", hidden_size, cells, "the number of cells")
        self.output_dim, self.cells, self.microsteps = hidden_size, cells, microsteps
        cell_size, ports = hidden_size // cells, hidden_size // 4

        self.encode = Linear(input_dim, ports)
        self.decode = Linear(ports, hidden_size)
        # The cells attenuate the signal, which must match the scale of the residual connection.
        nn.init.normal_(self.encode.weight, std=input_dim**-0.5)
        nn.init.normal_(self.decode.weight, std=2.5 * ports**-0.5)
        self.reset_state = nn.Parameter(torch.zeros(hidden_size))
        # [neighbour, channel in, (step size, candidate), channel out]
        rule = torch.randn(3, cell_size, 2, cell_size) * (3 * cell_size) ** -0.5
        self.rule = nn.Parameter(rule * torch.tensor([[selectivity], [1.0]]))
        self.register_buffer("neighbours", _make_ring_adjacency(cells), persistent=False)

        # Each of the two workspace cells adjacent to a port gets the full range of time constants.
        slow_bias = make_retention_logits(cell_size, 4 * horizon).repeat(cells // 2)
        write_bias, fast_bias = torch.full((ports,), 2.0), torch.zeros(ports)
        self.rule_bias = nn.Parameter(torch.cat([-write_bias, -slow_bias, fast_bias, torch.zeros(hidden_size)]))
        set_group(self, "rule_bias", weight_decay=False)  # weight decay would shorten the memory
        self.gate_from_input = Linear(ports, hidden_size) if gated else None
        self.gate_from_pool = None
        if self.gate_from_input is not None:
            self.gate_from_pool = nn.Parameter(torch.randn(cell_size, hidden_size) * cell_size**-0.5)
            with torch.no_grad():
                self.gate_from_input.bias.copy_(torch.cat([fast_bias, slow_bias + 1, fast_bias]))

    def initial_state(self, batch_size: int) -> State:
        return (self.zeros(batch_size, self.output_dim),)

    def forward(self, x: Tensor, state: State, starts: Tensor | None = None) -> tuple[Tensor, State]:
        encoded, rule = self.encode(x), self.build_rule_matrix()
        inputs = encoded, rule, self.rule_bias, self.reset_state, state[0], *self._compute_gate_terms(encoded)
        reads, offset = run_workspace(*inputs, starts, self.microsteps, triton=self.triton)
        return self.decode(reads), (offset,)

    def _compute_gate_terms(self, encoded: Tensor) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """Return (b, W) of the retention gate σ(s @ W + b). W includes the mean over the cells."""
        if self.gate_from_input is None or self.gate_from_pool is None:
            return None, None
        return self.gate_from_input(encoded), torch.cat([self.gate_from_pool / self.cells] * self.cells)

    def build_rule_matrix(self) -> Tensor:
        """Return the local rule as one matrix [H, 2H]. On a short ring, one matmul is faster than one per cell."""
        blocks = (self.neighbours @ self.rule.flatten(1)).view(self.cells, self.cells, *self.rule.shape[1:])
        return blocks.permute(0, 2, 3, 1, 4).reshape(self.output_dim, -1)

    def gates(self, x: Tensor, state: State) -> Tensor:
        encoded = self.encode(x)
        s = write_ports(self.reset_state + state[0], encoded)
        s = iterate_rule(s, self.build_rule_matrix(), self.rule_bias, self.microsteps)
        gate_input, pool = self._compute_gate_terms(encoded)
        return torch.ones_like(s) if gate_input is None or pool is None else (s @ pool + gate_input).sigmoid()


def _make_ring_adjacency(cells: int) -> Tensor:
    """Return [source cell, target cell, (left, self, right)]: 1 where the source is that neighbour of the target."""
    positions = torch.cat([torch.arange(0, cells, 4), torch.arange(1, cells, 2), torch.arange(2, cells, 4)])
    return (positions[:, None, None] == (positions[None, :, None] + torch.arange(-1, 2)) % cells).float()
