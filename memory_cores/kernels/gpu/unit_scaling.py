"""Unit scaling on a GPU. A row is one head's slice of a vector."""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from recallrl.memory_cores.kernels.gpu import common
from recallrl.memory_cores.kernels.gpu.common import EPSILON, get_tile_rows, jit_kernel


@jit_kernel
def forward_kernel(inputs: tl.tuple, results: tl.tuple, row_count: tl.tensor, SIZE: tl.constexpr) -> None:
    (vectors, lengths), (scaled,) = inputs, results
    row, offsets, tile_mask = _get_tile(row_count, SIZE)
    vector, length = tl.load(vectors + offsets, tile_mask, 0.0), tl.load(lengths + row, row < row_count, 0.0)
    inverse_norm = 1 / tl.sqrt(tl.sum(vector * vector, axis=1) + EPSILON * EPSILON)
    tl.store(scaled + offsets, vector * (length * inverse_norm)[:, None], tile_mask)


@jit_kernel
def backward_kernel(inputs: tl.tuple, results: tl.tuple, row_count: tl.tensor, SIZE: tl.constexpr) -> None:
    (vectors, lengths, d_scaled), (d_vectors, d_lengths) = inputs, results
    row, offsets, tile_mask = _get_tile(row_count, SIZE)
    vector, length = tl.load(vectors + offsets, tile_mask, 0.0), tl.load(lengths + row, row < row_count, 0.0)
    inverse_norm = 1 / tl.sqrt(tl.sum(vector * vector, axis=1) + EPSILON * EPSILON)
    d_result = tl.load(d_scaled + offsets, tile_mask, 0.0)
    d_length = tl.sum(d_result * vector, axis=1) * inverse_norm
    tl.store(d_lengths + row, d_length, row < row_count)
    tangential = d_result - (d_length * inverse_norm)[:, None] * vector
    tl.store(d_vectors + offsets, (length * inverse_norm)[:, None] * tangential, tile_mask)


@triton.jit
def _get_tile(row_count: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """Return this program's rows, and the offsets and the mask of their elements."""
    row = tl.program_id(0).to(tl.int64) * get_tile_rows(SIZE) + tl.arange(0, get_tile_rows(SIZE))
    lane = tl.arange(0, triton.next_power_of_2(SIZE))
    return row, row[:, None] * SIZE + lane[None, :], (row[:, None] < row_count) & (lane[None, :] < SIZE)


def _launch(kernel: Any, inputs: tuple[Tensor, ...], results: tuple[Tensor, ...]) -> None:
    row_count = inputs[1].numel()
    size = inputs[0].numel() // row_count
    common.launch(kernel, triton.cdiv(row_count, get_tile_rows(size)), inputs, results, row_count, size)


def forward(vectors: Tensor, lengths: Tensor) -> Any:
    scaled = torch.empty_like(vectors)
    _launch(forward_kernel, (vectors, lengths), (scaled,))
    return (scaled,), (vectors, lengths)


def backward(d_outputs: tuple[Tensor, ...], saved: tuple[Tensor, ...]) -> Any:
    gradients = tuple(map(torch.empty_like, saved))
    _launch(backward_kernel, (*saved, *d_outputs), gradients)
    return gradients


run_kernel = partial(common.apply_kernel, forward, backward)
