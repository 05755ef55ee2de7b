"""One training run in one directory, which can be interrupted, resumed and extended."""

import dataclasses
import importlib
import warnings
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from recallrl.envs.vector.batched import BatchedEnv
from recallrl.envs.vector.multiprocess import choose_worker_count
from recallrl.experiments import builders, saved_runs, user_code
from recallrl.experiments.baselines import recurrent_ppo
from recallrl.experiments.config import BASELINE, TrainConfig
from recallrl.experiments.recorder import Recorder, TaskSolved, evaluate_run, plan_evaluation
from recallrl.experiments.report.plots import plot_learning_curve
from recallrl.experiments.runs import HARDWARE_SETTINGS, RunDirectory, fill_unset
from recallrl.experiments.saved_runs import load_config, load_model
from recallrl.experiments.sizes import compute_policy_sizes
from recallrl.experiments.tracker import CHECKPOINT_SECONDS, OnRow, RunTracker

NEVER_STOP = 2.0  # a stop_success that is never reached
MIN_STEPS_FOR_PROBE = 10_000  # a smaller budget spends no steps or instances on timing the environment


def resolve_config(config: TrainConfig) -> TrainConfig:
    """Return `config` with every default filled in. The baseline's core is always its LSTM."""
    config = stringify_references(config)
    if config.start_from is not None:
        return builders.resolve_defaults(saved_runs.inherit_config(config))
    return builders.resolve_defaults(dataclasses.replace(config, core="lstm") if config.is_baseline else config)


def stringify_references(config: TrainConfig) -> TrainConfig:
    """Return `config` with classes, functions and paths replaced by strings."""
    start_from = None if config.start_from is None else str(config.start_from)
    return TrainConfig(**user_code.replace_with_references(vars(config)) | {"start_from": start_from})


def _resolve_resumed_config(config: TrainConfig, directory: RunDirectory) -> TrainConfig:
    """Return `config` with its unset options taken from the run in `directory`."""
    config, saved = stringify_references(config), load_config(directory)
    names = [] if config.core_kwargs else ["core_kwargs"]
    if config.is_baseline or config.start_from is not None:
        names += [name for name in ("core", "algorithm") if getattr(config, name) == getattr(TrainConfig, name)]
    return builders.resolve_defaults(fill_unset(config, saved, names))


def build_model(config: TrainConfig, env: VecEnv) -> Any:
    if config.start_from is not None:
        return saved_runs.load_starting_model(config, env)
    return recurrent_ppo.build_model(config, env) if config.is_baseline else builders.build_model(config, env)


def _choose_env_workers(config: TrainConfig) -> int:
    """Return `config.env_workers`, or if that is None, a count that follows from the measured step time."""
    if config.env_workers or config.n_envs == 1 or config.steps < MIN_STEPS_FOR_PROBE:
        return config.env_workers or 1
    with closing(builders.make_envs(config)) as env:
        if isinstance(env.unwrapped, BatchedEnv):
            return 1
    return choose_worker_count(partial(builders.make_single, config), config.n_envs)


def get_agent_name(fields: dict[str, Any]) -> str:
    """Return the agent's name in directory names, figures and reports."""
    if "policy" in fields:
        return str(fields["policy"])
    algorithm, core = fields.get("algorithm", TrainConfig.algorithm), fields.get("core", TrainConfig.core)
    if algorithm == BASELINE:
        return algorithm
    if frames := fields.get("frame_stack"):
        core = f"frame-stack-{frames}" if core == "none" else f"{core} on {frames} frames"
    return str(core) if algorithm == TrainConfig.algorithm else f"{algorithm} {core}"


