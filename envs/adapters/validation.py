"""Validation of observations, action masks and states against the spaces."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import Tensor

from recallrl.common import spaces as flat_spaces
from recallrl.common.spaces import get_named_arrays, get_named_spaces, get_storage_dtype

Arrays = dict[str, np.ndarray]


def check_finite(label: str, array: np.ndarray) -> None:
    if np.count_nonzero(np.isfinite(array)) < array.size:
        raise ValueError(f"{label} is not finite: it holds {array[~np.isfinite(array)].flat[0]}")


def to_tensor(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.to(device, non_blocking=True)


class _LeafChecker:
    """Validates one array of the observation."""

    def __init__(self, name: str, space: Any) -> None:
        self.label, self.space, self.shape = f"observation {name}".strip(), space, space.shape
        self.dtype, self.is_image = np.dtype(get_storage_dtype(space)), is_image_space(space)
        self.bounds: Any = None if self.is_image else flat_spaces.get_category_range(space)
        self.needs_lower_bound_check = self.bounds is not None and (self.dtype.kind != "u" or np.any(self.bounds[0]))

    def __call__(self, array: np.ndarray) -> tuple[np.ndarray, tuple[int, ...]]:
        """Return a copy [rows, ...] in the storage dtype, and the batch shape of `array`."""
        if self.is_image and array.ndim >= 3 and array.shape[-3:] != self.shape:
            # SB3's `VecTransposeImage` may wrap only one of the training and evaluation environments.
            transposes = np.moveaxis(array, -1, -3), np.moveaxis(array, -3, -1)
            array = next((image for image in transposes if image.shape[-3:] == self.shape), array)
        batch_ndim = array.ndim - len(self.shape)
        if batch_ndim not in (0, 1) or array.shape[batch_ndim:] != self.shape or not array.size:
            raise ValueError(f"{self.label} has shape {array.shape}; expected {self.shape}, alone or in a batch")
        if array.dtype.kind == "f":
            check_finite(self.label, array)
        stored = array.astype(self.dtype, order="C")
        if self.dtype.kind != "f":
            if array.dtype != self.dtype:
                self._reject_invalid(array, stored != array)
            if self.bounds is not None:
                self._reject_invalid(array, stored > self.bounds[1])
            if self.needs_lower_bound_check:
                self._reject_invalid(array, stored < self.bounds[0])
        return stored.reshape(-1, *self.shape), array.shape[:batch_ndim]

    def _reject_invalid(self, array: np.ndarray, is_invalid: np.ndarray) -> None:
        if np.count_nonzero(is_invalid):
            kind = "bytes" if self.is_image else " ".join(str(self.space).split())[:80]
            raise ValueError(f"{self.label} holds {array[is_invalid].flat[0]}, which is outside its space of {kind}")


class InputChecker:
    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.action_choices = flat_spaces.get_action_choices(action_space)
        self.leaves = {name: _LeafChecker(name, leaf) for name, leaf in get_named_spaces(observation_space).items()}

    def check_observations(self, observation: Any) -> tuple[Arrays, tuple[int, ...]]:
        """Return the arrays, each [rows, ...], and the batch shape, which is () for an unbatched observation."""
        arrays, batch_shapes = {}, set()
        for name, array in get_named_arrays(observation, self.observation_space).items():
            arrays[name], batch_shape = self.leaves[name](array)
            batch_shapes.add(batch_shape)
        if len(batch_shapes) > 1:
            raise ValueError(f"the observation's entries disagree on the batch shape: {sorted(batch_shapes)}")
        return arrays, batch_shapes.pop()

    def check_masks(self, masks: Any, rows: int) -> np.ndarray:
        """Return a boolean array [rows, choices of all entries] that allows at least one choice per entry."""
        if not self.action_choices:
            raise ValueError("action_masks needs discrete actions")
        array = np.array(masks, bool)
        if array.size != rows * sum(self.action_choices):
            raise ValueError(f"action_masks has shape {array.shape}; expected {(rows, sum(self.action_choices))}")
        array = array.reshape(rows, -1)
        allowed = np.logical_or.reduceat(array, np.cumsum([0, *self.action_choices[:-1]]), axis=1)
        if not allowed.all():
            row, entry = np.argwhere(~allowed)[0]
            location = f"row {row}" + (f", entry {entry}" if len(self.action_choices) > 1 else "")
            raise ValueError(f"action_masks allows no action ({location})")
        return array

    def to_action_array(self, actions: Tensor | np.ndarray) -> np.ndarray:
        """Copy `actions`, in the environment's units, to an array with the action space's shape and dtype."""
        space: Any = self.action_space
        array = (actions if isinstance(actions, np.ndarray) else actions.numpy(force=True)).reshape(-1, *space.shape)
        if array.dtype == space.dtype or not isinstance(space, spaces.Box):
            return array.astype(space.dtype)
        if space.dtype.kind != "f":
            array = array.round()
        return array.astype(space.dtype).clip(space.low, space.high)  # a rounded bound may lie just outside

    @staticmethod
    def check_row_values(name: str, values: Any, rows: int, dtype: type) -> np.ndarray:
        """Return `values` as an array [1, rows]."""
        array: np.ndarray = np.array(values, dtype).reshape(1, -1)
        if array.size != rows:
            raise ValueError(f"{name} has {array.size} entries for {rows} observation(s)")
        if dtype is not bool:
            check_finite(name, array)
        return array
