"""Environment construction from a built-in id, any Gymnasium id, or a factory."""

import importlib.util
import inspect
import tomllib
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from importlib.resources import files
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.vec_env import VecEnv

from recallrl.common.checks import check_arguments, check_choice, check_counts, import_reference
from recallrl.common.settings import merge_settings
from recallrl.envs.adapters.gymnasium import adapt_env, add_monitor
from recallrl.envs.task import Task, TaskEnv
from recallrl.envs.tasks import control, switching
from recallrl.envs.tasks.minigrid_memory import MiniGridMemory
from recallrl.envs.tasks.recall import CueRecall, PassiveTMaze
from recallrl.envs.vector.batched import BatchedEnv
from recallrl.envs.vector.multiprocess import MultiprocessVecEnv
from recallrl.envs.vector.serialization import resolve_main_entry_point

EnvSource = str | Callable[..., gym.Env]
Wrapper = str | Callable[[gym.Env], gym.Env]

MINIGRID_MEMORY = "minigrid.envs:MemoryEnv"
PACKAGE_BY_PREFIX = {"MiniGrid": "minigrid", "BabyAI": "minigrid", "popgym": "popgym"}
BUILTIN_TASKS: dict[str, Callable[..., Task]] = {
    "recallrl/CueRecall-v0": CueRecall,
    "recallrl/PassiveTMaze-v0": PassiveTMaze,
    "recallrl/SwitchingBandit-v0": switching.SwitchingBandit,
    "recallrl/RuleFlip-v0": switching.RuleFlip,
    "recallrl/MovingGoal-v0": switching.MovingGoal,
    "recallrl/SwitchingPointMass-v0": switching.SwitchingPointMass,
}
CONTROL_TASKS: dict[str, type[control.ClassicControl]] = {
    "recallrl/CartPoleNoVelocity-v0": control.CartPole,
    "recallrl/PendulumNoVelocity-v0": control.Pendulum,
    "recallrl/MountainCarNoVelocity-v0": control.MountainCar,
}


def _make_task_env(env_id: str, render_mode: str | None = None, **options: Any) -> TaskEnv:
    """`render_mode` is ignored: these tasks do not render, but SB3 passes it to every environment."""
    check_arguments(f"{env_id} option", options, BUILTIN_TASKS[env_id])
    return TaskEnv(BUILTIN_TASKS[env_id](**options))


for _id in BUILTIN_TASKS:
    gym.register(_id, partial(_make_task_env, _id))
for _id, _task in CONTROL_TASKS.items():
    _limit = gym.spec(_task.source).max_episode_steps
    gym.register(_id, f"{control.__name__}:WithoutVelocity", max_episode_steps=_limit, kwargs={"source": _task.source})
gym.register("recallrl/MiniGridMemory-v0", MINIGRID_MEMORY, kwargs={"size": 13})


def find_spec(env_id: str) -> EnvSpec:
    """Return the spec of `id`, or of `module:id` after importing the module that registers it."""
    module, _, name = env_id.rpartition(":")
    package = module or PACKAGE_BY_PREFIX.get(name.partition("-")[0])
    if package == "popgym" and importlib.util.find_spec(package) is None:
        raise ValueError(f"{name} needs POPGym: pip install popgym")
    if package:
        importlib.import_module(package)
    if name not in gym.registry:
        importlib.import_module("minigrid")  # so that its ids can be suggested
        check_choice("environment", name, gym.registry)
    return gym.registry[name]


def find_env(env: EnvSource) -> EnvSpec | Callable[..., gym.Env]:
    """Return the spec of `id` or `module:id`, or the factory that `env` is or names as `module:factory`."""
    if callable(env):
        return env
    if not isinstance(env, str):
        raise ValueError(f"env must be an id, or a function or class that builds an environment, got {env!r}")
    module, _, name = env.rpartition(":")
    if module:
        factory = getattr(importlib.import_module(module), name, None)
        if callable(factory) and name not in gym.registry:
            return factory
    return find_spec(env)


