"""Non-stationary tasks with a hidden regime, which is reported in `info` and never in the observation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from recallrl.common.checks import check_at_least
from recallrl.envs.switch_wrappers import Schedule
from recallrl.envs.task import DIRECTIONS, Task
from recallrl.envs.tasks.minigrid_memory import MOVE_ACTION_COUNT, MiniGridMemory

Streams = dict[str, dict[str, Any]]
"""Named overrides of the training arguments, for `recallrl adapt`. A schedule replaces the training schedule."""


@dataclass(eq=False, kw_only=True)
class SwitchingTask(Task):
    """Episodes are truncated after `length` steps. `info["regime"]` is the regime of the next step."""

    length: int = 128
    times: Sequence[int] | None = None
    period: int | None = None
    hazard: float | None = None
    default_hazard: ClassVar[float]
    metadata: ClassVar[dict[str, Any]] = {"reward_is_observed": True}  # only the reward reveals the regime

    def set_regime_count(self, regimes: int) -> None:
        """Validate the options and build the schedule. A subclass calls this from `__post_init__`."""
        check_at_least(2, length=self.length, regimes=regimes)
        is_unset = self.times is None and self.period is None and self.hazard is None
        self.schedule = Schedule(self.times, self.period, self.default_hazard if is_unset else self.hazard)
        self.schedule.check_within(self.length)
        self.regimes, self.max_steps = regimes, self.length

    def update_regimes(self, ticks: np.ndarray, has_ticked: Any = True) -> None:
        """Sample a different regime uniformly for each row whose switch is due."""
        due, regime = self.schedule.is_due(ticks, self.rng) & has_ticked, self.state["regime"]
        if count := due.sum():
            regime[due] = (regime[due] + self.rng.integers(1, self.regimes, count)) % self.regimes

    def get_info(self) -> dict[str, np.ndarray]:
        return {"regime": self.state["regime"]}


@dataclass(eq=False)
class SwitchingBandit(SwitchingTask):
    """A Bernoulli bandit: one arm has reward probability `good`, the others `bad`. The observation is constant."""

    arms: int = 4
    good: float = 0.85
    bad: float = 0.15
    default_hazard = 0.02
    adaptation_window = 10
    adaptation_streams: ClassVar[Streams] = {
        "faster": {"hazard": 0.05},
        "slower": {"hazard": 0.005},
        "closer-arms": {"good": 0.7, "bad": 0.3},
    }

    def __post_init__(self) -> None:
        self.set_regime_count(self.arms)
        if not 0 <= self.bad < self.good <= 1:
            raise ValueError(f"the probabilities must satisfy 0 <= bad < good <= 1, got {self.bad} and {self.good}")
        self.observation_space, self.action_space = spaces.Discrete(1), spaces.Discrete(self.arms)

    def sample_initial_state(self, row_count: int) -> dict[str, np.ndarray]:
        return {"regime": self.rng.integers(self.regimes, size=row_count)}

    def advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rewards = self.rng.random(len(actions)) < np.where(actions == self.state["regime"], self.good, self.bad)
        self.update_regimes(self.state["time"])
        return rewards.astype(float), np.zeros(len(actions), dtype=bool)

    def get_observation(self) -> np.ndarray:
        return np.zeros_like(self.state["time"])

    def oracle(self) -> np.ndarray:
        return self.state["regime"].copy()


@dataclass(eq=False)
class MovingGoal(SwitchingTask):
    """A square grid with one hidden goal cell, which gives reward 1 and moves the agent to a random other cell.

    The observation is the agent's cell; the actions are right, up, left and down.
    """

    size: int = 3
    default_hazard = 0.01
    adaptation_window = 15
    adaptation_streams: ClassVar[Streams] = {"faster": {"hazard": 0.025}, "slower": {"period": 250}}

    def __post_init__(self) -> None:
        check_at_least(2, size=self.size)
        self.set_regime_count(self.size**2)
        self.coordinates = np.stack(np.divmod(np.arange(self.regimes), self.size), axis=1)
        self.successors = (self.coordinates[:, None] + DIRECTIONS).clip(0, self.size - 1) @ [self.size, 1]
        self.observation_space, self.action_space = spaces.Discrete(self.regimes), spaces.Discrete(4)

    def _sample_other_cells(self, goals: np.ndarray) -> np.ndarray:
        return (goals + self.rng.integers(1, self.regimes, len(goals))) % self.regimes

    def sample_initial_state(self, row_count: int) -> dict[str, np.ndarray]:
        goals = self.rng.integers(self.regimes, size=row_count)
        return {"regime": goals, "cell": self._sample_other_cells(goals)}

    def advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        cells = self.successors[self.state["cell"], actions]
        is_at_goal = cells == self.state["regime"]
        self.state["cell"] = np.where(is_at_goal, self._sample_other_cells(cells), cells)
        self.update_regimes(self.state["time"])
        return is_at_goal.astype(float), np.zeros(len(actions), dtype=bool)

    def get_observation(self) -> np.ndarray:
        return self.state["cell"].copy()

    def oracle(self) -> np.ndarray:
        next_coordinates = self.coordinates[self.successors[self.state["cell"]]]
        return np.abs(next_coordinates - self.coordinates[self.state["regime"], None]).sum(axis=2).argmin(axis=1)


@dataclass(eq=False)
class SwitchingPointMass(SwitchingTask):
    """Keep a point mass at the origin of a plane under a noisy force. The reward is exp(-2 ‖position‖²).

    The position occasionally jumps to a random point. Regime r multiplies the action by `gains[r]` (negative:
    reversed) and the mass by `masses[r]`. Episodes begin in regime 0. The observation is (position, velocity).
    """

    gains: Any = (1, -1)  # any sequences, which become arrays
    masses: Any = None
    default_hazard = 0.02
    metadata: ClassVar[dict[str, Any]] = {}  # the dynamics reveal the regime
    FORCE, DRAG, NOISE_STD, JUMP_PROBABILITY, TIME_STEP, MAX_POSITION = 0.5, 0.5, 0.1, 0.05, 0.25, 2.0
    adaptation_window = 15
    adaptation_streams: ClassVar[Streams] = {
        "one-reversal": {"times": [100]},
        "faster": {"hazard": 0.05},
        "slower": {"period": 200},
        "rescaled": {"gains": [2, -0.5]},
        "heavier": {"gains": [1, 1], "masses": [1, 3]},
    }

    def __post_init__(self) -> None:
        self.set_regime_count(len(self.gains))
        self.gains = np.array(self.gains, float)
        self.masses = np.ones(self.regimes) if self.masses is None else np.array(self.masses, float)
        if self.masses.shape != self.gains.shape or self.masses.min() < self.DRAG or not self.gains.all():
            raise ValueError(f"each regime needs a nonzero gain and a mass of at least {self.DRAG}, got {self}")
        self.observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float32)
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)

    def sample_initial_state(self, row_count: int) -> dict[str, np.ndarray]:
        position, regime = self.rng.uniform(-1, 1, (row_count, 2)), np.zeros(row_count, dtype=np.int64)
        return {"regime": regime, "position": position, "velocity": np.zeros_like(position)}

    def advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        regime, position, velocity = (self.state["regime"][:, None], self.state["position"], self.state["velocity"])
        noise = self.rng.normal(0, self.NOISE_STD, position.shape)
        force = self.FORCE * self.gains[regime] * actions.clip(-1, 1) + noise
        velocity += (force - self.DRAG * velocity) / self.masses[regime]
        position[:] = (position + self.TIME_STEP * velocity).clip(-self.MAX_POSITION, self.MAX_POSITION)
        rewards = np.exp(-2 * (position**2).sum(axis=1))
        jumps = self.rng.random(len(position)) < self.JUMP_PROBABILITY
        position[jumps] = self.rng.uniform(-1, 1, (jumps.sum(), 2))
        self.update_regimes(self.state["time"])
        return rewards, np.zeros(len(actions), dtype=bool)

    def get_observation(self) -> np.ndarray:
        return np.concatenate([self.state["position"], self.state["velocity"]], axis=1, dtype=np.float32)

    def oracle(self) -> np.ndarray:
        """Return the action that, under the true regime, halves the distance to the origin."""
        regime, velocity = self.state["regime"][:, None], self.state["velocity"]
        target_velocity = -self.state["position"] / (2 * self.TIME_STEP)
        force = (target_velocity - velocity) * self.masses[regime] + self.DRAG * velocity
        return (force / (self.FORCE * self.gains[regime])).clip(-1, 1)


@dataclass(eq=False)
class RuleFlip(SwitchingTask):
    """Consecutive trials of MiniGrid Memory: the matching object has reward 1 in regime 0, the other in regime 1.

    The wrong object and a timeout have reward -1. Episodes begin in regime 0. Trials begin beside the cue, and
    only the three movement actions exist, so that the task tests adaptation and not exploration. The
    schedule counts trials. `info["score"]` is 1 or 0 on the step that ends a trial, and otherwise None.
    """

    size: int = 7
    default_hazard = 0.1
    adaptation_window = 2
    adaptation_streams: ClassVar[Streams] = {
        "faster": {"hazard": 0.25},
        "slower": {"period": 20},
        "longer-hall": {"size": 9},
    }

    def __post_init__(self) -> None:
        self.set_regime_count(2)
        self.schedule.check_within(-(-self.length // (self.size - 1)))  # a trial takes at least size - 1 steps
        self.tables, self.max_trial_steps = MiniGridMemory(self.size).tables, 3 * self.size
        self.starts = self.tables.start_poses[self.tables.columns[self.tables.start_poses] == 1]
        self.observation_space, self.action_space = self.tables.observation_space, spaces.Discrete(MOVE_ACTION_COUNT)

    def sample_initial_state(self, row_count: int) -> dict[str, np.ndarray]:
        counters = {name: np.zeros(row_count, dtype=np.int64) for name in ("regime", "trials", "trial_time")}
        return {**counters, "pose": self.rng.choice(self.starts, row_count), "score": np.full(row_count, np.nan)}

    def advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        state, pose = self.state, self.tables.successors[self.state["pose"], actions]
        success = self.tables.is_terminal[pose] & (self.tables.is_success[pose] != state["regime"])
        trial_done = self.tables.is_terminal[pose] | (state["trial_time"] + 1 >= self.max_trial_steps)
        start_poses = self.starts[self.rng.integers(len(self.starts), size=len(pose))]
        state["pose"] = np.where(trial_done, start_poses, pose)
        state["trial_time"] = (state["trial_time"] + 1) * ~trial_done
        state["score"] = np.where(trial_done, success, np.nan)
        state["trials"] += trial_done
        self.update_regimes(state["trials"], trial_done)
        return trial_done * (2.0 * success - 1), np.zeros(len(actions), dtype=bool)

    def get_observation(self) -> Any:
        return self.tables.get_observations(self.state["pose"])

    def get_info(self) -> dict[str, np.ndarray]:
        score = self.state["score"]
        return {**super().get_info(), "score": np.where(np.isnan(score), np.array(None), score)}
