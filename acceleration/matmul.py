"""Matrix multiplication for sizes at which the overhead of a BLAS call exceeds the arithmetic.

A `Matrix` is (pointer, row stride, column stride), in float32 elements. The inner loops are written as LLVM vector
code, because numba's own vectoriser keeps the accumulators in memory instead of registers.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import binding
from numba import config, extending, types

from recallrl.acceleration.numba_kernel import jit, jit_inline, jit_internal


def _has_avx512() -> bool:
    if (features := vars(config)["CPU_FEATURES"]) is not None:  # the target features are overridden
        return "+avx512f" in features
    try:
        return bool(binding.get_host_cpu_features().get("avx512f"))
    except RuntimeError:  # LLVM cannot detect the features of some processors
        return False


# Four rows of VECTORS vectors must fit in the processor's registers: 32 with AVX-512, and otherwise 16.
LANES, VECTORS = (16, 4) if _has_avx512() else (8, 2)
CACHED_ENTRIES, ROW_BLOCK = 2**15, 64
Matrix = tuple[Any, int, int]
intrinsic: Any = extending.intrinsic


class _VectorBuilder:
    """Emits vector loads and stores on matrices, through opaque pointers."""

    def __init__(self, builder: Any) -> None:
        # Imported only to compile, so that the library still loads if a later numba moves them.
        from llvmlite import ir
        from numba.core import cgutils

        self.ir, self.cgutils, self.builder = ir, cgutils, builder
        self.float32, self.int32 = ir.FloatType(), ir.IntType(32)
        self.vector = ir.VectorType(self.float32, LANES)

    def make_indices(self, indices: Any) -> Any:
        return self.ir.Constant(self.ir.VectorType(self.int32, LANES), list(indices))

    def get_pointer(self, matrix: Any, row: Any, column: Any, row_offset: int = 0) -> Any:
        builder = self.builder
        pointer, row_stride, column_stride = self.cgutils.unpack_tuple(builder, matrix, 3)
        # numba may supply a typed pointer, for which llvmlite skips a bitcast. LLVM folds this round trip.
        pointer = builder.inttoptr(builder.ptrtoint(pointer, row.type), self.ir.PointerType())
        row = builder.add(row, row.type(row_offset))
        offset = builder.add(builder.mul(row, row_stride), builder.mul(column, column_stride))
        return builder.gep(pointer, [offset], source_etype=self.float32)

    def broadcast(self, scalar: Any) -> Any:
        first = self.builder.insert_element(self.ir.VectorType(scalar.type, LANES)(None), scalar, self.int32(0))
        return self.builder.shuffle_vector(first, first, self.make_indices([0] * LANES))

    def make_mask(self, lane_count: Any) -> Any:
        limit = self.broadcast(self.builder.trunc(lane_count, self.int32))
        return self.builder.icmp_signed("<", self.make_indices(range(LANES)), limit)

    def load(self, pointer: Any, index: int = 0, mask: Any = None) -> Any:
        pointer = self.builder.gep(pointer, [self.int32(index)], source_etype=self.vector)
        if mask is None:
            return self.builder.load(pointer, align=4, typ=self.vector)
        return self._call_masked("load", self.vector, [pointer, self.int32(4), mask, self.vector(None)])

    def store(self, value: Any, pointer: Any, index: int = 0, mask: Any = None) -> None:
        pointer = self.builder.gep(pointer, [self.int32(index)], source_etype=self.vector)
        if mask is None:
            self.builder.store(value, pointer, align=4)
        else:
            self._call_masked("store", self.ir.VoidType(), [value, pointer, self.int32(4), mask])

    def _call_masked(self, name: str, result: Any, arguments: list[Any]) -> Any:
        kind = self.ir.FunctionType(result, [argument.type for argument in arguments])
        function = self.cgutils.get_or_insert_function(self.builder.module, kind, f"llvm.masked.{name}.v{LANES}f32.p0")
        return self.builder.call(function, arguments)


def _emit_tile(code: _VectorBuilder, operands: Any, i: Any, height: int, vectors: int, mask: Any) -> None:
    """Accumulate `height` rows from row i, by `vectors` vectors from column j, in registers."""
    builder, cgutils = code.builder, code.cgutils
    out, addend, a, b, _, first, last, j, _ = operands
    cells = [(row, index) for row in range(height) for index in range(vectors)]
    initial = [code.load(code.get_pointer(addend, i, j, row), index, mask) for row, index in cells]
    accumulators = [cgutils.alloca_once_value(builder, value) for value in initial]
    with cgutils.for_range(builder, last, start=first) as loop:
        weights = [code.load(code.get_pointer(b, loop.index, j), index, mask) for index in range(vectors)]
        scalars = [builder.load(code.get_pointer(a, i, loop.index, row), typ=code.float32) for row in range(height)]
        factors = list(map(code.broadcast, scalars))
        for (row, index), total in zip(cells, accumulators, strict=True):
            term = builder.fmul(factors[row], weights[index], flags=["contract"])
            builder.store(builder.fadd(builder.load(total, typ=code.vector), term, flags=["contract"]), total)
    for (row, index), total in zip(cells, accumulators, strict=True):
        code.store(builder.load(total, typ=code.vector), code.get_pointer(out, i, j, row), index, mask)


def _define_panel(vectors: int, heights: tuple[int, ...]) -> Any:
    """Return an intrinsic for all rows of `vectors` vectors of columns, in the tallest tiles that fit.

    A panel of one vector is masked to `columns` lanes.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        code = _VectorBuilder(builder)
        operands = [*code.cgutils.unpack_tuple(builder, arguments[0]), *arguments[1:]]
        rows, start = operands[4], operands[4].type(0)
        mask = code.make_mask(operands[-1]) if vectors == 1 else None
        for height in heights:
            stop = builder.and_(rows, rows.type(-height))
            with code.cgutils.for_range_slice(builder, start, stop, rows.type(height)) as (i, _):
                _emit_tile(code, operands, i, height, vectors, mask)
            start = stop

    @intrinsic
    def multiply_panel(typing_context: Any, block: Any, j: Any, columns: Any) -> Any:
        return types.void(block, types.intp, types.intp), generate

    return multiply_panel


