"""The gated delta rule on a GPU. A row is one head of one sequence, and its program keeps the matrix in registers."""

from functools import partial
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from recallrl.memory_cores.kernels.gpu import common
from recallrl.memory_cores.kernels.gpu.common import get_lanes, get_step_index, jit_kernel


@jit_kernel
def forward_kernel(
    inputs: tl.tuple, results: tl.tuple, step_count: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr
) -> None:
    queries, keys, values, decays, rates, initial_memory, starts = inputs
    reads, final_memory, previous_memory = results
    row, lane, mask = get_lanes(SIZE)
    tile, tile_mask = lane[:, None] * SIZE + lane[None, :], mask[:, None] & mask[None, :]
    memory = tl.load(initial_memory + row * SIZE * SIZE + tile, tile_mask, 0.0)
    for t in range(step_count):
        index = get_step_index(t)
        offsets = index * SIZE + lane
        memory = tl.where(tl.load(starts + index // HEADS) == 0, memory, 0.0)
        tl.store(previous_memory + index * SIZE * SIZE + tile, memory, tile_mask)
        key = tl.load(keys + offsets, mask, 0.0)[:, None]
        memory *= tl.load(decays + index)
        error = tl.load(values + offsets, mask, 0.0) - tl.sum(key * memory, axis=0)
        memory += key * (tl.load(rates + index) * error)[None, :]
        tl.store(reads + offsets, tl.sum(tl.load(queries + offsets, mask, 0.0)[:, None] * memory, axis=0), mask)
    tl.store(final_memory + row * SIZE * SIZE + tile, memory, tile_mask)


@jit_kernel
def backward_kernel(
    inputs: tl.tuple, results: tl.tuple, step_count: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr
) -> None:
    d_reads, d_final_memory, queries, keys, values, decays, rates, starts, previous_memory = inputs
    d_queries, d_keys, d_values, d_decays, d_rates, d_initial_memory = results
    row, lane, mask = get_lanes(SIZE)
    tile, tile_mask = lane[:, None] * SIZE + lane[None, :], mask[:, None] & mask[None, :]
    d_memory = tl.load(d_final_memory + row * SIZE * SIZE + tile, tile_mask, 0.0)
    for reverse_t in range(step_count):
        index = get_step_index(step_count - 1 - reverse_t)
        offsets = index * SIZE + lane
        previous = tl.load(previous_memory + index * SIZE * SIZE + tile, tile_mask, 0.0)
        key, decay, rate = tl.load(keys + offsets, mask, 0.0)[:, None], tl.load(decays + index), tl.load(rates + index)
        decayed = decay * previous
        error = tl.load(values + offsets, mask, 0.0) - tl.sum(key * decayed, axis=0)
        update = (rate * error)[None, :]

        d_read = tl.load(d_reads + offsets, mask, 0.0)[None, :]
        tl.store(d_queries + offsets, tl.sum((decayed + key * update) * d_read, axis=1), mask)
        d_memory += tl.load(queries + offsets, mask, 0.0)[:, None] * d_read
        d_update = tl.sum(d_memory * key, axis=0)
        d_error = rate * d_update
        tl.store(d_rates + index, tl.sum(d_update * error, axis=0))
        tl.store(d_values + offsets, d_error, mask)
        tl.store(d_keys + offsets, tl.sum(d_memory * update - decayed * d_error[None, :], axis=1), mask)
        d_decayed = d_memory - key * d_error[None, :]
        tl.store(d_decays + index, tl.sum(tl.sum(d_decayed * previous, axis=1), axis=0))
        d_memory = tl.where(tl.load(starts + index // HEADS) == 0, decay * d_decayed, 0.0)
    tl.store(d_initial_memory + row * SIZE * SIZE + tile, d_memory, tile_mask)


def _launch(kernel: Any, inputs: tuple[Tensor, ...], results: tuple[Tensor, ...]) -> None:
    step_count, batch_size, heads, size = inputs[0].shape
    common.launch(kernel, batch_size * heads, inputs, results, step_count, heads, size)


def forward(*inputs: Any) -> Any:
    *sequences, memory, starts = inputs
    reads, final_memory = torch.empty_like(sequences[0]), torch.empty_like(memory)
    flags, previous_memory = common.get_reset_flags(starts, reads), memory.new_empty(len(reads), *memory.shape)
    _launch(forward_kernel, (*sequences, memory, flags), (reads, final_memory, previous_memory))
    return (reads, final_memory), (*sequences, flags, previous_memory)


def backward(d_outputs: tuple[Tensor, ...], saved: tuple[Tensor, ...]) -> Any:
    *sequences, _, previous_memory = saved
    gradients = tuple(map(torch.empty_like, (*sequences, previous_memory[0])))
    _launch(backward_kernel, (*d_outputs, *saved), gradients)
    return gradients


run_kernel = partial(common.apply_kernel, forward, backward)
