"""Frame stacking, the standard alternative to a recurrent memory."""

from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first

from recallrl.agents.networks.encoders import MAX_CHANNELS, MIN_CNN_SIDE
from recallrl.common.spaces import get_named_spaces
from recallrl.envs.adapters.gymnasium import adapt_env


def is_cnn_image(space: Any) -> bool:
    """Return whether `space` is an image that is large enough for a CNN."""
    return is_image_space(space) and sorted(space.shape)[1] >= MIN_CNN_SIDE


def _get_channel_axis(space: Any, frames: int) -> int | None:
    """Return the axis along which image frames are concatenated, so that one CNN sees motion; else None."""
    if not is_cnn_image(space) or frames * min(space.shape) > MAX_CHANNELS:
        return None
    return 0 if is_image_space_channels_first(space) else -1


class FrameStack(gym.Wrapper):
    """Stacks each observation array as the entries NAME_0 (the newest), NAME_1, ..., or an image along its channels.

    Unlike Gymnasium's wrapper this preserves each frame's space, so categorical inputs stay categorical.
    An episode's first observation fills the whole stack.
    """

    def __init__(self, env: gym.Env, frames: int) -> None:
        super().__init__(adapt_env(env))
        self.frames: deque[dict[str, Any]] = deque(maxlen=frames)
        leaves = get_named_spaces(self.env.observation_space)
        self.axes = {name: _get_channel_axis(leaf, frames) for name, leaf in leaves.items()}
        stacked: dict[str, Any] = {}
        for name, leaf in leaves.items():
            if (axis := self.axes[name]) is None:
                stacked |= {f"{name}_{age}": leaf for age in range(frames)}
            else:
                stacked[f"{name}_all"] = spaces.Box(0, 255, np.concatenate([leaf.low] * frames, axis).shape, np.uint8)
        self.observation_space = spaces.Dict(stacked)

    def _push_frame(self, observation: Any, repeats: int) -> dict[str, Any]:
        arrays = observation if isinstance(observation, dict) else {"": observation}
        frame = {name: np.array(array) for name, array in arrays.items()}  # the environment may reuse its buffer
        self.frames.extendleft([frame] * repeats)
        stacked: dict[str, Any] = {}
        for name, axis in self.axes.items():
            if axis is None:
                stacked |= {f"{name}_{age}": frame[name] for age, frame in enumerate(self.frames)}
            else:
                stacked[f"{name}_all"] = np.concatenate([frame[name] for frame in self.frames], axis)
        return stacked

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        return self._push_frame(observation, self.frames.maxlen or 1), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._push_frame(observation, 1), reward, terminated, truncated, info
