"""The speed-up from workers on a 1 ms environment, and `make_env`'s overhead per step. Needs an idle machine."""

import statistics
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np
import popgym  # noqa: F401

from recallrl.envs import make_env

ENV_COUNT, REPEATS = 32, 7
CHEAP_ENV_IDS = ["CartPole-v1", "popgym-RepeatPreviousEasy-v0", "popgym-AutoencodeEasy-v0", "popgym-CountRecallEasy-v0"]


class BusyWait(gym.Wrapper):
    """Adds `seconds` of CPU time to each step."""

    def __init__(self, env: gym.Env, seconds: float = 1e-3) -> None:
        super().__init__(env)
        self.seconds = seconds

    def step(self, action: Any) -> Any:
        deadline = time.thread_time() + self.seconds
        while time.thread_time() < deadline:
            pass
        return self.env.step(action)


def measure_microseconds(step: Callable[[], Any], steps: int) -> float:
    """Return the time per step and environment: the median of `REPEATS` runs after one warm-up run."""
    durations = []
    for _ in range(REPEATS + 1):
        start_time = time.perf_counter()
        for _ in range(steps):
            step()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations[1:]) / steps / ENV_COUNT * 1e6


def time_make_env(env_id: str, steps: int, **arguments: Any) -> float:
    with closing(make_env(env_id, ENV_COUNT, seed=0, **arguments)) as env:
        env.reset()
        actions = np.zeros(ENV_COUNT, int)
        return measure_microseconds(lambda: env.step(actions), steps)


def time_bare_loop(env_id: str, steps: int) -> float:
    """Time a loop over `gym.make` environments that stores no results."""
    envs, action = [gym.make(env_id) for _ in range(ENV_COUNT)], np.int64(0)
    for seed, env in enumerate(envs):
        env.reset(seed=seed)

    def step() -> None:
        for env in envs:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    return measure_microseconds(step, steps)


if __name__ == "__main__":
    print(f"µs per step and environment, with {ENV_COUNT} environments")
    serial, parallel = (time_make_env("CartPole-v1", 40, wrappers=[BusyWait], workers=count) for count in (1, 2))
    print(f"1 ms environment: {parallel:.0f} with workers=2, {serial:.0f} with workers=1, {serial / parallel:.2f}x")
    for env_id in CHEAP_ENV_IDS:
        bare = time_bare_loop(env_id, 300)
        serial, parallel = (time_make_env(env_id, 300, workers=count) for count in (1, 2))
        print(f"{env_id}: {bare:.1f} bare; overhead {serial - bare:.1f}, or {parallel - bare / 2:.1f} with workers=2")
