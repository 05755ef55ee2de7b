"""Memory tasks in which the agent cannot store the cue in the environment through its actions."""

import numpy as np
from gymnasium import spaces

from recallrl.common.checks import check_at_least, check_range
from recallrl.envs.task import DIRECTIONS, Task

CUE, WAIT, QUERY = range(3)


class CueRecall(Task):
    """Observe a symbol, wait `delay` steps, then output it for a reward of 1. Only the last action matters.

    The observation is (phase, symbol), where the value `symbols` is a blank. Each waiting step shows a random
    symbol from the cue's alphabet with probability `distractors`.
    """

    defines_success = True

    def __init__(self, delay: int = 32, symbols: int = 4, distractors: float = 1.0) -> None:
        check_at_least(0, delay=delay)
        check_at_least(2, symbols=symbols)
        check_range(0, 1, distractors=distractors)
        self.symbols, self.distractors, self.max_steps = symbols, distractors, delay + 2
        self.observation_space = spaces.MultiDiscrete([3, symbols + 1])
        self.action_space = spaces.Discrete(symbols)

    def sample_initial_state(self, row_count: int) -> dict[str, np.ndarray]:
        cue = self.rng.integers(self.symbols, size=row_count)
        return {"cue": cue, "shown": np.stack([np.full(row_count, CUE), cue], axis=1)}

    def advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        time, observation = self.state["time"], self.state["shown"]
        waiting, uniform = time < self.max_steps - 1, self.rng.random((2, len(time)))
        observation[:, 0] = np.where(waiting, WAIT, QUERY)
        observation[:, 1] = np.where(waiting & (uniform[0] < self.distractors), uniform[1] * self.symbols, self.symbols)
        terminated = time == self.max_steps
        return (terminated & (actions == self.state["cue"])).astype(float), terminated

    def get_observation(self) -> np.ndarray:
        return self.state["shown"].copy()


class PassiveTMaze(Task):
    """The first observation shows which arm has reward 1. An episode is `length` steps of corridor and one turn.

    Each step with x < time has reward -1 / length. The actions are right, up, left and down. The observation is
    (whether at the junction, the cue on the first step and y afterwards).
    """

    defines_success = True

    def __init__(self, length: int = 50) -> None:
        check_at_least(1, length=length)
        self.length, self.max_steps = length, length + 1
        self.observation_space = spaces.Box(-1, 1, (2,), np.float32)
        self.action_space = spaces.Discrete(4)

    def sample_initial_state(self, row_count: int) -> dict[str, np.ndarray]:
        x, y = np.zeros((2, row_count), dtype=np.int64)
        return {"goal": self.rng.choice([-1, 1], size=row_count), "x": x, "y": y}

    def advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        state, (right, up) = self.state, DIRECTIONS[actions].T
        state["y"] += up * (state["x"] == self.length)
        state["x"] = np.minimum(np.maximum(state["x"] + right, 0), self.length)
        terminated = state["time"] == self.max_steps
        delay_penalties = (state["x"] < state["time"]) / -self.length
        return np.where(terminated, state["y"] == state["goal"], delay_penalties), terminated

    def get_observation(self) -> np.ndarray:
        state = self.state
        signal = np.where(state["time"] == 0, state["goal"], state["y"])
        return np.stack([state["x"] == self.length, signal], axis=1, dtype=np.float32)
