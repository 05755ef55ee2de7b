import numpy as np
import pytest
import torch

from recallrl.agents.defaults.schedules import choose_bootstrap_weight, compute_sparsity
from recallrl.agents.task_statistics import TaskStatistics
from recallrl.envs import make_env
from support.toys import make_small_ppo


def compute_statistics(batches):
    """`batches` is a list of (rewards, dones), [T, B] each."""
    statistics = TaskStatistics()
    statistics.start_episodes(batches[0][1].shape[1], torch.device("cpu"))
    for rewards, dones in batches:
        statistics.update(torch.tensor(rewards).float(), torch.tensor(dones), truncated=torch.tensor(dones))
    return statistics


def test_statistics_match_numpy_reference():
    dones = np.random.default_rng(0).random((90, 3)) < 0.06
    statistics = compute_statistics([(np.where(batch, 5.0, -1.0), batch) for batch in np.split(dones, [7, 40])])
    lengths = np.concatenate([np.diff(np.flatnonzero(column), prepend=-1) for column in dones.T])
    assert statistics.episode_count == len(lengths)
    assert sorted(statistics.recent_lengths) == sorted(lengths) and statistics.max_episode_length == lengths.max()
    assert statistics.episode_ages.tolist() == [column[::-1].argmax() for column in dones.T]
    assert statistics.terminal_fraction == 1 and statistics.square_sum == 6**2 * len(lengths)
    assert statistics.gains_per_episode == pytest.approx(len(lengths) / (len(lengths) + 3))


@pytest.mark.parametrize("cost", [0.001, 0.5])
def test_step_costs_reduce_terminal_fraction_by_their_squares_and_keep_rewards_sparse(cost):
    dones = np.arange(100)[:, None] == [99, 99]
    statistics = compute_statistics([(dones - cost * (np.arange(100) % 4 == 0)[:, None], dones)])
    assert statistics.terminal_fraction == pytest.approx(1 / (1 + 25 * cost**2))
    assert compute_sparsity(statistics) == 1


@pytest.mark.parametrize(("final_reward", "expected"), [(0, 1), (1000, 0)])
def test_time_limit_is_bootstrapped_unless_rewards_depend_on_it(final_reward, expected):
    dones = np.tile(np.arange(400)[:, None] % 100 == 99, 16)
    statistics = compute_statistics([(np.random.default_rng(0).random(dones.shape) + final_reward * dones, dones)])
    assert choose_bootstrap_weight(statistics, None) == pytest.approx(expected, abs=0.03)
    assert [choose_bootstrap_weight(statistics, explicit) for explicit in (False, True)] == [0, 1]


@pytest.mark.parametrize("stop_step", [17, 21, 22, 32])
def test_episode_lengths_stay_correct_after_callback_stops_rollout(stop_step):
    model = make_small_ppo(make_env("recallrl/CueRecall-v0", 2, delay=9))
    model.learn(200, lambda *_: model.num_timesteps < 2 * stop_step)
    assert model.train_state.task_statistics.episode_ages.tolist() == [stop_step % 11] * 2
    assert model.learn(64, reset_num_timesteps=False).train_state.task_statistics.length_deciles == (11, 11)
