"""Converts tensors of any shape, strides and dtype to the few memory layouts that the loops support."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from recallrl.acceleration import matmul
from recallrl.acceleration.cpu_jit import loops
from recallrl.acceleration.cpu_jit.tape import Tape

SUPPORTED_DTYPES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool)
SHORT_ROW, LONG_ROW = 16, 1024
MAX_CALLS = 64  # per operation; beyond this, calling torch is faster
MIN_PARALLEL_MATMUL = 2**22  # multiplications, from which torch's multithreaded matmul is faster
Axis = tuple[int, list[int]]  # the length, and the stride of every tensor


class UnsupportedError(Exception):
    """The loops do not support this use of an operation, so a replay calls torch for it."""


def require(condition: object) -> None:
    if not condition:
        raise UnsupportedError


def merge_axes(*tensors: Tensor) -> list[Axis]:
    """Return the coalesced axes of equally shaped `tensors`, by descending stride of the first."""
    axes = [(length, [item.stride(axis) for item in tensors]) for axis, length in enumerate(tensors[0].shape)]
    merged: list[Axis] = []
    for length, strides in sorted((axis for axis in axes if axis[0] != 1), key=lambda axis: -axis[1][0]):
        if merged and merged[-1][1] == [length * stride for stride in strides]:
            length *= merged.pop()[0]
        merged.append((length, strides))
    return merged or [(1, [1] * len(tensors))]


def copy(tape: Tape, out: Tensor, source: Any) -> None:
    """`source` is a number, or a tensor that broadcasts to `out`."""
    if not out.numel():
        return
    if not isinstance(source, Tensor):
        source = tape.get_constant(source, 1, out.dtype)[0]
    if out.dtype == torch.bool != source.dtype:
        return apply_elementwise(tape, "ne", out, source, 0, dtype=source.dtype)
    source = source.expand(out.shape)
    axes = merge_axes(out, source)
    if out.dtype == source.dtype == torch.float32 and len(axes) == 2:
        (width, (out_stride, out_inner_stride)), (rows, (inner_stride, stride)) = axes
        if out_inner_stride == inner_stride == 1:
            return tape.add_loop(matmul.transpose, (out, out_stride, 1), (source, stride, 1), rows, width)
    if axes[-1][0] < SHORT_ROW // 2:
        axes.append(axes.pop(axes.index(max(axes[-2:]))))  # avoid a short inner loop; keep the other axes in order
    axes = [(1, [0, 0])] * (3 - len(axes)) + axes
    outer, inner = axes[:-3], axes[-3:]
    require(math.prod(length for length, _ in outer) <= MAX_CALLS)
    layout = tuple(length for length, _ in inner), *zip(*(strides for _, strides in inner), strict=True)
    for index in product(*(range(length) for length, _ in outer)):
        offsets = (sum(i * strides[side] for i, (_, strides) in zip(index, outer, strict=True)) for side in (0, 1))
        firsts = (x.as_strided((), (), x.storage_offset() + n) for x, n in zip((out, source), offsets, strict=True))
        tape.add_loop(loops.copy, *firsts, *layout)


def make_contiguous(tape: Tape, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return `tensor`, or a copy if it is not contiguous or not of `dtype`."""
    if tensor.is_contiguous() and dtype in (None, tensor.dtype):
        return tensor
    copy(tape, packed := tape.allocate(tensor.shape, dtype or tensor.dtype), tensor)
    return packed


