"""Our general-purpose core: a gated anchor, a turning anchor and a workspace, with an input-gated read."""

import math

import torch
from torch import Tensor

from recallrl.common.checks import check_counts, check_multiple, check_up_to
from recallrl.memory_cores.contract import MemoryCore, State
from recallrl.memory_cores.gated_anchor import GatedAnchor
from recallrl.memory_cores.legacy_names import LegacyNamesModule
from recallrl.memory_cores.linear import Linear
from recallrl.memory_cores.ops.turning_anchor import run_turning_anchor
from recallrl.memory_cores.workspace import Workspace

TURNING_HEADS = 4  # a head's modes rotate together, so fewer heads learn a stack sooner


class TurningAnchor(MemoryCore):
    """Complex anchors that the input also rotates, by u_t times frequencies that are evenly spaced from 0 to π.

    A head is then the Fourier transform of a shift register that moves by u_t. With u = 1 it is a delay line. With
    u = 1 and later u = -1 it is a stack. With u = 0 it sums its inputs, and with u = 1 on some inputs only, its
    phases count those. Rotation preserves norms, so each head stays in its unit ball. The output is the state.

    :param delay_lines: the number of heads with u fixed at 1. In the others, u starts near 0 and is learned.
    """

    frequency: Tensor

    def __init__(
        self, input_dim: int, hidden_size: int, horizon: int = 256, heads: int = TURNING_HEADS, delay_lines: int = 0
    ) -> None:
        super().__init__()
        check_counts(heads=heads)
        check_up_to(heads, delay_lines=delay_lines)
        check_multiple("hidden_size", hidden_size, 2 * heads, "a complex number for each head")
        self.output_dim, self.modes = hidden_size, hidden_size // 2
        time_constant = 0.3 * horizon  # short, since old inputs interfere with recent ones; training can raise it
        # Uncorrelated inputs give a norm of 1 / √(2 time_constant). The gain scales each element to about 1.
        self.gain = 1.5 * math.sqrt(time_constant * hidden_size / heads)
        self.project = Linear(input_dim, hidden_size)
        self.gate = Linear(input_dim, heads)
        self.turn = Linear(input_dim, heads)
        with torch.no_grad():
            self.gate.weight.zero_()
            self.gate.bias.fill_(math.log(time_constant))
            self.turn.bias.zero_()
            # Saturate the clamp, so that the delay lines get no gradient.
            self.turn.weight[:delay_lines] = 0
            self.turn.bias[:delay_lines] = 2
        self.register_buffer("frequency", (torch.arange(self.modes) + 0.5) * math.pi / self.modes, persistent=False)

    def initial_state(self, batch_size: int) -> State:
        return (self.zeros(batch_size, 2, self.modes),)

    def gates(self, x: Tensor, state: State) -> Tensor:
        return self.gate(x).sigmoid()

    def forward(self, x: Tensor, state: State, starts: Tensor | None = None) -> tuple[Tensor, State]:
        projected = self.project(x).unflatten(-1, (2, self.modes))
        turn = self.turn(x).clamp(-1, 1)  # unlike tanh it reaches ±1, so that shifts can be exactly equal
        gamma = self.gates(x, state)
        (anchors,) = run_turning_anchor(projected, gamma, turn, state[0], self.frequency, starts, triton=self.triton)
        return anchors.flatten(2) * self.gain, (anchors[-1],)


class Hybrid(MemoryCore, LegacyNamesModule):
    """Concatenated memories m_t, read as y_t = W_out (m_t ⊙ (1 + W h_t + b)).

    The gated anchor holds a cue. The turning anchor recalls a lag, reverses and counts. The workspace's gates depend
    on its state, so it can toggle. The elementwise product lets the current input select what is read.

    :param modes: the turning anchor's complex modes, twice `hidden_size` by default. Each holds about one symbol.
    :param workspace: False omits the workspace, which is the only serial loop on a GPU.
    :param delay_lines: how many of the four turning heads are fixed delay lines.
    """

    legacy_names = (("question", "read_gate"), ("answer", "output"))

    def __init__(
        self,
        input_dim: int,
        hidden_size: int,
        horizon: int = 256,
        modes: int | None = None,
        workspace: bool = True,
        delay_lines: int = 0,
    ) -> None:
        super().__init__()
        modes = 2 * hidden_size if modes is None else modes
        check_counts(modes=modes)
        check_multiple("modes", modes, TURNING_HEADS, "the number of turning heads")
        self.output_dim = hidden_size
        self.anchor = GatedAnchor(input_dim, hidden_size, horizon)
        self.turning = TurningAnchor(input_dim, 2 * modes, horizon, TURNING_HEADS, delay_lines)
        self.workspace = Workspace(input_dim, hidden_size, horizon) if workspace else None
        memory_size = sum(branch.output_dim for branch in self.get_branches())
        self.read_gate = Linear(input_dim, memory_size)
        self.output = Linear(memory_size, hidden_size)

    def get_branches(self) -> list[MemoryCore]:
        return [branch for branch in (self.anchor, self.turning, self.workspace) if branch is not None]

    def split_state(self, state: State) -> list[tuple[MemoryCore, State]]:
        """Pair each branch with its slice of `state`."""
        return list(zip(self.get_branches(), (state[:2], state[2:3], state[3:]), strict=False))

    def initial_state(self, batch_size: int) -> State:
        return tuple(tensor for branch in self.get_branches() for tensor in branch.initial_state(batch_size))

    def contents(self, state: State) -> State:
        return sum((branch.contents(branch_state) for branch, branch_state in self.split_state(state)), ())

    def gates(self, x: Tensor, state: State) -> Tensor:
        gates = [branch.gates(x, branch_state) for branch, branch_state in self.split_state(state)]
        return torch.cat([gate for gate in gates if gate is not None], dim=-1)

    def activations_per_step(self) -> int:
        return sum(branch.activations_per_step() for branch in self.get_branches())

    def forward(self, x: Tensor, state: State, starts: Tensor | None = None) -> tuple[Tensor, State]:
        outputs, new_state = [], []
        for branch, branch_state in self.split_state(state):
            output, branch_state = branch(x, branch_state, starts)
            outputs.append(output)
            new_state += branch_state
        memory = torch.cat(outputs, dim=-1)
        return self.output(torch.addcmul(memory, memory, self.read_gate(x))), tuple(new_state)

    def final_state(self, x: Tensor, state: State, starts: Tensor | None = None) -> State:
        branches = self.split_state(state)
        return sum((branch.final_state(x, branch_state, starts) for branch, branch_state in branches), ())
