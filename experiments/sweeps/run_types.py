"""What differs between agent, policy and sequence runs, for sweeps and their reports."""

import dataclasses
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

from recallrl.experiments import builders, sizes, training
from recallrl.experiments.baselines import user_policy
from recallrl.experiments.config import TrainConfig
from recallrl.experiments.provenance import Provenance, compute_data_provenance, compute_provenance
from recallrl.experiments.sequence_run import train_sequence
from recallrl.sequence_bench import builders as sequence_builders
from recallrl.sequence_bench.config import SequenceConfig


class RunType(NamedTuple):
    config_class: type
    task: str
    """The field that names the task."""
    options: str
    """The field that holds the task's options."""
    unit: str
    resolve_config: Callable[[Any], Any]
    compute_core_sizes: Callable[[Any], dict[str, int]]
    try_building: Callable[[Any], Any]
    train: Callable[..., Any]
    compute_provenance: Callable[[Any], Provenance]


def _try_building_agent(config: TrainConfig) -> None:
    minimal_config = dataclasses.replace(config, device="cpu", n_envs=1)
    with closing(builders.make_envs(minimal_config)) as env:
        training.build_model(minimal_config, env)


def _compute_sequence_provenance(config: SequenceConfig) -> Provenance:
    benchmark = sequence_builders.build_benchmark(config)
    return compute_provenance(config) | compute_data_provenance(benchmark.label, benchmark.fingerprint())


AGENTS = RunType(
    TrainConfig,
    "env",
    "env_kwargs",
    "environment steps",
    training.resolve_config,
    sizes.compute_core_sizes,
    _try_building_agent,
    training.train,
    compute_provenance,
)
POLICIES = AGENTS._replace(
    config_class=user_policy.PolicyConfig,
    resolve_config=user_policy.resolve_config,
    try_building=user_policy.try_step,
    train=user_policy.evaluate_policy,
)
SEQUENCES = RunType(
    SequenceConfig,
    "benchmark",
    "task_kwargs",
    "updates",
    sequence_builders.resolve_config,
    sequence_builders.compute_core_sizes,
    sequence_builders.build_trainable_model,
    train_sequence,
    _compute_sequence_provenance,
)


def get_run_type(fields: dict[str, Any]) -> RunType:
    return SEQUENCES if "benchmark" in fields else POLICIES if "policy" in fields else AGENTS


def format_task_name(fields: dict[str, Any]) -> str:
    run_type = get_run_type(fields)
    options = [f"{name}={value}" for name, value in fields[run_type.options].items()]
    return " ".join([str(fields.get(run_type.task)), *options])
