"""Helpers for the Triton kernels. In a recurrence, each program runs all time steps of one row in float32.

Every offset that grows with the number of steps, rows or matrix rows is 64-bit: a tensor may exceed 2^31 elements.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from recallrl.memory_cores.ops import unit_scaling

TILE_ELEMENTS = 4096  # matrix elements that a program loads at a time
EPSILON = tl.constexpr(unit_scaling.EPSILON)

# Triton would otherwise compile a variant for counts of 1 or multiples of 16, which the first-use check would miss.
jit_kernel = triton.jit(do_not_specialize=["step_count", "row_count", "lane_count"])


def launch(kernel: Any, program_count: int, inputs: Sequence[Tensor], results: Sequence[Tensor], *sizes: int) -> None:
    """Run `kernel`, which reads the pointers `inputs` and writes the pointers `results`."""
    pointers = tuple(tensor.contiguous() for tensor in inputs)
    with torch.cuda.device_of(inputs[0]):
        kernel[(program_count,)](pointers, tuple(results), *sizes)


def apply_kernel(forward: Callable[..., Any], backward: Callable[..., Any], *inputs: Any) -> tuple[Tensor, ...]:
    """Return the differentiable outputs of `forward`, on `inputs` converted to contiguous float32.

    `forward(*inputs)` returns (outputs, saved). `backward(output_gradients, saved)` returns the gradients of the
    leading inputs.
    """
    converted = [x.float().contiguous() if isinstance(x, Tensor) and x.is_floating_point() else x for x in inputs]
    return _Differentiable.apply(forward, backward, *converted)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Callable[..., Any], backward: Callable[..., Any], *inputs: Any) -> Any:
        outputs, saved = forward(*inputs)
        ctx.compute_gradients, ctx.input_count = backward, len(inputs)
        ctx.save_for_backward(*saved)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_outputs: Tensor) -> Any:
        gradients = ctx.compute_gradients(d_outputs, ctx.saved_tensors)
        return None, None, *gradients, *[None] * (ctx.input_count - len(gradients))


def get_reset_flags(starts: Tensor | None, sequence: Tensor) -> Tensor:
    """Return `starts` as bytes, or all zeros, for `sequence` [T, B, ...]."""
    return sequence.new_zeros(sequence.shape[:2], dtype=torch.uint8) if starts is None else starts.view(torch.uint8)


def compute_weight_gradient(inputs: Tensor, d_outputs: Tensor) -> Tensor:
    """Return the gradient of W in outputs = inputs @ W, summed over all steps and rows."""
    return inputs.flatten(0, -2).T @ d_outputs.flatten(0, -2)


@triton.jit
def get_lanes(SIZE: tl.constexpr) -> tl.tuple:
    """Return this program's row, the indices of a vector padded to a power of 2, and the mask of its SIZE elements."""
    lane = tl.arange(0, triton.next_power_of_2(SIZE))
    return tl.program_id(0).to(tl.int64), lane, lane < SIZE


@triton.jit
def get_step_index(t: tl.tensor) -> tl.tensor:
    """Return the flat index of step `t` of this program's row, in a tensor [T, rows] with one program per row."""
    return tl.cast(t, tl.int64) * tl.num_programs(0) + tl.program_id(0)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.constexpr_function
def get_tile_rows(size: int) -> int:
    """Return how many matrix rows of `size` elements a program loads at a time."""
    block = triton.next_power_of_2(size)
    return min(block, max(1, TILE_ELEMENTS // block))


@triton.jit
def vecmat(
    vector: tl.tensor, matrix: tl.tensor, ROWS: tl.constexpr, STRIDE: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """Return vector[:ROWS] @ matrix[:ROWS, :SIZE]. A barrier must separate this from the store of `vector`."""
    BLOCK: tl.constexpr = triton.next_power_of_2(SIZE)
    CHUNK: tl.constexpr = get_tile_rows(SIZE)
    lane = tl.arange(0, BLOCK)
    total = tl.zeros([CHUNK, BLOCK], tl.float32)
    for first in range(0, ROWS, CHUNK):
        row = first + tl.arange(0, CHUNK)
        mask = (row[:, None] < ROWS) & (lane[None, :] < SIZE)
        tile = tl.load(matrix + row.to(tl.int64)[:, None] * STRIDE + lane[None, :], mask, 0.0)
        total += tl.load(vector + row, row < ROWS, 0.0)[:, None] * tile
    return tl.sum(total, axis=0)
