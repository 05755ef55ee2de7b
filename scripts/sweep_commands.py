"""The commands that execute many runs in parallel: `compare`, `adapt` and `tune`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from recallrl import experiments
from recallrl.common.checks import validate_dataclass
from recallrl.common.flags import Pairs
from recallrl.experiments.config import TrainConfig, nest_options
from recallrl.scripts import display


def _show_report(report: Any, out: Path) -> None:
    """Print `report`. Raise ValueError if a run failed."""
    for heading, rows in report.formatted_tables.items():
        display.show_table(heading, rows)
    for line in [*report.notices, *report.verdicts, f"The report is {out / 'report.html'}"]:
        display.show_line(line)
    if report.failures:
        name, cause = next(iter(report.failures.items()))
        raise ValueError(f"{len(report.failures)} run(s) have no result; the first is {name}: {cause}")


@dataclass(frozen=True)
class ParallelCommand:
    workers: int | None = None
    """The number of local processes; by default one per CPU, or one per GPU if the runs use GPUs."""
    scheduler: str | None = None
    """The address of a Dask scheduler, to run on its cluster instead."""
    formats: tuple[Literal["pdf", "svg"], ...] = ("pdf",)
    """Figure formats to write in addition to PNG."""

    def run_and_show_report(self, make_report: Callable[..., Any], source: Any, out: Path, **options: Any) -> None:
        """Call `make_report` with these options and a progress bar, then print the report."""
        options |= {"workers": self.workers, "scheduler": self.scheduler, "formats": self.formats}
        with display.show_progress(1) as update:
            options["on_done"] = lambda done, total, name: update(done, f"{done}/{total} {name}", total)
            report = make_report(source, out, **options)
        _show_report(report, out)


@dataclass(frozen=True)
class SweepCommand:
    file: Path | None = None
    """An experiment in TOML. The flags take precedence over it."""
    envs: tuple[str, ...] = ()
    """Environments as in `recallrl train`, or suites: popgym, or the path of a TOML file."""
    cores: tuple[str, ...] = ()
    """By default the main cores; frame-stack is a baseline. All are sized like the first, and tested against it."""
    seeds: tuple[int, ...] = ()
    """By default 0 1 2."""
    steps: int | None = None
    """The step budget of each run; by default that of `recallrl train`."""
    vary: Pairs = field(default_factory=dict)
    """Environment arguments, one value or a list each: delay=[10,100]."""
    settings: Pairs = field(default_factory=dict)
    """Options of `recallrl train` for every run: novelty_bonus=0. A list is swept: gamma=[0.9,0.99]."""
    wrappers: tuple[str, ...] = ()
    """Gymnasium wrappers for every task, as module:Class, innermost first."""
    match: str | None = None
    """The size to match between cores: parameters (the default), state or none."""

    def build_experiment(self, default_tasks: list[str] | None = None, extra_tasks: tuple[Any, ...] = ()) -> Any:
        experiment = experiments.Experiment.read(self.file) if self.file else experiments.Experiment()
        tasks = [*self.envs, *extra_tasks] or (None if self.file else default_tasks) or experiment.tasks
        overrides = self.settings | ({} if self.steps is None else {"steps": self.steps})
        overrides |= {"wrappers": list(self.wrappers)} if self.wrappers else {}
        overridden = [*overrides, *(name for name in ("seeds", "cores") if getattr(self, name))]

        def apply_overrides(entries: list[Any], key: str, **extra: Any) -> list[Any]:
            tables = [{key: entry} if isinstance(entry, str) else entry for entry in entries]
            return [{name: table[name] for name in table if name not in overridden} | extra for table in tables]

        return replace(
            experiment,
            tasks=apply_overrides(tasks, "env", **({"vary": self.vary} if self.vary else {})),
            cores=list(self.cores) or apply_overrides(experiment.cores, "core"),
            seeds=list(self.seeds) or experiment.seeds,
            match=self.match or experiment.match,
            settings=experiment.settings | overrides,
        )


@dataclass(frozen=True)
class Compare(ParallelCommand, SweepCommand):
    """Train cores x tasks x seeds and report. Run it again to continue: finished runs are reused unless stale."""

    policies: tuple[str, ...] = ()
    """Hand-written policies to evaluate with the agents: module:name of a function from observation to action."""
    benchmarks: tuple[str, ...] = ()
    """Sequence benchmarks as tasks; --settings then takes the options of `recallrl sequence`."""
    out: Path = Path("runs/compare")
    rebuild: tuple[Path, ...] = ()
    """Report on these sweeps or run directories instead of training."""

    def run(self) -> None:
        if self.rebuild:
            _show_report(experiments.rebuild(self.rebuild, self.out, self.formats), self.out)
        else:
            experiment = self.build_experiment(extra_tasks=tuple({"benchmark": name} for name in self.benchmarks))
            experiment = replace(experiment, policies=list(self.policies) or experiment.policies)
            self.run_and_show_report(experiments.compare, experiment, self.out)


@dataclass(frozen=True)
class Adapt(ParallelCommand, SweepCommand):
    """Train or load agents, evaluate them on streams with unannounced switches, and report their recovery."""

    out: Path = Path("runs/adapt")
    runs: tuple[Path, ...] = ()
    """Load these run directories or sweeps instead of training. Repeat your modules in --cores, --envs, --wrappers."""
    stream_env: str | None = None
    """Evaluate on this environment instead of the training environment. The spaces must match."""
    stream_wrappers: tuple[str, ...] | None = None
    """The wrappers of the streams; by default those used in training."""
    oracle: str | None = None
    """For regret: module:name of a function from an observation and its environment to the best action."""
    stream: Pairs = field(default_factory=dict)
    """Environment arguments of a single stream, replacing the task's default streams: period=50."""
    stream_steps: int | None = None
    """The length of every stream except the long one; by default 4 training episodes."""
    long: int = 100
    """The length of the long stream, in training episodes; 0 disables it."""
    window: int | None = None
    """The number of scores that are averaged to measure the level and the recovery."""

    def run(self) -> None:
        source = list(self.runs) or self.build_experiment(["recallrl/SwitchingBandit-v0"])
        streams = {"given": self.stream} if self.stream else None
        protocol = experiments.Protocol(
            streams, self.stream_steps, self.long, self.window, self.stream_env, self.stream_wrappers, self.oracle
        )
        imports = (*self.cores, *self.envs, *self.wrappers)
        self.run_and_show_report(experiments.adapt, source, self.out, protocol=protocol, allowed_imports=imports)


