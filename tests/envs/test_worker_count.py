"""The `workers=N` hint and `choose_worker_count`, on a simulated clock."""

import random
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from recallrl.envs import make_env
from recallrl.envs.vector import multiprocess
from recallrl.envs.vector.multiprocess import choose_worker_count
from support.counted import Counted
from support.toys import Masked, Sampled


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Also simulates a top-level process with four CPUs."""
    clock = SimpleNamespace(seconds=0.0, perf_counter=lambda: clock.seconds)
    monkeypatch.setattr(multiprocess, "time", clock)
    monkeypatch.setattr(multiprocess.loky, "cpu_count", lambda: 4)
    monkeypatch.setattr(multiprocess.multiprocessing, "parent_process", lambda: None)
    return clock


class Delayed(gym.Wrapper):
    def __init__(self, factory, clock, seconds):
        super().__init__(factory())
        self.clock, self.seconds = clock, seconds

    def step(self, action):
        self.clock.seconds += self.seconds
        return self.env.step(action)


def run_loop(clock, step_seconds, agent_seconds, **arguments):
    env = make_env(partial(Delayed, Counted, clock, step_seconds), 4, **arguments)
    env.reset()
    for _ in range(round(20 / (4 * step_seconds))):
        env.step(np.zeros(4, int))
        clock.seconds += agent_seconds
    return env


def test_slow_environments_stay_in_process_and_log_one_hint(clock, caplog):
    env = run_loop(clock, 0.01, 0.01)
    (record,) = caplog.records
    assert record.name.startswith("recallrl.") and record.levelname == "WARNING"
    assert "80% of the wall time" in record.message and "workers=4" in record.message
    assert not env.workers and len(env.envs) == 4


@pytest.mark.parametrize(
    ("step_seconds", "agent_seconds", "workers"),
    [(0.01, 0.05, None), (0.01, 0, 1), (4e-4, 0, None)],
    ids=["agent dominates", "explicit workers", "too little work per process"],
)
def test_logs_no_hint(step_seconds, agent_seconds, workers, clock, caplog):
    run_loop(clock, step_seconds, agent_seconds, workers=workers)
    assert not caplog.records


@pytest.mark.parametrize(
    ("module", "name", "value"), [("loky", "cpu_count", 1), ("multiprocessing", "parent_process", object())]
)
def test_suggests_no_workers_on_one_cpu_or_in_child_process(module, name, value, clock, caplog, monkeypatch):
    monkeypatch.setattr(getattr(multiprocess, module), name, lambda: value)
    run_loop(clock, 0.01, 0)
    assert not caplog.records and choose_worker_count(partial(Delayed, Counted, clock, 0.01), 16) == 1


@pytest.mark.parametrize(
    ("n_envs", "seconds", "expected"), [(32, 20e-6, 1), (256, 20e-6, 1), (32, 1e-3, 4), (32, 1e-4, 3), (2, 1, 2)]
)
def test_worker_count_follows_step_time(n_envs, seconds, expected, clock):
    open_count = Counted.open_count
    assert choose_worker_count(partial(Delayed, Counted, clock, seconds), n_envs) == expected
    assert Counted.open_count == open_count and clock.seconds <= max(0.25, 2 * seconds)


class MaskedMultiDiscrete(Sampled):
    def __init__(self):
        super().__init__(action_space=spaces.MultiDiscrete([2, 3], start=[1, -1]))

    def action_masks(self):
        return [False, True, True, False, False]

    def step(self, action):
        assert action.tolist() == [2, -1]
        return super().step(action)


@pytest.mark.parametrize("factory", [Masked, MaskedMultiDiscrete, partial(Sampled, action_space=spaces.Box(0, 1))])
def test_probe_takes_valid_actions(factory, clock):
    assert choose_worker_count(partial(Delayed, factory, clock, 0.01), 16) == 4


@pytest.mark.parametrize("sample", [random.random, np.random.rand, lambda: torch.rand(1).item()])
def test_global_rng_use_gives_one_process_and_state_is_restored(sample, clock):
    def seed_all():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    def make_noisy_env():
        return gym.wrappers.TransformReward(Counted(), lambda _: sample())

    seed_all()
    expected = sample()
    seed_all()
    assert choose_worker_count(partial(Delayed, make_noisy_env, clock, 0.01), 16) == 1
    assert sample() == expected
