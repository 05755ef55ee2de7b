import pytest
import torch

from recallrl.envs import make_env
from recallrl.envs.adapters.vec_env import VecEnvAdapter
from support.toys import make_small_ppo

TASKS = ["CueRecall", "PassiveTMaze", "SwitchingBandit", "RuleFlip", "MovingGoal", "SwitchingPointMass"]
TASKS += ["CartPoleNoVelocity", "PendulumNoVelocity", "MountainCarNoVelocity", "MiniGridMemory"]


def select_truncated_rows(transition):
    """`final_observations` is valid only in the truncated rows."""
    final = transition.final_observations or {}
    return transition._replace(final_observations={name: rows[transition.truncated] for name, rows in final.items()})


def list_episode_results(step):
    return [(episode.summary["r"], episode.summary["l"], episode.is_success) for episode in step.episodes]


@pytest.mark.parametrize("task", TASKS)
def test_transitions_are_equal_with_and_without_infos(task):
    env_id, steps, adapters = f"recallrl/{task}-v0", [], []
    policy = make_small_ppo(make_env(env_id, 5)).policy
    for needs_infos in (True, False):
        env = make_env(env_id, 5, seed=0)
        env.reset()
        adapters.append(VecEnvAdapter(env, policy.input_checker, torch.device("cpu"), steps.append, needs_infos))
    env.action_space.seed(0)
    episode_count = 0
    while episode_count < 15:
        actions = torch.stack([torch.tensor(env.action_space.sample()).flatten() for _ in range(5)])
        expected, actual = (select_truncated_rows(adapter.step(actions)) for adapter in adapters)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        with_infos, without_infos = steps[-2:]
        assert len(with_infos.infos) == 5 and without_infos.infos is None
        assert list_episode_results(with_infos) == list_episode_results(without_infos)
        assert len(with_infos.episodes) == expected.dones.sum()
        episode_count += len(with_infos.episodes)
