"""Evaluation of a user-written policy, such as a heuristic or a controller, like a trained agent."""

import dataclasses
import inspect
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv

from recallrl.agents import evaluate
from recallrl.common.checks import check_counts, import_reference
from recallrl.envs import make_env
from recallrl.experiments import builders, user_code
from recallrl.experiments.builders import MAX_EVAL_ENVS, compute_eval_episodes
from recallrl.experiments.runs import RunDirectory


@dataclass(frozen=True)
class PolicyConfig:
    """The fields of `TrainConfig` that apply to evaluation without training."""

    env: str
    policy: str
    """module:name of a function from an observation to an action, or of a class with one instance for each episode."""
    seed: int = 0
    steps: int | None = None
    """The agents' budget, which sizes the evaluation."""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: tuple[str, ...] = ()
    eval_episodes: int | None = None
    eval_envs: int | None = None


class PolicyOverride(gym.Wrapper):
    """Replaces each action with the one that `policy` returns for the unmodified observation.

    :param pass_env: also pass the environment to `policy`, so that it can read hidden state.
    """

    def __init__(self, env: gym.Env, policy: Callable[..., Any], pass_env: bool = False) -> None:
        super().__init__(env)
        self.policy = policy
        self.extra_args = (env,) if pass_env else ()

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.episode_policy: Any = self.policy() if inspect.isclass(self.policy) else self.policy
        self.observation, info = self.env.reset(**kwargs)
        return self.observation, info

    def step(self, _: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if (action := self.episode_policy(self.observation, *self.extra_args)) is None:
            raise ValueError(f"{user_code.get_reference(self.policy)} must return an action, but returned None")
        if isinstance(space := self.action_space, gym.spaces.Box):  # clipped like an agent's actions
            action = np.reshape(action, space.shape).clip(space.low, space.high).astype(space.dtype)
        self.observation, reward, terminated, truncated, info = self.env.step(action)
        return self.observation, reward, terminated, truncated, info


class PlaceholderModel:
    """A placeholder model, whose actions `PolicyOverride` discards."""

    def __init__(self, env: VecEnv) -> None:
        self.actions = np.array([env.action_space.sample()] * env.num_envs)

    def predict(self, *_: Any, **__: Any) -> tuple[np.ndarray, None]:
        return self.actions, None


def _make_envs(config: PolicyConfig, n_envs: int) -> VecEnv:
    policy = import_reference("policy", config.policy)
    wrappers: list[Any] = [*config.wrappers, partial(PolicyOverride, policy=policy)]
    seed = builders.compute_eval_seed(config.seed)
    return make_env(config.env, n_envs, seed, wrappers=wrappers, workers=1, **config.env_kwargs)


def _evaluate_episodes(config: PolicyConfig, episodes: int) -> dict[str, Any]:
    set_random_seed(config.seed)
    with closing(_make_envs(config, min(episodes, config.eval_envs or MAX_EVAL_ENVS))) as env:
        return evaluate(PlaceholderModel(env), env, episodes).summary()


def resolve_config(config: PolicyConfig) -> PolicyConfig:
    check_counts(**{name: count for name in builders.RUN_COUNTS if (count := vars(config).get(name)) is not None})
    return dataclasses.replace(config, steps=config.steps or builders.get_run_defaults(config.env)["steps"])


def try_step(config: PolicyConfig) -> None:
    with closing(_make_envs(config, 1)) as env:
        env.reset()
        env.step(PlaceholderModel(env).actions)


def evaluate_policy(config: PolicyConfig, out: Path, resume: bool = False) -> dict[str, Any]:
    """Evaluate the policy on the episodes of an agent's final evaluation, and write a run directory."""
    directory = RunDirectory(out)
    with directory.claim(config, resume):
        steps = config.steps or 1
        episodes = config.eval_episodes or compute_eval_episodes(steps, _evaluate_episodes(config, 1)["length"])
        result = _evaluate_episodes(config, episodes) | {"steps": 0, "seconds": 0.0}
        directory.finish(result)
    return result
