"""The GRU baseline."""

import torch
from torch import Tensor

from recallrl.memory_cores.contract import State
from recallrl.memory_cores.gated_rnn import GatedRNN
from recallrl.memory_cores.layers import make_retention_logits
from recallrl.memory_cores.ops.gated_rnn import run_gru


class GRU(GatedRNN):
    """torch's GRU equations, with gate biases initialised from time constants of 2 steps to 2 horizons."""

    def __init__(self, input_dim: int, hidden_size: int, horizon: int = 256) -> None:
        super().__init__(input_dim, hidden_size, gate_count=3)
        update_bias, zeros = make_retention_logits(hidden_size, 2 * horizon), torch.zeros(hidden_size)
        with torch.no_grad():
            self.inputs.bias.copy_(torch.cat([zeros, update_bias, zeros]))

    def initial_state(self, batch_size: int) -> State:
        return (self.zeros(batch_size, self.output_dim),)

    def forward(self, x: Tensor, state: State, starts: Tensor | None = None) -> tuple[Tensor, State]:
        if x.is_cuda and self.should_use_fused(x, starts):  # on the CPU, torch fuses only the LSTM
            return self.run_fused(x, state)
        output, hidden = run_gru(self.inputs(x), self.recurrent, state[0], starts, triton=self.triton)
        return output, (hidden,)

    def run_fused(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        output, hidden = torch.gru(x, state[0][None], *self.make_fused_arguments())
        return output, (hidden[0],)
