"""The turning anchor on a GPU. A row is one head of one sequence."""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from recallrl.memory_cores.kernels.gpu import common
from recallrl.memory_cores.kernels.gpu.common import EPSILON, get_reset_flags, get_step_index, jit_kernel


@jit_kernel
def forward_kernel(
    inputs: tl.tuple, results: tl.tuple, step_count: tl.tensor, HEADS: tl.constexpr, MODES: tl.constexpr
) -> None:
    projected, gammas, turns, initial_anchor, frequency, starts = inputs
    anchors, rotated = results
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(MODES // HEADS))
    mode = lane * HEADS + row % HEADS
    mask, initial_offsets = mode < MODES, row // HEADS * 2 * MODES + mode
    omega = tl.load(frequency + mode, mask, 0.0)
    real = tl.load(initial_anchor + initial_offsets, mask, 0.0)
    imag = tl.load(initial_anchor + initial_offsets + MODES, mask, 0.0)
    for t in range(step_count):
        index = get_step_index(t)
        offsets = index // HEADS * 2 * MODES + mode
        no_reset = tl.load(starts + index // HEADS) == 0
        gamma, angle = tl.load(gammas + index), tl.load(turns + index) * omega
        cos, sin = tl.cos(angle), tl.sin(angle)
        point_real = tl.load(projected + offsets, mask, 0.0)
        point_imag = tl.load(projected + offsets + MODES, mask, 0.0)
        squares = tl.sum(point_real * point_real + point_imag * point_imag, axis=0)
        inverse_norm = 1 / tl.sqrt(squares + EPSILON * EPSILON)
        real, imag = tl.where(no_reset, cos * real - sin * imag, 0.0), tl.where(no_reset, sin * real + cos * imag, 0.0)
        tl.store(rotated + offsets, real, mask)
        tl.store(rotated + offsets + MODES, imag, mask)
        real = gamma * real + (1 - gamma) * inverse_norm * point_real
        imag = gamma * imag + (1 - gamma) * inverse_norm * point_imag
        tl.store(anchors + offsets, real, mask)
        tl.store(anchors + offsets + MODES, imag, mask)


@jit_kernel
def backward_kernel(
    inputs: tl.tuple, results: tl.tuple, step_count: tl.tensor, HEADS: tl.constexpr, MODES: tl.constexpr
) -> None:
    projected, gammas, turns, frequency, starts, rotated, d_anchors = inputs
    d_projected, d_gammas, d_turns, d_initial_anchor = results
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(MODES // HEADS))
    mode = lane * HEADS + row % HEADS
    mask, initial_offsets = mode < MODES, row // HEADS * 2 * MODES + mode
    omega = tl.load(frequency + mode, mask, 0.0)
    d_real, d_imag = tl.zeros(lane.shape, tl.float32), tl.zeros(lane.shape, tl.float32)
    for reverse_t in range(step_count):
        index = get_step_index(step_count - 1 - reverse_t)
        offsets = index // HEADS * 2 * MODES + mode
        no_reset = tl.load(starts + index // HEADS) == 0
        gamma, angle = tl.load(gammas + index), tl.load(turns + index) * omega
        cos, sin = tl.cos(angle), tl.sin(angle)
        point_real = tl.load(projected + offsets, mask, 0.0)
        point_imag = tl.load(projected + offsets + MODES, mask, 0.0)
        squares = tl.sum(point_real * point_real + point_imag * point_imag, axis=0)
        inverse_norm = 1 / tl.sqrt(squares + EPSILON * EPSILON)
        real, imag = tl.load(rotated + offsets, mask, 0.0), tl.load(rotated + offsets + MODES, mask, 0.0)
        d_real += tl.load(d_anchors + offsets, mask, 0.0)
        d_imag += tl.load(d_anchors + offsets + MODES, mask, 0.0)

        dot = tl.sum(d_real * point_real + d_imag * point_imag, axis=0) * inverse_norm
        tl.store(d_gammas + index, tl.sum(d_real * real + d_imag * imag, axis=0) - dot)
        tl.store(d_turns + index, gamma * tl.sum(omega * (d_imag * real - d_real * imag), axis=0))
        scale, radial = (1 - gamma) * inverse_norm, dot * inverse_norm
        tl.store(d_projected + offsets, scale * (d_real - radial * point_real), mask)
        tl.store(d_projected + offsets + MODES, scale * (d_imag - radial * point_imag), mask)
        decay = tl.where(no_reset, gamma, 0.0)
        d_real, d_imag = decay * (cos * d_real + sin * d_imag), decay * (cos * d_imag - sin * d_real)
    tl.store(d_initial_anchor + initial_offsets, d_real, mask)
    tl.store(d_initial_anchor + initial_offsets + MODES, d_imag, mask)


def _launch(kernel: Any, inputs: tuple[Tensor, ...], results: tuple[Tensor, ...]) -> None:
    modes, (step_count, batch_size, heads) = inputs[0].shape[-1], inputs[1].shape
    common.launch(kernel, batch_size * heads, inputs, results, step_count, heads, modes)


def forward(projected: Tensor, gamma: Tensor, turn: Tensor, anchor: Tensor, frequency: Tensor, starts: Any) -> Any:
    flags, anchors, rotated = get_reset_flags(starts, gamma), torch.empty_like(projected), torch.empty_like(projected)
    _launch(forward_kernel, (projected, gamma, turn, anchor, frequency, flags), (anchors, rotated))
    return (anchors,), (projected, gamma, turn, frequency, flags, rotated)


def backward(d_outputs: tuple[Tensor, ...], saved: tuple[Tensor, ...]) -> Any:
    projected, gamma, turn, *_ = saved
    gradients = tuple(map(torch.empty_like, (projected, gamma, turn, projected[0])))
    _launch(backward_kernel, (*saved, *d_outputs), gradients)
    return gradients


run_kernel = partial(common.apply_kernel, forward, backward)
