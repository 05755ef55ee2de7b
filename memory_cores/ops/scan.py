"""The linear recurrence with resets that the anchors, the SSM and the running mean use."""

import torch
from torch import Tensor

from recallrl.memory_cores.ops.dispatch import Operation, Outputs, Role


def linear_scan(
    decay: Tensor,
    drive: Tensor,
    initial: Tensor,
    starts: Tensor | None = None,
    pairs: bool = False,
    triton: bool = False,
) -> Tensor:
    """Return every h_t of h_t = decay_t · h_{t-1} + drive_t, with h_{t-1} = 0 where `starts[t]`.

    `drive` is [T, B, C] and `initial` [B, C]. `decay` is [T, B, G], or [1, 1, G] if it is constant; each of its G
    entries applies to C / G adjacent channels. With `pairs`, the values are complex and all three tensors have a
    trailing (real, imaginary) axis. A core passes its own `triton` attribute.
    """
    if drive.dim() != 3 + pairs:
        raise ValueError(f"drive must have {3 + pairs} axes if pairs={pairs}, got shape {list(drive.shape)}")
    return SCAN(drive, decay, initial, starts, pairs, triton=triton)[0]


def compute_scan(drive: Tensor, decay: Tensor, initial: Tensor, starts: Tensor | None, is_complex: bool) -> Outputs:
    """Run a parallel prefix scan in log2(T) rounds.

    It only multiplies and adds: cumulative products and logarithms fail on the zero decay of a reset.
    """
    multiply = _multiply_complex if is_complex else torch.mul
    decay = expand_decay(decay, drive, starts)
    span = 1
    while span < drive.shape[0]:
        drive = torch.cat([drive[:span], multiply(decay[span:], drive[:-span]) + drive[span:]])
        decay = torch.cat([decay[:span], multiply(decay[span:], decay[:-span])])
        span *= 2
    return (multiply(decay, initial) + drive,)


def expand_decay(decay: Tensor, drive: Tensor, starts: Tensor | None) -> Tensor:
    """Return `decay` in the shape of `drive`, with zeros at the resets."""
    group_size = drive.shape[2] // decay.shape[2]
    decay = decay.unsqueeze(3).expand(*drive.shape[:2], decay.shape[2], group_size, *drive.shape[3:])
    decay = decay.reshape(drive.shape)
    if starts is None:
        return decay
    return decay.masked_fill(starts.view(*starts.shape, *[1] * (drive.dim() - 2)), 0)


def _multiply_complex(a: Tensor, b: Tensor) -> Tensor:
    (a_real, a_imag), (b_real, b_imag) = a.unbind(-1), b.unbind(-1)
    return torch.stack([a_real * b_real - a_imag * b_imag, a_real * b_imag + a_imag * b_real], dim=-1)


ROLES: list[Role] = ["sequence", "sequence", "state", "starts", "constant"]
SCAN = Operation("scan", compute_scan, ROLES, lambda drive, *_: drive.shape[1:])
