"""The compiled loops that implement torch's operations. They take pointers, and strides in elements.

A loop is compiled on first use, once per dtype and never per shape.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba.extending import overload

from recallrl.acceleration import elementwise
from recallrl.acceleration.elementwise import ONE, ZERO, f32
from recallrl.acceleration.numba_kernel import jit_internal

Pointer = Any
Rows = tuple[Pointer, int]  # a pointer and a row stride

# Elementwise operations on up to three operands. The comparisons are ordered so that NaN propagates.
GENERIC_OPS: dict[str, Callable[..., Any]] = {
    "add": lambda _, a, b, c: a + b,
    "sub": lambda _, a, b, c: a - b,
    "mul": lambda _, a, b, c: a * b,
    "remainder": lambda _, a, b, c: a % b,
    "neg": lambda _, a, b, c: -a,
    "abs": lambda _, a, b, c: abs(a),
    "addcmul": lambda _, a, b, c: a + b * c,
    "maximum": lambda _, a, b, c: b if a < b or b != b else a,
    "minimum": lambda _, a, b, c: b if a > b or b != b else a,
    "clamp": lambda _, a, b, c: c if a > c or b > c or c != c else b if a < b or b != b else a,
    "where": lambda _, a, b, c: b if a else c,
    "relu_backward": lambda _, a, b, c: c if b <= c else a,
    "bitwise_and": lambda _, a, b, c: a & b,
    "bitwise_or": lambda _, a, b, c: a | b,
    "eq": lambda _, a, b, c: a == b,
    "ne": lambda _, a, b, c: a != b,
    "lt": lambda _, a, b, c: a < b,
    "le": lambda _, a, b, c: a <= b,
}
FLOAT32_OPS: dict[str, Callable[..., Any]] = {
    "div": lambda _, a, b, c: a / b,
    "sqrt": lambda _, a, b, c: np.sqrt(a),
    "exp": lambda _, a, b, c: elementwise.exp(a * f32(0.5)) ** 2,  # squaring extends the range to zero and infinity
    "expm1": lambda _, a, b, c: np.expm1(a),
    "log": lambda _, a, b, c: np.log(a),
    "log1p": lambda _, a, b, c: np.log1p(a),
    "cos": lambda _, a, b, c: np.cos(a),
    "sin": lambda _, a, b, c: np.sin(a),
    "asinh": lambda _, a, b, c: a if a == ZERO else math.asinh(a),
    "sigmoid": lambda _, a, b, c: elementwise.sigmoid(a),
    "tanh": lambda _, a, b, c: elementwise.tanh(a),
    "lerp": lambda _, a, b, c: a + c * (b - a),
    "sigmoid_backward": lambda _, a, b, c: a * b * (ONE - b),
    "tanh_backward": lambda _, a, b, c: a * (ONE - b * b),
}


def _apply_op(name: str, a: Any, b: Any, c: Any) -> Any:
    return (GENERIC_OPS | FLOAT32_OPS)[name](name, a, b, c)


@overload(_apply_op, prefer_literal=True, strict=False, jit_options={"error_model": "numpy", "forceinline": True})
def _compile_op(name: Any, a: Any, b: Any, c: Any) -> Any:
    """A loop closes over the name, because numba's cache cannot key on a function."""
    return (GENERIC_OPS | FLOAT32_OPS)[name.literal_value]


@cache
def get_elementwise_loop(name: str) -> Any:
    def run_loop(out: Rows, a: Rows, b: Rows, c: Rows, rows: int, width: int) -> None:
        for i in range(rows):
            for j in range(width):
                out[0][i * out[1] + j] = _apply_op(name, a[0][i * a[1] + j], b[0][i * b[1] + j], c[0][i * c[1] + j])

    run_loop.__qualname__ = name
    return jit_internal(run_loop)


@jit_internal
def copy(out: Pointer, source: Pointer, shape: Any, out_strides: Any, strides: Any) -> None:
    """Copy over three axes, converting the dtype."""
    for i in range(shape[0]):
        for j in range(shape[1]):
            to, src = i * out_strides[0] + j * out_strides[1], i * strides[0] + j * strides[1]
            if out_strides[2] == 1 and strides[2] == 0:
                value = source[src]
                for k in range(shape[2]):
                    out[to + k] = value
            elif out_strides[2] == 1 and strides[2] == 1:
                for k in range(shape[2]):
                    out[to + k] = source[src + k]
            else:
                for k in range(shape[2]):
                    out[to + k * out_strides[2]] = source[src + k * strides[2]]


