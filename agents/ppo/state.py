"""What PPO keeps between iterations."""

import statistics
from dataclasses import dataclass, field
from typing import Any

import torch

from recallrl.agents.novelty import EpisodicNovelty
from recallrl.agents.task_statistics import TaskStatistics
from recallrl.agents.train_state import TrainState

MIN_ADVANTAGE_SCALE = 1e-3


@dataclass(eq=False)
class PPOState(TrainState):
    task_statistics: TaskStatistics = field(default_factory=TaskStatistics)
    novelty: EpisodicNovelty = field(default_factory=lambda: EpisodicNovelty(torch.arange(0)))
    advantage_variances: list[float] = field(default_factory=list)  # of the recent rollouts

    def start_episodes(self, n_envs: int, device: torch.device) -> None:
        super().start_episodes(n_envs, device)
        self.task_statistics.start_episodes(n_envs, device)
        self.novelty = EpisodicNovelty(torch.arange(n_envs, device=device))

    @property
    def advantage_scale(self) -> float:
        """The recent standard deviation. Its floor keeps the noise of a solved task from being amplified."""
        return max(MIN_ADVANTAGE_SCALE, statistics.fmean(self.advantage_variances) ** 0.5)

    def get_statistics(self) -> dict[str, Any]:
        return super().get_statistics() | {"task": vars(self.task_statistics), "advantages": self.advantage_variances}

    def load_statistics(self, saved: dict[str, Any]) -> None:
        super().load_statistics(saved)
        self.task_statistics = TaskStatistics(**saved["task"])
        self.advantage_variances = saved["advantages"]

    def get_episodes(self) -> dict[str, Any]:
        return super().get_episodes() | {"novelty": vars(self.novelty)}

    def load_episodes(self, saved: dict[str, Any], window_size: int, device: torch.device) -> None:
        super().load_episodes(saved, window_size, device)
        self.novelty = EpisodicNovelty(**{name: tensor.to(device) for name, tensor in saved["novelty"].items()})
        self.task_statistics.episode_ages = self.task_statistics.episode_ages.to(device)
