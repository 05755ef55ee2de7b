"""Evaluation over whole episodes, passing rewards and action masks to agents that use them."""

import warnings
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from recallrl.agents.actor import Actor
from recallrl.common.checks import check_counts
from recallrl.envs.adapters import conversion

MIN_STEP_LIMIT = 10_000


@dataclass
class Evaluation:
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    successes: list[bool] = field(default_factory=list)
    """Empty unless the environment reports `is_success`. If it ever does, an episode without the key is a failure."""
    unfinished: int = 0
    """The number of episodes that were truncated at the step limit."""

    def add(self, episode_return: float, length: int, succeeded: Any) -> None:
        if succeeded is not None or self.successes:
            self.successes += [False] * (len(self.returns) - len(self.successes)) + [bool(succeeded)]
        self.returns.append(float(episode_return))
        self.lengths.append(int(length))

    def summary(self) -> dict[str, Any]:
        return {
            "episodes": len(self.returns),
            "return": float(np.mean(self.returns)),
            "return_std": float(np.std(self.returns)),
            "length": float(np.mean(self.lengths)),
            "success": float(np.mean(self.successes)) if self.successes else None,
            **({"unfinished": self.unfinished} if self.unfinished else {}),
        }


def evaluate(
    model: Any, env: Any, episodes: int = 100, deterministic: bool = False, max_episode_steps: int | None = None
) -> Evaluation:
    """Run `episodes` episodes, a fixed number in each environment so that short ones are not over-represented.

    The model's `VecNormalize` statistics are applied unless `env` has its own. Without masks, all actions are allowed.

    :param max_episode_steps: the step limit. By default it is the environment's own time limit, or
        else ten times the longest training episode and at least 10,000 steps. If no episode ends within
        that default, each environment runs only one.
    """
    check_counts(episodes=episodes)
    if conversion.needs_building(env):
        with closing(conversion.to_vec_env(env)) as built_env:
            return evaluate(model, built_env, episodes, deterministic, max_episode_steps)
    venv = conversion.to_vec_env(env)
    if unwrap_vec_normalize(venv) is None and (normalisation := getattr(model, "normalisation", None)):
        venv = normalisation.wrap_env(venv, training=False)
    limit = max_episode_steps
    if limit is None:
        limit = max(MIN_STEP_LIMIT, 10 * getattr(model, "longest_episode", 0), conversion.get_time_limit(venv) or 0)
    check_counts(max_episode_steps=limit)

    result, remaining = Evaluation(), (episodes + np.arange(venv.num_envs)) // venv.num_envs
    while remaining.any():
        _run_episodes(Actor(model, deterministic), venv, remaining, limit, result)
        if max_episode_steps is None and result.unfinished == len(result.returns):
            break
    if result.unfinished and max_episode_steps is None:
        stopped = f"{result.unfinished} of {len(result.returns)} episodes were stopped after {limit:,} steps"
        warnings.warn(f"{stopped}; give the environment a time limit", stacklevel=2)
    return result


def fill_missing_masks(model: Any, masks: Any, row_count: int) -> Any:
    """Return `masks`, or if that is None and `model` was trained with masks, masks that allow every action."""
    if masks is None and getattr(getattr(model, "policy", None), "requires_masks", False):
        return np.ones((row_count, sum(model.policy.input_checker.action_choices)), bool)
    return masks


def _run_episodes(actor: Actor, env: VecEnv, remaining: np.ndarray, limit: int, result: Evaluation) -> None:
    """Run from one reset, decrementing `remaining`. A row that reaches `limit` is inactive until the next reset."""
    policy = getattr(actor.model, "policy", None)
    reads_reward = getattr(getattr(policy, "options", None), "previous_reward", False)
    has_masks, normaliser = conversion.has_attribute(env, "action_masks"), unwrap_vec_normalize(env)
    observation, rewards = env.reset(), np.zeros(env.num_envs)
    returns, lengths = np.zeros(env.num_envs), np.zeros(env.num_envs, dtype=int)
    is_active = remaining > 0
    while is_active.any():
        masks = fill_missing_masks(actor.model, conversion.get_action_masks(env) if has_masks else None, env.num_envs)
        actions = actor.act(observation, rewards if reads_reward else None, masks)
        observation, rewards, dones, infos = env.step(actions)
        dones = np.asarray(dones, bool)
        if normaliser is not None:
            rewards = normaliser.get_original_reward()
        actor.reset(dones)
        returns += rewards
        lengths += 1
        for row in np.flatnonzero(is_active & (dones | (lengths >= limit))):
            if not infos[row].get("filler"):
                result.add(returns[row], lengths[row], infos[row].get("is_success"))
                result.unfinished += not dones[row]
                remaining[row] -= 1
                is_active[row] = dones[row] and remaining[row] > 0
        returns[dones] = lengths[dones] = 0
