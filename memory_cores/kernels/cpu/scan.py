"""`linear_scan` on the CPU: a serial loop over time. Its gradient is the same recurrence, reversed."""

from typing import Any

import numpy as np

from recallrl.acceleration.numba_kernel import Arrays, Kernel, jit, jit_inline


@jit_inline
def _broadcast_groups(target: np.ndarray, decay: np.ndarray) -> None:
    group_size = len(target) // len(decay)
    for group in range(len(decay)):
        for offset in range(group_size):
            target[np.uintp(group * group_size + offset)] = decay[group]


@jit
def _forward(decay: np.ndarray, drive: np.ndarray, initial: np.ndarray, starts: np.ndarray) -> np.ndarray:
    step_count, batch_size, channels = drive.shape
    states = np.empty_like(drive)
    gate = np.empty(channels, drive.dtype)
    is_time_varying = decay.shape[0] * decay.shape[1] > 1
    _broadcast_groups(gate, decay[0, 0])
    for t in range(step_count):
        previous = initial if t == 0 else states[t - 1]
        for b in range(batch_size):
            if starts[t, b]:
                for c in range(channels):
                    states[t, b, c] = drive[t, b, c]
                continue
            if is_time_varying:
                _broadcast_groups(gate, decay[t, b])
            for c in range(channels):
                states[t, b, c] = gate[c] * previous[b, c] + drive[t, b, c]
    return states


@jit
def _backward(
    d_states: np.ndarray, decay: np.ndarray, initial: np.ndarray, starts: np.ndarray, states: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    step_count, batch_size, channels = states.shape
    d_decay, d_drive, carry = np.zeros_like(decay), np.empty_like(states), np.zeros_like(initial)
    gate, d_gate = np.empty(channels, states.dtype), np.zeros(channels, states.dtype)
    is_time_varying = decay.shape[0] * decay.shape[1] > 1
    _broadcast_groups(gate, decay[0, 0])
    for t in range(step_count - 1, -1, -1):
        previous = initial if t == 0 else states[t - 1]
        for b in range(batch_size):
            for c in range(channels):
                d_drive[t, b, c] = d_states[t, b, c] + carry[b, c]
            if starts[t, b]:
                carry[b] = 0
                continue
            if is_time_varying:
                _broadcast_groups(gate, decay[t, b])
            for c in range(channels):
                carry[b, c] = gate[c].conjugate() * d_drive[t, b, c]
                d_gate[c] += previous[b, c].conjugate() * d_drive[t, b, c]
            if is_time_varying:
                _reduce_groups(d_decay[t, b], d_gate)
    if not is_time_varying:
        _reduce_groups(d_decay[0, 0], d_gate)
    return d_drive, d_decay, carry


@jit_inline
def _reduce_groups(d_decay: np.ndarray, d_gate: np.ndarray) -> None:
    """Add each group's per-channel gradients to `d_decay`, and zero `d_gate`."""
    group_size = len(d_gate) // len(d_decay)
    for group in range(len(d_decay)):
        total = d_decay[group]
        for offset in range(group_size):
            total += d_gate[np.uintp(group * group_size + offset)]
        d_decay[group] = total
    for c in range(len(d_gate)):
        d_gate[c] = 0


def _to_complex(pairs: np.ndarray) -> np.ndarray:
    return pairs.view(np.complex64).reshape(pairs.shape[:-1])


def _to_pairs(numbers: np.ndarray) -> np.ndarray:
    return numbers.view(np.float32).reshape(*numbers.shape, 2)


def forward(inputs: Arrays) -> Any:
    drive, decay, initial, starts, is_complex = inputs
    if decay.shape[:2] not in ((1, 1), drive.shape[:2]) or drive.shape[2] % decay.shape[2]:
        raise ValueError(f"decay shape {list(decay.shape)} is incompatible with drive shape {list(drive.shape)}")
    if not is_complex:
        states = _forward(decay, drive, initial, starts)
    else:
        states = _to_pairs(_forward(_to_complex(decay), _to_complex(drive), _to_complex(initial), starts))
    return (states,), (states,)


def backward(d_outputs: Arrays, inputs: Arrays, saved: Arrays) -> Any:
    (d_states,), (_, decay, initial, starts, is_complex), (states,) = d_outputs, inputs, saved
    if not is_complex:
        return _backward(d_states, decay, initial, starts, states)
    gradients = _backward(_to_complex(d_states), _to_complex(decay), _to_complex(initial), starts, _to_complex(states))
    return [_to_pairs(gradient) for gradient in gradients]


run_kernel = Kernel(forward, backward)
