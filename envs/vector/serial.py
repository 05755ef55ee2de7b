"""An SB3 `VecEnv` that steps Gymnasium environments sequentially in this process."""

import itertools
import weakref
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from recallrl.envs.task import copy_row


class SerialVecEnv(DummyVecEnv):
    """SB3's `DummyVecEnv` with less copying. It rejects an observation that its integer buffer cannot represent.

    :param owns_envs: close `envs` when this object is garbage-collected or the process exits.
    """

    def __init__(self, envs: list[gym.Env], owns_envs: bool = False) -> None:
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise ValueError("the factory returned the same environment twice; it must build a new one on each call")
        super().__init__([lambda env=env: env for env in envs])  # type: ignore[misc]
        # (key, buffer, dtype), where dtype is None for a floating-point buffer.
        self.buffers = [
            (key, buffer, None if buffer.dtype.kind == "f" else buffer.dtype) for key, buffer in self.buf_obs.items()
        ]
        self.open_envs = list(self.envs)
        if owns_envs:
            weakref.finalize(self, _close_envs, self.open_envs)

    def reset_envs(self, seeds: list[int | None], options: list[dict[str, Any]]) -> tuple[VecEnvObs, list[Any]]:
        self._seeds, self._options = seeds, options
        return self.reset(), self.reset_infos

    def step_envs(self, actions: np.ndarray) -> tuple[Any, ...]:
        """As `step`, followed by the reset infos of the episodes that it started."""
        observations, rewards, dones, infos = self.step(actions)
        return observations, rewards, dones, infos, list(itertools.compress(self.reset_infos, dones))

    def step_wait(self) -> VecEnvStepReturn:
        rewards, dones, infos = np.empty(self.num_envs, np.float32), np.zeros(self.num_envs, bool), []
        save_observation = self._save_obs
        for row, (env, action) in enumerate(zip(self.envs, self.actions, strict=True)):
            observation, rewards[row], terminated, truncated, info = env.step(action)
            infos.append({**info, "TimeLimit.truncated": bool(truncated and not terminated)})
            save_observation(row, observation)
            if terminated or truncated:
                dones[row] = True
                # Copied from the buffer, because `reset` may overwrite the array that `step` returned.
                final_observation = copy_row(self.buf_obs, row)
                infos[row]["terminal_observation"] = final_observation.get(None, final_observation)
                observation, self.reset_infos[row] = env.reset()
                save_observation(row, observation)
        return self._obs_from_buf(), rewards, dones, infos

    def _save_obs(self, env_idx: int, obs: Any) -> None:
        for key, buffer, integer_dtype in self.buffers:
            value = obs if key is None else obs[key]
            buffer[env_idx] = value
            # numpy itself raises for a Python integer that overflows the dtype.
            if integer_dtype is None or type(value) is int or getattr(value, "dtype", None) is integer_dtype:
                continue
            if np.count_nonzero(mismatches := buffer[env_idx] != value):
                label = "observation" if key is None else f"observation {key}"
                invalid = np.broadcast_to(value, mismatches.shape)[mismatches].flat[0]
                raise ValueError(f"{label} holds {invalid}, which is outside its space of type {buffer.dtype}")

    def _obs_from_buf(self) -> Any:
        arrays = {key: buffer.copy() for key, buffer, _ in self.buffers}
        return arrays.get(None, arrays)  # type: ignore[call-overload]

    def call_methods(self, calls: list[Any]) -> list[Any]:
        """Run `calls[i]`, which is (name, args, kwargs) or None, on environment i."""
        pairs = zip(self.envs, calls, strict=True)
        return [call and env.get_wrapper_attr(call[0])(*call[1], **call[2]) for env, call in pairs]

    def close(self) -> None:
        _close_envs(self.open_envs)


def _close_envs(envs: list[gym.Env]) -> None:
    while envs:
        envs.pop().close()
