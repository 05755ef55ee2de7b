"""Schedules of regime switches, and wrappers that add switches to an environment or join its episodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from recallrl.common.checks import check_at_least, check_counts

Step = tuple[Any, Any, bool, bool, dict[str, Any]]


@dataclass(frozen=True)
class Schedule:
    """Exactly one of: fixed `times`, a `period`, or a `hazard` (the probability of a switch after each tick).

    A switch at time n occurs after n ticks of an episode. A tick is a step, or a trial in a task that has trials.
    """

    times: Sequence[int] | None = None
    period: int | None = None
    hazard: float | None = None

    def __post_init__(self) -> None:
        if [self.times, self.period, self.hazard].count(None) != 2:
            raise ValueError(f"a schedule takes exactly one of times, period and hazard; got {self}")
        if self.period is not None:
            check_counts(period=self.period)
        if self.hazard is not None and not 0 <= self.hazard <= 1:
            raise ValueError(f"hazard must be a probability from 0 to 1, got {self.hazard}")
        if self.times is not None:
            if not isinstance(self.times, Sequence) or not self.times or list(self.times) != sorted(set(self.times)):
                raise ValueError(f"times must be a strictly increasing list, got {self.times}")
            for time in self.times:
                check_counts(times=time)

    def check_within(self, length: int) -> None:
        if (last := self.times[-1] if self.times else self.period or 0) >= length:
            raise ValueError(f"a switch at {last} can never happen in an episode of length {length}")

    def is_due(self, ticks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if self.hazard is not None:
            return rng.random(len(ticks)) < self.hazard
        return np.isin(ticks, self.times) if self.times is not None else ticks % self.period == 0


class Switching(gym.Wrapper):
    """Cycle through `regimes` on `schedule`, starting from the first at each reset.

    :param action: `action(regime, action)` returns the action for the wrapped environment.
    :param observation: `observation(regime, observation)` returns the agent's observation, in the same space.
    :param reward: `reward(regime, reward)` returns the agent's reward.
    :param configure: `configure(regime, unwrapped environment)` sets parameters when a regime begins.
    """

    def __init__(
        self,
        env: gym.Env,
        regimes: Sequence[Any],
        schedule: Schedule,
        action: Callable[[Any, Any], Any] | None = None,
        observation: Callable[[Any, Any], Any] | None = None,
        reward: Callable[[Any, Any], Any] | None = None,
        configure: Callable[[Any, Any], None] | None = None,
    ) -> None:
        super().__init__(env)
        check_at_least(2, regimes=len(regimes))
        if not (action or observation or reward or configure):
            raise ValueError("Switching needs at least one of action, observation, reward and configure")
        self.regimes, self.schedule, self.configure = regimes, schedule, configure
        self.hooks = {"action": action, "observation": observation, "reward": reward}
        self.rng = np.random.default_rng()

    def _apply_hook(self, name: str, value: Any) -> Any:
        hook = self.hooks[name]
        return value if hook is None else hook(self.regimes[self.regime], value)

    def _set_regime(self, regime: int) -> None:
        self.regime = regime % len(self.regimes)
        if self.configure:
            self.configure(self.regimes[self.regime], self.unwrapped)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.rng = np.random.default_rng([seed, 1])  # independent of the wrapped environment's generator
        self.step_count = 0
        self._set_regime(0)
        observation, info = self.env.reset(seed=seed, options=options)
        return self._apply_hook("observation", observation), {**info, "regime": self.regime}

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(self._apply_hook("action", action))
        reward = self._apply_hook("reward", reward)
        self.step_count += 1
        if self.schedule.is_due(np.array([self.step_count]), self.rng)[0]:
            self._set_regime(self.regime + 1)
        observation = self._apply_hook("observation", observation)
        return observation, reward, terminated, truncated, {**info, "regime": self.regime}


class JoinEpisodes(gym.Wrapper):
    """Concatenate `episodes` episodes into one, so that the agent's memory persists across them.

    `info["score"]` is an inner episode's return on the step that ends it, and otherwise None.
    """

    def __init__(self, env: gym.Env, episodes: int) -> None:
        super().__init__(env)
        check_at_least(1, episodes=episodes)
        self.episodes = episodes

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.finished_count, self.episode_return = 0, 0.0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.episode_return += float(reward)
        if not (terminated or truncated):
            return observation, reward, False, False, {**info, "score": None}
        info, self.episode_return = {**info, "score": self.episode_return}, 0.0
        self.finished_count += 1
        if self.finished_count == self.episodes:
            return observation, reward, terminated, truncated, info
        return self.env.reset()[0], reward, False, False, info
