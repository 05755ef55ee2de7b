"""An experiment, from Python or a TOML file, expanded into the runs of tasks x cores x seeds."""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recallrl.common.checks import check_choice, validate_dataclass
from recallrl.common.devices import use_cpu_threads
from recallrl.experiments.baselines.user_policy import PolicyConfig
from recallrl.experiments.config import BASELINE, TrainConfig, nest_options
from recallrl.experiments.provenance import Provenance, compute_provenance, find_changes, select_code
from recallrl.experiments.runs import read_toml
from recallrl.experiments.sizes import match_core_size
from recallrl.experiments.suites.suite import BUILT_IN_SUITES, find_suite_file, read_suite
from recallrl.experiments.sweeps.jobs import Job, WorkerError, make_job_name
from recallrl.experiments.sweeps.run_types import POLICIES, RunType, format_task_name, get_run_type
from recallrl.experiments.training import get_agent_name
from recallrl.experiments.user_code import list_imports, replace_with_references

Entry = str | dict[str, Any] | Callable[..., Any]
AddDefaults = Callable[[dict[str, Any]], dict[str, Any]]
DEFAULT_CORES = ("hybrid", "gated-anchor", "anchor", "workspace", "lstm", "attention", "ssm", "none")
DEFAULT_FRAME_COUNT = 4
MEASURES = {"parameters": "core_parameters", "state": "state_bytes", "none": None}


@dataclass(frozen=True)
class Experiment:
    """The tasks, cores and seeds to compare.

    A task is an id and a core is a name, or either is a table of `TrainConfig` fields with an optional `name`,
    `seeds` and `match`. A task's table may also have `cores`, a `threshold` for its score, and `vary`: lists of
    environment arguments, of which every combination is a task. A task with a `benchmark` instead of an `env`
    takes the fields of `SequenceConfig`. An `env` may also be a suite: "popgym", or a TOML file.
    """

    tasks: list[Entry] = field(default_factory=lambda: [TrainConfig.env])
    cores: list[Entry] = field(default_factory=lambda: list(DEFAULT_CORES))
    seeds: list[int] = field(default_factory=lambda: [0, 1, 2])
    match: str = "parameters"
    """Match every core's size to the first's: by "parameters", by "state", or "none"."""
    settings: dict[str, Any] = field(default_factory=dict)
    """`TrainConfig` fields for every run; a task's and then a core's own take precedence. A list of values is swept."""
    policies: list[Entry] = field(default_factory=list)
    """Functions from an observation to an action, which are evaluated beside the agents."""

    @classmethod
    def read(cls, path: Path | str) -> "Experiment":
        values = read_toml(path)
        if not values:
            raise ValueError(f"{path} is empty; an experiment lists tasks, cores or seeds")
        for name in values:
            check_choice(f"key in {path}", name, [option.name for option in dataclasses.fields(cls)])
        return cls(**values)


@dataclass(frozen=True)
class PlannedRun:
    task: str
    agent: str
    config: Any
    provenance: Provenance
    threshold: float | None = None
    measure: str | None = None
    size_target: int | None = None
    suite: str | None = None

    def make_job(self) -> Job:
        """Return the run's job. Its name digests the configuration and provenance, so a stale run is never reused."""
        fields = dataclasses.asdict(self.config)
        label = f"{fields[get_run_type(fields).task]} {get_agent_name(fields)} {self.config.seed}"
        name, arguments = make_job_name(label, [fields, self.provenance]), (self.config, select_code(self.provenance))
        return Job(name, _execute_planned_run, arguments, resumable=True, device=fields.get("device", "cpu"))


_loaded_code: Provenance = {}


def check_code(config: Any, planned: Provenance) -> None:
    """Raise if this worker's code was edited after the sweep was planned, or imported before an edit."""
    current = select_code(compute_provenance(config))
    outdated = [name for name, value in current.items() if _loaded_code.setdefault(name, value) != value]
    if changed := find_changes(planned, current) or outdated:
        raise WorkerError(
            f"the worker's {', '.join(changed)} changed since this sweep was planned; "
            "run the sweep again, on a cluster with new workers"
        )


