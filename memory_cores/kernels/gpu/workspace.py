"""The workspace recurrence on a GPU. The state vector starts with the write ports and ends with the read ports."""

from functools import partial
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from recallrl.memory_cores.kernels.gpu import common
from recallrl.memory_cores.kernels.gpu.common import get_lanes, get_step_index, jit_kernel, tanh, vecmat


@jit_kernel
def forward_kernel(
    inputs: tl.tuple,
    results: tl.tuple,
    step_count: tl.tensor,
    SIZE: tl.constexpr,
    PORTS: tl.constexpr,
    MICROSTEPS: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    encoded, rule, rule_bias, reset_state, initial_offset, gate_input, pool, starts = inputs
    last, final_offset, iterates, updates, gates = results
    row, lane, mask = get_lanes(SIZE)
    reset = tl.load(reset_state + lane, mask, 0.0)
    step_bias, candidate_bias = tl.load(rule_bias + lane, mask, 0.0), tl.load(rule_bias + SIZE + lane, mask, 0.0)
    offset = tl.load(initial_offset + row * SIZE + lane, mask, 0.0)
    for t in range(step_count):
        index = get_step_index(t)
        indices = index * SIZE + lane
        s = reset + tl.where(tl.load(starts + index) == 0, offset, 0.0)
        s = tl.where(lane < PORTS, tl.load(encoded + index * PORTS + lane, lane < PORTS, 0.0), s)
        for microstep in range(MICROSTEPS):
            base = (index * MICROSTEPS + microstep) * SIZE
            tl.store(iterates + base + lane, s, mask)
            tl.debug_barrier()
            step_size = vecmat(iterates + base, rule, SIZE, 2 * SIZE, SIZE)
            candidate = vecmat(iterates + base, rule + SIZE, SIZE, 2 * SIZE, SIZE)
            step_size, candidate = tl.sigmoid(step_size + step_bias), tanh(candidate + candidate_bias)
            tl.store(updates + 2 * base + lane, step_size, mask)
            tl.store(updates + 2 * base + SIZE + lane, candidate, mask)
            s += step_size * (candidate - s)
        tl.store(last + indices, s, mask)
        offset = s - reset
        if GATED:
            tl.debug_barrier()
            pooled = vecmat(last + index * SIZE, pool, SIZE, SIZE, SIZE)
            gate = tl.sigmoid(pooled + tl.load(gate_input + indices, mask, 0.0))
            tl.store(gates + indices, gate, mask)
            offset *= gate
    tl.store(final_offset + row * SIZE + lane, offset, mask)


@jit_kernel
def backward_kernel(
    inputs: tl.tuple,
    results: tl.tuple,
    step_count: tl.tensor,
    SIZE: tl.constexpr,
    PORTS: tl.constexpr,
    MICROSTEPS: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    d_last, d_final_offset, rule_transposed, pool_transposed = inputs[:4]
    reset_state, starts, last, iterates, updates, gates = inputs[4:]
    d_encoded, d_updates, d_reset_by_row, d_initial_offset, d_gates = results
    row, lane, mask = get_lanes(SIZE)
    reset, d_reset = tl.load(reset_state + lane, mask, 0.0), tl.zeros(lane.shape, tl.float32)
    d_offset = tl.load(d_final_offset + row * SIZE + lane, mask, 0.0)
    for reverse_t in range(step_count):
        index = get_step_index(step_count - 1 - reverse_t)
        indices = index * SIZE + lane
        d_s = tl.load(d_last + indices, mask, 0.0)
        if GATED:
            gate = tl.load(gates + indices, mask, 0.0)
            d_offset *= gate
            tl.store(d_gates + indices, d_offset * (tl.load(last + indices, mask, 0.0) - reset) * (1 - gate), mask)
            tl.debug_barrier()
            d_s += vecmat(d_gates + index * SIZE, pool_transposed, SIZE, SIZE, SIZE)
        d_s += d_offset
        d_reset -= d_offset
        for reverse_microstep in range(MICROSTEPS):
            base = (index * MICROSTEPS + MICROSTEPS - 1 - reverse_microstep) * SIZE
            step_size = tl.load(updates + 2 * base + lane, mask, 0.0)
            candidate = tl.load(updates + 2 * base + SIZE + lane, mask, 0.0)
            s = tl.load(iterates + base + lane, mask, 0.0)
            tl.store(d_updates + 2 * base + lane, d_s * (candidate - s) * step_size * (1 - step_size), mask)
            tl.store(d_updates + 2 * base + SIZE + lane, d_s * step_size * (1 - candidate * candidate), mask)
            tl.debug_barrier()
            d_s *= 1 - step_size
            d_s += vecmat(d_updates + 2 * base, rule_transposed, 2 * SIZE, SIZE, SIZE)
        tl.store(d_encoded + index * PORTS + lane, d_s, lane < PORTS)
        d_s = tl.where(lane < PORTS, 0.0, d_s)
        d_reset += d_s
        d_offset = tl.where(tl.load(starts + index) == 0, d_s, 0.0)
    tl.store(d_reset_by_row + row * SIZE + lane, d_reset, mask)
    tl.store(d_initial_offset + row * SIZE + lane, d_offset, mask)


def forward(sizes: tuple[int, ...], *inputs: Tensor) -> Any:
    encoded, rule, _, reset_state, offset, _, pool, flags = inputs
    (step_count, size, _, microsteps, _), row_count = sizes, len(offset)
    last, gates = (encoded.new_empty(step_count, row_count, size) for _ in range(2))
    iterates, updates = (encoded.new_empty(step_count, row_count, microsteps, width) for width in (size, 2 * size))
    final_offset = torch.empty_like(offset)
    common.launch(forward_kernel, row_count, inputs, (last, final_offset, iterates, updates, gates), *sizes)
    return (last, final_offset), (rule, pool, reset_state, flags, last, iterates, updates, gates)


def backward(sizes: tuple[int, ...], d_outputs: tuple[Tensor, ...], saved: tuple[Tensor, ...]) -> Any:
    rule, pool, _, _, last, iterates, updates, gates = saved
    (step_count, _, ports, _, is_gated), row_count = sizes, last.shape[1]
    d_encoded = last.new_empty(step_count, row_count, ports)
    d_updates, d_reset, d_offset, d_gates = map(torch.empty_like, (updates, last[0], last[0], gates))
    results = d_encoded, d_updates, d_reset, d_offset, d_gates
    common.launch(backward_kernel, row_count, (*d_outputs, rule.T, pool.T, *saved[2:]), results, *sizes)
    d_rule, d_bias = common.compute_weight_gradient(iterates, d_updates), d_updates.sum(dim=(0, 1, 2))
    d_retention = (d_gates, common.compute_weight_gradient(last, d_gates)) if is_gated else ()
    return d_encoded, d_rule, d_bias, d_reset.sum(dim=0), d_offset, *d_retention


def run_kernel(*inputs: Any) -> tuple[Tensor, ...]:
    encoded, rule, rule_bias, reset_state, offset, gate_input, pool, starts, microsteps = inputs
    step_count, _, ports = encoded.shape
    sizes = step_count, len(reset_state), ports, microsteps, pool is not None
    if pool is None:
        gate_input = pool = encoded.new_empty(1, 1)  # a placeholder that the kernel never reads
    tensors = encoded, rule, rule_bias, reset_state, offset, gate_input, pool, common.get_reset_flags(starts, encoded)
    last, offset = common.apply_kernel(partial(forward, sizes), partial(backward, sizes), *tensors)
    return last[..., -ports:], offset
