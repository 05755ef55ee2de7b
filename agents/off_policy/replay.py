"""A ring buffer of past steps on the host. Each observation is stored once, and links to the next of its episode."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor

from recallrl.common.spaces import get_named_spaces, get_storage_dtype
from recallrl.envs.adapters.validation import Arrays
from recallrl.envs.tensor_env import Observations, Transition

OBSERVATION = "observation "
Columns = dict[str, tuple[tuple[int, ...], Any]]
"""The shape and type of each field of a slot."""


def describe_columns(observation_space: spaces.Space, action: np.ndarray, mask_size: int) -> Columns:
    """`action` is an example, in the action head's units."""
    leaves = get_named_spaces(observation_space)
    return {OBSERVATION + name: (leaf.shape, get_storage_dtype(leaf)) for name, leaf in leaves.items()} | {
        "forbidden": ((mask_size,), np.bool_),
        "action": (action.shape, action.dtype),
        "reward": ((), np.float32),  # for that action, in the environment's own units
        "observed_reward": ((), np.float32),  # the same before any shaping, as the memory read it
        "terminated": ((), np.bool_),  # by that action; a time limit does not count
        "age": ((), np.int64),  # steps since the episode began
        "link": ((), np.int32),  # how many slots later the episode continues; 0 if it does not
    }


def count_slot_bytes(columns: Columns) -> int:
    return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in columns.values())


class SequenceReplay:
    """Slots are filled in order of time, whichever environment they come from.

    A link points to a newer slot, and the oldest slot is overwritten first, so no link outlives what it points to.
    The last observation before a time limit has a slot of its own, without an action.
    """

    def __init__(self, columns: Columns, capacity: int) -> None:
        self.columns, self.capacity = columns, capacity
        self.arrays = {name: np.zeros((capacity, *shape), dtype) for name, (shape, dtype) in columns.items()}
        names = [name for name in columns if name.startswith(OBSERVATION)]
        self.observations = {name.removeprefix(OBSERVATION): self.arrays[name] for name in names}
        self.written_count = 0
        self.longest_episode = 0  # in slots
        self.latest_slots = np.zeros(0, np.int64)  # each environment's slot of its last step

    def __len__(self) -> int:
        return min(self.written_count, self.capacity)

    size = __len__  # as SB3's buffers name it

    @property
    def oldest_slot(self) -> int:
        return (self.written_count - len(self)) % self.capacity

    def add(self, previous: Transition, actions: Tensor, transition: Transition) -> None:
        """Store one step of every environment: `actions` followed `previous`, and led to `transition`."""
        starts, arrays = previous.dones.numpy(force=True), self.arrays
        slots = self._allocate_slots(previous.observations, slice(None))
        arrays["action"][slots] = actions.numpy(force=True)
        arrays["reward"][slots] = transition.rewards.numpy(force=True)
        arrays["observed_reward"][slots] = transition.observed_rewards.numpy(force=True)
        arrays["terminated"][slots] = transition.terminated.numpy(force=True)
        if previous.action_masks is not None:
            arrays["forbidden"][slots] = ~previous.action_masks.numpy(force=True)
        if len(self.latest_slots):
            self._link(self.latest_slots[~starts], slots[~starts])
        else:  # an episode whose start is not stored must not look as if it started now
            arrays["age"][slots] = ~starts
        self.latest_slots = slots

        if transition.final_observations is not None:
            truncated = transition.truncated.numpy(force=True)
            final_slots = self._allocate_slots(transition.final_observations, truncated)
            for name in ("action", "forbidden"):  # the environment has been reset, so its last mask is the best guess
                arrays[name][final_slots] = arrays[name][slots[truncated]]
            self._link(slots[truncated], final_slots)

    def end_episodes(self) -> None:
        """Do not link the next steps to those stored so far."""
        self.latest_slots = np.zeros(0, np.int64)

    def sample_steps(self, count: int, rng: np.random.Generator) -> tuple[Arrays, Arrays, np.ndarray]:
        """Return independently drawn observations, their successors (or themselves at an end), and their rewards."""
        slots = (self.oldest_slot + rng.integers(len(self), size=count)) % self.capacity
        next_slots: Any = (slots + self.arrays["link"][slots]) % self.capacity
        before = {name: array[slots] for name, array in self.observations.items()}
        after = {name: array[next_slots] for name, array in self.observations.items()}
        return before, after, self.arrays["observed_reward"][slots]

    def _allocate_slots(self, observations: Observations, rows: Any) -> np.ndarray:
        """Store `rows` of `observations` in the next slots, clear their other columns, and return the slots."""
        values = {OBSERVATION + name: tensor.numpy(force=True)[rows] for name, tensor in observations.items()}
        count = len(next(iter(values.values())))
        slots = np.arange(self.written_count, self.written_count + count) % self.capacity
        self.written_count += count
        for name, array in self.arrays.items():
            array[slots] = values.get(name, 0)
        return slots

    def _link(self, earlier: np.ndarray, later: np.ndarray) -> None:
        self.arrays["link"][earlier] = (later - earlier) % self.capacity
        self.arrays["age"][later] = ages = self.arrays["age"][earlier] + 1
        self.longest_episode = max(self.longest_episode, int(ages.max(initial=0)) + 1)

    def state_dict(self, max_count: int | None = None) -> dict[str, Any]:
        """Return the newest `max_count` slots, or all, from old to new. Links are offsets, so they stay valid."""
        count = len(self) if max_count is None else min(max_count, len(self))
        slots = np.arange(self.written_count - count, self.written_count) % self.capacity
        arrays = {name: array[slots] for name, array in self.arrays.items()}
        latest = (self.written_count - self.latest_slots) % self.capacity
        return {"arrays": arrays, "longest": self.longest_episode, "latest": latest}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Keep the newest slots that fit. Steps that were saved without masks allow every action."""
        arrays = dict(saved["arrays"])
        total, mask_shape = len(arrays["link"]), self.columns["forbidden"][0]
        if not arrays["forbidden"].size or mask_shape == (0,):
            arrays["forbidden"] = np.zeros((total, *mask_shape), bool)
        actual = {name: (array.shape, array.dtype) for name, array in arrays.items()}
        if actual != {name: ((total, *shape), dtype) for name, (shape, dtype) in self.columns.items()}:
            raise ValueError("the saved replay has other observations or actions than this model")
        links, latest = arrays["link"], saved["latest"]
        if ((links < 0) | (links >= total - np.arange(total))).any():  # sampling follows them unchecked
            raise ValueError("the saved replay is damaged: a step links to one that it does not hold")

        self.written_count, self.longest_episode = min(total, self.capacity), int(saved["longest"])
        for name, array in arrays.items():
            self.arrays[name][: self.written_count] = array[total - self.written_count :]
        self.end_episodes()
        if ((latest > 0) & (latest <= self.written_count)).all():
            self.latest_slots = self.written_count - latest
