"""Environments with known returns, which count their open instances."""

import gymnasium as gym
from gymnasium import spaces

from recallrl.envs import Schedule, Switching


class Counted(gym.Env):
    """The reward equals the action, in episodes of `length` steps."""

    open_count = 0
    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def __init__(self, length=1):
        self.length, self.episodes = length, 0
        Counted.open_count += 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return 0, float(action), self.time == self.length, False, {}

    def close(self):
        Counted.open_count -= 1


class Scripted(Counted):
    """Succeeds in every `period`-th episode from episode `first` on, and reports `is_success` only then."""

    def __init__(self, first=1, period=1):
        super().__init__()
        self.first, self.period = first, period

    def step(self, action):
        self.episodes += 1
        is_success = self.episodes >= self.first and self.episodes % self.period == 0
        return 0, float(is_success), True, False, {"is_success": True} if is_success else {}


class Metered(Counted):
    """Counts steps and the peak number of open instances, as for an expensive simulator. The reward is always 1."""

    steps = max_open_count = 0

    def __init__(self, length=100):
        super().__init__(length)
        Metered.max_open_count = max(Metered.max_open_count, Counted.open_count)

    def step(self, action):
        Metered.steps += 1
        observation, _, *done_flags, _ = super().step(action)
        return observation, 1.0, *done_flags, {"time": self.time, "name": "meter"}


def make_metered(length=100):
    return Metered(length)


class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


def choose_one(observation):
    return 1


class EveryOther:
    def __init__(self):
        self.action = 0

    def __call__(self, observation):
        self.action = 1 - self.action
        return self.action


def act_with_true_regime(observation, env):
    return 1 - env.get_wrapper_attr("regime")


def make_alternating_env():
    return Switching(Counted(12), [0, 1], Schedule(times=[6]), reward=lambda regime, reward: abs(regime - reward))


gym.register("Scripted-v0", Scripted)
gym.register("Alternating-v0", make_alternating_env)