def check_importable(values: dict[str, Any]) -> None:
    for name in itertools.chain([values.get("policy", "")], *list_imports(values).values()):
        if name.startswith("__main__:"):
            raise ValueError(f"a worker cannot import {name}; move it from your script or notebook to a module")


def _execute_planned_run(config: Any, planned: Provenance, directory: Path, resume: bool = False) -> None:
    check_code(config, planned)
    if isinstance(config, TrainConfig):  # the other CPUs execute other runs
        config = dataclasses.replace(config, env_workers=config.env_workers or 1)
    get_run_type(dataclasses.asdict(config)).train(config, directory, resume=resume)


def _normalise_entries(entries: Any, key: str, label: str) -> list[dict[str, Any]]:
    is_list = isinstance(entries, list | tuple) and len(entries) > 0
    if not is_list or not all(isinstance(entry, str | dict) or callable(entry) for entry in entries):
        raise ValueError(f"{label} must be a list of at least one name or table, got {entries!r}")
    return [replace_with_references(entry if isinstance(entry, dict) else {key: entry}) for entry in entries]


def _expand_frame_stack(core: dict[str, Any]) -> dict[str, Any]:
    """Expand "frame-stack[-N]": no core, N frames, and the previous action that the other agents observe."""
    if not (parsed := re.fullmatch(r"frame-stack(?:-(\d+))?", str(core.get("core")))):
        return core
    return {"frame_stack": int(parsed[1] or DEFAULT_FRAME_COUNT), "previous_action": True} | core | {"core": "none"}


def _iter_combinations(values: dict[str, Any], config_class: type) -> Iterator[dict[str, Any]]:
    """Yield each combination of swept values. A list is swept unless it is itself a valid value of its option."""

    def is_swept(name: str, value: Any) -> bool:
        if not isinstance(value, list) or not value:
            return False
        try:
            return "." in name or not validate_dataclass(config_class, {name: value})
        except ValueError:
            return True

    lists = {name: value for name, value in values.items() if is_swept(name, value)}
    return (dict(zip(lists, selected, strict=True)) for selected in itertools.product(*lists.values()))


def _expand_suite(task: dict[str, Any], experiment: Experiment) -> list[dict[str, Any]]:
    """Return the tasks of the suite that `task` names, or `task` alone."""
    if (path := find_suite_file(task.get("env"))) is None:
        return [task]
    if "name" in task:
        raise ValueError(f"the tasks of the suite {task['env']} keep their own names")
    suite = read_suite(path)
    suggested = {name: value for name, value in suite.settings.items() if name not in experiment.settings}
    label = task["env"] if task["env"] in BUILT_IN_SUITES else str(path)
    return [suggested | task | {"env": env, "suite": label} for env in suite.tasks]