def apply_elementwise(tape: Tape, name: str, out: Tensor, *operands: Any, dtype: torch.dtype | None = None) -> None:
    """Emit the elementwise operation `name` on tensors and scalars, which are first converted to `dtype`."""
    dtype = dtype or out.dtype
    require(name in loops.GENERIC_OPS or dtype == torch.float32)
    require(dtype != torch.bool or name not in ("add", "addcmul"))  # a bool is a byte that must stay 0 or 1
    if not out.is_contiguous():  # permuting all axes into its memory order makes a channels-last image contiguous
        order = sorted(range(out.dim()), key=out.stride, reverse=True)
        operands = tuple(x.expand(out.shape).permute(order) if isinstance(x, Tensor) else x for x in operands)
        out = out.permute(order)
    is_inplace = any(isinstance(item, Tensor) and tape.find(item) is tape.find(out) for item in operands)
    if is_inplace or not out.is_contiguous():  # a loop whose output aliases an input is not vectorised
        apply_elementwise(tape, name, result := tape.allocate(out.shape, out.dtype), *operands, dtype=dtype)
        return copy(tape, out, result)

    tensors = {}
    for position, operand in enumerate(operands):
        if isinstance(operand, Tensor):
            operand_dtype = torch.bool if (name, position) == ("where", 0) else dtype
            converted = operand if operand.dtype == operand_dtype else make_contiguous(tape, operand, operand_dtype)
            tensors[position] = converted.expand(out.shape)
    for position, tensor in tensors.items():
        if not _has_row_layout(merge_axes(out, tensor)):
            tensors[position] = make_contiguous(tape, tensor)
    if not _has_row_layout(merge_axes(out, *tensors.values())):
        tensors = {position: make_contiguous(tape, tensor) for position, tensor in tensors.items()}

    axes = merge_axes(out, *tensors.values())
    if len(axes) == 1:  # a scalar is broadcast from a constant row, so keep rows short
        size = out.numel()
        width = math.gcd(size, LONG_ROW) if size > LONG_ROW and size % (4 * SHORT_ROW) == 0 else size
        axes = [(size // width, [width] * (1 + len(tensors))), (width, [])]
    (rows, (out_stride, *strides)), (width, _) = axes
    pointers = dict(zip(tensors, zip(tensors.values(), strides, strict=True), strict=True))
    arguments = [pointers.get(n) or (tape.get_constant(value, width, dtype), 0) for n, value in enumerate(operands)]
    arguments += arguments[-1:] * (3 - len(arguments))
    tape.add_loop(loops.get_elementwise_loop(name), (out, out_stride), *arguments, rows, width)


def _has_row_layout(axes: Sequence[Axis]) -> bool:
    width, strides = axes[-1]
    return set(strides) == {1} and (len(axes) == 1 or (len(axes) == 2 and width >= SHORT_ROW))


def multiply(tape: Tape, out: Tensor, addend: Tensor | None, a: Tensor, b: Tensor) -> None:
    """out = addend + a @ b"""
    (rows, depth), width = a.shape, b.shape[1]
    require(out.dtype == torch.float32 and out.is_contiguous() and depth)
    is_parallel = torch.get_num_threads() > 1 and rows * depth * width >= MIN_PARALLEL_MATMUL
    is_cached = rows == 1 or min(rows * depth, depth * width, rows * width) <= 4 * matmul.CACHED_ENTRIES
    require(is_cached and not is_parallel)
    addend = (tape.get_constant(0, width, out.dtype) if addend is None else addend).expand(out.shape)
    addend = addend if _has_dense_rows(addend) else make_contiguous(tape, addend)
    if rows == 1 and b.stride(0) == 1 and depth >= SHORT_ROW:
        vector = make_contiguous(tape, a)
        return tape.add_loop(loops.multiply_vector, out, addend, vector, (b, b.stride(1)), depth, width)
    b = b if _has_dense_rows(b) else make_contiguous(tape, b)
    matrices = (out, width, 1), (addend, addend.stride(0), 1), (a, *a.stride()), (b, b.stride(0), 1)
    tape.add_loop(matmul.matmul, *matrices, rows, depth, width)


def _has_dense_rows(matrix: Tensor) -> bool:
    return matrix.shape[1] == 1 or matrix.stride(1) == 1


def split_shape(tensor: Tensor, axis: int) -> tuple[int, int, int]:
    """Return the element counts before, along and after `axis`."""
    axis %= max(tensor.dim(), 1)
    return math.prod(tensor.shape[:axis]), math.prod(tensor.shape[axis : axis + 1]), math.prod(tensor.shape[axis + 1 :])