_multiply_wide_panel = _define_panel(VECTORS, (4, 2, 1))
_multiply_double_panel = _define_panel(2, (4, 1))
_multiply_masked_panel = _define_panel(1, (8, 2, 1))
_multiply_flat_panel = _define_panel(2 * VECTORS, (2, 1))  # few rows need more columns to saturate the FMA units


@jit_internal
def matmul(out: Matrix, addend: Matrix, a: Matrix, b: Matrix, rows: int, depth: int, width: int) -> None:
    """out = addend + a @ b. Only `a` may have a column stride other than 1."""
    # A tile reads b by columns. With long rows that causes cache conflict misses, so split the depth into blocks.
    if depth * width > CACHED_ENTRIES:
        size = 8 if rows < 4 else 32
    else:
        size = depth if rows <= 4 or depth < 2 * ROW_BLOCK else ROW_BLOCK
    first = 0
    while first < depth:
        last = min(first + size, depth)
        block = (out, out if first else addend, a, b, rows, first, last)
        j = 0
        while rows < 4 and j + 2 * VECTORS * LANES <= width:
            _multiply_flat_panel(block, j, 0)
            j += 2 * VECTORS * LANES
        while j + VECTORS * LANES <= width:
            _multiply_wide_panel(block, j, 0)
            j += VECTORS * LANES
        if VECTORS > 2 and j + 2 * LANES <= width:
            _multiply_double_panel(block, j, 0)
            j += 2 * LANES
        while j < width:
            _multiply_masked_panel(block, j, width - j)
            j += LANES
        first = last


@intrinsic
def _transpose_block(typing_context: Any, out: Any, source: Any, i: Any, j: Any) -> Any:
    """Transpose the LANES x LANES block at (i, j) of `source`, by interleaving its halves log2(LANES) times."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        code, (out, source, i, j), half = _VectorBuilder(builder), arguments, LANES // 2
        shuffles = [code.make_indices(first + n // 2 + n % 2 * LANES for n in range(LANES)) for first in (0, half)]
        rows = [code.load(code.get_pointer(source, i, j, row)) for row in range(LANES)]
        for _ in range(half.bit_length()):
            rows = [builder.shuffle_vector(rows[n], rows[n + half], lanes) for n in range(half) for lanes in shuffles]
        for row, values in enumerate(rows):
            code.store(values, code.get_pointer(out, j, i, row))

    return types.void(out, source, types.intp, types.intp), generate


@jit_internal
def transpose(out: Matrix, source: Matrix, rows: int, width: int) -> None:
    """out = sourceᵀ, for a source of `rows` x `width`. Both have a column stride of 1."""
    if min(rows, width) < LANES:
        for i in range(rows):
            for j in range(width):
                out[0][j * out[1] + i] = source[0][i * source[1] + j]
        return
    for i in range(0, rows, LANES):
        for j in range(0, width, LANES):
            _transpose_block(out, source, min(i, rows - LANES), min(j, width - LANES))  # the last blocks overlap


@intrinsic
def _get_data_pointer(typing_context: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_array(array)(context, builder, arguments[0]).data

    return (types.CPointer(types.float32)(array), generate) if array.dtype == types.float32 else None


@jit_inline
def as_matrix(array: np.ndarray) -> Matrix:
    return _get_data_pointer(array), array.strides[0] >> 2, array.strides[1] >> 2


@jit
def add_matmul(out: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    """out += a @ b, in float32; the rows of `out` and `b` are contiguous."""
    target = as_matrix(out)
    matmul(target, target, as_matrix(a), as_matrix(b), len(out), len(b), out.shape[1])


def compute_weight_gradient(inputs: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """Return Σ inputsᵀ · gradients over all leading axes."""
    return (torch.from_numpy(inputs).flatten(0, -2).T @ torch.from_numpy(gradients).flatten(0, -2)).numpy()


def copy_transposed(matrix: np.ndarray) -> np.ndarray:
    return torch.from_numpy(matrix).T.contiguous().numpy()
