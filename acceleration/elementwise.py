"""Scalar functions that let the enclosing loop vectorise, which calls into libm would prevent.

Such a loop should write only one slice of an array: LLVM cannot prove that two do not alias, and emits scalar code.
"""

import numpy as np

from recallrl.acceleration.numba_kernel import jit_inline

f32 = np.float32
ZERO, ONE, TWO = f32(0), f32(1), f32(2)


@jit_inline
def exp(x: np.float32) -> np.float32:
    """Return 2^n · e^r with |r| ≤ ln(2) / 2, where a Taylor series of degree 6 is exact to float32."""
    x = f32(-80) if x < f32(-80) else x
    x = f32(80) if x > f32(80) else x
    exponent = x * f32(1.4426950408889634)
    n = np.rint(exponent)
    r = (exponent - n) * f32(0.6931471805599453)
    tail = f32(1 / 6) + r * (f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720)))
    return (ONE + r * (ONE + r * (f32(1 / 2) + r * tail))) * np.int32((np.int32(n) + 127) << 23).view(np.float32)


@jit_inline
def sigmoid(x: np.float32) -> np.float32:
    return ONE / (ONE + exp(-x))


@jit_inline
def tanh(x: np.float32) -> np.float32:
    return TWO * sigmoid(TWO * x) - ONE


@jit_inline
def flush_subnormal(x: np.float32) -> np.float32:
    """Flush a vanishing gradient to zero before it becomes subnormal and slows down every multiplication."""
    return ZERO if abs(x) < f32(1e-30) else x


@jit_inline
def copy(target: np.ndarray, source: np.ndarray) -> None:
    """Copy by a loop: numba's slice assignment checks overlap and broadcasting, at many times the cost."""
    for index in range(len(source)):
        target[index] = source[index]


@jit_inline
def copy_or_zero(reset: bool, target: np.ndarray, source: np.ndarray) -> None:
    for index in range(len(source)):
        target[index] = ZERO if reset else flush_subnormal(source[index])
