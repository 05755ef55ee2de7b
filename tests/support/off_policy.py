"""Small off-policy agents, and an environment in which every step has a unique observation and reward."""

import itertools
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from recallrl.agents import MemoryDQN, MemorySAC
from recallrl.agents.off_policy import iteration, sequences
from support.toys import Sampled

ACTIONS = {MemorySAC: spaces.Box(-1, 3, (2,)), MemoryDQN: spaces.Discrete(3, start=1)}
parametrize_algorithms = pytest.mark.parametrize("algorithm", ACTIONS, ids=lambda algorithm: algorithm.algorithm_name)


class Numbered(gym.Env):
    """The observation is (episode, step) and the reward 100 · episode + step. Odd episodes are truncated."""

    observation_space, action_space = spaces.Box(0, 10**6, (2,)), spaces.Discrete(2)
    episodes = itertools.count()

    def __init__(self, lengths=(3, 5, 8)):
        self.lengths = lengths

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = next(self.episodes), 0
        return np.array([self.episode, 0], np.float32), {}

    def step(self, action):
        reward, self.time = 100 * self.episode + self.time, self.time + 1
        is_done = self.time == self.lengths[self.episode % len(self.lengths)]
        is_odd = self.episode % 2 == 1
        return np.array([self.episode, self.time], np.float32), reward, is_done and not is_odd, is_done and is_odd, {}


def make_small_agent(algorithm, env, policy_kwargs=None, **settings):
    settings = {"learning_starts": 8, "batch_size": 32, "buffer_size": 1000, "seed": 0, "device": "cpu", **settings}
    settings = {"train_freq": 4, "gradient_steps": 1} | settings
    options = {"hidden_size": 16, "horizon": 8, **(policy_kwargs or {})}
    return algorithm("MemoryPolicy", env, policy_kwargs=options, **settings)


def make_sampled_env(algorithm):
    return Sampled(action_space=ACTIONS[algorithm])


def make_loss_inputs(model, batch):
    return tuple(map(torch.from_numpy, model.method.make_loss_inputs(batch, model.train_state, model.settings)))


def compute_loss_terms(model, batch, *loss_inputs):
    """Return the loss and its terms by name, with their autograd graphs."""
    settings = {name: getattr(model, name) for name in model.method.loss_settings}
    with mock.patch.object(iteration, "compute_gradient", lambda loss, logs, parameters: logs):
        return model.method.compute_gradient(model.policy, (), model.extra_losses, batch, settings, *loss_inputs)


def sample_batch(model, shape=None):
    """Return a batch as the replay buffer stores it, without normalisation or reward scaling."""
    state = model.train_state
    shape = shape or iteration.get_batch_shape(state, model.settings)
    return sequences.sample_batch(state.replay, shape, state.rng, model.device)
