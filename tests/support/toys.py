"""Small custom environments and cores, and helpers that build small models."""

import os
import time

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from recallrl.agents import MemoryPPO
from recallrl.agents.networks.encoders import ObservationEncoder
from recallrl.agents.ppo.minibatches import MinibatchSampler
from recallrl.envs import Schedule, Switching
from recallrl.memory_cores import MemoryCore, forget


class Leaky(MemoryCore):
    def __init__(self, input_dim, hidden_size, keep=0.9):
        super().__init__()
        self.output_dim, self.keep = hidden_size, keep
        self.write = torch.nn.Linear(input_dim, hidden_size)

    def initial_state(self, batch_size):
        return (self.zeros(batch_size, self.output_dim),)

    def forward(self, x, state, starts=None):
        (memory,), outputs = state, []
        for t, update in enumerate(self.write(x)):
            memory = self.keep * forget(memory, None if starts is None else starts[t]) + update.tanh()
            outputs.append(memory)
        return torch.stack(outputs), (memory,)


class Sampled(gym.Env):
    """Random observations from any space, in episodes that terminate or are truncated. Asserts valid actions."""

    def __init__(self, observation_space=None, action_space=None):
        self.observation_space = spaces.Box(-1, 1, (3,)) if observation_space is None else observation_space
        self.action_space = spaces.Discrete(3) if action_space is None else action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time += 1
        return (
            self.observation_space.sample(),
            self.np_random.random(),
            self.np_random.random() < 0.1,
            self.time == 7,
            {},
        )


class Masked(gym.Env):
    """Two of five actions are valid in each step. Only `action_masks` shows which."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.allowed = self.np_random.permutation(5) < 2
        return 0, {}

    def step(self, action):
        assert self.allowed[action]
        self.reset()
        return 0, float(action), self.np_random.random() < 0.2, False, {}

    def action_masks(self):
        return self.allowed


class Faulty(Sampled):
    def __init__(self, fault, after=40):
        super().__init__()
        self.fault, self.remaining_steps = fault, after

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.remaining_steps -= 1
        if self.remaining_steps < 0:
            if self.fault == "raise":
                raise RuntimeError("the motor is on fire")
            if self.fault == "die":
                os._exit(1)
            if self.fault == "exit":
                raise SystemExit(3)
            if self.fault == "slow":
                time.sleep(0.003)
            observation = observation * (np.nan if self.fault == "observation" else 1)
            reward = np.inf if self.fault == "reward" else reward
        return observation, reward, *rest


def make_reversing_pendulum(period=60):
    return Switching(
        gym.make("Pendulum-v1"), [1, -1], Schedule(period=period), action=lambda sign, action: sign * action
    )


gym.register("Faulty-v0", Faulty)
gym.register("ReversingPendulum-v0", make_reversing_pendulum)


def make_small_ppo(env, policy="MemoryPolicy", policy_kwargs=None, **settings):
    settings = {"n_steps": 16, "batch_size": 16, "n_epochs": 1, "seed": 0, "device": "cpu", **settings}
    return MemoryPPO(policy, env, policy_kwargs={"hidden_size": 16, "horizon": 8, **(policy_kwargs or {})}, **settings)


def get_weights(model):
    return torch.cat([tensor.flatten() for tensor in model.policy.state_dict().values()]).cpu()


def collect_one_rollout(model):
    """Fill `model.rollout_buffer` and `model.targets` without an update, and return the model."""
    with model._start_learning(reset_num_timesteps=True, use_masking=True, schedule_start=None):
        _, callback = model._setup_learn(10**6)
        model.collect_rollouts(model.env, callback, None, model.n_steps)
    return model


def make_sampler(model):
    """Return a sampler of the last rollout, with the options that an update would use."""
    deduplicate = model.device.type == "cpu" and all(
        isinstance(encoder, ObservationEncoder) and not encoder.image_names
        for encoder in model.policy.network.get_encoders()
    )
    return MinibatchSampler(model.rollout_buffer, model.targets, deduplicate, bool(model.consistency_penalty))


def sample_minibatch(model, size):
    return next(make_sampler(model).sample_epoch(size, model.train_state.make_generator(model.device)))
