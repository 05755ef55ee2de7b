"""The defaults of a `TrainConfig`, and factories of its environments and model."""

import dataclasses
import math
from contextlib import closing
from functools import partial
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv

from recallrl.agents.defaults.task import TaskSpec
from recallrl.agents.networks.options import PolicyOptions
from recallrl.agents.registry import ALGORITHMS, get_algorithm_class
from recallrl.common.checks import check_counts, check_range
from recallrl.common.settings import get_defaults, merge_settings
from recallrl.envs import make_env, make_single_env
from recallrl.envs.registry import get_suggestions
from recallrl.experiments.baselines.frame_stack import FrameStack
from recallrl.experiments.config import RunOptions, TrainConfig, get_flag_names
from recallrl.memory_cores.registry import find_core

MIN_STEPS_PER_ENV = 2048
EVAL_BUDGET_FRACTION, MAX_EVAL_EPISODES, MAX_EVAL_ENVS = 0.25, 500, 32
RUN_DEFAULTS = {"steps": 1_000_000, "deterministic": False}
RUN_COUNTS = ("steps", "eval_episodes", "eval_every", "eval_envs", "env_workers", "frame_stack")


def choose_env_count(default_count: int, steps: int) -> int:
    """Return fewer than `default_count` if `steps` would leave each environment too few to finish its episodes."""
    return min(default_count, 2 ** int(math.log2(max(1, steps // MIN_STEPS_PER_ENV))))


def compute_eval_episodes(steps: int, episode_length: float) -> int:
    """Return the episode count of the final evaluation after `steps` training steps."""
    return min(max(1, int(EVAL_BUDGET_FRACTION * steps / episode_length)), MAX_EVAL_EPISODES)


def get_algorithm(config: TrainConfig) -> Any:
    """Return the algorithm class that resolves the settings: the default one for the `RecurrentPPO` baseline."""
    return get_algorithm_class(config.algorithm if config.algorithm in ALGORITHMS else RunOptions.algorithm)


def get_setting_names(config: TrainConfig) -> list[str]:
    return get_flag_names(get_algorithm(config).get_settings_class())


def _get_explicit(config: TrainConfig, names: list[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(config, name)) is not None}


def get_policy_kwargs(config: TrainConfig) -> dict[str, Any]:
    options = _get_explicit(config, get_flag_names(PolicyOptions))
    if "net_arch" in options:
        options["net_arch"] = list(options["net_arch"])
    core = find_core(config.core) if ":" in config.core else config.core
    return options | {"core": core, "core_kwargs": config.core_kwargs}


def get_algorithm_kwargs(config: TrainConfig) -> dict[str, Any]:
    """Return the keyword arguments of the algorithm's constructor."""
    supported = get_setting_names(config)
    for algorithm in ALGORITHMS.values():
        for name in _get_explicit(config, get_flag_names(algorithm.settings)).keys() - supported:
            raise ValueError(f"{config.algorithm} has no setting {name}")
    return _get_explicit(config, supported) | {"policy_kwargs": get_policy_kwargs(config)}


def get_run_defaults(env: str) -> dict[str, Any]:
    """Return `RUN_DEFAULTS`, overridden by the budget and evaluation options that the task suggests."""
    return RUN_DEFAULTS | get_suggestions(env)


def resolve_defaults(config: TrainConfig) -> TrainConfig:
    """Return `config` with every default filled in, so that later changes to the defaults do not affect it."""
    check_range(0, 2**31 - 1, seed=config.seed)
    algorithm, explicit = get_algorithm(config), get_algorithm_kwargs(config)
    run_names = [*RUN_DEFAULTS, "stop_success", *RUN_COUNTS]
    run_options = merge_settings(get_run_defaults(config.env), _get_explicit(config, run_names))
    check_counts(**{name: run_options[name] for name in RUN_COUNTS if name in run_options})

    with closing(make_envs(config)) as env:
        task = TaskSpec.from_env(env)._replace(budget=run_options["steps"])
    default_count = algorithm.get_settings_class().n_envs
    if (
        env_count := choose_env_count(default_count, run_options["steps"])
    ) < default_count and "n_envs" not in explicit:
        explicit["n_envs"] = env_count
    settings = algorithm.resolve_settings(task, explicit)
    options = merge_settings(get_defaults(PolicyOptions), settings["policy_kwargs"])
    options["net_arch"] = options["net_arch"] and tuple(options["net_arch"])
    run_options.setdefault("eval_envs", min(explicit.get("n_envs", math.inf), MAX_EVAL_ENVS))
    chosen = {name: settings[name] for name in get_setting_names(config)}
    chosen |= {name: options[name] for name in [*get_flag_names(PolicyOptions), "core_kwargs"]}
    return dataclasses.replace(config, **run_options, **chosen)


def get_frame_wrappers(config: TrainConfig) -> list[Any]:
    return [partial(FrameStack, frames=config.frame_stack)] if config.frame_stack else []


def make_single(config: TrainConfig, **options: Any) -> gym.Env:
    wrappers = [*config.wrappers, *get_frame_wrappers(config)]
    return make_single_env(config.env, wrappers=wrappers, **config.env_kwargs | options)


def make_envs(config: TrainConfig, n_envs: int = 1, seed: int | None = None, batched: bool = True) -> VecEnv:
    wrappers, workers = [*config.wrappers, *get_frame_wrappers(config)], config.env_workers
    return make_env(config.env, n_envs, seed, batched, wrappers=wrappers, workers=workers, **config.env_kwargs)


def compute_eval_seed(seed: int) -> int:
    """Return the seed of an evaluation's first environment, far above any training seed."""
    return 1_000_000_000 + MAX_EVAL_ENVS * seed % 2**30


def build_model(config: TrainConfig, env: VecEnv) -> Any:
    """Build the model of a resolved configuration."""
    algorithm, explicit = get_algorithm(config), get_algorithm_kwargs(config)
    # Rollout sizes that equal the defaults are not passed, so that they follow the episodes and a change of `n_envs`.
    task = TaskSpec.from_env(env)._replace(budget=(config.follow_episodes and config.steps) or math.inf)
    for name in algorithm.rollout_settings:
        others = {key: value for key, value in explicit.items() if key != name}
        if algorithm.resolve_settings(task, others)[name] == explicit.get(name):
            explicit = others
    return algorithm("MemoryPolicy", env, seed=config.seed, device=config.device, **explicit)
