"""An agent of any algorithm, to an archive."""

import os
import warnings
from collections.abc import Iterable, Set
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.utils import ConstantSchedule, get_system_info

from recallrl.agents.optimizer import describe_optimizer
from recallrl.common import archive
from recallrl.common.optimizer_state import get_optimizer_state
from recallrl.envs.vector.batched import BatchedEnv
from recallrl.memory_cores.footprint import count_bytes

Names = Iterable[str] | None

SCHEDULE_POINTS = np.linspace(0, 1, 1001)
COUNTERS = ("num_timesteps", "_n_updates", "_total_timesteps", "_current_progress_remaining", "longest_episode")
MACHINE_SETTINGS = ("verbose", "tensorboard_log", "threads")  # saved only on request
NETWORK_KEYS = ("policy_kwargs", "observation_space", "action_space")


def get_zip_path(path: Any) -> Any:
    """As in SB3, add '.zip' to a name without a suffix. An open file is returned as it is."""
    if not isinstance(path, str | os.PathLike):
        return path
    path = Path(path)
    return path if path.suffix or path.is_file() else path.with_suffix(".zip")


def get_optimizers(model: Any) -> dict[str, torch.optim.Optimizer]:
    attributes = {name: recursive_getattr(model, name) for name in model._get_torch_save_params()[0]}
    return {name: value for name, value in attributes.items() if isinstance(value, torch.optim.Optimizer)}


def check_storable(model: Any) -> None:
    """Refuse now a model that `save_model` would refuse after its training."""
    weight_bytes = count_bytes(model.policy.state_dict().values())
    archive.check_size("tensors.safetensors", 3 * weight_bytes, "the weights with their optimiser's state")
    try:
        serialize_settings(model.settings)
    except (ArithmeticError, ValueError) as error:
        raise ValueError(f"a schedule must return a number for every input from 0 to 1; it raised {error!r}") from error


def save_model(model: Any, path: Any, resumable: bool, exclude: Names, include: Names) -> None:
    included = _to_set(include)
    excluded, state, normalisation = _to_set(exclude) - included, model.train_state, model.normalisation
    settings = serialize_settings(model.settings, included)
    is_own_policy = model.policy_class not in model.policy_aliases.values()
    has_episodes = resumable and isinstance(model.env, BatchedEnv) and state.last_observation is not None
    optimizer = describe_optimizer(model.policy, model.policy.optimizer)
    contents = {
        "algorithm": model.algorithm_name,
        "policy_name": model.policy_name,
        "policy_class": model.policy_class if is_own_policy else model.policy_name,
        "policy_kwargs": vars(model.policy.options),
        "observation_space": model.observation_space,
        "action_space": model.action_space,
        "settings": {name: value for name, value in settings.items() if name not in excluded},
        "excluded": sorted(settings.keys() & excluded),
        "explicit_settings": sorted(model.explicit_settings - excluded),
        "counters": {name: getattr(model, name) for name in COUNTERS if name not in excluded},
        "attributes": _get_user_attributes(model, included),
        "system": get_system_info(print_info=False)[1],
        "weights": model.policy.state_dict(),
        "optimizer": None if optimizer == model.initial_optimizer or "policy.optimizer" in excluded else optimizer,
        "optimizer_states": {
            name: {} if name in excluded else get_optimizer_state(model.policy, optimizer)
            for name, optimizer in get_optimizers(model).items()
        },
        "statistics": state.get_statistics(),
        "normalisation": None if normalisation is None else normalisation.saved,
        "uses_masks": model.uses_masks,
        "requires_masks": model.policy.requires_masks,
        "episodes": state.get_episodes() | {"env": model.env.state_dict()} if has_episodes else None,
        "replay": state.get_replay() if resumable else None,
    }
    archive.write(get_zip_path(path), contents)


def _to_set(names: Names) -> set[str]:
    return {names} if isinstance(names, str) else set(names or ())


def serialize_settings(settings: Any, included: Set[str] = frozenset()) -> dict[str, Any]:
    values = {name: value for name, value in vars(settings).items() if name in included or name not in MACHINE_SETTINGS}
    return {name: _tabulate_schedule(name, value) for name, value in values.items()}


def _tabulate_schedule(name: str, value: Any) -> Any:
    """Return a function as its values at `SCHEDULE_POINTS`, a constant schedule as a number, and all else unchanged."""
    schedule = getattr(value, "value_schedule", value)
    if isinstance(schedule, ConstantSchedule) and name != "learning_rate":  # as a number, it would be annealed
        return schedule.val
    return np.array([float(schedule(point)) for point in SCHEDULE_POINTS.tolist()]) if callable(schedule) else schedule


def _get_user_attributes(model: Any, names: Set[str]) -> dict[str, Any]:
    """Return the user's own attributes among `names`. One that cannot be stored must not cost the user the model."""
    attributes = {}
    for name in sorted(names - {*vars(model.settings), *COUNTERS, *NETWORK_KEYS, *get_optimizers(model), "policy"}):
        if name in vars(model) and archive.is_data(vars(model)[name]):
            attributes[name] = vars(model)[name]
        else:
            warnings.warn(f"{name!r} is not saved: the model has no plain data of that name", stacklevel=4)
    return attributes