def _expand_vary(task: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a named task for each combination of the values in `vary`."""
    if "env" not in task and "benchmark" not in task:
        raise ValueError(f"each task needs an env or a benchmark, got {task}")
    vary = {name: values if isinstance(values, list) else [values] for name, values in task.pop("vary", {}).items()}
    run_type, tasks = get_run_type(task), []
    for values in itertools.product(*vary.values()):
        varied = dict(zip(vary, values, strict=True))
        variant = task | {run_type.options: task.get(run_type.options, {}) | varied}
        named = variant | {run_type.task: task["name"], run_type.options: varied} if "name" in task else variant
        tasks.append(variant | {"name": format_task_name(named)})
    return tasks


class _SizeMatcher:
    """Matches each core of a task to the size of the first, at the same swept settings if the first has those."""

    def __init__(self, run_type: RunType) -> None:
        self.run_type = run_type
        self.first_index: int | None = None
        self.targets: dict[str, dict[str, int]] = {}

    def __call__(self, config: Any, index: int, swept: dict[str, Any], measure: str | None) -> tuple[Any, int | None]:
        """Return the resized `config` and its target size."""
        self.first_index = index if self.first_index is None else self.first_index
        key = repr(swept)
        if key not in self.targets and index != self.first_index and "hidden_size" not in swept:
            key = next(iter(self.targets))
        targets = self.targets.get(key, {})
        if measure and targets.get(measure):
            config = match_core_size(config, self.run_type.compute_core_sizes, measure, targets[measure])
        sizes = self.run_type.compute_core_sizes(config)
        self.targets[key] = {name: targets.get(name) or size for name, size in sizes.items()}
        return config, self.targets[key][measure] if measure else None


def _iter_variants(values: dict[str, Any], add_defaults: AddDefaults) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield each resolved configuration of an entry, with its swept settings."""
    run_type = get_run_type(values)
    check_importable(values)
    if run_type is POLICIES:
        fields = {name: value for name, value in values.items() if name in PolicyConfig.__dataclass_fields__}
        fields |= {"steps": max(fields["steps"])} if isinstance(fields.get("steps"), list) else {}
        yield run_type.resolve_config(validate_dataclass(run_type.config_class, fields)), {}
        return
    for swept in _iter_combinations(values, run_type.config_class):
        selected = nest_options(values | swept)
        validate_dataclass(run_type.config_class, selected)
        yield run_type.resolve_config(validate_dataclass(run_type.config_class, add_defaults(selected))), swept


def _plan_task(task: dict[str, Any], experiment: Experiment, add_defaults: AddDefaults) -> Iterator[PlannedRun]:
    options, size_matcher = get_run_type(task).options, _SizeMatcher(get_run_type(task))
    name, threshold, suite = task.pop("name"), task.pop("threshold", None), task.pop("suite", None)
    task[options] = experiment.settings.get(options, {}) | task[options]
    cores = _normalise_entries(task.pop("cores", experiment.cores), "core", "cores")
    policies = _normalise_entries(experiment.policies, "policy", "policies") if experiment.policies else []
    for index, core in enumerate([*map(_expand_frame_stack, cores), *policies]):
        explicit_name = core.pop("name", None)
        values = replace_with_references(experiment.settings) | task | core
        seeds, match = values.pop("seeds", experiment.seeds), values.pop("match", experiment.match)
        if not isinstance(seeds, list | tuple | range) or not seeds:
            raise ValueError(f"seeds must be a list of at least one number, got {seeds!r}")
        check_choice("match", match, MEASURES)
        run_type = get_run_type(values)
        for config, swept in _iter_variants(values, add_defaults):
            has_core = run_type is not POLICIES and vars(config).get("algorithm") != BASELINE
            measure = MEASURES[match] if has_core else None
            with use_cpu_threads(1):
                config, target = size_matcher(config, index, swept, measure) if has_core else (config, None)
                run_type.try_building(config)
            fields, provenance = dataclasses.asdict(config), run_type.compute_provenance(config)
            agent = get_agent_name(fields) if explicit_name is None else str(explicit_name)
            if labels := [f"{key}={value}" for key, value in swept.items() if key != "algorithm" or explicit_name]:
                agent += f" ({', '.join(labels)})"
            for seed in seeds:
                seeded: Any = validate_dataclass(run_type.config_class, fields | {"seed": seed})
                yield PlannedRun(name, agent, seeded, provenance, threshold, measure, target, suite)


def plan_runs(experiment: Experiment, add_defaults: AddDefaults = dict) -> list[PlannedRun]:
    """Return every run, validated, so that an error in the last entry is raised before the first one trains.

    :param add_defaults: returns the settings of a run with the caller's defaults added.
    """
    entries = _normalise_entries(experiment.tasks, "env", "tasks")
    tasks = [task for entry in entries for member in _expand_suite(entry, experiment) for task in _expand_vary(member)]
    try:
        runs = [run for task in tasks for run in _plan_task(task, experiment, add_defaults)]
    except SystemExit as error:
        raise ValueError(f"an environment or a core called sys.exit({error.code!r}) as it was built") from error
    for (name, agent, seed), count in Counter((run.task, run.agent, run.config.seed) for run in runs).items():
        if count > 1:
            raise ValueError(f"{agent} on {name} with seed {seed} appears twice; give each entry its own name")
    return runs
