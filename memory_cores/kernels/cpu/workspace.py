"""The workspace recurrence on the CPU. The state vector starts with the write ports and ends with the read ports."""

from typing import Any

import numpy as np
import torch

from recallrl.acceleration.elementwise import ONE, ZERO, copy, flush_subnormal, sigmoid, tanh
from recallrl.acceleration.matmul import add_matmul, compute_weight_gradient, copy_transposed
from recallrl.acceleration.numba_kernel import Arrays, Kernel, jit


@jit
def _forward(inputs: Arrays, gate_input: np.ndarray | None, pool: np.ndarray | None) -> Any:
    encoded, rule, rule_bias, reset_state, offset, _, _, starts, microsteps = inputs
    (step_count, batch_size, ports), size = encoded.shape, len(reset_state)
    s = np.empty((microsteps + 1, step_count, batch_size, size), np.float32)
    updates = np.empty((microsteps, step_count, batch_size, 2 * size), np.float32)  # step sizes, then candidates
    reads, offset = np.empty_like(encoded), offset.copy()
    gates = np.ones((step_count, batch_size, size), np.float32) if gate_input is None else gate_input.copy()
    for t in range(step_count):
        for b in range(batch_size):
            for c in range(size):
                s[0, t, b, c] = reset_state[c] + (ZERO if starts[t, b] else offset[b, c])
            copy(s[0, t, b], encoded[t, b])
        for m in range(microsteps):
            for b in range(batch_size):
                copy(updates[m, t, b], rule_bias)
            add_matmul(updates[m, t], s[m, t], rule)
            for b in range(batch_size):
                step_size, candidate = updates[m, t, b, :size], updates[m, t, b, size:]
                for c in range(size):
                    step_size[c] = sigmoid(step_size[c])
                for c in range(size):
                    candidate[c] = tanh(candidate[c])
                for c in range(size):
                    s[m + 1, t, b, c] = s[m, t, b, c] + step_size[c] * (candidate[c] - s[m, t, b, c])
        last = s[microsteps, t]
        if pool is not None:
            add_matmul(gates[t], last, pool)
            for b in range(batch_size):
                for c in range(size):
                    gates[t, b, c] = sigmoid(gates[t, b, c])
        for b in range(batch_size):
            copy(reads[t, b], last[b, size - ports :])
            for c in range(size):
                offset[b, c] = gates[t, b, c] * (last[b, c] - reset_state[c])
    return (reads, offset), (s, updates, gates)


@jit
def _backward(d_outputs: Arrays, inputs: Arrays, saved: Arrays, pool_transposed: np.ndarray | None) -> Any:
    (d_reads, d_offset), (rule_transposed, reset_state, starts), (s, updates, gates) = d_outputs, inputs, saved
    (step_count, batch_size, ports), size, microsteps = d_reads.shape, len(reset_state), len(updates)
    d_encoded, d_updates, d_gates = np.empty_like(d_reads), np.empty_like(updates), np.empty_like(gates)
    d_offset, d_s, d_reset = d_offset.copy(), np.empty_like(d_offset), np.zeros_like(reset_state)
    for t in range(step_count - 1, -1, -1):
        last = s[microsteps, t]
        for b in range(batch_size):
            for c in range(size):
                d_s[b, c] = d_offset[b, c] * gates[t, b, c]
                d_reset[c] -= d_s[b, c]
            for c in range(size):
                d_gates[t, b, c] = d_s[b, c] * (last[b, c] - reset_state[c]) * (ONE - gates[t, b, c])
            d_ports = d_s[b, size - ports :]
            for c in range(ports):
                d_ports[c] += d_reads[t, b, c]
        if pool_transposed is not None:
            add_matmul(d_s, d_gates[t], pool_transposed)
        for m in range(microsteps - 1, -1, -1):
            for b in range(batch_size):
                step_size, candidate = updates[m, t, b, :size], updates[m, t, b, size:]
                d_step_size, d_candidate = d_updates[m, t, b, :size], d_updates[m, t, b, size:]
                for c in range(size):
                    d_candidate[c] = d_s[b, c] * step_size[c] * (ONE - candidate[c] * candidate[c])
                for c in range(size):
                    d_s[b, c] *= ONE - step_size[c]
                    d_step_size[c] = d_s[b, c] * step_size[c] * (candidate[c] - s[m, t, b, c])
            add_matmul(d_s, d_updates[m, t], rule_transposed)
        for b in range(batch_size):
            for c in range(ports):
                d_encoded[t, b, c], d_s[b, c] = d_s[b, c], ZERO
            for c in range(size):
                d_reset[c] += d_s[b, c]
                d_offset[b, c] = ZERO if starts[t, b] else flush_subnormal(d_s[b, c])
    return d_encoded, d_updates, d_reset, d_offset, d_gates


def forward(inputs: Arrays) -> Any:
    return _forward(inputs, *inputs[5:7])  # numba prunes a branch on None only for a direct argument


def backward(d_outputs: Arrays, inputs: Arrays, saved: Arrays) -> Any:
    (_, rule, _, reset_state, _, _, pool, starts, _), s = inputs, saved[0]
    arrays = copy_transposed(rule), reset_state, starts
    pool_transposed = None if pool is None else copy_transposed(pool)
    d_encoded, d_updates, d_reset, d_offset, d_gates = _backward(d_outputs, arrays, saved, pool_transposed)
    d_bias = torch.from_numpy(d_updates).flatten(0, -2).sum(dim=0).numpy()
    d_retention = [] if pool is None else [d_gates, compute_weight_gradient(s[-1], d_gates)]
    return d_encoded, compute_weight_gradient(s[:-1], d_updates), d_bias, d_reset, d_offset, *d_retention


run_kernel = Kernel(forward, backward)
