"""The base class of batched tasks, and an adapter that exposes one row as a Gymnasium environment."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

DIRECTIONS = np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])  # right, up, left, down


class Task(ABC):
    """Dynamics for a batch of rows. All mutable state is in `state` and `rng`, so that a run can be resumed."""

    observation_space: spaces.Space
    action_space: spaces.Space
    max_steps: int
    state: dict[str, np.ndarray]
    rng: np.random.Generator
    metadata: ClassVar[dict[str, Any]] = {}
    defines_success = False  # if True, an episode is a success when its last reward is positive

    def allocate(self, row_count: int, rng: np.random.Generator) -> None:
        self.rng = rng
        self.state = {"time": np.zeros(row_count, dtype=np.int64), **self.sample_initial_state(row_count)}

    def reset_rows(self, rows: np.ndarray) -> None:
        self.state["time"][rows] = 0
        for name, values in self.sample_initial_state(len(rows)).items():
            self.state[name][rows] = values

    def check_actions(self, actions: Any) -> np.ndarray:
        """Return a batch of `actions` in the shape that `step` takes."""
        actions, space = np.asarray(actions), self.action_space
        if isinstance(space, spaces.Discrete):
            actions = actions.reshape(-1)
            if np.count_nonzero(actions.astype(np.uint64) >= space.n):  # the cast makes negative actions large
                raise ValueError(f"actions must be from 0 to {space.n - 1}, got {actions}")
        return actions

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Apply valid `actions`, and return (rewards, terminated, truncated). Both flags can be set in one row."""
        self.state["time"] += 1
        rewards, terminated = self.advance(actions)
        return rewards, terminated, self.state["time"] >= self.max_steps

    @abstractmethod
    def sample_initial_state(self, row_count: int) -> dict[str, np.ndarray]:
        """Return the state of `row_count` new episodes, without "time"."""

    @abstractmethod
    def advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Apply `actions` and return (rewards, terminated) as new arrays. `state["time"]` includes this step."""

    @abstractmethod
    def get_observation(self) -> Any:
        """Return new C-contiguous arrays, never views of the state."""

    def get_info(self) -> dict[str, np.ndarray]:
        """Return the entries of `info` for the current step."""
        return {}


def copy_row(observation: Any, row: int) -> Any:
    if isinstance(observation, dict):
        return {name: values[row].copy() for name, values in observation.items()}
    return observation[row].copy()


class TaskEnv(gym.Env):
    """A task with one row, as a Gymnasium environment."""

    def __init__(self, task: Task) -> None:
        self.task, self.max_steps = task, task.max_steps
        self.metadata = self.metadata | task.metadata
        self.observation_space, self.action_space = task.observation_space, task.action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.task.allocate(1, self.np_random)
        return copy_row(self.task.get_observation(), 0), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        results = self.task.step(self.task.check_actions([action]))
        reward, terminated, truncated = (values.item() for values in results)
        info = {name: values.item(0) for name, values in self.task.get_info().items()}
        if (terminated or truncated) and self.task.defines_success:
            info["is_success"] = reward > 0
        return copy_row(self.task.get_observation(), 0), float(reward), terminated, truncated and not terminated, info
