"""Reference algorithms for the switching bandit, batched over rows."""

import numpy as np


class BayesFilter:
    """Acts greedily on the exact posterior over the best arm, from the true reward probabilities and hazard."""

    def __init__(self, row_count: int, arms: int, good: float, bad: float, hazard: float) -> None:
        self.belief = np.full((row_count, arms), 1 / arms)
        self.reward_probabilities = np.where(np.eye(arms, dtype=bool), good, bad)  # [arm pulled, best arm]
        self.transitions = np.where(np.eye(arms, dtype=bool), 1 - hazard, hazard / (arms - 1))

    def act(self) -> np.ndarray:
        return self.belief.argmax(axis=1)

    def update(self, actions: np.ndarray, rewards: np.ndarray) -> None:
        probabilities = self.reward_probabilities[actions]
        posterior = self.belief * np.where(rewards[:, None] > 0, probabilities, 1 - probabilities)
        self.belief = posterior / posterior.sum(axis=1, keepdims=True) @ self.transitions


class SlidingWindowUCB:
    """Selects the arm that maximises mean + exploration · √(log steps / pulls) over the last `window` steps."""

    def __init__(self, row_count: int, arms: int, window: int, exploration: float) -> None:
        self.pulls, self.rewards = np.zeros((2, window, row_count, arms))
        self.exploration, self.time = exploration, 0

    def act(self) -> np.ndarray:
        pulls = self.pulls.sum(axis=0)
        counts, steps = np.maximum(pulls, 1), np.clip(self.time, 1, len(self.pulls))
        bounds = self.rewards.sum(axis=0) / counts + self.exploration * np.sqrt(np.log(steps) / counts)
        return np.where(pulls == 0, np.inf, bounds).argmax(axis=1)

    def update(self, actions: np.ndarray, rewards: np.ndarray) -> None:
        slot = self.time % len(self.pulls)
        self.pulls[slot] = np.eye(self.pulls.shape[2])[actions]
        self.rewards[slot] = self.pulls[slot] * rewards[:, None]
        self.time += 1
