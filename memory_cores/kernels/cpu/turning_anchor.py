"""The turning anchor on the CPU: the normalisation, the rotation and the scan in one pass over time."""

from typing import Any

import numpy as np

from recallrl.acceleration.elementwise import ONE, TWO, ZERO, f32, flush_subnormal
from recallrl.acceleration.numba_kernel import Arrays, Kernel, jit, jit_inline
from recallrl.memory_cores.ops.unit_scaling import EPSILON


@jit_inline
def _compute_cos_sin(angle: np.float32) -> tuple[np.float32, np.float32]:
    """Return (cos, sin) for |angle| ≤ π from Taylor series of the half angle, which vectorise unlike libm calls."""
    half = angle * f32(0.5)
    s = half * half
    sin_tail = f32(1 / 5040) - s * (f32(1 / 362880) - s * f32(1 / 39916800))
    cos_tail = f32(1 / 720) - s * (f32(1 / 40320) - s * (f32(1 / 3628800) - s * f32(1 / 479001600)))
    sin = half * (ONE - s * (f32(1 / 6) - s * (f32(1 / 120) - s * sin_tail)))
    cos = ONE - s * (f32(1 / 2) - s * (f32(1 / 24) - s * cos_tail))
    return cos * cos - sin * sin, TWO * sin * cos


@jit_inline
def _broadcast_heads(per_mode: np.ndarray, per_head: np.ndarray, heads: int) -> None:
    for group in range(len(per_mode) // heads):
        for head in range(heads):
            per_mode[np.uintp(group * heads + head)] = per_head[head]


@jit_inline
def _reduce_heads(per_head: np.ndarray, per_mode: np.ndarray, heads: int) -> None:
    for head in range(heads):
        total = ZERO
        for group in range(len(per_mode) // heads):
            total += per_mode[np.uintp(group * heads + head)]
        per_head[head] = total


@jit
def _forward(inputs: Arrays, head_tuple: tuple[int, ...]) -> Any:
    projected, gamma, turn, initial, frequency, starts = inputs
    (step_count, batch_size, _, modes), heads = projected.shape, len(head_tuple)
    anchors, inverse_norms = np.empty_like(projected), np.empty_like(gamma)
    scratch = np.empty((6, modes), np.float32)
    squares, gate, angle, scale, cos, sin = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4], scratch[5]
    for t in range(step_count):
        previous = initial if t == 0 else anchors[t - 1]
        for b in range(batch_size):
            for m in range(modes):
                squares[m] = projected[t, b, 0, m] ** 2 + projected[t, b, 1, m] ** 2
            _reduce_heads(inverse_norms[t, b], squares, heads)
            for head in range(heads):
                inverse_norms[t, b, head] = ONE / np.sqrt(inverse_norms[t, b, head] + f32(EPSILON**2))
            _broadcast_heads(scale, inverse_norms[t, b], heads)
            _broadcast_heads(gate, gamma[t, b], heads)
            _broadcast_heads(angle, turn[t, b], heads)
            for m in range(modes):
                cos[m], sin[m] = _compute_cos_sin(angle[m] * frequency[m])
            start = starts[t, b]
            for m in range(modes):
                real = cos[m] * previous[b, 0, m] - sin[m] * previous[b, 1, m]
                drive = (ONE - gate[m]) * scale[m] * projected[t, b, 0, m]
                anchors[t, b, 0, m] = (ZERO if start else gate[m] * real) + drive
            for m in range(modes):
                imaginary = sin[m] * previous[b, 0, m] + cos[m] * previous[b, 1, m]
                drive = (ONE - gate[m]) * scale[m] * projected[t, b, 1, m]
                anchors[t, b, 1, m] = (ZERO if start else gate[m] * imaginary) + drive
    return anchors, inverse_norms


@jit
def _backward(d_outputs: Arrays, inputs: Arrays, saved: Arrays, head_tuple: tuple[int, ...]) -> Any:
    projected, gamma, turn, initial, frequency, starts = inputs
    (d_anchors,), (anchors, inverse_norms) = d_outputs, saved
    (step_count, batch_size, _, modes), heads = projected.shape, len(head_tuple)
    d_projected, d_gamma, d_turn = np.empty_like(projected), np.empty_like(gamma), np.empty_like(turn)
    carry, d_anchor, radial = np.zeros_like(initial), np.empty_like(initial[0]), np.empty(heads, np.float32)
    scratch = np.empty((6, modes), np.float32)
    terms, gate, angle, scale, cos, sin = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4], scratch[5]
    for t in range(step_count - 1, -1, -1):
        previous = initial if t == 0 else anchors[t - 1]
        for b in range(batch_size):
            _broadcast_heads(scale, inverse_norms[t, b], heads)
            _broadcast_heads(gate, gamma[t, b], heads)
            _broadcast_heads(angle, turn[t, b], heads)
            for component in range(2):
                for m in range(modes):
                    d_anchor[component, m] = d_anchors[t, b, component, m] + carry[b, component, m]

            # Gradient of the drive: the normalisation removes the component parallel to p.
            for m in range(modes):
                terms[m] = scale[m] * (d_anchor[0, m] * projected[t, b, 0, m] + d_anchor[1, m] * projected[t, b, 1, m])
            _reduce_heads(radial, terms, heads)
            _broadcast_heads(terms, radial, heads)
            for component in range(2):
                for m in range(modes):
                    tangential = d_anchor[component, m] - terms[m] * scale[m] * projected[t, b, component, m]
                    d_projected[t, b, component, m] = (ONE - gate[m]) * scale[m] * tangential

            if starts[t, b]:
                carry[b], d_turn[t, b] = 0, 0
                for head in range(heads):
                    d_gamma[t, b, head] = -radial[head]
                continue

            # Gradient of the previous state: apply the inverse rotation.
            for m in range(modes):
                cos[m], sin[m] = _compute_cos_sin(angle[m] * frequency[m])
            for m in range(modes):
                real, imaginary = d_anchor[0, m], d_anchor[1, m]
                cos[m], sin[m] = cos[m] * real + sin[m] * imaginary, cos[m] * imaginary - sin[m] * real
            d_real, d_imaginary = cos, sin
            for m in range(modes):
                terms[m] = d_real[m] * previous[b, 0, m] + d_imaginary[m] * previous[b, 1, m]
            _reduce_heads(d_gamma[t, b], terms, heads)
            for head in range(heads):
                d_gamma[t, b, head] -= radial[head]
            for m in range(modes):
                d_angle = d_imaginary[m] * previous[b, 0, m] - d_real[m] * previous[b, 1, m]
                terms[m] = gate[m] * frequency[m] * d_angle
            _reduce_heads(d_turn[t, b], terms, heads)
            for m in range(modes):
                carry[b, 0, m] = flush_subnormal(gate[m] * d_real[m])
            for m in range(modes):
                carry[b, 1, m] = flush_subnormal(gate[m] * d_imaginary[m])
    return d_projected, d_gamma, d_turn, carry


def _make_head_tuple(gamma: np.ndarray) -> tuple[int, ...]:
    """Encode the head count as a tuple length, a compile-time constant, so that numba unrolls the loops."""
    return (0,) * gamma.shape[-1]


def forward(inputs: Arrays) -> Any:
    anchors, inverse_norms = _forward(inputs, _make_head_tuple(gamma=inputs[1]))
    return (anchors,), (anchors, inverse_norms)


def backward(d_outputs: Arrays, inputs: Arrays, saved: Arrays) -> Any:
    return _backward(d_outputs, inputs, saved, _make_head_tuple(gamma=inputs[1]))


run_kernel = Kernel(forward, backward)
