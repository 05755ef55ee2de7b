"""An agent of any algorithm, from an archive."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from stable_baselines3.common.utils import get_system_info

from recallrl.agents.checkpoint import migration
from recallrl.agents.checkpoint.saving import COUNTERS, SCHEDULE_POINTS, get_optimizers, get_zip_path
from recallrl.agents.networks.options import PolicyOptions, translate_policy_kwargs
from recallrl.agents.optimizer import get_optimizer_class, rebuild_optimizer
from recallrl.agents.registry import get_algorithm_class
from recallrl.agents.sb3.normalisation import Normalisation
from recallrl.agents.sb3.policy import MemoryPolicy
from recallrl.agents.train_state import TrainState
from recallrl.common import archive
from recallrl.common.checks import check_choice
from recallrl.common.devices import resolve_device
from recallrl.common.optimizer_state import load_optimizer_state
from recallrl.common.settings import get_legacy_values
from recallrl.memory_cores import CORES
from recallrl.memory_cores.legacy_names import rename_legacy_keys
from recallrl.optimizers.muon import Muon

LOSS_TERM_PREFIX = "extra_losses."
LOAD_ARGUMENTS = ("env", "device", "custom_objects", "print_system_info", "force_reset", "classes", "policy_kwargs")


@dataclass(frozen=True)
class TabulatedSchedule:
    """A schedule as a checkpoint stores it: its values at `SCHEDULE_POINTS`."""

    values: np.ndarray

    def __call__(self, progress_remaining: float) -> float:
        return float(np.interp(progress_remaining, SCHEDULE_POINTS, self.values))


class Checkpoint:
    """The validated `contents` of a file, in the current format.

    :param overrides: the network's options and the spaces are taken out of it, and the settings are checked.
    """

    def __init__(self, contents: dict[str, Any], path: Any, algorithm: Any, overrides: dict[str, Any]) -> None:
        self.contents, self.path = contents, path
        if contents["algorithm"] != algorithm.algorithm_name:
            raise archive.CheckpointError(f"{path} holds a {contents['algorithm']}, not a {algorithm.algorithm_name}")
        self.policy_name, self.policy_class = contents["policy_name"], contents["policy_class"]
        if isinstance(self.policy_class, archive.Unsaved):
            raise archive.CheckpointError(self.policy_class.format_remedy("classes=..."))
        self.policy_kwargs = self._complete(contents["policy_kwargs"], PolicyOptions)
        self.policy_kwargs |= translate_policy_kwargs(overrides.pop("policy_kwargs", None) or {})
        for name, value in self.policy_kwargs.items():
            if unsaved := archive.find_unsaved(value):
                raise archive.CheckpointError(unsaved.format_remedy(f"policy_kwargs=dict({name}=...)"))
        self.observation_space = overrides.pop("observation_space", contents["observation_space"])
        self.action_space = overrides.pop("action_space", contents["action_space"])
        self.settings: dict[str, Any] = {
            name: TabulatedSchedule(value) if isinstance(value, np.ndarray) else value
            for name, value in self._complete(contents["settings"], algorithm.get_settings_class()).items()
        }
        for name in overrides:
            check_choice("argument to load", name, [*self.settings, *LOAD_ARGUMENTS])
        self.explicit_settings = set(contents["explicit_settings"]) & self.settings.keys()
        self.excluded, self.uses_masks = set(contents["excluded"]), contents["uses_masks"]
        # The file must not replace a method or a property.
        self.attributes = {key: value for key, value in contents["attributes"].items() if not hasattr(algorithm, key)}
        self.attributes |= {name: value for name, value in contents["counters"].items() if name in COUNTERS}
        normalisation = contents["normalisation"]
        self.normalisation = None if normalisation is None else Normalisation(normalisation, self.observation_space)

    def _complete(self, saved: dict[str, Any], declared: type) -> dict[str, Any]:
        """Give each setting that is newer than the file the value that keeps the file's behaviour."""
        legacy_values = get_legacy_values(declared)
        if unknown := sorted(saved.keys() - legacy_values.keys()):
            raise archive.CheckpointError(f"{self.path} has the unknown setting {unknown[0]!r}; upgrade recallrl")
        return legacy_values | saved


