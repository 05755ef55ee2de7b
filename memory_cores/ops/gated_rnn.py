"""The LSTM and GRU recurrences with resets."""

import torch
from torch import Tensor

from recallrl.memory_cores.contract import forget
from recallrl.memory_cores.ops.dispatch import Operation, Outputs


def compute_lstm(inputs: Tensor, recurrent: Tensor, hidden: Tensor, cell: Tensor, starts: Tensor | None) -> Outputs:
    """Return the outputs and the final hidden and cell states, for projected `inputs` [T, B, 4H]."""
    outputs = []
    for t, step_input in enumerate(inputs):
        reset = None if starts is None else starts[t]
        preactivations = torch.addmm(step_input, forget(hidden, reset), recurrent)
        input_gate, forget_gate, candidate, output_gate = preactivations.chunk(4, -1)
        cell = forget_gate.sigmoid() * forget(cell, reset) + input_gate.sigmoid() * candidate.tanh()
        hidden = output_gate.sigmoid() * cell.tanh()
        outputs.append(hidden)
    return torch.stack(outputs), hidden, cell


def compute_gru(inputs: Tensor, recurrent: Tensor, hidden: Tensor, starts: Tensor | None) -> Outputs:
    """Return the outputs and the final hidden state, for projected `inputs` [T, B, 3H]."""
    outputs = []
    for t, step_input in enumerate(inputs):
        hidden = forget(hidden, None if starts is None else starts[t])
        x_reset, x_update, x_new = step_input.chunk(3, -1)
        h_reset, h_update, h_new = (hidden @ recurrent).chunk(3, -1)
        candidate = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
        hidden = torch.lerp(candidate, hidden, (x_update + h_update).sigmoid())
        outputs.append(hidden)
    return torch.stack(outputs), hidden


def _get_state_shape(inputs: Tensor, recurrent: Tensor, *_: Tensor | None) -> tuple[int, int]:
    return inputs.shape[1], len(recurrent)


run_lstm = Operation("lstm", compute_lstm, ["sequence", "weight", "state", "state", "starts"], _get_state_shape)
run_gru = Operation("gru", compute_gru, ["sequence", "weight", "state", "starts"], _get_state_shape)
