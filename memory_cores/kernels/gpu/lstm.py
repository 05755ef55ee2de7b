"""The LSTM recurrence on a GPU. The gate blocks are in torch's order: input, forget, cell, output."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from recallrl.memory_cores.kernels.gpu import common
from recallrl.memory_cores.kernels.gpu.common import get_lanes, get_step_index, jit_kernel, tanh, vecmat


@jit_kernel
def forward_kernel(inputs: tl.tuple, results: tl.tuple, step_count: tl.tensor, SIZE: tl.constexpr) -> None:
    projected, recurrent, initial_hidden, initial_cell, starts = inputs
    output, final_cell, gates, previous_hidden, previous_cell = results
    row, lane, mask = get_lanes(SIZE)
    hidden = tl.load(initial_hidden + row * SIZE + lane, mask, 0.0)
    cell = tl.load(initial_cell + row * SIZE + lane, mask, 0.0)
    for t in range(step_count):
        index = get_step_index(t)
        offsets, gate_offsets = index * SIZE + lane, index * 4 * SIZE + lane
        no_reset = tl.load(starts + index) == 0
        cell = tl.where(no_reset, cell, 0.0)
        tl.store(previous_cell + offsets, cell, mask)
        tl.store(previous_hidden + offsets, tl.where(no_reset, hidden, 0.0), mask)
        tl.debug_barrier()

        previous = previous_hidden + index * SIZE
        input_gate = vecmat(previous, recurrent, SIZE, 4 * SIZE, SIZE)
        forget_gate = vecmat(previous, recurrent + SIZE, SIZE, 4 * SIZE, SIZE)
        candidate = vecmat(previous, recurrent + 2 * SIZE, SIZE, 4 * SIZE, SIZE)
        output_gate = vecmat(previous, recurrent + 3 * SIZE, SIZE, 4 * SIZE, SIZE)
        input_gate = tl.sigmoid(input_gate + tl.load(projected + gate_offsets, mask, 0.0))
        forget_gate = tl.sigmoid(forget_gate + tl.load(projected + gate_offsets + SIZE, mask, 0.0))
        candidate = tanh(candidate + tl.load(projected + gate_offsets + 2 * SIZE, mask, 0.0))
        output_gate = tl.sigmoid(output_gate + tl.load(projected + gate_offsets + 3 * SIZE, mask, 0.0))
        cell = forget_gate * cell + input_gate * candidate
        hidden = output_gate * tanh(cell)

        tl.store(gates + gate_offsets, input_gate, mask)
        tl.store(gates + gate_offsets + SIZE, forget_gate, mask)
        tl.store(gates + gate_offsets + 2 * SIZE, candidate, mask)
        tl.store(gates + gate_offsets + 3 * SIZE, output_gate, mask)
        tl.store(output + offsets, hidden, mask)
    tl.store(final_cell + row * SIZE + lane, cell, mask)


@jit_kernel
def backward_kernel(inputs: tl.tuple, results: tl.tuple, step_count: tl.tensor, SIZE: tl.constexpr) -> None:
    d_output, d_final_cell, transposed, starts, gates, previous_cell = inputs
    d_preactivations, d_initial_hidden, d_initial_cell = results
    row, lane, mask = get_lanes(SIZE)
    d_hidden = tl.zeros(lane.shape, tl.float32)
    d_cell = tl.load(d_final_cell + row * SIZE + lane, mask, 0.0)
    for reverse_t in range(step_count):
        index = get_step_index(step_count - 1 - reverse_t)
        offsets, gate_offsets = index * SIZE + lane, index * 4 * SIZE + lane
        input_gate = tl.load(gates + gate_offsets, mask, 0.0)
        forget_gate = tl.load(gates + gate_offsets + SIZE, mask, 0.0)
        candidate = tl.load(gates + gate_offsets + 2 * SIZE, mask, 0.0)
        output_gate = tl.load(gates + gate_offsets + 3 * SIZE, mask, 0.0)
        cell = tl.load(previous_cell + offsets, mask, 0.0)
        cell_tanh = tanh(forget_gate * cell + input_gate * candidate)

        d_hidden += tl.load(d_output + offsets, mask, 0.0)
        d_cell += d_hidden * output_gate * (1 - cell_tanh * cell_tanh)
        tl.store(d_preactivations + gate_offsets, d_cell * candidate * input_gate * (1 - input_gate), mask)
        tl.store(d_preactivations + gate_offsets + SIZE, d_cell * cell * forget_gate * (1 - forget_gate), mask)
        tl.store(d_preactivations + gate_offsets + 2 * SIZE, d_cell * input_gate * (1 - candidate * candidate), mask)
        d_output_gate = d_hidden * cell_tanh * output_gate * (1 - output_gate)
        tl.store(d_preactivations + gate_offsets + 3 * SIZE, d_output_gate, mask)
        tl.debug_barrier()

        no_reset = tl.load(starts + index) == 0
        d_previous = vecmat(d_preactivations + index * 4 * SIZE, transposed, 4 * SIZE, SIZE, SIZE)
        d_hidden = tl.where(no_reset, d_previous, 0.0)
        d_cell = tl.where(no_reset, d_cell * forget_gate, 0.0)
    tl.store(d_initial_hidden + row * SIZE + lane, d_hidden, mask)
    tl.store(d_initial_cell + row * SIZE + lane, d_cell, mask)


def forward(projected: Tensor, recurrent: Tensor, hidden: Tensor, cell: Tensor, starts: Tensor | None) -> Any:
    flags, gates = common.get_reset_flags(starts, projected), torch.empty_like(projected)
    output, previous_hidden, previous_cell = (cell.new_empty(len(projected), *cell.shape) for _ in range(3))
    inputs, final_cell = (projected, recurrent, hidden, cell, flags), torch.empty_like(cell)
    results = output, final_cell, gates, previous_hidden, previous_cell
    common.launch(forward_kernel, flags.shape[1], inputs, results, len(flags), len(recurrent))
    return (output, final_cell), (recurrent, flags, gates, previous_hidden, previous_cell)


def backward(d_outputs: tuple[Tensor, ...], saved: tuple[Tensor, ...]) -> Any:
    recurrent, flags, gates, previous_hidden, previous_cell = saved
    d_preactivations, d_hidden, d_cell = results = [*map(torch.empty_like, (gates, previous_cell[0], previous_cell[0]))]
    inputs = *d_outputs, recurrent.T, flags, gates, previous_cell
    common.launch(backward_kernel, flags.shape[1], inputs, results, len(flags), len(recurrent))
    return d_preactivations, common.compute_weight_gradient(previous_hidden, d_preactivations), d_hidden, d_cell


def run_kernel(*inputs: Any) -> tuple[Tensor, ...]:
    output, cell = common.apply_kernel(forward, backward, *inputs)
    return output, output[-1], cell
