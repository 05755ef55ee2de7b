"""MiniGrid Memory as lookup tables, generated from MiniGrid's environment so that its rules are not duplicated."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from recallrl.common.checks import check_at_least
from recallrl.common.spaces import flatten_space
from recallrl.envs.task import Task

MOVE_ACTION_COUNT = 3  # left, right, forward; the other four actions are no-ops in these grids


class Tables(NamedTuple):
    """Arrays indexed by pose, which identifies a grid layout, a position and a direction."""

    images: np.ndarray
    directions: np.ndarray
    successors: np.ndarray  # [pose, action]
    is_success: np.ndarray
    is_terminal: np.ndarray
    columns: np.ndarray
    start_poses: np.ndarray
    start_cdf: np.ndarray
    observation_space: spaces.Space

    def get_observations(self, poses: np.ndarray) -> dict[str, np.ndarray]:
        return {"direction": self.directions[poses], "image": self.images.take(poses, axis=0)}


class MiniGridMemory(Task):
    defines_success = True

    def __init__(
        self, size: int = 7, random_length: bool = False, max_steps: int | None = None, agent_view_size: int = 7
    ) -> None:
        check_at_least(7, size=size)
        check_at_least(3, agent_view_size=agent_view_size)
        if size % 2 == 0 or agent_view_size % 2 == 0:
            raise ValueError(f"size and agent_view_size must be odd, got {size} and {agent_view_size}")
        self.tables = _build_tables(size, random_length, agent_view_size)
        self.max_steps = 5 * size**2 if max_steps is None else max_steps
        self.observation_space, self.action_space = self.tables.observation_space, spaces.Discrete(7)

    def sample_initial_state(self, row_count: int) -> dict[str, np.ndarray]:
        return {"pose": self.tables.start_poses[self.tables.start_cdf.searchsorted(self.rng.random(row_count))]}

    def advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        tables = self.tables
        pose = self.state["pose"] = tables.successors[self.state["pose"], actions]
        return tables.is_success[pose] * (1 - 0.9 * (self.state["time"] / self.max_steps)), tables.is_terminal[pose]

    def get_observation(self) -> Any:
        return self.tables.get_observations(self.state["pose"])


def _enumerate_starts(env: Any) -> Iterator[float]:
    """Reset `env` once for each outcome of its random draws, and yield that outcome's probability."""
    pending: list[list[int]] = [[]]
    while pending:
        outcomes = pending.pop()
        sizes: list[int] = []

        def draw_integer(low: int, high: int, outcomes: list[int] = outcomes, sizes: list[int] = sizes) -> int:
            if len(sizes) == len(outcomes):
                pending.extend([*outcomes, value] for value in range(low + 1, high))
                outcomes.append(low)
            sizes.append(high - low)
            return outcomes[len(sizes) - 1]

        env._rand_int = draw_integer
        env.reset()
        yield 1 / float(np.prod(sizes))


@cache
def _build_tables(size: int, random_length: bool, view_size: int) -> Tables:
    from minigrid.envs import MemoryEnv

    env: Any = MemoryEnv(size=size, random_length=random_length, agent_view_size=view_size, max_steps=10**9)
    poses: dict[tuple[bytes, int, int, int], int] = {}
    rows: list[tuple[np.ndarray, int, list[int], bool, bool]] = []
    frontier = []

    def visit_pose(layout: bytes, observation: dict[str, Any], success: bool, terminated: bool) -> int:
        key = (layout, int(env.agent_pos[0]), int(env.agent_pos[1]), env.agent_dir)
        if key not in poses:
            poses[key] = len(rows)
            rows.append((observation["image"], env.agent_dir, [poses[key]] * 7, success, terminated))
            if not terminated:
                frontier.append(key)
        return poses[key]

    start_poses, probabilities = [], []
    for probability in _enumerate_starts(env):
        layout = env.grid.encode().tobytes()
        start_poses.append(visit_pose(layout, env.gen_obs(), False, False))
        probabilities.append(probability)
        while frontier:
            key = frontier.pop()
            for action in range(MOVE_ACTION_COUNT):
                env.agent_pos, env.agent_dir = key[1:3], key[3]
                observation, reward, terminated, _, _ = env.step(action)
                rows[poses[key]][2][action] = visit_pose(layout, observation, reward > 0, terminated)
    arrays: Any = map(np.array, [*zip(*rows, strict=True), [x for _, x, _, _ in poses], start_poses])
    cdf = np.cumsum(probabilities)
    return Tables._make([*arrays, cdf / cdf[-1], flatten_space(env.observation_space)])
