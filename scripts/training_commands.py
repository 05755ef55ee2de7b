"""The commands that write one new or resumed run directory: `train` and `sequence`."""

import itertools
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import tyro

from recallrl.common.checks import validate_dataclass
from recallrl.common.settings import merge_settings
from recallrl.experiments.config import TrainConfig
from recallrl.experiments.user_code import check_imports_allowed
from recallrl.scripts import display
from recallrl.sequence_bench.config import SequenceConfig


@dataclass(frozen=True)
class Checkpointing:
    """A separate base class, so that --help lists this option last."""

    checkpoint_seconds: float = 30.0
    """The interval between checkpoints, in seconds."""


@dataclass(frozen=True)
class TrainingCommand:
    out: Path | None = None
    """The run directory; by default a new one under runs/. An existing one is never overwritten."""
    resume: bool = False
    """Continue the run in --out from its last checkpoint. With more --steps, `train` extends it."""
    flags: tyro.conf.Suppress[tuple[str, ...]] = ()
    """The names of the options on the command line; a value alone does not show whether it was explicit."""

    def build_config(self, config_class: Any, file_options: dict[str, Any] | None = None) -> Any:
        """Return a `config_class` of the flags, merged over `file_options`, and on resuming over the saved values."""
        from recallrl.experiments.runs import RunDirectory, adapt_to_hardware

        flags = {name: getattr(self, name) for name in config_class.__dataclass_fields__ if name in self.flags}
        explicit = merge_settings(file_options or {}, flags)
        if not self.resume:
            return validate_dataclass(config_class, explicit)
        if self.out is None:
            raise ValueError("--resume requires the run directory as --out")
        saved = adapt_to_hardware(RunDirectory(self.out).read_metadata()["config"])
        check_imports_allowed(saved, explicit)
        return validate_dataclass(config_class, merge_settings(saved, explicit))

    def get_output_directory(self, *labels: object) -> Path:
        name = re.sub(r"[^\w.-]+", "-", "-".join(map(str, labels)))
        paths = (Path("runs", name + (f"-{number}" if number > 1 else "")) for number in itertools.count(1))
        return self.out or next(path for path in paths if not path.exists())


@dataclass(frozen=True)
class OptionsFile:
    file: Path | None = None
    """These options in TOML or JSON, such as the best.json of `recallrl tune`. The flags take precedence."""


@dataclass(frozen=True)
class Train(Checkpointing, TrainConfig, OptionsFile, TrainingCommand):
    """Train an agent, then evaluate it. Sizes and settings that you omit are chosen for the task and the budget."""

    def run(self) -> None:
        from recallrl.experiments.training import get_agent_name, resolve_config, train

        config = self.build_config(TrainConfig, self.read_file_options())
        if not self.resume:
            config = resolve_config(config)
        output_directory = self.get_output_directory(config.env, get_agent_name(vars(config)), config.seed)
        latest_values: dict[str, Any] = {}
        with display.show_progress(config.steps or 1) as update:

            def show_row(row: dict[str, Any]) -> None:
                # A rollout in which no episode ended keeps the previous scores on display.
                latest_values.update({name: value for name, value in row.items() if value is not None})
                update(row["step"], _format_status(latest_values))

            result = train(config, output_directory, self.resume, show_row, self.checkpoint_seconds, display.show_line)
        display.show_line(f"{result['steps']:,} steps in {result['seconds']:.1f} s, saved in {output_directory}")
        display.show_evaluation(result, config.env)
        if best := result.get("best"):
            display.show_line(f"best.zip is the model of step {best['steps']:,}")
            display.show_evaluation(best, config.env)

    def read_file_options(self) -> dict[str, Any]:
        """Return the options of --file, over the environment of the --start-from run unless another is specified."""
        from recallrl.experiments.runs import read_options
        from recallrl.experiments.saved_runs import find_model, load_config

        options = read_options(self.file) if self.file else {}
        start_from, explicit_names = self.start_from or options.get("start_from"), [*options, *self.flags]
        if start_from is None or self.resume:
            return options
        _, run_directory = find_model(start_from)
        if run_directory is None:
            if "env" not in explicit_names:
                raise ValueError(f"{start_from} does not record its environment; add --env")
            return options
        saved = vars(load_config(run_directory))
        is_other_task = "env" in explicit_names and options.get("env", self.env) != saved["env"]
        task = {} if is_other_task else {name: saved[name] for name in ("env", "env_kwargs", "wrappers")}
        check_imports_allowed(task | {"core": saved["core"]}, explicit_names)
        return task | options


def _format_status(row: dict[str, Any]) -> str:
    text = f"{row['step']:,} steps  {row['step'] / row['seconds']:,.0f}/s"
    if "return" in row:
        text += f"  return {row['return']:.3f}"
    if "success" in row:
        text += f"  success {row['success']:.0%}"
    return text


@dataclass(frozen=True)
class Sequence(Checkpointing, SequenceConfig, TrainingCommand):
    """Train one core on a benchmark or your own data, and test it. For many, use `recallrl compare --benchmarks`."""

    def run(self) -> None:
        from recallrl.experiments.runs import RunDirectory
        from recallrl.experiments.sequence_run import train_sequence

        config = self.build_config(SequenceConfig)
        output_directory = self.get_output_directory(config.benchmark, config.core, config.seed)
        # The resolved configuration is written before the first row.
        get_total_steps = cache(lambda: RunDirectory(output_directory).read_config()["steps"])
        with display.show_progress(1) as update:

            def show_row(row: dict[str, Any]) -> None:
                text = f"{row['step']:,} updates  {row['seconds']:.0f} s  loss {row['loss']:.3f}"
                update(row["step"], text, get_total_steps())

            result = train_sequence(config, output_directory, self.resume, show_row, self.checkpoint_seconds)
        metrics = {f"test {result['metric']}": result[result["metric"]], **result["figures"]}
        metrics |= {name.replace("_", " "): result[name] for name in ("validation", "parameters", "state_bytes")}
        rows = [{"metric": name, "value": format(x, ",.0f" if x >= 1000 else ".4g")} for name, x in metrics.items()]
        display.show_table(f"{config.core} on {result['data']}, saved in {output_directory}", rows)
