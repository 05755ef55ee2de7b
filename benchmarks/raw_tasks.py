"""Two environments with unnormalised observations and rewards, and no wrappers."""

import math
from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np

Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]


class Inventory(gym.Env):
    """Order 0 to 100 units a day, which arrive three days later. Demand has a hidden season of 40 days."""

    observation_space = gym.spaces.Box(0, 500, (2,), np.float32)  # the stock, and yesterday's sales
    action_space = gym.spaces.Discrete(11)
    DAYS, CAPACITY = 120, 500
    PRICE, UNIT_COST, HOLDING_COST, SHORTAGE_COST = 10, 4, 1, 5

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.day, self.stock, self.in_transit = 0, 100, deque([50, 50, 50])
        self.season = self.np_random.uniform(0, math.tau)
        return np.float32([self.stock, 0]), {}

    def step(self, action: Any) -> Step:
        ordered = 10 * int(action)
        self.in_transit.append(ordered)
        available = min(self.stock + self.in_transit.popleft(), self.CAPACITY)
        demand = self.np_random.poisson(50 + 40 * math.sin(math.tau * self.day / 40 + self.season))
        sold = min(available, demand)
        self.stock, self.day = available - sold, self.day + 1
        costs = self.UNIT_COST * ordered + self.HOLDING_COST * self.stock + self.SHORTAGE_COST * (demand - sold)
        return np.float32([self.stock, sold]), float(self.PRICE * sold - costs), False, self.day == self.DAYS, {}


class Heater(gym.Env):
    """Keep a room at its set point with 0 to 100% power. The temperature reading is noisy and delayed four steps."""

    observation_space = gym.spaces.Box(0, 200, (2,), np.float32)  # the reading, and the set point
    action_space = gym.spaces.Box(0, 100, (1,), np.float32)

    def get_observation(self) -> np.ndarray:
        reading = self.history[0] + self.np_random.normal()
        return np.float32([min(max(reading, 0), 200), self.set_point])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.outside, self.set_point, self.room = self.np_random.uniform([0, 50, 30], [35, 90, 70])
        self.element, self.history = self.room, deque([self.room] * 5, maxlen=5)
        return self.get_observation(), {}

    def step(self, action: Any) -> Step:
        power = min(max(float(action[0]), 0), 100)
        self.element += 0.25 * (self.outside + power - self.element)
        self.room += 0.15 * (self.element - self.room)
        self.outside += self.np_random.normal(scale=0.5)
        self.history.append(self.room)
        return self.get_observation(), -abs(self.room - self.set_point), False, False, {}


gym.register("raw/Inventory-v0", Inventory)
gym.register("raw/Heater-v0", Heater, max_episode_steps=150)
