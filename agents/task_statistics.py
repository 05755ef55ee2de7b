"""What training has measured of a task. The rules in `defaults/` choose settings from these statistics."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

MIN_LENGTH_COUNT, LENGTH_HISTORY = 16, 64  # episodes
MAX_SEARCH_REWARDS = 200
DECAY = 0.9  # per batch


@dataclass
class TaskStatistics:
    """A reward's deviation is its distance from its batch's median. Its gain is its excess over that median and 0."""

    episode_ages: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))
    step_count: int = 0
    episode_count: int = 0
    truncation_count: int = 0
    max_episode_length: int = 0
    short_length: int = 0  # the lowest value so far of the first decile of `recent_lengths`
    recent_lengths: list[int] = field(default_factory=list)
    informative_reward_count: int = 0  # deviations; at first only those that the action's size does not explain
    # Sums of squared deviations: of all steps, of those that ended an episode, and of those that truncated one
    square_sum: float = 0.0
    terminal_square_sum: float = 0.0
    truncated_square_sum: float = 0.0
    gain_sum: float = 0.0
    gain_square_sum: float = 0.0
    # Exponentially weighted sums
    recent_steps: float = 0.0
    recent_novel_steps: float = 0.0
    recent_repeats: float = 0.0
    recent_episodes: float = 0.0
    recent_reward_size: float = 0.0

    def start_episodes(self, n_envs: int, device: torch.device) -> None:
        self.episode_ages = torch.zeros(n_envs, dtype=torch.long, device=device)

    def update(
        self, rewards: Tensor, dones: Tensor, truncated: Tensor, continuous_actions: Tensor | None = None
    ) -> Tensor:
        """Add steps [T, B, ...] that continue those of the previous call, and return the result of `advance_ages`."""
        ages, rewards = self.advance_ages(dones), rewards.double()
        median = rewards.median()
        squares, gains = (rewards - median).square(), (rewards - median.clamp(min=0)).clamp(min=0)
        is_informative = squares > 0
        if continuous_actions is not None and self.informative_reward_count < MAX_SEARCH_REWARDS:
            is_informative = (_subtract_action_cost(rewards, continuous_actions) > 0) & is_informative.any()
        terms = {"episode_count": dones, "truncation_count": truncated, "informative_reward_count": is_informative}
        terms |= {"square_sum": squares, "terminal_square_sum": squares * dones}
        terms |= {"truncated_square_sum": squares * truncated, "gain_sum": gains, "gain_square_sum": gains.square()}
        lengths = ((ages[:-1] + 1) * dones).flatten()
        latest = (
            dones.flatten().byte().sort(stable=True).indices[-LENGTH_HISTORY:]
        )  # a fixed shape, so that one read suffices
        totals = torch.stack(list(terms.values())).sum(dim=(1, 2))
        *values, max_length = torch.cat([totals, lengths.take(latest), lengths.max()[None]]).tolist()
        for name, total in zip(terms, values, strict=False):
            setattr(self, name, getattr(self, name) + (round(total) if name.endswith("count") else total))
        self.step_count += dones.numel()
        self.max_episode_length = max(self.max_episode_length, int(max_length))
        self.recent_lengths = [*self.recent_lengths, *map(int, filter(None, values[len(terms) :]))][-LENGTH_HISTORY:]
        if len(self.recent_lengths) >= MIN_LENGTH_COUNT:
            self.short_length = min(self.length_deciles[0], self.short_length or self.max_episode_length)
        return ages

    def advance_ages(self, dones: Tensor) -> Tensor:
        """Account for steps [T, B], and return each episode's age before each step and after the last, [T + 1, B]."""
        steps = torch.arange(len(dones) + 1, device=dones.device)[:, None]
        last_ends = torch.where(dones, steps[1:], -self.episode_ages)
        ages = steps - torch.cat([-self.episode_ages[None], last_ends]).cummax(dim=0).values
        self.episode_ages = ages[-1]
        return ages

    def update_novelty(self, is_novel: Tensor, dones: Tensor, rewards: Tensor) -> None:
        if not self.recent_steps:
            self.recent_episodes = dones.shape[1]  # those in progress
        novel_count, episode_count, size = torch.stack([is_novel, dones, rewards.abs()]).sum(dim=(1, 2)).tolist()
        self.recent_steps = DECAY * self.recent_steps + is_novel.numel()
        self.recent_novel_steps = DECAY * self.recent_novel_steps + novel_count
        self.recent_episodes = DECAY * self.recent_episodes + episode_count
        self.recent_repeats = DECAY * self.recent_repeats + is_novel.numel() - novel_count - episode_count
        self.recent_reward_size = DECAY * self.recent_reward_size + size

    @property
    def length_deciles(self) -> tuple[int, int]:
        """The first and the last decile of `recent_lengths`."""
        lengths, index = sorted(self.recent_lengths), (len(self.recent_lengths) + 4) // 10
        return lengths[index], lengths[-1 - index]

    @property
    def terminal_fraction(self) -> float:
        """The fraction of the rewards' variation that falls on the last steps of episodes."""
        return self.terminal_square_sum / (self.square_sum or 1)

    @property
    def gains_per_episode(self) -> float:
        """The effective number of gains, (Σ g)² / Σ g², in which small ones hardly count beside large ones."""
        return self.gain_sum**2 / (self.gain_square_sum or 1) / (self.episode_count + len(self.episode_ages))


def _subtract_action_cost(rewards: Tensor, actions: Tensor) -> Tensor:
    """Return |reward - fit| for a least-squares fit on 1, a, |a| and a², or 0 where that is rounding error."""
    flat_rewards, actions = rewards.flatten().double(), actions.reshape(rewards.numel(), -1).double()
    actions = actions / actions.abs().amax(dim=0).clamp(min=1e-300)
    features = torch.cat([torch.ones_like(actions[:, :1]), actions, actions.abs(), actions.square()], dim=1)
    distances = (flat_rewards - flat_rewards.median()).abs()
    # The sparse rewards must not bias the fit.
    is_inlier = distances <= distances.kthvalue(1 + int(0.9 * (len(distances) - 1))).values
    inlier_rewards = flat_rewards * is_inlier
    residuals = (flat_rewards - features @ (torch.linalg.pinv(features * is_inlier[:, None]) @ inlier_rewards)).abs()
    return (residuals * (residuals > 1e-4 * inlier_rewards.abs().max())).view(rewards.shape)
