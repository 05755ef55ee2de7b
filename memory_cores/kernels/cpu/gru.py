"""The GRU recurrence on the CPU. The gate blocks are in torch's order: reset, update, new."""

from typing import Any

import numpy as np

from recallrl.acceleration.elementwise import ONE, copy_or_zero, sigmoid, tanh
from recallrl.acceleration.matmul import add_matmul, compute_weight_gradient, copy_transposed
from recallrl.acceleration.numba_kernel import Arrays, Kernel, jit


@jit
def _forward(inputs: Arrays) -> Any:
    projected, recurrent, hidden, starts = inputs
    step_count, batch_size, size = len(projected), len(hidden), hidden.shape[1]
    hidden, preactivations = hidden.copy(), np.zeros_like(projected)
    gates = preactivations.reshape(step_count, batch_size, 3, size)
    input_terms = projected.reshape(gates.shape)
    output = np.empty((step_count, batch_size, size), np.float32)
    previous, candidates = np.empty_like(output), np.empty_like(output)
    for t in range(step_count):
        for b in range(batch_size):
            copy_or_zero(starts[t, b], previous[t, b], hidden[b])
        add_matmul(preactivations[t], previous[t], recurrent)
        for b in range(batch_size):
            reset, update, hidden_term, candidate = gates[t, b, 0], gates[t, b, 1], gates[t, b, 2], candidates[t, b]
            for c in range(size):
                reset[c] = sigmoid(reset[c] + input_terms[t, b, 0, c])
            for c in range(size):
                update[c] = sigmoid(update[c] + input_terms[t, b, 1, c])
            for c in range(size):
                candidate[c] = tanh(input_terms[t, b, 2, c] + reset[c] * hidden_term[c])
            for c in range(size):
                hidden[b, c] = output[t, b, c] = candidate[c] + update[c] * (previous[t, b, c] - candidate[c])
    return (output, hidden), (gates, previous, candidates)


@jit
def _backward(d_outputs: Arrays, recurrent_transposed: np.ndarray, starts: np.ndarray, saved: Arrays) -> Any:
    (d_output, d_hidden), (gates, previous, candidates) = d_outputs, saved
    step_count, batch_size, size = d_output.shape
    d_hidden, d_previous = d_hidden.copy(), np.empty_like(d_hidden)
    d_inputs, d_gates = np.empty_like(gates), np.empty_like(gates)
    d_preactivations = d_gates.reshape(step_count, batch_size, 3 * size)
    for t in range(step_count - 1, -1, -1):
        for b in range(batch_size):
            reset, update, hidden_term, candidate = gates[t, b, 0], gates[t, b, 1], gates[t, b, 2], candidates[t, b]
            d_next, d_candidate = d_hidden[b], d_inputs[t, b, 2]
            for c in range(size):
                d_next[c] += d_output[t, b, c]
                d_previous[b, c] = d_next[c] * update[c]
            for c in range(size):
                d_candidate[c] = d_next[c] * (ONE - update[c]) * (ONE - candidate[c] * candidate[c])
                d_gates[t, b, 2, c] = d_candidate[c] * reset[c]
            for c in range(size):
                d_reset = d_candidate[c] * hidden_term[c]
                d_inputs[t, b, 0, c] = d_gates[t, b, 0, c] = d_reset * reset[c] * (ONE - reset[c])
            for c in range(size):
                d_update = d_next[c] * (previous[t, b, c] - candidate[c])
                d_inputs[t, b, 1, c] = d_gates[t, b, 1, c] = d_update * update[c] * (ONE - update[c])
        add_matmul(d_previous, d_preactivations[t], recurrent_transposed)
        for b in range(batch_size):
            copy_or_zero(starts[t, b], d_hidden[b], d_previous[b])
    return d_inputs.reshape(d_preactivations.shape), d_preactivations, d_hidden


def backward(d_outputs: Arrays, inputs: Arrays, saved: Arrays) -> Any:
    (_, recurrent, _, starts), previous = inputs, saved[1]
    d_inputs, d_preactivations, d_hidden = _backward(d_outputs, copy_transposed(recurrent), starts, saved)
    return d_inputs, compute_weight_gradient(previous, d_preactivations), d_hidden


run_kernel = Kernel(_forward, backward)
