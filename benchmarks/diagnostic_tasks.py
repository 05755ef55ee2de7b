"""Small tasks with a known optimum. Each isolates one way in which an update rule can fail."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete

Step = tuple[Any, float, bool, bool, dict[str, Any]]


class TimedTask(gym.Env):
    """Ends after `length` steps. A subclass gives the observation, and the reward of an action."""

    length, is_truncated = 10, False
    action_space: gym.Space = Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.age = 0
        self.sample_state()
        return self.get_observation(), {}

    def step(self, action: Any) -> Step:
        reward = float(self.compute_reward(action))
        self.age += 1
        is_last = self.age == self.length
        return self.get_observation(), reward, is_last and not self.is_truncated, is_last and self.is_truncated, {}

    def sample_state(self) -> None:
        self.state: Any = 0

    def get_observation(self) -> Any:
        return self.state

    def compute_reward(self, action: Any) -> float:
        raise NotImplementedError


class RareReward(TimedTask):
    """Action 0 gives 1. Action 1 gives 800 once in 200 steps. The optimum is 80, and the safe action returns 20."""

    length, observation_space = 20, Discrete(1)

    def compute_reward(self, action: Any) -> float:
        return 800 * (self.np_random.integers(200) == 0) if action else 1


class LateReward(TimedTask):
    """The first action earns 1 at the last step. Copying a bit earns 0.5 in between. The optimum is 1.5."""

    length, observation_space = 100, MultiDiscrete([2, 2])

    def get_observation(self) -> Any:
        self.bit = self.np_random.integers(2)
        return np.array([self.age == 0, self.bit], np.int64)

    def compute_reward(self, action: Any) -> float:
        if self.age == 0:
            self.state = action
            return 0
        return (action == self.bit) * self.np_random.random() / 99 + self.state * (self.age == self.length - 1)


class TruncatedRecall(TimedTask):
    """Repeat the first observation on the last step, which is reported as a truncation. The optimum is 1."""

    length, is_truncated, observation_space, action_space = 40, True, Discrete(6), Discrete(4)

    def sample_state(self) -> None:
        self.state = self.np_random.integers(4)

    def get_observation(self) -> Any:
        return {0: self.state, self.length - 1: 5}.get(self.age, 4)

    def compute_reward(self, action: Any) -> float:
        return self.age == self.length - 1 and action == self.state


class Servo(TimedTask):
    """Move to a target within ±`unit`. The travel is ±2 `unit`, whatever the action's `bound`. The optimum is 20."""

    length, observation_space = 20, Box(-2, 2, (4,), np.float64)

    def __init__(self, bound: float = 100.0, unit: float = 1.0) -> None:
        self.action_space, self.unit = Box(-bound, bound, (2,)), unit

    def sample_state(self) -> None:
        self.state = np.concatenate([np.zeros(2), self.np_random.uniform(-1, 1, 2)])

    def get_observation(self) -> Any:
        return self.state.copy()

    def compute_reward(self, action: Any) -> float:
        self.state[:2] = np.clip(action / self.unit, -2, 2)
        return np.exp(-np.square(self.state[:2] - self.state[2:]).sum())


class CostlyMaze(TimedTask):
    """Cross an open 7 x 7 grid, with a clock in view. The goal is 8 steps away, and each step costs 0.001."""

    length, is_truncated, observation_space, action_space = 80, True, MultiDiscrete([7, 7, 81]), Discrete(4)

    def sample_state(self) -> None:
        self.state = np.zeros(2, np.int64)

    def get_observation(self) -> Any:
        return np.append(self.state, self.age)

    def compute_reward(self, action: Any) -> float:
        self.state[action // 2] = np.clip(self.state[action // 2] + 2 * (action % 2) - 1, 0, 6)
        return -0.001

    def step(self, action: Any) -> Step:
        observation, reward, _, truncated, info = super().step(action)
        return observation, reward, bool((self.state == 4).all()), truncated, info


for task in (RareReward, LateReward, TruncatedRecall, Servo, CostlyMaze):
    gym.register(f"diagnostic/{task.__name__}-v0", task)
