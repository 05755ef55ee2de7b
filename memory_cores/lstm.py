"""The LSTM baseline."""

import torch
from torch import Tensor

from recallrl.memory_cores.contract import State
from recallrl.memory_cores.gated_rnn import GatedRNN
from recallrl.memory_cores.layers import make_retention_logits
from recallrl.memory_cores.ops.gated_rnn import run_lstm
from recallrl.memory_cores.precision import MixedPrecisionModule, has_bfloat16

# The fused backward pass reads bfloat16 gates, and a gate with a longer time constant than this rounds to 1.
MAX_BFLOAT16_TIME_CONSTANT = 128


class LSTM(GatedRNN, MixedPrecisionModule):
    """torch's LSTM equations, with gate biases initialised from time constants of 2 steps to 2 horizons."""

    def __init__(self, input_dim: int, hidden_size: int, horizon: int = 256) -> None:
        super().__init__(input_dim, hidden_size, gate_count=4)
        self.supports_bfloat16 = 2 * horizon <= MAX_BFLOAT16_TIME_CONSTANT
        forget_bias, zeros = make_retention_logits(hidden_size, 2 * horizon), torch.zeros(hidden_size)
        with torch.no_grad():
            self.inputs.bias.copy_(torch.cat([-forget_bias, forget_bias, zeros, zeros]))

    def initial_state(self, batch_size: int) -> State:
        return self.zeros(batch_size, self.output_dim), self.zeros(batch_size, self.output_dim)

    def forward(self, x: Tensor, state: State, starts: Tensor | None = None) -> tuple[Tensor, State]:
        if self.should_use_fused(x, starts):
            return self.run_fused(x, state)
        output, hidden, cell = run_lstm(self.inputs(x), self.recurrent, *state, starts, triton=self.triton)
        return output, (hidden, cell)

    def run_fused(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        hidden, (weights, *flags) = state[0], self.make_fused_arguments()
        if x.is_cpu and self.supports_bfloat16 and has_bfloat16(x.device):  # oneDNN keeps the cell in float32
            x, hidden, weights = self.cast(x), self.cast(hidden), list(map(self.cast, weights))
        output, hidden, cell = torch.lstm(x, (hidden[None], state[1][None]), weights, *flags)
        return output.to(cell.dtype), (hidden[0].to(cell.dtype), cell[0])
