"""Conversion of every accepted environment argument to an SB3 `VecEnv`, and queries on the result."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from recallrl.envs.adapters.gymnasium import GymnasiumVecEnv, adapt_env, add_monitor
from recallrl.envs.registry import make_env
from recallrl.envs.vector.serial import SerialVecEnv

# The attributes in which Gymnasium's `TimeLimit`, and environments that count their own steps, store the limit.
TIME_LIMIT_NAMES = ("_max_episode_steps", "max_episode_steps", "max_steps", "max_episode_length")


def needs_building(env: Any) -> bool:
    """Return True for an id or a factory, and False for an environment instance."""
    return isinstance(env, str) or (callable(env) and not isinstance(env, gym.Env | gym.vector.VectorEnv | VecEnv))


def to_vec_env(env: Any, n_envs: int = 1) -> VecEnv:
    """Convert `env`. A `VecEnv` is not wrapped, because SB3's callbacks expect it to match the evaluation one."""
    if isinstance(env, VecEnv):
        return env
    if needs_building(env):
        return make_env(env, n_envs)
    if isinstance(env, gym.vector.VectorEnv):
        return GymnasiumVecEnv(env)
    if not isinstance(env, gym.Env):
        raise ValueError(f"env must be an id, a factory, a Gymnasium environment or an SB3 VecEnv, got {env!r}")
    return SerialVecEnv([add_monitor(adapt_env(env))])


def has_attribute(env: VecEnv, name: str) -> bool:
    """Like `env.has_attr`, but False if that is not implemented, as in many third-party adapters."""
    try:
        return env.has_attr(name)
    except (AttributeError, NotImplementedError):
        return False


def get_attribute(env: VecEnv, name: str) -> Any:
    """Return the first environment's attribute, or None. Requesting a missing one would crash an SB3 worker."""
    values = env.get_attr(name, [0]) if has_attribute(env, name) else None
    return values[0] if isinstance(values, list | tuple) and values else None


def get_time_limit(env: VecEnv) -> int | None:
    """Return the maximum episode length, or None if the environment declares none."""
    for name in TIME_LIMIT_NAMES:
        if isinstance(limit := get_attribute(env, name), Integral) and int(limit) > 0:
            return int(limit)
    return getattr(get_attribute(env, "spec"), "max_episode_steps", None)


def get_action_masks(env: VecEnv) -> np.ndarray | None:
    """Return the stacked `action_masks()`, or None if `has_attr` reported a method that yields no masks."""
    try:
        masks = env.env_method("action_masks")
    except (AttributeError, NotImplementedError) as error:
        if isinstance(error, AttributeError) and not has_attribute(env, "_nonexistent_attribute"):
            raise  # `has_attr` is reliable, so the error came from inside the user's method
        return None
    return None if masks is None or not len(masks) or masks[0] is None else np.stack(masks)


@contextmanager
def report_dead_workers(env: VecEnv) -> Iterator[None]:
    """Replace the bare EOFError by which SB3 and Gymnasium report a dead worker with a descriptive error."""
    try:
        yield
    except (EOFError, ConnectionError) as error:
        inner = env.unwrapped
        if not hasattr(inner.env.unwrapped if isinstance(inner, GymnasiumVecEnv) else inner, "processes"):
            raise
        raise RuntimeError("a worker process of the environment died; if it raised, its traceback is above") from error
