"""Everything that training changes. A checkpoint is this state and the settings."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from recallrl.agents.networks.state import flatten_state, unflatten_state
from recallrl.agents.rewards import RewardScaler
from recallrl.envs.adapters.vec_env import Episode, VecStep


@dataclass(eq=False)
class TrainState:
    """An algorithm subclasses this to add its own fields."""

    policy: Any = None  # with the weights and the optimiser
    # Seeds all of training's randomness, so that an evaluation in a callback cannot change the run.
    rng: np.random.Generator = field(default_factory=np.random.default_rng)
    reward_scaler: RewardScaler = field(default_factory=RewardScaler)

    step_count: int = 0
    update_count: int = 0
    first_step: int = 0  # of the current call to `learn`
    last_step: int = 0  # of that call and of its schedules
    schedule_start: int = 0
    progress_remaining: float = 1.0  # SB3's: 1 - step_count / last_step

    episode_count: int = 0
    longest_episode: int = 0
    recent_episodes: Any = None  # a deque of `Episode.summary`
    recent_successes: Any = None

    # The episodes in progress: the recurrent state, and what the environment last returned.
    memory: Any = None
    last_observation: Any = None
    last_dones: Any = None
    last_truncated: Any = None
    last_rewards: Any = None

    def start_episodes(self, n_envs: int, device: torch.device) -> None:
        """Forget the episodes in progress, before the environment is reset."""
        self.memory = self.policy.network.initial_state(n_envs)
        self.last_truncated, self.last_rewards = np.zeros(n_envs, bool), np.zeros(n_envs, np.float32)
        self.reward_scaler.reset_returns(torch.zeros(n_envs, device=device))

    def get_remaining_fraction(self, step: int) -> float:
        """Return the fraction of the schedules that is left at `step`."""
        return max(0.0, (self.last_step - step) / max(1, self.last_step - self.schedule_start))

    def make_generator(self, device: torch.device) -> torch.Generator:
        generator = torch.Generator(device if device.type == "cuda" else "cpu")
        return generator.manual_seed(int(self.rng.integers(2**62)))

    def count_steps(self, step_count: int) -> None:
        self.step_count += step_count

    def record_step(self, step: VecStep) -> None:
        self.last_observation, self.last_dones = step.observation, step.dones
        self.last_truncated, self.last_rewards = step.truncated, step.observed_rewards
        for episode in step.episodes:
            self._record_episode(episode)

    def _record_episode(self, episode: Episode) -> None:
        """Once any episode has reported `is_success`, those that do not report it count as failures."""
        successes = self.recent_successes
        if episode.is_success is not None and not successes:
            successes.extend([False] * min(self.episode_count, successes.maxlen))
        if episode.is_success is not None or successes:
            successes.append(bool(episode.is_success))
        if episode.summary is not None:
            self.recent_episodes.append(episode.summary)
            self.longest_episode = max(self.longest_episode, int(episode.summary["l"]))
        self.episode_count += 1

    def get_statistics(self) -> dict[str, Any]:
        """Return what training has gathered besides weights. Every checkpoint holds it."""
        return {"reward_history": self.reward_scaler.history, "reward_std": self.reward_scaler.std}

    def load_statistics(self, saved: dict[str, Any]) -> None:
        self.reward_scaler.load_history(saved["reward_history"], saved["reward_std"])

    def get_replay(self) -> dict[str, Any] | None:
        """Return the past steps that are still learned from. Only a resumable checkpoint holds them."""
        return None

    def get_episodes(self) -> dict[str, Any]:
        """Return the state of the episodes in progress. Only a resumable checkpoint holds it."""
        return {
            "memory": list(flatten_state(self.memory)),
            "observation": self.last_observation,
            "dones": self.last_dones,
            "truncated": self.last_truncated,
            "rewards": self.last_rewards,
            "returns": self.reward_scaler.returns,
            "rng": self.rng.bit_generator.state,
            "recent_episodes": list(self.recent_episodes),
            "recent_successes": list(self.recent_successes),
            "episode_count": self.episode_count,
        }

    def load_episodes(self, saved: dict[str, Any], window_size: int, device: torch.device) -> None:
        template = self.policy.network.initial_state(1)
        self.memory = unflatten_state(template, [part.to(device) for part in saved["memory"]])
        self.last_observation, self.last_dones = saved["observation"], saved["dones"]
        self.last_truncated, self.last_rewards = saved["truncated"], saved["rewards"]
        self.reward_scaler.reset_returns(saved["returns"].to(device))
        self.rng.bit_generator.state = saved["rng"]
        self.recent_episodes = deque(saved["recent_episodes"], window_size)
        self.recent_successes = deque(saved["recent_successes"], window_size)
        self.episode_count = saved["episode_count"]
