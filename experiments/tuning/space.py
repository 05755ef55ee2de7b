"""The search space. Each option has a list of choices, or a range as the string "LOW..HIGH"."""

import json
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from recallrl.common.checks import check_choice, validate_dataclass
from recallrl.common.settings import merge_settings
from recallrl.experiments import builders
from recallrl.experiments.config import TrainConfig, nest_options

Space = dict[str, Any]
DEFAULT_CORES = ("hybrid", "gated-anchor", "gru", "workspace")
DEFAULT_RANGES = {
    "gamma": [0.9, 0.97, 0.99, 0.997],
    "gae_lambda": [0.5, 0.8, 0.9, 0.95],
    "trace_lambda": [0.3, 0.7, 0.9],
    "ent_coef": "0.0003..0.05",
    "n_epochs": [1, 2, 4, 8],
}
FIXED_OPTIONS = ("env", "env_kwargs", "seed", "steps")  # trials that differ in these cannot be compared
MIN_LOG_RATIO = 10  # the high / low ratio from which a range is logarithmic


def build_default_space(config: TrainConfig, defaults: TrainConfig) -> Space:
    """Return the space of the algorithm's options that `config` leaves unset. `defaults` is `config` resolved."""
    supported = builders.get_setting_names(config)
    names = [name for name in supported if name in DEFAULT_RANGES and getattr(defaults, name) != "auto"]
    space: Space = {name: DEFAULT_RANGES[name] for name in names}
    space["learning_rate"] = f"{defaults.learning_rate / 8:.3g}..{defaults.learning_rate * 4:.3g}"
    if config.start_from is None:
        space["hidden_size"] = [defaults.hidden_size // 2, defaults.hidden_size, 2 * defaults.hidden_size]
    space = {name: values for name, values in space.items() if getattr(config, name) is None}
    has_choice_of_core = config.core == TrainConfig.core and not config.core_kwargs
    if has_choice_of_core and config.start_from is None and not config.is_baseline:
        space["core"] = list(DEFAULT_CORES)
    return space


def build_distributions(space: Space) -> dict[str, BaseDistribution]:
    if not space:
        raise ValueError("there is nothing left to search; pass --space or --cores")
    for name in space:
        check_choice("option to search", name.partition(".")[0], list(TrainConfig.__dataclass_fields__))
        if name.partition(".")[0] in FIXED_OPTIONS:
            raise ValueError(f"{name} is the same in every trial, so it cannot be searched")
    return {name: _parse_distribution(name, values) for name, values in space.items()}


def _parse_distribution(name: str, values: Any) -> BaseDistribution:
    if isinstance(values, list | tuple) and values:
        return CategoricalDistribution([json.dumps(value) for value in values])  # Optuna stores no lists
    try:
        low, high = map(json.loads, values.split(".."))
        is_logarithmic = low > 0 and high >= MIN_LOG_RATIO * low
        is_integer = isinstance(low, int) and isinstance(high, int) and _is_integer_option(name)
        return (IntDistribution if is_integer else FloatDistribution)(low, high, log=is_logarithmic)
    except (AttributeError, TypeError, ValueError):
        raise ValueError(f"{name} needs a list such as [32,64] or a range such as 0.1..0.5, got {values!r}") from None


def _is_integer_option(name: str) -> bool:
    try:
        validate_dataclass(TrainConfig, nest_options({name: 0.5}))
    except ValueError:
        return True
    return "." in name  # a core argument takes the type of its bounds


def decode_options(parameters: dict[str, Any]) -> dict[str, Any]:
    """Convert Optuna's parameters to options. Floats keep four digits, more than a search can resolve."""
    options = {name: json.loads(value) if isinstance(value, str) else value for name, value in parameters.items()}
    return options | {name: float(f"{value:.4g}") for name, value in parameters.items() if isinstance(value, float)}


def list_boundary_options(distributions: dict[str, Any]) -> list[dict[str, Any]]:
    """Return {name: value} for every choice, and for both bounds of every range."""
    return [
        decode_options({name: value})
        for name, domain in distributions.items()
        for value in (domain.choices if isinstance(domain, CategoricalDistribution) else [domain.low, domain.high])
    ]


def apply_options(config: TrainConfig, options: dict[str, Any]) -> TrainConfig:
    """Return `config` with a trial's `options` applied."""
    return validate_dataclass(TrainConfig, merge_settings(vars(config), nest_options(options)))
