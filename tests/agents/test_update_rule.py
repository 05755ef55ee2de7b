"""The advantages, the action scale and the rollout shape, and what they let the defaults learn."""

import copy
import itertools
import runpy
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from recallrl.agents import Actor, MemoryPPO, MemorySAC, evaluate
from recallrl.agents.defaults.ppo import choose_episode_shape
from recallrl.agents.task_statistics import TaskStatistics
from support.toys import Sampled, collect_one_rollout, make_small_ppo

TASKS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/diagnostic_tasks.py"))


def train_defaults(env, steps):
    return MemoryPPO("MemoryPolicy", env, seed=0, threads=1, device="cpu").learn(steps)


@pytest.mark.parametrize(
    ("name", "steps", "minimum"),
    [
        ("LateReward", 100_000, 1.3),
        ("TruncatedRecall", 50_000, 0.9),
        ("Servo", 30_000, 16),
        ("CostlyMaze", 50_000, -0.012),
    ],
)
def test_defaults_solve_diagnostic_task(name, steps, minimum):
    assert evaluate(train_defaults(TASKS[name], steps), TASKS[name], 64).summary()["return"] >= minimum


def test_defaults_prefer_a_rare_large_reward():
    assert Actor(train_defaults(TASKS["RareReward"], 40_000)).act(np.zeros(256, int)).mean() > 0.5


def test_episodic_returns_are_undiscounted_sums_without_bonus_or_bootstrap():
    model = collect_one_rollout(make_small_ppo(Sampled(), gamma=1, gae_lambda=1, novelty_bonus=3, scale_rewards=False))
    buffer, expected, total = model.rollout_buffer, [], 0.0
    for reward, done in zip(buffer.rewards.flip(0), buffer.dones.flip(0), strict=True):
        total = reward.item() + (0 if done else total)
        expected.insert(0, total)
    assert buffer.transitions.truncated.any()
    assert model.targets.episode_returns.tolist() == pytest.approx(expected, abs=1e-5)


def test_advantages_are_divided_by_their_recent_standard_deviation():
    settings = {"learning_rate": 0, "episode_advantage_coef": 0, "advantage_window": 3}
    model, variances = make_small_ppo(Sampled(), **settings), []
    for _ in range(5):
        targets = model.learn(16, reset_num_timesteps=False).targets
        advantages = (targets.returns - targets.values).numpy()
        variances.append(advantages.var())
        expected = (advantages - advantages.mean()) / np.mean(variances[-3:]) ** 0.5
        np.testing.assert_allclose(targets.advantages, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("bound", "unit", "low", "high"),
    [(100, 1, 0.25, 1), (1e5, 100, 25, 100), (1000, 1000, 1000, 1000), (np.inf, 1, 1, 1)],
)
def test_action_scale_follows_the_saturation_point_and_is_saved(bound, unit, low, high, tmp_path):
    model = MemoryPPO("MemoryPolicy", partial(TASKS["Servo"], bound, unit), n_steps=64, n_epochs=1, seed=0).learn(1)
    model.save(tmp_path / "model")
    for candidate in (model, copy.deepcopy(model), MemoryPPO.load(tmp_path / "model")):
        scale = candidate.policy.network.head.scale
        assert low <= scale.min() <= scale.max() <= high
        assert torch.equal(scale, model.policy.network.head.scale)


def test_one_sided_bounds_are_obeyed():
    space = spaces.Box(np.float32([5, -np.inf]), np.float32([np.inf, -3]))
    model = make_small_ppo(Sampled(action_space=space)).learn(32)  # the environment asserts each action
    assert model.policy.network.head.centre.tolist() == [6, -4]
    with pytest.raises(ValueError, match="finite bounds"):
        MemorySAC("MemoryPolicy", Sampled(action_space=space))


def choose_shape(length=200, n_envs=16, budget=10**6, terminal_fraction=0.0, lengths=None):
    statistics = TaskStatistics(torch.zeros(n_envs, dtype=torch.long), recent_lengths=lengths or [length] * 64)
    statistics.square_sum, statistics.terminal_square_sum = 1.0, terminal_fraction
    return choose_episode_shape(statistics, n_envs, budget, observation_bytes=16, core="hybrid")


@pytest.mark.parametrize("terminal_fraction", [0, 0.5, 1])
@pytest.mark.parametrize(
    ("name", "low", "high"), [("length", 100, 10**4), ("n_envs", 16, 10**4), ("budget", 10**3, 10**9)]
)
def test_nearby_tasks_get_nearby_gradient_horizons(name, low, high, terminal_fraction):
    values = np.geomspace(low, high, 1000).round().astype(int).tolist()
    lengths = [choose_shape(**{name: value}, terminal_fraction=terminal_fraction).chunk_length for value in values]
    assert len(set(lengths)) > 3
    assert max(max(pair) / min(pair) for pair in itertools.pairwise(lengths)) <= 1.3


def test_one_short_episode_does_not_change_the_shape():
    assert choose_shape(lengths=[200] * 63 + [3]) == choose_shape(200)


def test_next_step_autoreset_gets_whole_episodes():
    env = gym.vector.SyncVectorEnv([TASKS["LateReward"]] * 16)
    model = MemoryPPO("MemoryPolicy", env, n_epochs=1, policy_kwargs={"core": "gru", "hidden_size": 8}, seed=0)
    assert model.learn(20_000).rollout_buffer.chunk_length == 101
