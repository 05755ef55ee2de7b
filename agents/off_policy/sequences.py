"""Batches without padding: each row is a concatenation of randomly drawn episodes."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recallrl.acceleration.numba_kernel import jit_untraced
from recallrl.agents.networks.memory import NetworkInput
from recallrl.agents.off_policy.replay import SequenceReplay
from recallrl.envs.adapters.validation import to_tensor


class BatchShape(NamedTuple):
    length: int
    rows: int
    burn_in: int


class Batch(NamedTuple):
    """T steps of B rows. Every row begins with a reset, so it is evaluated from the empty state."""

    inputs: NetworkInput
    actions: Tensor  # [T · B, entries]
    masks: Tensor | None  # [T · B, choices]
    rewards: Tensor  # [T, B], for each step's own action
    terminated: Tensor  # [T, B]
    continues: Tensor  # [T, B]: the row's next step is the one that followed this in its episode
    weights: Tensor  # [T, B]: 0 during burn-in and where the outcome is not in the batch, else 1


def sample_batch(replay: SequenceReplay, shape: BatchShape, rng: np.random.Generator, device: torch.device) -> Batch:
    """Return observations and rewards as they are stored."""
    arrays = replay.arrays
    slots, offsets = _sample_slots(arrays["age"], arrays["link"], replay.oldest_slot, len(replay), *shape, rng)
    starts, flat_slots = offsets == 0, slots.ravel()
    continues, terminated = np.roll(~starts, -1, axis=0), arrays["terminated"][slots]
    is_burn_in = (offsets < shape.burn_in) & (arrays["age"][slots] != offsets)
    weights = ((continues | terminated) & ~is_burn_in).astype(np.float32)
    previous_rewards = np.roll(arrays["observed_reward"][slots], 1, axis=0) * ~starts

    observations = {name: to_tensor(array[flat_slots], device) for name, array in replay.observations.items()}
    inputs = NetworkInput(observations, slots.shape, to_tensor(starts, device), to_tensor(previous_rewards, device))
    masks = to_tensor(~arrays["forbidden"][flat_slots], device) if arrays["forbidden"].size else None
    outcomes = (to_tensor(array, device) for array in (arrays["reward"][slots], terminated, continues, weights))
    return Batch(inputs, to_tensor(arrays["action"][flat_slots], device), masks, *outcomes)


@jit_untraced
def _sample_slots(
    ages: np.ndarray,
    links: np.ndarray,
    oldest_slot: int,
    size: int,
    length: int,
    rows: int,
    burn_in: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the slots [length, rows] of a batch, and the offset of each within its segment.

    An episode that fits a row is one segment. A longer one is cut into segments that overlap by their burn-in, so each
    step is learned in exactly one. Slots are drawn until one starts a segment, which makes all segments equally likely.
    """
    slots, offsets = np.empty((length, rows), np.int64), np.empty((length, rows), np.int64)
    stride = length - 1 - burn_in  # the last step of a segment only gives the bootstrap value
    for row in range(rows):
        t = 0
        while t < length:
            slot = (oldest_slot + int(rng.random() * size)) % len(ages)
            is_first = ages[slot] == 0 or (ages[slot] % stride == 0 and _has_successors(links, slot, burn_in))
            if is_first or slot == oldest_slot:  # the oldest always counts, so the search ends even without any start
                for offset in range(length - t):
                    slots[t, row], offsets[t, row] = slot, offset
                    t += 1
                    if not links[slot]:
                        break
                    slot = (slot + links[slot]) % len(ages)
    return slots, offsets


@jit_untraced
def _has_successors(links: np.ndarray, slot: int, count: int) -> bool:
    """Return whether the episode has more than `count` slots after this one."""
    for _ in range(count):
        slot = (slot + links[slot]) % len(links)
    return links[slot] > 0
