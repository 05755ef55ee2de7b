"""The configuration of one training run, which also defines the command line of `recallrl train`."""

import dataclasses
import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from recallrl.agents.networks.options import PolicyOptions
from recallrl.agents.registry import ALGORITHMS
from recallrl.common.checks import validate_dataclass
from recallrl.common.flags import Pairs
from recallrl.common.settings import get_flag_type, merge_settings

BASELINE = "RecurrentPPO"
AlgorithmName: Any = Literal[(*ALGORITHMS, BASELINE)]
VALUELESS_FLAGS = ("bf16", "cuda_graphs", "triton")  # never chosen automatically, so they take no value: --bf16


@dataclass(frozen=True)
class RunOptions:
    """The options of a run, other than the settings of its algorithm and network."""

    env: str = "MiniGrid-MemoryS13-v0"
    """A Gymnasium id, module:id if your module registers it, or module:name of a class or function that builds it."""
    core: str = PolicyOptions.core
    """A core's name, such as hybrid, gated-anchor, workspace, lstm, gru, attention, ssm or none, or module:Class."""
    seed: int = 0
    steps: int | None = None
    """The budget of environment steps. (default: 1000000, unless the task suggests another)"""
    algorithm: AlgorithmName = "MemoryPPO"
    """RecurrentPPO is sb3-contrib's LSTM agent, as a baseline; it saves no final model."""
    env_kwargs: Pairs = field(default_factory=dict)
    """Keyword arguments of the environment."""
    wrappers: tuple[str, ...] = ()
    """Gymnasium wrappers as module:Class, innermost first."""
    start_from: str | None = None
    """Fine-tune the model in this run directory or zip. Keeps its network, and its settings unless overridden."""
    eval_every: int | None = None
    """Evaluate at this interval of steps, and save the best model as best.zip."""
    info_keys: tuple[str, ...] = ()
    """Numeric keys of the environment's info to log."""
    tensorboard: bool = False
    """Also write TensorBoard events to the run directory."""
    device: str = "auto"
    stop_success: float | None = None
    """Stop once this fraction of the last 1,000 training episodes succeeded; above 1, never."""
    eval_episodes: int | None = None
    """Episodes of the final evaluation. (default: 500, or as many as fit a quarter of the budget)"""
    deterministic: bool | None = None
    """Evaluate the most likely actions instead of sampled ones. (default: False)"""
    eval_envs: int | None = None
    """Maximum parallel environments in an evaluation. (default: 32, or n_envs if you or the budget lowered it)"""
    env_workers: int | None = None
    """Processes that step the environments. (default: chosen at the start from the step time; 1 in a sweep)"""
    frame_stack: int | None = None
    """Stack this many of the latest observations."""
    core_kwargs: Pairs = field(default_factory=dict)
    """Keyword arguments of the core."""

    @property
    def is_baseline(self) -> bool:
        return self.algorithm == BASELINE

    @classmethod
    def read(cls, path: Path | str) -> Any:
        """Read a configuration from TOML or JSON, such as the best.json of `tune`."""
        from recallrl.experiments.runs import read_options  # lazy: it imports torch

        return validate_dataclass(cls, read_options(path))


def get_flag_names(settings_class: type) -> list[str]:
    """Return the names of the fields of `settings_class` that are also fields of `TrainConfig`."""
    return [option.name for option in dataclasses.fields(settings_class) if get_flag_type(option) is not None]


def nest_options(options: dict[str, Any]) -> dict[str, Any]:
    """Expand dotted keys: {"core_kwargs.heads": 2} -> {"core_kwargs": {"heads": 2}}."""
    parts = [(*name.partition("."), value) for name, value in options.items()]
    return merge_settings(*({outer: {inner: value} if dot else value} for outer, dot, inner, value in parts))


def _iter_setting_fields() -> Iterator[tuple[str, Any, Any]]:
    """Yield a field per network option and algorithm setting. The value None selects the algorithm's default."""
    owners = {"": PolicyOptions} | {name: algorithm.settings for name, algorithm in ALGORITHMS.items()}
    by_name: dict[str, dict[str, dataclasses.Field]] = {}
    for owner, settings_class in owners.items():
        for declaration in dataclasses.fields(settings_class):
            if get_flag_type(declaration) is not None:
                by_name.setdefault(declaration.name, {})[owner] = declaration
    for name, declarations in by_name.items():
        first, *_ = declarations.values()
        flag_type = functools.reduce(operator.or_, map(get_flag_type, declarations.values())) | None
        flag = tyro.conf.arg(help=first.metadata["help"], help_behavior_hint=_format_defaults(declarations))
        if name in VALUELESS_FLAGS:
            yield name, Annotated[bool, flag], field(default=first.default)
        else:
            yield name, Annotated[flag_type, flag], field(default=None)


def _format_defaults(declarations: dict[str, dataclasses.Field]) -> str:
    values = {owner: declaration.default for owner, declaration in declarations.items()}
    is_common = "" in values or (len(values) == len(ALGORITHMS) and len(set(values.values())) == 1)
    if is_common:
        value, *_ = values.values()
        is_in_help = value is None or "default" in next(iter(declarations.values())).metadata["help"]
        return "" if is_in_help else f"(default: {value})"
    return "(" + ", ".join(owner if value is None else f"{owner}: {value}" for owner, value in values.items()) + ")"


TrainConfig: Any = dataclasses.make_dataclass("TrainConfig", _iter_setting_fields(), bases=(RunOptions,), frozen=True)
TrainConfig.__module__ = __name__
TrainConfig.__doc__ = "`RunOptions`, the network's options and the algorithm's settings. None selects the default."