@dataclass(frozen=True)
class SearchOptions:
    env: str
    """The environment, as in `recallrl train`."""
    steps: int | None = None
    """The step budget of each trial; by default that of `recallrl train`."""
    trials: int = 20
    """The total number of trials. Increase it to continue a search."""
    out: Path = Path("runs/tune")
    cores: tuple[str, ...] = ()
    """The candidate cores; by default hybrid, gated-anchor, gru and workspace."""
    space: Pairs = field(default_factory=dict)
    """A search space to replace the default one, as choices or ranges: n_epochs=[2,4] learning_rate=1e-4..1e-2."""
    settings: Pairs = field(default_factory=dict)
    """Options of `recallrl train` that are fixed: gamma=0.9."""
    env_kwargs: Pairs = field(default_factory=dict)
    """Arguments of the environment."""
    wrappers: tuple[str, ...] = ()
    """Gymnasium wrappers as module:Class, innermost first."""
    algorithm: str | None = None
    """As in `recallrl train`."""
    metric: Literal["return", "success"] = "return"
    """The metric of the final evaluation to maximise."""
    check_seeds: int = 3
    """The number of new seeds on which the best trial is compared with the defaults."""
    seed: int = 0


@dataclass(frozen=True)
class Tune(ParallelCommand, SearchOptions):
    """Search cores and settings with Optuna, and compare the best with the defaults. Run it again to continue."""

    def run(self) -> None:
        flags = {name: getattr(self, name) for name in ("env", "seed", "steps", "env_kwargs", "wrappers", "algorithm")}
        explicit = {name: value for name, value in flags.items() if value or (name == "steps" and value is not None)}
        config = validate_dataclass(TrainConfig, nest_options(self.settings) | explicit)
        options = {name: getattr(self, name) for name in ("trials", "cores", "metric", "check_seeds")}
        self.run_and_show_report(experiments.tune, config, self.out, space=self.space or None, **options)
