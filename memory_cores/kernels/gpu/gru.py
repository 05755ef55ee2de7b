"""The GRU recurrence on a GPU. The gate blocks are in torch's order: reset, update, new."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from recallrl.memory_cores.kernels.gpu import common
from recallrl.memory_cores.kernels.gpu.common import get_lanes, get_step_index, jit_kernel, tanh, vecmat


@jit_kernel
def forward_kernel(inputs: tl.tuple, results: tl.tuple, step_count: tl.tensor, SIZE: tl.constexpr) -> None:
    projected, recurrent, initial_hidden, starts = inputs
    output, gates, previous_hidden = results
    row, lane, mask = get_lanes(SIZE)
    hidden = tl.load(initial_hidden + row * SIZE + lane, mask, 0.0)
    for t in range(step_count):
        index = get_step_index(t)
        offsets = index * SIZE + lane
        input_offsets, gate_offsets = index * 3 * SIZE + lane, index * 4 * SIZE + lane
        hidden = tl.where(tl.load(starts + index) == 0, hidden, 0.0)
        tl.store(previous_hidden + offsets, hidden, mask)
        tl.debug_barrier()

        previous = previous_hidden + index * SIZE
        reset = vecmat(previous, recurrent, SIZE, 3 * SIZE, SIZE)
        update = vecmat(previous, recurrent + SIZE, SIZE, 3 * SIZE, SIZE)
        hidden_term = vecmat(previous, recurrent + 2 * SIZE, SIZE, 3 * SIZE, SIZE)
        reset = tl.sigmoid(reset + tl.load(projected + input_offsets, mask, 0.0))
        update = tl.sigmoid(update + tl.load(projected + input_offsets + SIZE, mask, 0.0))
        candidate = tanh(reset * hidden_term + tl.load(projected + input_offsets + 2 * SIZE, mask, 0.0))
        hidden = candidate + update * (hidden - candidate)

        tl.store(gates + gate_offsets, reset, mask)
        tl.store(gates + gate_offsets + SIZE, update, mask)
        tl.store(gates + gate_offsets + 2 * SIZE, hidden_term, mask)
        tl.store(gates + gate_offsets + 3 * SIZE, candidate, mask)
        tl.store(output + offsets, hidden, mask)


@jit_kernel
def backward_kernel(inputs: tl.tuple, results: tl.tuple, step_count: tl.tensor, SIZE: tl.constexpr) -> None:
    d_output, transposed, starts, gates, previous_hidden = inputs
    d_projected, d_preactivations, d_initial_hidden = results
    row, lane, mask = get_lanes(SIZE)
    d_hidden = tl.zeros(lane.shape, tl.float32)
    for reverse_t in range(step_count):
        index = get_step_index(step_count - 1 - reverse_t)
        offsets = index * SIZE + lane
        input_offsets, gate_offsets = index * 3 * SIZE + lane, index * 4 * SIZE + lane
        reset = tl.load(gates + gate_offsets, mask, 0.0)
        update = tl.load(gates + gate_offsets + SIZE, mask, 0.0)
        hidden_term = tl.load(gates + gate_offsets + 2 * SIZE, mask, 0.0)
        candidate = tl.load(gates + gate_offsets + 3 * SIZE, mask, 0.0)

        d_hidden += tl.load(d_output + offsets, mask, 0.0)
        d_candidate = d_hidden * (1 - update) * (1 - candidate * candidate)
        d_reset = d_candidate * hidden_term * reset * (1 - reset)
        d_update = d_hidden * (tl.load(previous_hidden + offsets, mask, 0.0) - candidate) * update * (1 - update)
        tl.store(d_projected + input_offsets, d_reset, mask)
        tl.store(d_projected + input_offsets + SIZE, d_update, mask)
        tl.store(d_projected + input_offsets + 2 * SIZE, d_candidate, mask)
        tl.store(d_preactivations + input_offsets, d_reset, mask)
        tl.store(d_preactivations + input_offsets + SIZE, d_update, mask)
        tl.store(d_preactivations + input_offsets + 2 * SIZE, d_candidate * reset, mask)
        tl.debug_barrier()

        d_previous = vecmat(d_preactivations + index * 3 * SIZE, transposed, 3 * SIZE, SIZE, SIZE)
        d_hidden = tl.where(tl.load(starts + index) == 0, d_hidden * update + d_previous, 0.0)
    tl.store(d_initial_hidden + row * SIZE + lane, d_hidden, mask)


def forward(projected: Tensor, recurrent: Tensor, hidden: Tensor, starts: Tensor | None) -> Any:
    flags, size = common.get_reset_flags(starts, projected), len(recurrent)
    output, gates, previous_hidden = (hidden.new_empty(*flags.shape, width) for width in (size, 4 * size, size))
    inputs, results = (projected, recurrent, hidden, flags), (output, gates, previous_hidden)
    common.launch(forward_kernel, flags.shape[1], inputs, results, len(flags), len(recurrent))
    return (output,), (recurrent, flags, gates, previous_hidden)


def backward(d_outputs: tuple[Tensor, ...], saved: tuple[Tensor, ...]) -> Any:
    recurrent, flags, gates, previous_hidden = saved
    step_count, row_count, size = previous_hidden.shape
    d_projected, d_preactivations = (gates.new_empty(step_count, row_count, 3 * size) for _ in range(2))
    inputs, d_hidden = (*d_outputs, recurrent.T, flags, gates, previous_hidden), torch.empty_like(previous_hidden[0])
    common.launch(backward_kernel, row_count, inputs, (d_projected, d_preactivations, d_hidden), step_count, size)
    return d_projected, common.compute_weight_gradient(previous_hidden, d_preactivations), d_hidden


def run_kernel(*inputs: Any) -> tuple[Tensor, ...]:
    (output,) = common.apply_kernel(forward, backward, *inputs)
    return output, output[-1]