@jit_internal
def sum_axis(out: Pointer, x: Pointer, outer: int, length: int, inner: int) -> None:
    """Reduce [outer, length, inner] to [outer, inner]."""
    for i in range(outer):
        if inner == 1:
            total = ZERO
            for k in range(length):
                total += x[i * length + k]
            out[i] = total
            continue
        for j in range(inner):
            out[i * inner + j] = ZERO
        for k in range(length):
            for j in range(inner):
                out[i * inner + j] += x[(i * length + k) * inner + j]


@jit_internal
def multiply_vector(out: Pointer, addend: Pointer, x: Pointer, weight: Rows, depth: int, width: int) -> None:
    """out = addend + weight @ x. For a single vector, transposing the weights would cost more than it saves."""
    for j in range(width):
        total = ZERO
        for k in range(depth):
            total += x[k] * weight[0][j * weight[1] + k]
        out[j] = addend[j] + total


@jit_internal
def argmax(out: Pointer, x: Pointer, rows: int, width: int) -> None:
    for i in range(rows):
        best, largest = 0, x[i * width]
        for j in range(width):
            value = x[i * width + j]
            if value > largest or (value != value and largest == largest):
                best, largest = j, value
        out[i] = best


@jit_internal
def log_softmax(out: Pointer, x: Pointer, rows: int, width: int) -> None:
    for i in range(rows):
        first, total = i * width, ZERO
        largest = x[first]
        for j in range(width):
            largest = x[first + j] if x[first + j] > largest else largest
        for j in range(width):
            total += elementwise.exp(x[first + j] - largest)
        for j in range(width):
            out[first + j] = x[first + j] - largest
        log_total = np.log(total)
        for j in range(width):  # a separate loop, or reassociation could absorb the logarithm in a large logit
            out[first + j] -= log_total


@jit_internal
def layer_norm(outs: Any, x: Pointer, weight: Pointer, bias: Pointer, epsilon: Pointer, rows: int, width: int) -> None:
    out, means, scales = outs
    inverse_width = ONE / f32(width)
    for i in range(rows):
        total = ZERO
        for j in range(width):
            total += x[i * width + j]
        means[i] = total * inverse_width
    for i in range(rows):
        mean, total = means[i], ZERO
        for j in range(width):
            total += (x[i * width + j] - mean) * (x[i * width + j] - mean)
        scales[i] = ONE / np.sqrt(total * inverse_width + epsilon[0])
    for i in range(rows):
        mean, scale = means[i], scales[i]
        for j in range(width):
            out[i * width + j] = (x[i * width + j] - mean) * scale * weight[j] + bias[j]


@jit_internal
def layer_norm_backward(outs: Any, d_out: Pointer, saved: Any, weight: Pointer, rows: int, width: int) -> None:
    """The gradients of the weight and the bias are accumulated into `outs`."""
    (d_x, d_weight, d_bias), (x, means, scales) = outs, saved
    inverse_width = ONE / f32(width)
    for i in range(rows):
        first, mean, scale = i * width, means[i], scales[i]
        total = projection = ZERO
        for j in range(width):
            total += d_out[first + j] * weight[j]
            projection += d_out[first + j] * weight[j] * (x[first + j] - mean)
        total, projection = total * inverse_width, projection * inverse_width * scale * scale
        for j in range(width):
            d_x[first + j] = scale * (d_out[first + j] * weight[j] - total - projection * (x[first + j] - mean))
        for j in range(width):
            d_weight[j] += d_out[first + j] * (x[first + j] - mean) * scale
        for j in range(width):
            d_bias[j] += d_out[first + j]


@jit_internal
def take(out: Pointer, table: Pointer, index: Rows, outer: int, length: int, count: int, inner: int) -> None:
    """out[i, n] = table[i, index[i, n]], where `table` is [outer, length, inner]."""
    for i in range(outer):
        for n in range(count):
            selected = index[0][i * index[1] + n]
            if not 0 <= selected < length:
                raise IndexError
            for j in range(inner):
                out[(i * count + n) * inner + j] = table[(i * length + selected) * inner + j]


@jit_internal
def add_at(table: Pointer, values: Pointer, index: Rows, outer: int, length: int, count: int, inner: int) -> None:
    """table[i, index[i, n]] += values[i, n]: the gradient of `take`."""
    for i in range(outer):
        for n in range(count):
            selected = index[0][i * index[1] + n]
            if not 0 <= selected < length:
                raise IndexError
            for j in range(inner):
                table[(i * length + selected) * inner + j] += values[(i * count + n) * inner + j]
