"""`linear_scan` on a GPU: a serial loop over time, with one lane for each row and channel."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from recallrl.memory_cores.kernels.gpu import common
from recallrl.memory_cores.kernels.gpu.common import jit_kernel
from recallrl.memory_cores.ops.scan import expand_decay

BLOCK = tl.constexpr(128)


@jit_kernel
def forward_kernel(
    inputs: tl.tuple, results: tl.tuple, step_count: tl.tensor, lane_count: tl.tensor, PAIRS: tl.constexpr
) -> None:
    (decay, drive, initial), (states,) = inputs, results
    lane = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = lane < lane_count
    offsets, stride = lane * (1 + PAIRS), tl.cast(lane_count, tl.int64) * (1 + PAIRS)
    real = tl.load(initial + offsets, mask)
    if PAIRS:
        imag = tl.load(initial + offsets + 1, mask)
    for _ in range(step_count):
        gate = tl.load(decay + offsets, mask)
        if PAIRS:
            gate_imag = tl.load(decay + offsets + 1, mask)
            rotated = gate * real - gate_imag * imag
            imag = gate * imag + gate_imag * real + tl.load(drive + offsets + 1, mask)
            real = rotated + tl.load(drive + offsets, mask)
            tl.store(states + offsets + 1, imag, mask)
        else:
            real = gate * real + tl.load(drive + offsets, mask)
        tl.store(states + offsets, real, mask)
        offsets += stride


@jit_kernel
def backward_kernel(
    inputs: tl.tuple, results: tl.tuple, step_count: tl.tensor, lane_count: tl.tensor, PAIRS: tl.constexpr
) -> None:
    (d_states, decay, previous), (d_decay, d_drive, d_initial) = inputs, results
    lane = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = lane < lane_count
    stride = tl.cast(lane_count, tl.int64) * (1 + PAIRS)
    offsets = lane * (1 + PAIRS) + (step_count - 1) * stride
    real = tl.zeros([BLOCK], tl.float32)
    imag = tl.zeros([BLOCK], tl.float32)
    for _ in range(step_count):
        real += tl.load(d_states + offsets, mask)
        tl.store(d_drive + offsets, real, mask)
        gate, previous_real = tl.load(decay + offsets, mask), tl.load(previous + offsets, mask)
        if PAIRS:
            imag += tl.load(d_states + offsets + 1, mask)
            tl.store(d_drive + offsets + 1, imag, mask)
            gate_imag, previous_imag = tl.load(decay + offsets + 1, mask), tl.load(previous + offsets + 1, mask)
            tl.store(d_decay + offsets, real * previous_real + imag * previous_imag, mask)
            tl.store(d_decay + offsets + 1, imag * previous_real - real * previous_imag, mask)
            real, imag = gate * real + gate_imag * imag, gate * imag - gate_imag * real
        else:
            tl.store(d_decay + offsets, real * previous_real, mask)
            real = gate * real
        offsets -= stride
    tl.store(d_initial + lane * (1 + PAIRS), real, mask)
    if PAIRS:
        tl.store(d_initial + lane * 2 + 1, imag, mask)


def _launch(kernel: Any, inputs: tuple[Tensor, ...], results: tuple[Tensor, ...]) -> None:
    step_count, batch_size, channels, *pair = inputs[0].shape
    lane_count = batch_size * channels
    common.launch(kernel, triton.cdiv(lane_count, BLOCK.value), inputs, results, step_count, lane_count, len(pair))


def forward(decay: Tensor, drive: Tensor, initial: Tensor) -> Any:
    states = torch.empty_like(drive)
    _launch(forward_kernel, (decay, drive, initial), (states,))
    return (states,), (decay, initial, states)


def backward(d_outputs: tuple[Tensor, ...], saved: tuple[Tensor, ...]) -> Any:
    decay, initial, states = saved
    gradients = tuple(map(torch.empty_like, (decay, states, initial)))
    _launch(backward_kernel, (*d_outputs, decay, torch.cat([initial[None], states[:-1]])), gradients)
    return gradients


def run_kernel(drive: Tensor, decay: Tensor, initial: Tensor, starts: Tensor | None, is_complex: bool) -> Any:
    return common.apply_kernel(forward, backward, expand_decay(decay, drive, starts), drive, initial)
