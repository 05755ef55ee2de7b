"""An SB3 `VecEnv` whose environments are partitioned between this process and optional worker processes."""

import copy
import itertools
import logging
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import gymnasium as gym
import loky
import numpy as np
import torch
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from recallrl.common.spaces import get_action_choices
from recallrl.envs.vector.serial import SerialVecEnv
from recallrl.envs.vector.worker import Worker

logger = logging.getLogger(__name__)

MAX_SUGGESTED_PROCESSES = 8  # each process loads the libraries again
MIN_ENV_STEP_SECONDS = 50e-6  # about the agent's cost per step, so a cheaper environment does not dominate
MIN_PROCESS_STEP_SECONDS = 1e-3  # work per process and step: ten times the cost of a request
HINT_WINDOW_SECONDS = 5.0  # of stepping
MAX_PROBE_STEPS, PROBE_TIMEOUT_SECONDS = 16, 0.25


class MultiprocessVecEnv(DummyVecEnv):
    """The first environments run in this process, and the rest in workers.

    :param process_count: including this process. None means 1, with a logged hint if workers would be faster.
    """

    def __init__(self, make_single: Callable[[], gym.Env], n_envs: int, process_count: int | None) -> None:
        self.num_envs = n_envs
        self.step_timer = StepTimer(n_envs) if process_count is None else None
        if process_count is None or multiprocessing.current_process().daemon:  # a daemon cannot have children
            process_count = 1
        process_count = min(process_count, n_envs)
        # The first part is a smallest one, because this process also runs the agent.
        boundaries = [n_envs * part // process_count for part in range(process_count + 1)]
        local_rows, *worker_rows = map(range, boundaries, boundaries[1:])
        self.workers = [Worker(rows) for rows in worker_rows]
        for worker in self.workers:
            worker.build_envs(make_single)
        self.local = SerialVecEnv([make_single() for _ in local_rows], owns_envs=True)
        for worker in self.workers:
            worker.receive()
        # SB3 expects training and evaluation environments to be `DummyVecEnv`s alike; `local` does that class's work.
        VecEnv.__init__(self, n_envs, self.local.observation_space, self.local.action_space)
        self.metadata = self.local.metadata

    @property
    def envs(self) -> list[gym.Env]:  # type: ignore[override]
        """The environment objects, as in `DummyVecEnv`."""
        if self.workers:
            raise ValueError("some environments are in worker processes; use env_method, or make_env(..., workers=1)")
        return self.local.envs

    def _call_all(self, method: str, *arguments: Any) -> list[Any]:
        """Return each process's result of a `SerialVecEnv` method. Each argument has one entry per environment."""
        for worker in self.workers:
            rows = slice(worker.rows.start, worker.rows.stop)
            worker.send(method, *[argument[rows] for argument in arguments], has_code=method != "step_envs")
        local_result = getattr(self.local, method)(*[argument[: self.local.num_envs] for argument in arguments])
        return [local_result, *(worker.receive() for worker in self.workers)]

    def reset(self) -> VecEnvObs:
        for worker in self.workers:
            # Environments that use `random`, `np.random` or torch get a separate random stream in each process.
            if (seed := self._seeds[worker.rows.start]) is not None:
                worker.send(set_random_seed, seed % 2**32)
                worker.receive()
        observations, infos = zip(*self._call_all("reset_envs", self._seeds, self._options), strict=True)
        self.reset_infos = list(itertools.chain(*infos))
        self._reset_seeds()
        self._reset_options()
        return _concatenate(observations)

    def step_wait(self) -> VecEnvStepReturn:
        if self.workers:
            *arrays, infos, reset_infos = zip(*self._call_all("step_envs", self.actions), strict=True)
            observations, rewards, dones = map(_concatenate, arrays)
            for row, reset_info in zip(dones.nonzero()[0], itertools.chain(*reset_infos), strict=True):
                self.reset_infos[row] = reset_info
            return observations, rewards, dones, [*itertools.chain(*infos)]
        start_time = time.perf_counter()
        result = self.local.step(self.actions)
        self.reset_infos = self.local.reset_infos
        if self.step_timer and self.step_timer.record_step(start_time, time.perf_counter()):
            self.step_timer = None
        return result

    def close(self) -> None:
        for worker in self.workers:
            worker.close()
        self.local.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self.env_method("get_wrapper_attr", attr_name, indices=indices)

    def has_attr(self, attr_name: str) -> bool:
        return self.local.has_attr(attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self.env_method("__setattr__", attr_name, value, indices=indices)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        rows = [range(self.num_envs)[index] for index in self._get_indices(indices)]
        calls = dict.fromkeys(range(self.num_envs)) | dict.fromkeys(rows, (method_name, args, kwargs))
        results = list(itertools.chain(*self._call_all("call_methods", list(calls.values()))))
        return [results[row] for row in rows]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [self.local.env_is_wrapped(wrapper_class, 0)[0] for _ in self._get_indices(indices)]

    def get_images(self) -> Sequence[np.ndarray | None]:
        return list(itertools.chain(*self._call_all("get_images")))


class StepTimer:
    """Compares the time spent stepping with the wall time, over consecutive windows of `HINT_WINDOW_SECONDS`."""

    def __init__(self, n_envs: int) -> None:
        self.n_envs, self.step_count, self.step_seconds, self.window_start = n_envs, 0, 0.0, 0.0

    def record_step(self, start_time: float, end_time: float) -> bool:
        """Log a hint and return True if this step completes a window in which workers would have been faster."""
        if not self.step_count:
            self.window_start = start_time
        self.step_count += 1
        self.step_seconds += end_time - start_time
        if self.step_seconds < HINT_WINDOW_SECONDS:
            return False
        fraction = self.step_seconds / max(end_time - self.window_start, self.step_seconds)
        process_count = _compute_process_count(self.step_seconds / self.step_count / self.n_envs, self.n_envs)
        self.step_count, self.step_seconds = 0, 0.0
        if fraction <= 0.5 or process_count == 1:
            return False
        logger.warning(
            f"stepping {self.n_envs} environments takes {fraction:.0%} of the wall time; make_env(..., "
            f"workers={process_count}) steps them in parallel, and workers=1 disables this hint"
        )
        return True


def choose_worker_count(make_single: Callable[[], gym.Env], n_envs: int) -> int:
    """Return a value for `make_env(workers=...)` from the step time of one temporary environment.

    The result is 1 if the environment renders, or uses the global generator of `random`, numpy or torch: its
    trajectories would then depend on the process count, and so on this timing. Those generators are left unchanged.
    """
    if _get_max_process_count(n_envs) == 1:
        return 1
    rng_states = _get_global_rng_states()
    try:
        with closing(make_single()) as env:
            step_seconds = _measure_step_seconds(env) if env.render_mode is None else 0.0
        return _compute_process_count(step_seconds, n_envs) if _get_global_rng_states() == rng_states else 1
    finally:
        random.setstate(rng_states[0])
        np.random.set_state(rng_states[1])
        torch.set_rng_state(torch.tensor(rng_states[2], dtype=torch.uint8))


def _get_max_process_count(n_envs: int) -> int:
    if multiprocessing.parent_process() is not None:  # the parent, such as a sweep, has already divided the CPUs
        return 1
    return min(n_envs, loky.cpu_count(), MAX_SUGGESTED_PROCESSES)


def _compute_process_count(env_step_seconds: float, n_envs: int) -> int:
    if env_step_seconds < MIN_ENV_STEP_SECONDS:
        return 1
    return max(1, min(_get_max_process_count(n_envs), int(n_envs * env_step_seconds / MIN_PROCESS_STEP_SECONDS)))


def _measure_step_seconds(env: gym.Env) -> float:
    """Return the median duration of a few random steps: at least two, because the first may include compilation."""
    action_space = copy.deepcopy(env.action_space)  # which may be a class attribute, with a shared generator
    action_space.seed(0)
    env.reset(seed=0)
    durations: list[float] = []
    deadline = time.perf_counter() + PROBE_TIMEOUT_SECONDS
    while len(durations) < (MAX_PROBE_STEPS if time.perf_counter() < deadline else 2):
        action = _sample_valid_action(env, action_space)
        start_time = time.perf_counter()
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()
        durations.append(time.perf_counter() - start_time)
    return statistics.median_low(durations)


def _sample_valid_action(env: gym.Env, space: Any) -> Any:
    choices = get_action_choices(space)
    mask = env.get_wrapper_attr("action_masks")() if choices and env.has_wrapper_attr("action_masks") else None
    if mask is None:
        return space.sample()
    scores = np.where(np.ravel(mask), space.np_random.random(sum(choices)), -1)
    indices = [part.argmax() for part in np.split(scores, np.cumsum(choices)[:-1])]
    return (np.reshape(indices, space.shape) + getattr(space, "start", 0)).astype(space.dtype)


def _get_global_rng_states() -> tuple[Any, Any, list[int]]:
    """Return the states of `random`, numpy and torch in a form that `==` can compare."""
    numpy_state: Any = np.random.get_state()
    numpy_state = (numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:])
    return random.getstate(), numpy_state, torch.get_rng_state().tolist()


def _concatenate(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], dict):
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return np.concatenate(parts)