def train(
    config: TrainConfig,
    out: Path | str,
    resume: bool = False,
    on_row: OnRow | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    on_start: Callable[[str], None] | None = None,
) -> dict[str, Any]:
    """Train, evaluate on the unbatched environment, and return the contents of result.json.

    With `resume`, a larger `steps` extends the run, whether it is finished or not.

    :param on_start: called with a one-line summary of the chosen settings.
    """
    directory = RunDirectory(out)
    config = _resolve_resumed_config(config, directory) if resume else resolve_config(config)
    if resume and config.steps != load_config(directory).steps:
        config = _extend_run(config, directory)
    directory.check_ready(config, resume)
    if config.tensorboard:
        importlib.import_module("tensorboard")  # fail before the directory is created
    if resume and (result := directory.read_result()) is not None:
        return result
    # The count stays out of `config`: it is not stored, and periodic evaluations are too short to start workers.
    with_workers = dataclasses.replace(config, env_workers=_choose_env_workers(config))
    with closing(builders.make_envs(with_workers, config.n_envs, config.seed)) as env:
        # A new model is built before its directory is created, so that invalid input leaves no files.
        model = None if resume else build_model(config, env)
        with directory.claim(config, resume):
            if (result := directory.read_result()) is not None:  # another process finished it meanwhile
                return result
            model = model or _restore_model(config, env, directory)
            if on_start and not config.is_baseline:
                on_start(model.describe_choices())
            with RunTracker(directory, model.num_timesteps, on_row, checkpoint_seconds, config.tensorboard) as tracker:
                recorder = Recorder(tracker, config)
                schedule = {} if config.is_baseline else {"schedule_start": 0}  # schedules span the whole run
                with suppress(TaskSolved):
                    model.learn(config.steps - model.num_timesteps, recorder, reset_num_timesteps=False, **schedule)
            return _finish_run(model, with_workers, directory, recorder)


def _extend_run(config: TrainConfig, directory: RunDirectory) -> TrainConfig:
    """Extend the run in `directory` to the budget of `config`, and return the updated configuration."""
    with directory.lock():
        saved, result = load_config(directory), directory.read_result()
        directory.check_ready(dataclasses.replace(config, steps=saved.steps, stop_success=saved.stop_success), True)
        steps_done = result["steps"] if result else max((row["step"] for row in directory.read_metrics()), default=0)
        if config.steps <= steps_done:
            raise ValueError(f"{directory.path} has trained {steps_done:,} steps already; --steps is the new total")
        if result and config.is_baseline:
            raise ValueError(f"{directory.path} contains no model to continue from")
        if result and steps_done < saved.steps and config.stop_success == saved.stop_success:
            config = dataclasses.replace(config, stop_success=NEVER_STOP)  # else it stops immediately
        directory.extend(config, steps_done)
    return config


def _finish_run(model: Any, config: TrainConfig, directory: RunDirectory, recorder: Recorder) -> dict[str, Any]:
    if not config.is_baseline:
        model.save(directory.model)
    rows = directory.read_metrics()
    title = f"{get_agent_name(vars(config))} on {config.env}"
    metric_names = ["return", "success", *(f"info/{key}" for key in config.info_keys)]
    plot_learning_curve(rows, metric_names, title, "environment steps", directory.path / "curve.png")
    for key in config.info_keys:
        if all(row.get(f"info/{key}") is None for row in rows):
            warnings.warn(f"the environment's info never had the key {key!r}", stacklevel=3)
    episodes, step_limit = plan_evaluation(config, rows)

    def evaluate_model(model: Any) -> dict[str, Any]:
        result = evaluate_run(model, config, config.seed, episodes, step_limit=step_limit)
        if recorder.reports_success and result["success"] is None:
            result["success"] = 0.0  # the environment reports only successes, and there were none
        return result | {"steps": model.num_timesteps}

    result = evaluate_model(model)
    if directory.best.exists():
        best = load_model(directory.best, config.core, device=str(model.device))
        result["best"] = dict(result) if best.num_timesteps == model.num_timesteps else evaluate_model(best)
    result |= compute_policy_sizes(model.policy) | {"seconds": recorder.tracker.last_row["seconds"]}
    directory.finish(result)
    return result


def _restore_model(config: TrainConfig, env: VecEnv, directory: RunDirectory) -> Any:
    if not directory.checkpoint.exists():
        return build_model(config, env)
    if config.is_baseline:
        return build_model(config, env).restore(directory.checkpoint)
    hardware = {name: getattr(config, name) for name in HARDWARE_SETTINGS}
    model = load_model(directory.checkpoint, config.core, env=env, force_reset=False, **hardware)
    if "checksum" not in directory.read_metadata() and (edited := _find_mismatched_settings(config, model)):
        raise ValueError(f"{directory.config_file} was edited: the checkpoint has another {', '.join(edited)}")
    return model


def _find_mismatched_settings(config: TrainConfig, model: Any) -> list[str]:
    """Return the settings that differ from the checkpoint's. This replaces the checksum that format 1 lacks."""
    names = []
    for name, value in dataclasses.asdict(config).items():
        stored = model.policy_kwargs.get(name, getattr(model, name, None))
        are_numbers = isinstance(value, int | float) and isinstance(stored, int | float)
        if are_numbers and value != stored and name not in HARDWARE_SETTINGS:
            names.append(name)
    return names
