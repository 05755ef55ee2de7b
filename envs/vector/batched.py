"""An SB3 `VecEnv` that steps all rows of a `Task` in a few array operations."""

import time
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from recallrl.envs.task import Task, copy_row


class BatchStep(NamedTuple):
    """One step of all rows. Every array is newly allocated and C-contiguous."""

    observation: Any  # after autoreset
    rewards: np.ndarray  # float32
    terminated: np.ndarray
    truncated: np.ndarray  # false where terminated
    final_observation: Any  # all rows before autoreset; None if no episode ended
    episodes: list[dict[str, Any]]  # `Monitor`'s "r", "l" and "t" for each episode that ended, in row order
    successes: list[bool] | None  # for the same episodes; None if the task does not define success


class MonitoredVecEnv(VecEnv):
    """A `VecEnv` without sub-environment objects that records episode statistics as `Monitor` does."""

    def __init__(self, num_envs: int, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        super().__init__(num_envs, observation_space, action_space)
        self.returns, self.lengths = np.zeros(num_envs), np.zeros(num_envs, dtype=np.int64)
        self.start_time = time.time()

    def _prepare_reset(self) -> int | None:
        """Clear the episode statistics, and consume the seed that `seed()` set for this reset."""
        self.returns[:], self.lengths[:] = 0, 0
        seed = self._seeds[0]
        self._reset_seeds()
        return seed

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = np.asarray(actions)

    def _record_step(self, rewards: np.ndarray, done_rows: np.ndarray) -> list[dict[str, Any]]:
        """Accumulate `rewards`, and return the statistics of the episodes that ended in `done_rows`."""
        self.returns += rewards
        self.lengths += 1
        if not len(done_rows):
            return []
        elapsed = time.time() - self.start_time
        totals = zip(self.returns[done_rows].tolist(), self.lengths[done_rows].tolist(), strict=True)
        self.returns[done_rows] = self.lengths[done_rows] = 0
        return [{"r": episode_return, "l": length, "t": elapsed} for episode_return, length in totals]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def env_method(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("a batched environment has no sub-environments; use make_env(batched=False)")

    set_attr = env_method


class BatchedEnv(MonitoredVecEnv):
    def __init__(self, task: Task, n_envs: int, spec: EnvSpec | None = None) -> None:
        self.task, self.spec, self.render_mode = task, spec, None
        task.allocate(n_envs, np.random.default_rng())
        super().__init__(n_envs, task.observation_space, task.action_space)

    def reset(self) -> VecEnvObs:
        seed = self._prepare_reset()
        self.task.allocate(self.num_envs, self.task.rng if seed is None else np.random.default_rng(seed))
        return self.task.get_observation()

    def step_arrays(self, actions: np.ndarray, infos: list[dict[str, Any]] | None = None) -> BatchStep:
        """Step every row with valid `actions`, and same-step autoreset.

        :param infos: optional output, one dictionary per row, for the task's info before autoreset.
        """
        task = self.task
        rewards, terminated, truncated = task.step(actions)
        dones, observation, final_observation = terminated | truncated, task.get_observation(), None
        if infos is not None:
            for name, values in task.get_info().items():
                for info, value in zip(infos, values.tolist(), strict=True):
                    info[name] = value
        done_rows = dones.nonzero()[0]
        episodes = self._record_step(rewards, done_rows)
        successes: list[bool] | None = [] if task.defines_success else None
        if episodes:
            successes = (rewards[done_rows] > 0).tolist() if task.defines_success else None
            task.reset_rows(done_rows)
            final_observation, observation = observation, task.get_observation()
        rewards = rewards.astype(np.float32)
        return BatchStep(observation, rewards, terminated, dones ^ terminated, final_observation, episodes, successes)

    def step_wait(self) -> VecEnvStepReturn:
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        step = self.step_arrays(self.task.check_actions(self.actions), infos)
        dones = step.terminated | step.truncated
        for index, row in enumerate(dones.nonzero()[0].tolist()):
            infos[row]["episode"] = step.episodes[index]
            infos[row]["TimeLimit.truncated"] = step.truncated.item(row)
            infos[row]["terminal_observation"] = copy_row(step.final_observation, row)
            if step.successes is not None:
                infos[row]["is_success"] = step.successes[index]
        return step.observation, step.rewards, dones, infos

    def state_dict(self) -> dict[str, Any]:
        rng_state = self.task.rng.bit_generator.state
        return {"task": self.task.state, "rng": rng_state, "returns": self.returns, "lengths": self.lengths}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.task.state, self.returns, self.lengths = state["task"], state["returns"], state["lengths"]
        self.task.rng.bit_generator.state = state["rng"]

    def close(self) -> None:
        pass

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        owner = self if attr_name in ("spec", "render_mode") else self.task
        return [getattr(owner, attr_name) for _ in self._get_indices(indices)]
