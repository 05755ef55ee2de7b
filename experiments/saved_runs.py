"""Loading of a trained agent from its run directory, or from a zip saved in Python."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from recallrl.agents.checkpoint import loading
from recallrl.agents.checkpoint.saving import get_zip_path, serialize_settings
from recallrl.agents.networks.options import PolicyOptions
from recallrl.common.checks import import_reference, validate_dataclass
from recallrl.common.settings import get_legacy_values
from recallrl.experiments import builders, user_code
from recallrl.experiments.builders import MAX_EVAL_ENVS
from recallrl.experiments.config import TrainConfig, get_flag_names
from recallrl.experiments.runs import HARDWARE_SETTINGS, RunDirectory, adapt_to_hardware
from recallrl.memory_cores import CORES
from recallrl.memory_cores.registry import find_core


def load_model(
    file: Any, core: str | None, env: Any = None, device: str = "auto", classes: Sequence[str] = (), **settings: Any
) -> Any:
    """Load a model of any algorithm. Imports `classes`, and `core` if it is a module:Class reference."""
    allowed_classes = [import_reference("class", name) for name in classes]
    allowed_classes += [find_core(core)] if core else []
    return loading.load_model(None, file, env, device, allowed_classes, **settings)


def load_config(directory: RunDirectory) -> TrainConfig:
    values = directory.read_metadata()["config"]
    if "env" not in values:
        raise ValueError(f"{directory.path} is a sequence run, not an agent's")
    if "policy" in values:
        raise ValueError(f"{directory.path} is the evaluation of a policy function, and has no model")
    legacy: dict[str, Any] = {"eval_envs": MAX_EVAL_ENVS}  # for options added after the run was written
    algorithm = builders.get_algorithm(validate_dataclass(TrainConfig, values))
    for settings_class in (PolicyOptions, algorithm.get_settings_class()):
        legacy |= {name: get_legacy_values(settings_class)[name] for name in get_flag_names(settings_class)}
    return validate_dataclass(TrainConfig, legacy | adapt_to_hardware(values))


def find_model(path: Path | str) -> tuple[Path, RunDirectory | None]:
    """Return the model file that `path` refers to, and its run directory, if any."""
    path = Path(path)
    if path.is_dir() or not (file := get_zip_path(path)).is_file():
        directory = RunDirectory(path)
        if path.suffix == ".zip" and not path.exists():
            raise ValueError(f"there is no file {path}")
        file = directory.model if directory.model.exists() else directory.checkpoint
        if load_config(directory).is_baseline or not file.exists():
            raise ValueError(f"{directory.path} contains no model")
        return file, directory
    directory = RunDirectory(file.parent)
    if re.fullmatch(r"model(-\d+)?|best|checkpoint", file.stem) and directory.metrics_file.exists():
        return file, directory
    return file, None


def get_core_name(model: Any) -> str:
    core = model.policy.options.core
    return next((name for name, built_in in CORES.items() if core is built_in), None) or user_code.get_reference(core)


def inherit_config(config: TrainConfig) -> TrainConfig:
    """Return `config` with the algorithm, the network and the unset settings of the `start_from` model."""
    file, directory = find_model(config.start_from)
    model = load_model(file, config.core, device="cpu")
    network = {name: getattr(model.policy.options, name) for name in [*get_flag_names(PolicyOptions), "core_kwargs"]}
    network |= {"core": get_core_name(model), "algorithm": model.algorithm_name}
    network["net_arch"] = tuple(network["net_arch"]) if isinstance(network["net_arch"], list) else None
    network["core_kwargs"] = dict(network["core_kwargs"] or {})
    if directory is not None:
        network["frame_stack"] = load_config(directory).frame_stack
    for name, value in network.items():
        if getattr(config, name) not in (value, getattr(TrainConfig(), name)):
            raise ValueError(f"{file} has {name}={value!r}, which a run that starts from it cannot change")

    not_inherited = {"n_envs", *model.rollout_settings, *HARDWARE_SETTINGS}
    names = [name for name in get_flag_names(model.get_settings_class()) if name not in not_inherited]
    saved = serialize_settings(model.settings)  # in which a constant schedule is a number
    settings = {name: saved[name] for name in names if getattr(config, name) is None}
    scalars = {name: value for name, value in settings.items() if isinstance(value, bool | int | float | str)}
    return dataclasses.replace(config, **network, **scalars)


def load_starting_model(config: TrainConfig, env: Any) -> Any:
    """Load the `start_from` model with the settings of `config`, and reset its step count."""
    settings = builders.get_algorithm_kwargs(config)
    del settings["policy_kwargs"]
    file, _ = find_model(config.start_from)
    # Only the changes are passed, since an exploration setting given to `load` restarts DQN's exploration.
    source = load_model(file, config.core, device="cpu")
    rollout_settings = {name: settings[name] for name in source.rollout_settings if name in settings}
    changes = {name: value for name, value in settings.items() if value != getattr(source, name)} | rollout_settings
    model = load_model(file, config.core, env, config.device, seed=config.seed, **changes)
    model.num_timesteps = 0
    return model
