"""Adapters from Gymnasium's single and vector environments to the interfaces that SB3 expects."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.wrappers.vector import DictInfoToList
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from recallrl.common.spaces import ARRAY_SPACES, flatten_observation, flatten_space, get_leaf, get_leaf_paths
from recallrl.envs.task import copy_row
from recallrl.envs.vector.batched import MonitoredVecEnv


def _infer_flat_space(space: gym.Space, has_attr: Callable[[str], bool], get_attr: Callable[[str], Any]) -> gym.Space:
    """Flatten `space`. MiniGrid declares symbolic grids and small RGB images alike; their shapes distinguish them.

    :param get_attr: returns the outermost wrapper's value for a name.
    """
    shape = getattr(space.get("image"), "shape", None) if isinstance(space, gym.spaces.Dict) else None
    names = ("tile_size", "agent_view_size", "width", "height")
    tile_size, view_size, width, height = (get_attr(name) if shape and has_attr(name) else None for name in names)
    if not shape or tile_size is None:
        return flatten_space(space)
    is_grid = shape[:2] in ((view_size, view_size), (width, height))
    return flatten_space(space, is_symbolic=is_grid and shape[0] % tile_size != 0)


def _get_flat_space(env: gym.Env) -> gym.Space:
    return _infer_flat_space(env.observation_space, env.has_wrapper_attr, env.get_wrapper_attr)


class FlatObservations(gym.ObservationWrapper):
    """Converts observations to the space that `flatten_space` returns."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space = _get_flat_space(env)
        paths = get_leaf_paths(env.observation_space)
        self.paths = [(name, paths[name]) for name in get_leaf_paths(self.observation_space)]
        leaves = [get_leaf(env.observation_space, path) for _, path in self.paths]
        self.has_only_arrays = "" not in paths and all(isinstance(leaf, ARRAY_SPACES) for leaf in leaves)

    def observation(self, observation: Any) -> Any:
        if self.has_only_arrays:
            try:
                return {name: np.asarray(get_leaf(observation, path)) for name, path in self.paths}
            except (LookupError, TypeError):
                pass  # `flatten_observation` reports the missing key
        return flatten_observation(observation, self.observation_space)


class MiniGridSuccess(gym.Wrapper):
    """Adds `info["is_success"]`, which MiniGrid omits. Its reward is positive only on success."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            info = {**info, "is_success": bool(terminated and float(reward) > 0)}
        return observation, reward, terminated, truncated, info


def adapt_env(env: gym.Env) -> gym.Env:
    if any(base.__name__ == "MiniGridEnv" for base in type(env.unwrapped).__mro__):
        env = MiniGridSuccess(env)
    return env if _get_flat_space(env) == env.observation_space else FlatObservations(env)


def add_monitor(env: gym.Env) -> gym.Env:
    return env if is_wrapped(env, Monitor) else Monitor(env)


class GymnasiumVecEnv(MonitoredVecEnv):
    """A Gymnasium vector environment as an SB3 `VecEnv`.

    In next-step autoreset mode, the step after an episode's end ignores its action and returns the new episode's
    first observation. It is reported as a one-step episode with `info["filler"]` set: the state resets before
    and after it exclude it from the agent's memory, and `MemoryPPO` masks it in the loss.
    """

    def __init__(self, env: VectorEnv) -> None:
        self.mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        if self.mode is AutoresetMode.DISABLED:
            raise ValueError("the vector environment must reset itself; use autoreset_mode NEXT_STEP or SAME_STEP")
        self.env = DictInfoToList(env)
        self.last_dones = np.zeros(env.num_envs, dtype=bool)
        self.num_envs = env.num_envs
        space = _infer_flat_space(env.single_observation_space, self.has_attr, lambda name: self.get_attr(name)[0])
        super().__init__(env.num_envs, space, env.single_action_space)

    def reset(self) -> VecEnvObs:
        observation, _ = self.env.reset(seed=self._prepare_reset())
        self.last_dones[:] = False
        return flatten_observation(observation, self.observation_space)

    def step_wait(self) -> VecEnvStepReturn:
        observation, rewards, terminated, truncated, infos = self.env.step(self.actions)
        observation = flatten_observation(observation, self.observation_space)
        fillers, dones = self.last_dones, terminated | truncated
        done_rows = np.flatnonzero(dones)
        for row, episode in zip(done_rows.tolist(), self._record_step(rewards, done_rows), strict=True):
            info = infos[row]
            if self.mode is AutoresetMode.NEXT_STEP:
                info["terminal_observation"] = copy_row(observation, row)
            else:
                info.update(info.pop("final_info", {}))
                info["terminal_observation"] = flatten_observation(info.pop("final_obs"), self.observation_space)
            info["episode"], info["TimeLimit.truncated"] = episode, not terminated[row]
        if self.mode is AutoresetMode.NEXT_STEP:
            self.last_dones = dones
            self.lengths[fillers] = 0
            for row in np.flatnonzero(fillers).tolist():
                infos[row]["filler"] = True
        return observation, rewards.astype(np.float32), dones | fillers, infos

    def close(self) -> None:
        self.env.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        inner: Any = self.env.unwrapped
        if attr_name in ("render_mode", "spec") or not hasattr(inner, "call"):
            return [getattr(inner, attr_name) for _ in self._get_indices(indices)]
        return self.env_method("get_wrapper_attr", attr_name, indices=indices)

    def has_attr(self, attr_name: str) -> bool:
        # Requesting a missing attribute from an AsyncVectorEnv crashes its workers.
        if hasattr(self.env.unwrapped, "call"):
            return all(self.env_method("has_wrapper_attr", attr_name))
        return hasattr(self.env.unwrapped, attr_name)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        inner: Any = self.env.unwrapped
        method = partial(inner.call, method_name) if hasattr(inner, "call") else getattr(inner, method_name)
        results = method(*args, **kwargs)
        if method_name == "action_masks":  # a terminal state may mask every action, and a filler step ignores it
            results = [np.ones_like(mask) if self.last_dones[row] else mask for row, mask in enumerate(results)]
        return [results[index] for index in self._get_indices(indices)]