def find_wrappers(wrappers: Sequence[Wrapper]) -> list[Callable[[gym.Env], gym.Env]]:
    if isinstance(wrappers, str) or callable(wrappers):
        raise ValueError(f"wrappers must be a list, got {wrappers!r}")
    resolved = [import_reference("wrapper", wrapper) if isinstance(wrapper, str) else wrapper for wrapper in wrappers]
    for wrapper, function in zip(wrappers, resolved, strict=True):
        if not callable(function):
            raise ValueError(f"a wrapper must be a class, a function or 'module:Class', got {wrapper!r}")
    return resolved


def _get_name(source: Any) -> str:
    return source.id if isinstance(source, EnvSpec) else getattr(source, "__name__", repr(source))


def _check_env(env: Any, factory: Any) -> gym.Env:
    if not isinstance(env, gym.Env):
        raise ValueError(f"{_get_name(factory)} must return one Gymnasium environment, but returned {env!r}")
    return env


def _build_env(source: Any, wrappers: list[Callable[[gym.Env], gym.Env]], options: dict[str, Any]) -> gym.Env:
    try:
        env = gym.make(source, **options) if isinstance(source, EnvSpec) else source(**options)
    except TypeError as error:
        if not options:
            raise
        raise ValueError(f"{_get_name(source)} does not take the options {options}: {error}") from error
    env = _check_env(env, source)
    for wrapper in wrappers:
        env = _check_env(wrapper(env), wrapper)
    return adapt_env(env)


def make_single_env(env: EnvSource, *, wrappers: Sequence[Wrapper] = (), **options: Any) -> gym.Env:
    """Return one unbatched environment inside `wrappers`, with observations flattened so that SB3 can store them."""
    return _build_env(find_env(env), find_wrappers(wrappers), options)


def _make_batched_task(spec: EnvSpec, options: dict[str, Any]) -> Task | None:
    task = MiniGridMemory if spec.entry_point == MINIGRID_MEMORY else (BUILTIN_TASKS | CONTROL_TASKS).get(spec.id)
    arguments = options if spec.id in CONTROL_TASKS else spec.kwargs | options
    if task is None or not arguments.keys() <= inspect.signature(task).parameters.keys():
        return None
    return task(**arguments)


def make_env(
    env: EnvSource,
    n_envs: int = 1,
    seed: int | None = None,
    batched: bool = True,
    *,
    wrappers: Sequence[Wrapper] = (),
    workers: int | None = None,
    **options: Any,
) -> VecEnv:
    """Return a `VecEnv` of `n_envs` monitored environments. `options` are passed to their constructor.

    :param env: an id, `module:id`, a function or class that builds the environment, or `module:factory`.
    :param batched: use the batched implementation, if one supports `options` and `wrappers` is empty.
    :param wrappers: callables or `module:Class`, innermost first. They receive the unflattened observations.
    :param workers: the number of processes that step the environments, including this one. None means 1, with a
        logged hint if stepping dominates the wall time. A batched implementation ignores it.
    """
    check_counts(n_envs=n_envs, workers=1 if workers is None else workers)
    source, wrapper_functions = find_env(env), find_wrappers(wrappers)
    venv: VecEnv
    may_batch = batched and not wrapper_functions
    if may_batch and isinstance(source, EnvSpec) and (task := _make_batched_task(source, options)):
        venv = BatchedEnv(task, n_envs, source)
    else:
        source = resolve_main_entry_point(source) if isinstance(source, EnvSpec) else source
        venv = MultiprocessVecEnv(lambda: add_monitor(_build_env(source, wrapper_functions, options)), n_envs, workers)
    venv.seed(seed)
    return venv


def get_suggestions(env_id: str) -> dict[str, Any]:
    """Return the command line's default step budget and stopping threshold for `env_id`."""
    tables = tomllib.loads(files(__package__).joinpath("suggestions.toml").read_text(encoding="utf-8"))
    name = env_id.rpartition(":")[2]
    return merge_settings(*(table for pattern, table in tables.items() if fnmatchcase(name, pattern)))
