"""The gated delta rule on the CPU. The backward pass recomputes the per-step matrices one head at a time."""

from typing import Any

import numpy as np

from recallrl.acceleration.elementwise import ZERO, flush_subnormal
from recallrl.acceleration.numba_kernel import Arrays, Kernel, jit, jit_inline


@jit_inline
def _read(result: np.ndarray, memory: np.ndarray, key: np.ndarray) -> None:
    for j in range(len(result)):
        result[j] = ZERO
    for i in range(len(key)):
        for j in range(len(result)):
            result[j] += key[i] * memory[i, j]


@jit_inline
def _write(
    memory: np.ndarray, error: np.ndarray, key: np.ndarray, value: np.ndarray, decay: np.float32, rate: np.float32
) -> None:
    """Update `memory` in place, and store the prediction error for `value` in `error`."""
    _read(error, memory, key)
    for j in range(len(value)):
        error[j] = value[j] - decay * error[j]
    for i in range(len(key)):
        for j in range(len(value)):
            memory[i, j] = decay * memory[i, j] + rate * key[i] * error[j]


@jit
def _forward(inputs: Arrays) -> Any:
    queries, keys, values, decay, rate, initial, starts = inputs
    step_count, batch_size, heads, size = values.shape
    reads, memories, error = np.empty_like(values), initial.copy(), np.empty(size, np.float32)
    for b in range(batch_size):
        for h in range(heads):
            memory = memories[b, h]
            for t in range(step_count):
                if starts[t, b]:
                    memory[:] = 0
                _write(memory, error, keys[t, b, h], values[t, b, h], decay[t, b, h], rate[t, b, h])
                _read(reads[t, b, h], memory, queries[t, b, h])
    return (reads, memories), ()


@jit
def _backward(d_outputs: Arrays, inputs: Arrays, saved: Arrays) -> Any:
    (d_reads, d_final), (queries, keys, values, decay, rate, initial, starts) = d_outputs, inputs
    step_count, batch_size, heads, size = values.shape
    d_queries, d_keys, d_values = np.empty_like(queries), np.empty_like(keys), np.empty_like(values)
    d_decay, d_rate, d_memories = np.empty_like(decay), np.empty_like(rate), d_final.copy()
    previous, errors = np.empty((step_count, size, size), np.float32), np.empty((step_count, size), np.float32)
    d_update = np.empty(size, np.float32)
    for b in range(batch_size):
        for h in range(heads):
            memory, d_memory = initial[b, h].copy(), d_memories[b, h]
            for t in range(step_count):
                if starts[t, b]:
                    memory[:] = 0
                for i in range(size):
                    for j in range(size):
                        previous[t, i, j] = memory[i, j]
                _write(memory, errors[t], keys[t, b, h], values[t, b, h], decay[t, b, h], rate[t, b, h])
                for i in range(size):
                    total = ZERO
                    for j in range(size):
                        total += memory[i, j] * d_reads[t, b, h, j]
                    d_queries[t, b, h, i] = total

            for t in range(step_count - 1, -1, -1):
                key, d_value, step_decay, step_rate = keys[t, b, h], d_values[t, b, h], decay[t, b, h], rate[t, b, h]
                for i in range(size):
                    for j in range(size):
                        d_memory[i, j] += queries[t, b, h, i] * d_reads[t, b, h, j]
                _read(d_update, d_memory, key)
                rate_total = decay_total = ZERO
                for j in range(size):
                    rate_total += d_update[j] * errors[t, j]
                    d_value[j] = step_rate * d_update[j]
                for i in range(size):
                    total = ZERO
                    for j in range(size):
                        total += step_rate * d_memory[i, j] * errors[t, j] - step_decay * previous[t, i, j] * d_value[j]
                        d_decayed = d_memory[i, j] - key[i] * d_value[j]
                        decay_total += d_decayed * previous[t, i, j]
                        d_memory[i, j] = flush_subnormal(step_decay * d_decayed)
                    d_keys[t, b, h, i] = total
                d_rate[t, b, h], d_decay[t, b, h] = rate_total, decay_total
                if starts[t, b]:
                    d_memory[:] = 0
    return d_queries, d_keys, d_values, d_decay, d_rate, d_memories


run_kernel = Kernel(_forward, _backward)
