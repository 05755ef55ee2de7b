"""Control baselines. Each applies one linear layer to a fixed summary of the inputs."""

import torch
from torch import Tensor

from recallrl.memory_cores.contract import MemoryCore, State
from recallrl.memory_cores.linear import Linear
from recallrl.memory_cores.ops.scan import linear_scan


class Control(MemoryCore):
    def __init__(self, input_dim: int, hidden_size: int) -> None:
        super().__init__()
        self.input_dim, self.output_dim = input_dim, hidden_size
        self.read = Linear(input_dim, hidden_size)


class NoMemory(Control):
    """The current input."""

    def initial_state(self, batch_size: int) -> State:
        return ()

    def forward(self, x: Tensor, state: State, starts: Tensor | None = None) -> tuple[Tensor, State]:
        return self.read(x), ()


class LastInput(Control):
    """The previous input."""

    def initial_state(self, batch_size: int) -> State:
        return (self.zeros(batch_size, self.input_dim),)

    def forward(self, x: Tensor, state: State, starts: Tensor | None = None) -> tuple[Tensor, State]:
        previous = torch.cat([state[0][None], x[:-1]])
        if starts is not None:
            previous = previous.masked_fill(starts.unsqueeze(-1), 0)
        return self.read(previous), (x[-1].clone(),)


class RunningMean(Control):
    """The mean of the episode's inputs so far."""

    def initial_state(self, batch_size: int) -> State:
        return (self.zeros(batch_size, self.input_dim + 1),)

    def forward(self, x: Tensor, state: State, starts: Tensor | None = None) -> tuple[Tensor, State]:
        with_count = torch.cat([x, torch.ones_like(x[..., :1])], dim=-1)
        sums = linear_scan(x.new_ones(1, 1, 1), with_count, state[0], starts, triton=self.triton)
        return self.read(sums[..., :-1] / sums[..., -1:]), (sums[-1],)
