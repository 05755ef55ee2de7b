"""The LSTM recurrence on the CPU. The gate blocks are in torch's order: input, forget, cell, output."""

from typing import Any

import numpy as np

from recallrl.acceleration.elementwise import ONE, copy_or_zero, sigmoid, tanh
from recallrl.acceleration.matmul import add_matmul, compute_weight_gradient, copy_transposed
from recallrl.acceleration.numba_kernel import Arrays, Kernel, jit


@jit
def _forward(inputs: Arrays) -> Any:
    projected, recurrent, hidden, cell, starts = inputs
    step_count, batch_size, size = len(projected), len(hidden), hidden.shape[1]
    hidden, cell, preactivations = hidden.copy(), cell.copy(), projected.copy()
    gates = preactivations.reshape(step_count, batch_size, 4, size)
    output = np.empty((step_count, batch_size, size), np.float32)
    previous_hidden, previous_cell, cell_tanh = np.empty_like(output), np.empty_like(output), np.empty_like(output)
    for t in range(step_count):
        for b in range(batch_size):
            copy_or_zero(starts[t, b], previous_hidden[t, b], hidden[b])
            copy_or_zero(starts[t, b], previous_cell[t, b], cell[b])
        add_matmul(preactivations[t], previous_hidden[t], recurrent)
        for b in range(batch_size):
            input_gate, forget_gate = gates[t, b, 0], gates[t, b, 1]
            candidate, output_gate = gates[t, b, 2], gates[t, b, 3]
            for c in range(size):
                input_gate[c] = sigmoid(input_gate[c])
            for c in range(size):
                forget_gate[c] = sigmoid(forget_gate[c])
            for c in range(size):
                candidate[c] = tanh(candidate[c])
            for c in range(size):
                output_gate[c] = sigmoid(output_gate[c])
            for c in range(size):
                cell[b, c] = forget_gate[c] * previous_cell[t, b, c] + input_gate[c] * candidate[c]
                cell_tanh[t, b, c] = tanh(cell[b, c])
            for c in range(size):
                hidden[b, c] = output[t, b, c] = output_gate[c] * cell_tanh[t, b, c]
    return (output, hidden, cell), (gates, previous_hidden, previous_cell, cell_tanh)


@jit
def _backward(d_outputs: Arrays, recurrent_transposed: np.ndarray, starts: np.ndarray, saved: Arrays) -> Any:
    (d_output, d_hidden, d_cell), (gates, _, previous_cell, cell_tanh) = d_outputs, saved
    step_count, batch_size, size = d_output.shape
    d_hidden, d_cell, d_gates = d_hidden.copy(), d_cell.copy(), np.empty_like(gates)
    d_preactivations, d_previous = d_gates.reshape(step_count, batch_size, 4 * size), np.empty_like(d_hidden)
    d_next_cell = np.empty(size, np.float32)
    for t in range(step_count - 1, -1, -1):
        for b in range(batch_size):
            input_gate, forget_gate = gates[t, b, 0], gates[t, b, 1]
            candidate, output_gate = gates[t, b, 2], gates[t, b, 3]
            for c in range(size):
                d_next_hidden, value = d_hidden[b, c] + d_output[t, b, c], cell_tanh[t, b, c]
                d_gates[t, b, 3, c] = d_next_hidden * value * output_gate[c] * (ONE - output_gate[c])
                d_next_cell[c] = d_cell[b, c] + d_next_hidden * output_gate[c] * (ONE - value * value)
            for c in range(size):
                d_gates[t, b, 0, c] = d_next_cell[c] * candidate[c] * input_gate[c] * (ONE - input_gate[c])
            for c in range(size):
                d_gates[t, b, 2, c] = d_next_cell[c] * input_gate[c] * (ONE - candidate[c] * candidate[c])
            for c in range(size):
                d_forget = d_next_cell[c] * previous_cell[t, b, c]
                d_gates[t, b, 1, c] = d_forget * forget_gate[c] * (ONE - forget_gate[c])
                d_next_cell[c] *= forget_gate[c]
            copy_or_zero(starts[t, b], d_cell[b], d_next_cell)
        d_previous[:] = 0
        add_matmul(d_previous, d_preactivations[t], recurrent_transposed)
        for b in range(batch_size):
            copy_or_zero(starts[t, b], d_hidden[b], d_previous[b])
    return d_preactivations, d_hidden, d_cell


def backward(d_outputs: Arrays, inputs: Arrays, saved: Arrays) -> Any:
    (_, recurrent, _, _, starts), previous_hidden = inputs, saved[1]
    d_preactivations, d_hidden, d_cell = _backward(d_outputs, copy_transposed(recurrent), starts, saved)
    return d_preactivations, compute_weight_gradient(previous_hidden, d_preactivations), d_hidden, d_cell


run_kernel = Kernel(_forward, backward)
