import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from recallrl.agents import MemoryDQN, MemoryPPO
from recallrl.agents.networks.changes import Changes
from support.toys import Sampled, make_small_ppo


def test_differences_are_between_consecutive_steps_of_one_episode():
    changes = Changes(1, 1)
    changes.linear.weight.data.fill_(2)
    numbers, starts = torch.tensor([1.0, 1.5, 9, 8])[:, None, None], torch.tensor([0, 0, 1, 0]).bool()[:, None]
    amplified = changes(numbers, torch.tensor([[0.75]]), starts).flatten()
    torch.testing.assert_close(amplified.sinh() / 32, torch.tensor([0.25, 0.5, 0, -1]))


@pytest.mark.parametrize("algorithm", [MemoryPPO, MemoryDQN])
def test_differences_of_noisy_feature_are_excluded(algorithm):
    rng, space = np.random.default_rng(0), spaces.Box(-np.inf, np.inf, (2,))
    env = gym.wrappers.TransformObservation(
        gym.make("CartPole-v1"), lambda observation: np.float32([observation[0], rng.normal()]), space
    )
    settings = {"n_steps": 400} if algorithm is MemoryPPO else {"learning_starts": 400}
    model = algorithm("MemoryPolicy", env, policy_kwargs={"core": "gated-anchor", "hidden_size": 8}, seed=0, **settings)
    position, noise = model.learn(400).policy.network.memory.changes(torch.eye(2)[None], torch.zeros(2, 2), None)[0]
    assert position.any() and not noise.any()


@pytest.mark.parametrize(
    ("space", "core", "expected"), [(None, "gru", True), (None, "last", False), (spaces.Discrete(3), "gru", False)]
)
def test_enabled_by_default_for_vectors_except_with_control_core(space, core, expected):
    assert make_small_ppo(Sampled(space), policy_kwargs={"core": core}).policy.options.observation_changes == expected