def read_contents(path: Any, classes: Sequence[Any]) -> dict[str, Any]:
    contents = archive.read(get_zip_path(path), classes)
    with archive.wrap_format_errors(path, "a whole model"):
        return migration.migrate_checkpoint(contents)


def load_model(algorithm: Any, path: Any, env: Any, device: Any, classes: Sequence[Any], /, **overrides: Any) -> Any:
    """`Agent.load`, whose flags are among `overrides`. If `algorithm` is None, build the one that the file names."""
    contents = read_contents(path, [MemoryPolicy, Muon, *CORES.values(), *classes])
    force_reset = overrides.pop("force_reset", True)
    if overrides.pop("print_system_info", False):
        print("== CURRENT SYSTEM INFO ==", get_system_info(print_info=False)[1], sep="\n")
        print("== SAVED MODEL SYSTEM INFO ==", contents.get("system", "- not recorded"), sep="\n")
    if device != "auto":
        device = resolve_device(device)
    with archive.wrap_format_errors(path, "a whole model"):
        algorithm = algorithm or get_algorithm_class(contents["algorithm"])
        checkpoint = Checkpoint(contents, path, algorithm, overrides)
        model = algorithm.from_checkpoint(checkpoint, device, overrides)
    if env is not None:
        model.resume(checkpoint, env, force_reset)
    return model


def load_train_state(state: TrainState, checkpoint: Checkpoint, seed: int | None) -> None:
    """Restore what every checkpoint holds, apart from weights and optimiser states."""
    contents, policy = checkpoint.contents, state.policy
    state.load_statistics(contents["statistics"])
    policy.requires_masks = contents["requires_masks"]
    if seed is not None:  # with the step count, or further training would repeat its first random numbers
        state.rng = np.random.default_rng([seed, state.step_count])
    if unsaved := archive.find_unsaved(contents["optimizer"]):
        warnings.warn(f"the default optimiser is used: {unsaved.format_remedy('classes=...')}", stacklevel=5)
    elif contents["optimizer"] is not None:
        policy.optimizer = rebuild_optimizer(policy, contents["optimizer"])


def load_compatible_parameters(model: Any, path: Any, exact_match: bool) -> None:
    contents = read_contents(path, classes=[Muon])
    options = get_legacy_values(PolicyOptions) | contents["policy_kwargs"]
    for name in ("encoder_version", "rescale_actions"):  # the same weights would mean something else under these
        if options[name] != getattr(model.policy.options, name):
            raise ValueError(f"{path} needs policy_kwargs=dict({name}={options[name]}); or use load, which sets that")
    load_parameters(model, contents | {"weights": migration.complete_weights(contents, model.policy)}, exact_match)


def _get_saved_optimizer_class(model: Any, contents: dict[str, Any]) -> Any:
    if contents["optimizer"]:
        return contents["optimizer"]["class"]
    saved_class = get_optimizer_class(contents["policy_kwargs"])
    is_changed = isinstance(saved_class, type) and saved_class is not get_optimizer_class(vars(model.policy.options))
    return saved_class if is_changed else model.initial_optimizer["class"]


def load_parameters(model: Any, contents: dict[str, Any], exact_match: bool) -> None:
    """Load the weights, and the optimiser states unless they belong to another class of optimiser."""
    policy, own_weights = model.policy, model.policy.state_dict()
    # The weights of a user's loss terms matter only if the same terms were given again.
    weights = {name: value for name, value in own_weights.items() if name.startswith(LOSS_TERM_PREFIX)}
    for name, value in contents["weights"].items():
        if name in own_weights or not name.startswith(LOSS_TERM_PREFIX):
            weights[name] = value
    policy.load_state_dict(weights, strict=exact_match)
    for name, optimizer in get_optimizers(model).items():
        if name == "policy.optimizer" and _get_saved_optimizer_class(model, contents) is not type(optimizer):
            continue
        states = contents.get("optimizer_states") or migration.name_optimizer_states(contents, policy)
        load_optimizer_state(policy, optimizer, rename_legacy_keys(policy, states[name]))
