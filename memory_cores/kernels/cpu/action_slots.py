"""`read_slots` on the CPU. A step updates one slot in place, whereas the scan copies all slots."""

from typing import Any

import numpy as np

from recallrl.acceleration.elementwise import ONE, ZERO, flush_subnormal
from recallrl.acceleration.numba_kernel import Arrays, Kernel, jit


@jit
def _forward(inputs: Arrays) -> Any:
    values, rates, queries, slots, actions, starts = inputs
    (step_count, batch_size, heads, size), action_count = queries.shape, slots.shape[2]
    slots, reads = slots.copy(), np.zeros((step_count, batch_size, heads, action_count), np.float32)
    for b in range(batch_size):
        for t in range(step_count):
            action = min(max(actions[t, b], 0), action_count - 1)
            for k in range(size):
                if starts[t, b]:
                    for a in range(action_count):
                        slots[b, k, a] = ZERO
                    continue
                slots[b, k, action] += rates[t, b, k] * (values[t, b, k] - slots[b, k, action])
                for head in range(heads):
                    query = queries[t, b, head, k]
                    for a in range(action_count):
                        reads[t, b, head, a] += query * slots[b, k, a]
    return (reads, slots), ()


@jit
def _backward(d_outputs: Arrays, inputs: Arrays, saved: Arrays) -> Any:
    (d_reads, d_slots), (values, rates, queries, slots, actions, starts) = d_outputs, inputs
    (step_count, batch_size, heads, size), action_count = queries.shape, slots.shape[2]
    d_values, d_rates, d_queries = np.zeros_like(values), np.zeros_like(rates), np.zeros_like(queries)
    d_slots, channel, errors = d_slots.copy(), np.empty(action_count, np.float32), np.empty(step_count, np.float32)
    for b in range(batch_size):
        for k in range(size):
            # Recompute the per-step slots, which the forward pass does not save.
            for a in range(action_count):
                channel[a] = slots[b, k, a]
            for t in range(step_count):
                if starts[t, b]:
                    channel[:] = ZERO
                    continue
                action = min(max(actions[t, b], 0), action_count - 1)
                errors[t] = values[t, b, k] - channel[action]
                channel[action] += rates[t, b, k] * errors[t]
                for head in range(heads):
                    total = ZERO
                    for a in range(action_count):
                        total += d_reads[t, b, head, a] * channel[a]
                    d_queries[t, b, head, k] = total
            d_channel = d_slots[b, k]
            for t in range(step_count - 1, -1, -1):
                if starts[t, b]:
                    d_channel[:] = ZERO
                    continue
                for head in range(heads):
                    query = queries[t, b, head, k]
                    for a in range(action_count):
                        d_channel[a] += query * d_reads[t, b, head, a]
                action = min(max(actions[t, b], 0), action_count - 1)
                d_values[t, b, k] = d_channel[action] * rates[t, b, k]
                d_rates[t, b, k] = d_channel[action] * errors[t]
                d_channel[action] = flush_subnormal(d_channel[action] * (ONE - rates[t, b, k]))
    return d_values, d_rates, d_queries, d_slots


run_kernel = Kernel(_forward, _backward)
