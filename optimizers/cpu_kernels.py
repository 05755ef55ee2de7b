"""CPU kernels for the Muon and Adam updates. One call updates many tensors, passed as a table of their addresses."""

from typing import Any

import numpy as np
from numba import carray, types

from recallrl.acceleration.elementwise import ZERO, f32, flush_subnormal
from recallrl.acceleration.matmul import add_matmul, as_matrix, intrinsic, transpose
from recallrl.acceleration.numba_kernel import jit, jit_exact, jit_internal

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_ITERATIONS = 5


@jit_internal
def _matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    out = np.zeros((a.shape[0], b.shape[1]), np.float32)
    add_matmul(out, a, b)
    return out


@jit_internal
def _update_matrix(
    weight: np.ndarray, gradient: np.ndarray, velocity: np.ndarray, momentum: float, step_size: float
) -> None:
    """Each Newton-Schulz iteration is a polynomial in the smaller Gram matrix, so only that matrix is iterated."""
    rows, columns = weight.shape
    direction, squared_norm = np.empty_like(weight), ZERO
    for i in range(rows):
        for j in range(columns):
            velocity[i, j] = flush_subnormal(f32(momentum) * velocity[i, j] + gradient[i, j])
            direction[i, j] = gradient[i, j] + f32(momentum) * velocity[i, j]
            squared_norm += direction[i, j] * direction[i, j]
    scale = f32(1) / (np.sqrt(squared_norm) + f32(1e-12))
    for i in range(rows):
        for j in range(columns):
            # Products of entries smaller than this would be subnormal, and slow.
            entry = direction[i, j] * scale
            direction[i, j] = ZERO if abs(entry) < f32(1e-9) else entry
    transposed = np.empty((columns, rows), np.float32)
    transpose(as_matrix(transposed), as_matrix(direction), rows, columns)

    is_tall = rows >= columns
    gram = _matmul(transposed, direction) if is_tall else _matmul(direction, transposed)
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    transform = gram
    for iteration in range(NEWTON_SCHULZ_ITERATIONS):
        factor = _matmul(gram, gram)
        for i in range(len(gram)):
            for j in range(len(gram)):
                factor[i, j] = f32(b) * gram[i, j] + f32(c) * factor[i, j]
            factor[i, i] += f32(a)
        transform = factor if iteration == 0 else _matmul(transform, factor)
        if iteration < NEWTON_SCHULZ_ITERATIONS - 1:
            gram = _matmul(factor, _matmul(gram, factor))

    update = _matmul(direction, transform) if is_tall else _matmul(transform, direction)
    for i in range(rows):
        for j in range(columns):
            weight[i, j] -= f32(step_size) * update[i, j]


@intrinsic
def _make_pointer(typing_context: Any, address: Any) -> Any:
    def emit_cast(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.float32)(types.intp), emit_cast


@jit
def apply_muon(table: np.ndarray, momentum: float, step_size: float) -> None:
    """Each row of `table` holds a matrix's shape, then the addresses of the matrix, its gradient and its velocity."""
    for row in range(len(table)):
        shape = table[row, 0], table[row, 1]
        weight, gradient = carray(_make_pointer(table[row, 2]), shape), carray(_make_pointer(table[row, 3]), shape)
        velocity = carray(_make_pointer(table[row, 4]), shape)
        _update_matrix(weight, gradient, velocity, momentum, step_size * np.sqrt(max(shape)))


@jit_exact
def apply_adam(table: np.ndarray, learning_rate: float, beta1: float, beta2: float, epsilon: float) -> None:
    """Each row of `table` holds a tensor's size, then the addresses of its data, gradient, moments and step count."""
    for row in range(len(table)):
        weight, gradient = _make_pointer(table[row, 1]), _make_pointer(table[row, 2])
        exp_avg, exp_avg_sq = _make_pointer(table[row, 3]), _make_pointer(table[row, 4])
        step_count = _make_pointer(table[row, 5])
        step_count[0] += 1
        step_size = f32(learning_rate / (1 - beta1 ** step_count[0]))
        bias_correction = f32(1 / (1 - beta2 ** step_count[0]))
        for i in range(table[row, 0]):
            exp_avg[i] = flush_subnormal(exp_avg[i] + f32(1 - beta1) * (gradient[i] - exp_avg[i]))
        for i in range(table[row, 0]):
            deviation = gradient[i] * gradient[i] - exp_avg_sq[i]
            exp_avg_sq[i] = flush_subnormal(exp_avg_sq[i] + f32(1 - beta2) * deviation)
        for i in range(table[row, 0]):
            weight[i] -= step_size * exp_avg[i] / (np.sqrt(exp_avg_sq[i] * bias_correction) + f32(epsilon))
