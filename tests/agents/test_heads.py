"""The action heads, and the action memory that scores discrete actions."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common import distributions
from stable_baselines3.common.env_util import make_vec_env

from recallrl.agents import MemoryPPO, evaluate
from recallrl.agents.networks.heads import MASKED_LOGIT, CategoricalHead, GaussianHead, JointHead
from recallrl.agents.networks.options import PolicyOptions


def test_heads_match_sb3_distributions():
    features = torch.randn(50, 4)
    head = CategoricalHead(4, spaces.MultiDiscrete([2, 4]))
    pairs = [(head, distributions.MultiCategoricalDistribution([2, 4]).proba_distribution(head.linear(features)))]
    for use_sde, squash in [(False, False), (True, False), (True, True)]:
        head = GaussianHead(4, spaces.Box(-1, 1, (2,)), PolicyOptions(log_std_init=-1.5, squash_output=squash), use_sde)
        if use_sde:
            sde = distributions.StateDependentNoiseDistribution(2, squash_output=squash)
            pairs.append((head, sde.proba_distribution(head.linear(features), head.log_std, features)))
        else:
            gaussian = distributions.DiagGaussianDistribution(2)
            pairs.append((head, gaussian.proba_distribution(head.linear(features), head.log_std)))
    for head, reference in pairs:
        actions = head.sample(head(features), features, head.sample_noise((50,)))
        log_probs, entropies = head.score(head(features), actions)
        torch.testing.assert_close(log_probs, reference.log_prob(actions), rtol=1e-3, atol=2e-3)
        torch.testing.assert_close(entropies, -log_probs if reference.entropy() is None else reference.entropy())


def test_sample_frequencies_match_probabilities():
    head, probabilities = CategoricalHead(1, spaces.Discrete(3, start=-1)), torch.tensor([0.1, 0.2, 0.7])
    actions = head.sample(probabilities.log().expand(20_000, 1, 3), None, head.sample_noise((20_000,)))
    torch.testing.assert_close((actions.flatten() + 1).bincount() / 20_000, probabilities, rtol=0, atol=0.01)


def test_barrier_has_gradient_for_unlikely_action_but_not_for_masked_action():
    logits = torch.tensor([[[30.0, 0, MASKED_LOGIT]]], requires_grad=True)
    barrier = CategoricalHead(1, spaces.Discrete(3)).compute_barrier(logits, torch.ones(len(logits)))
    assert torch.autograd.grad(barrier, logits)[0].flatten().tolist() == pytest.approx([0.5, -0.5, 0])


def test_joint_head_applies_mask_of_each_entry():
    head = JointHead(4, spaces.MultiDiscrete([2, 3], start=[5, -1]))
    features = torch.randn(500, 4)
    logits = head(features, torch.tensor([0, 1, 1, 0, 1]).bool().expand(500, -1))
    indices = head.sample(logits, features, head.sample_noise((500,)))
    actions = head.to_env_actions(indices)
    assert actions.unique(dim=0).tolist() == [[6, -1], [6, 1]]
    assert torch.equal(head.from_env_actions(actions), indices)
    assert torch.equal(head.decode_action_indices(head.encode_actions(indices)), indices[:, 0])


class DistinctCells(gym.Env):
    """Rewards each cell that has not been selected yet. If `is_observed`, the observation marks the selected cells."""

    action_space = spaces.MultiDiscrete([4, 5], start=[1, -2])

    def __init__(self, is_observed):
        self.is_observed = is_observed
        self.observation_space = spaces.Box(0, 1, (4, 5), np.int8) if is_observed else spaces.Discrete(1)

    def get_observation(self):
        return self.selected.copy() if self.is_observed else 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.selected, self.step_count = (self.np_random.random((4, 5)) < 0.5 * self.is_observed).astype(np.int8), 0
        return self.get_observation(), {}

    def step(self, action):
        cell = tuple(action - self.action_space.start)
        reward, self.selected[cell], self.step_count = 1 - self.selected[cell], 1, self.step_count + 1
        return self.get_observation(), float(reward), self.step_count == (5 if self.is_observed else 16), False, {}


@pytest.mark.parametrize(("is_observed", "min_return"), [(False, 14.5), (True, 4.5)])  # a random policy: 11.2 and 2.3
def test_action_memory_learns_not_to_repeat_actions(is_observed, min_return):
    env, options = make_vec_env(lambda: DistinctCells(is_observed), 16), {"core": "gated-anchor", "hidden_size": 16}
    model = MemoryPPO("MemoryPolicy", env, 1e-2, n_steps=16, policy_kwargs=options, seed=0)
    assert evaluate(model.learn(5000), env, 32).summary()["return"] > min_return
