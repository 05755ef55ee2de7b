"""Hashes of observations, and which steps reach an observation that is new in their episode."""

from itertools import permutations

import torch
from torch import Tensor
from torch.nn import functional as F

from recallrl.envs.tensor_env import Observations

# Odd 64-bit multipliers. Integer products wrap around.
INDEX_MULTIPLIER, FIRST_MULTIPLIER, SECOND_MULTIPLIER = 0x5851F42D4C957F2D, 0x2545F4914F6CDD1D, 0x369DEA0F31A53F85
CPU_BLOCK_BYTES = 2**20  # stays in the cache
MAX_KEYS_PER_ENV = 4096  # so that an endless episode cannot fill the memory


def hash_observations(observations: Observations) -> Tensor:
    """Return a 64-bit hash [T, B] of each observation in tensors [T, B, ...]."""
    shape = next(iter(observations.values())).shape[:2]
    hashes: Tensor | int = 0
    for tensor in observations.values():
        rows = tensor.reshape(shape.numel(), -1).view(torch.uint8)
        block_rows = max(1, CPU_BLOCK_BYTES // rows.shape[1]) if rows.is_cpu else len(rows)
        hashes = hashes * INDEX_MULTIPLIER + torch.cat([_hash_rows(block) for block in rows.split(block_rows)])
    assert isinstance(hashes, Tensor)
    return hashes.view(shape)


def _hash_rows(rows: Tensor) -> Tensor:
    """Sum a multiply-xorshift hash of each 8-byte word and its index."""
    words = F.pad(rows, (0, -rows.shape[1] % 8)).view(torch.int64)
    mixed = words + torch.arange(1, words.shape[1] + 1, device=words.device) * INDEX_MULTIPLIER
    for multiplier, shift in ((FIRST_MULTIPLIER, 32), (SECOND_MULTIPLIER, 29)):
        mixed *= multiplier
        mixed ^= mixed >> shift
    return mixed.sum(dim=1)


def mask_clocks(observations: Observations, starts: Tensor) -> Observations | None:
    """Zero each feature of a vector that is strictly monotone within every episode. Return None if there is none.

    The tensors are [T + 1, B, ...]. With such a clock, no observation would ever repeat.
    """
    is_clock = {}
    for name, rows in observations.items():
        if rows.dim() <= 3:
            is_start = starts[1:].view(*starts[1:].shape, *[1] * (rows.dim() - 2))
            rises, falls = (
                ((a > b) | is_start).flatten(0, 1).all(dim=0) for a, b in permutations([rows[1:], rows[:-1]])
            )
            is_clock[name] = rises ^ falls
    if not is_clock or not torch.cat([mask.flatten() for mask in is_clock.values()]).any():
        return None
    return observations | {name: observations[name].masked_fill(mask, 0) for name, mask in is_clock.items()}


def find_duplicates(keys: Tensor) -> tuple[Tensor, Tensor]:
    """For each of `keys` [N], return the index of its first occurrence and its number of occurrences."""
    sorted_keys, order = keys.sort()
    sorted_groups = F.pad(sorted_keys[1:] != sorted_keys[:-1], (1, 0)).cumsum(dim=0)
    groups = torch.empty_like(order).scatter_(0, order, sorted_groups)
    first_indices = torch.full_like(order, len(keys)).scatter_reduce_(0, sorted_groups, order, "amin")
    counts = torch.zeros_like(order).scatter_add_(0, groups, torch.ones_like(order))
    return first_indices.take(groups), counts.take(groups)


class EpisodicNovelty:
    """The observations seen so far in each environment's current episode.

    :param episode_ids: [B]; environment b numbers its episodes b, b + B, b + 2B and so on.
    :param seen: [2, N], keys and their episode ids.
    """

    def __init__(self, episode_ids: Tensor, seen: Tensor | None = None) -> None:
        self.episode_ids = episode_ids
        self.seen = episode_ids.new_zeros(2, 0) if seen is None else seen

    def update(self, hashes: Tensor, starts: Tensor) -> Tensor:
        """Return which steps [T, B] led to a new observation.

        `hashes` and `starts` are [T + 1, B], and their first row is the previous call's last.
        """
        env_count = len(self.episode_ids)
        episode_ids = self.episode_ids + (starts.cumsum(dim=0) - starts[0].long()) * env_count
        keys = hashes + episode_ids * FIRST_MULTIPLIER
        entries = torch.cat([self.seen, torch.stack([keys.flatten(), episode_ids.flatten()])], dim=1)
        is_first = find_duplicates(entries[0])[0] == torch.arange(entries.shape[1], device=keys.device)
        self.episode_ids = episode_ids[-1]
        is_running = entries[1] == self.episode_ids.take(entries[1] % env_count)
        self.seen = entries.index_select(1, (is_first & is_running).nonzero()[-MAX_KEYS_PER_ENV * env_count :, 0])
        return is_first[-keys.numel() :].view(keys.shape)[1:] & ~starts[1:]
