"""The scale of the rewards that are learned from. Logged returns are never scaled."""

import numpy as np
import torch
from torch import Tensor

from recallrl.memory_cores import linear_scan

HISTORY_LENGTH = 128  # batches
MAX_SCALED_REWARD = 10.0


class RewardScaler:
    """Divides rewards by the recent standard deviation of discounted returns, so one `vf_coef` suits every task.

    A reward far larger than all before it may be an outlier. It is clipped, and sets the scale only if another
    batch has one like it.
    """

    def __init__(self, history_length: int = HISTORY_LENGTH) -> None:
        self.history_length = history_length
        self.history = np.zeros((0, 3))  # for each batch: the largest |reward|, and the returns' mean and variance
        self.std = 1.0
        self.returns = torch.zeros(0)  # of the episodes in progress

    def reset_returns(self, returns: Tensor) -> None:
        self.returns = returns.float()

    def load_history(self, history: np.ndarray, std: float) -> None:
        self.history, self.std = history, float(std)

    @property
    def max_reward(self) -> float:
        """The largest |reward| in the history."""
        return float(self.history[:, 0].max())

    def scale(self, rewards: Tensor) -> Tensor:
        return (rewards.double() / self.std).clamp(-MAX_SCALED_REWARD, MAX_SCALED_REWARD).float()

    def update(self, rewards: Tensor, dones: Tensor, gamma: float) -> None:
        """Add a batch. `rewards` and `dones` are [T, B], and continue those of the previous call."""
        summary, returns = _summarise_returns(rewards, dones, self.returns, gamma)
        self.history = np.vstack([self.history, summary])[-self.history_length :]
        outlier = self._find_outlier_batch()
        if outlier == len(self.history) - 2:  # recognised one batch late, so it is still part of the running returns
            self.history[-1], returns = _summarise_returns(rewards, dones, torch.zeros_like(returns), gamma)
        if outlier != len(self.history) - 1:
            self.returns = returns
        maxima, means, variances = (self.history if outlier is None else np.delete(self.history, outlier, axis=0)).T
        # The floor keeps rewards that have hardly varied so far from being amplified.
        self.std = float(max(np.sqrt(variances.mean() + means.var()), maxima.max() / MAX_SCALED_REWARD)) or 1.0

    def _find_outlier_batch(self) -> int | None:
        maxima = self.history[:, 0]
        second, first = np.sort(np.append(maxima, 0))[-2:]
        return int(maxima.argmax()) if 0 < MAX_SCALED_REWARD * second < first else None


def _summarise_returns(rewards: Tensor, dones: Tensor, initial: Tensor, gamma: float) -> tuple[list[float], Tensor]:
    """Return a row of the history, and the running returns after the batch, for R_t = γ R_{t-1} + r_t."""
    starts = torch.cat([torch.zeros_like(dones[:1]), dones[:-1]])
    returns = linear_scan(rewards.new_full((1, 1, 1), gamma), rewards[..., None], initial[:, None], starts)
    returns = returns[..., 0]
    variance, mean = torch.var_mean(returns.double(), correction=0)
    summary = torch.stack([rewards.abs().max(), mean, variance])
    return summary.tolist(), returns[-1].masked_fill(dones[-1], 0)
