"""One sequence run in one directory, which can be interrupted and resumed."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from recallrl.acceleration.thread_pool import limit_spin_waiting
from recallrl.common import archive
from recallrl.common.checks import check_arguments, validate_dataclass
from recallrl.experiments.report.plots import plot_learning_curve
from recallrl.experiments.runs import RunDirectory, fill_unset
from recallrl.experiments.tracker import CHECKPOINT_SECONDS, OnRow, RunTracker
from recallrl.sequence_bench import Benchmark, SequenceModel, builders
from recallrl.sequence_bench.arrays import Arrays
from recallrl.sequence_bench.checkpoint import read_archive
from recallrl.sequence_bench.config import SequenceConfig
from recallrl.sequence_bench.training import Learner

METRIC_ROW_COUNT = 100  # excluding the rows of validations
ARRAYS_FILE = "arrays.npz"  # stores arrays that were passed from Python


def train_sequence(
    config: SequenceConfig,
    out: Path | str,
    resume: bool = False,
    on_row: OnRow | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    *,
    data: Mapping[str, Any] | Benchmark | None = None,
) -> dict[str, Any]:
    """Train, test the weights with the best validation score, and return the contents of result.json.

    :param data: replaces `config.benchmark`: arrays by name, as `Arrays` describes them, or a custom `Benchmark`.
    """
    directory = RunDirectory(out)
    config, explicit_benchmark = _wrap_data(config, data)
    if resume:
        config = dataclasses.replace(fill_unset(config, _load_config(directory)), data_dir=config.data_dir)
    config = builders.apply_presets(config)
    benchmark: Any = explicit_benchmark or _build_benchmark(config, directory)
    config = builders.resolve_config(config, benchmark)
    directory.check_ready(config, resume)
    learner, fingerprint = Learner(config, benchmark), benchmark.fingerprint()
    benchmark.loss(learner.model, config.seed, 0, config.batch_size or 1, None)  # fail before any file exists
    with directory.claim(config, resume, data=benchmark.label, data_fingerprint=fingerprint):
        if directory.read_metadata().get("data_fingerprint", fingerprint) != fingerprint:  # format 1: none
            raise ValueError(f"{benchmark.label} has changed since this run began; restore it, or start a new run")
        if (result := directory.read_result()) is not None:
            return result
        if isinstance(data, Mapping):
            with archive.open_atomic(directory.path / ARRAYS_FILE) as file:
                np.savez(file, **benchmark.arrays)
        if directory.checkpoint.exists():
            learner.restore(directory.checkpoint)
        with RunTracker(directory, learner.updates, on_row, checkpoint_seconds, tensorboard=False) as tracker:
            _learn(learner, tracker)
        return _finish_run(learner, directory, tracker.last_row["seconds"])


def load_sequence_model(
    path: Path | str, own_cores: Sequence[str] = (), *, benchmark: str | Benchmark | None = None
) -> tuple[SequenceModel, Any]:
    """Return a finished run's model and benchmark. User code is imported only if an argument names it.

    :param own_cores: the module:Class of the run's core, if it is user-defined.
    :param benchmark: the module:Class of the run's benchmark, or an instance of it, if it is user-defined.
    """
    directory = RunDirectory(path)
    config = _load_config(directory)
    if ":" in config.core and config.core not in own_cores:
        raise ValueError(f"this run imports your own code; to allow that, pass own_cores=[{config.core!r}]")
    if not isinstance(benchmark, Benchmark):
        if ":" in config.benchmark and config.benchmark != benchmark:
            raise ValueError(f"this run imports your own code; to allow that, pass benchmark={config.benchmark!r}")
        benchmark = _build_benchmark(config, directory)
    with read_archive(directory.model) as saved, archive.limit_parameter_count(saved["weights"], directory.path):
        if "benchmark" in saved:  # format 1 has none, and takes its vocabulary from the corpus
            benchmark.load_state_dict(saved["benchmark"])
        model = builders.build_model(config, benchmark)
        model.load_state_dict(saved["weights"])
    return model.eval(), benchmark


def _load_config(directory: RunDirectory) -> SequenceConfig:
    return validate_dataclass(SequenceConfig, directory.read_config())


def _wrap_data(config: SequenceConfig, data: Any) -> tuple[SequenceConfig, Benchmark | None]:
    """Return the configuration that references `data`, and `data` as a benchmark."""
    if data is None:
        return config, None
    if isinstance(data, Benchmark):
        name, benchmark = f"{type(data).__module__}:{type(data).__qualname__}", data
    elif isinstance(data, Mapping):
        if "file" in config.task_kwargs:
            raise ValueError("pass the arrays either as data or as task_kwargs['file'], not both")
        check_arguments("arrays option", config.task_kwargs, Arrays)
        name, benchmark = "arrays", Arrays.from_arrays(data, **config.task_kwargs)
    else:
        raise ValueError(f"data must be dict(inputs=..., targets=...) or a Benchmark, got {type(data).__name__}")
    if config.benchmark not in (name, SequenceConfig.benchmark):
        raise ValueError(f"data replaces benchmark={config.benchmark!r}; pass only one of them")
    return dataclasses.replace(config, benchmark=name), benchmark


def _build_benchmark(config: SequenceConfig, directory: RunDirectory) -> Benchmark:
    arrays_file = directory.path / ARRAYS_FILE
    if config.benchmark == "arrays" and "file" not in config.task_kwargs and arrays_file.exists():
        config = dataclasses.replace(config, task_kwargs=config.task_kwargs | {"file": str(arrays_file.absolute())})
    return builders.build_benchmark(config)


@limit_spin_waiting()
def _learn(learner: Learner, tracker: RunTracker) -> None:
    steps, losses = learner.config.steps, []
    validation_interval = math.ceil(steps / learner.config.evaluations)
    row_interval = math.ceil(steps / METRIC_ROW_COUNT)
    while not learner.is_finished():
        losses.append(learner.update())
        should_validate = learner.updates % validation_interval == 0 or learner.updates == steps
        if should_validate or learner.updates % row_interval == 0 or tracker.is_checkpoint_due():
            loss, losses = torch.stack(losses).mean().item(), []
            if not math.isfinite(loss):
                raise FloatingPointError("the loss or its gradient is not finite; try a lower learning_rate")
            with tracker.pause_timer():
                score = learner.validate() if should_validate else None
            tracker.record(learner.updates, {"loss": loss, learner.benchmark.metric: score})
            tracker.save_checkpoint_if_due(learner.save)


def _finish_run(learner: Learner, directory: RunDirectory, seconds: float) -> dict[str, Any]:
    config, benchmark = learner.config, learner.benchmark
    result: dict[str, Any] = learner.test() | {"steps": learner.updates, "seconds": seconds}
    result["figures"]["trained tokens/s"] = learner.updates * config.batch_size * benchmark.length / seconds
    archive.write(directory.model, learner.get_model_contents())
    title = f"{config.core} on {benchmark.label}"
    plot_learning_curve(directory.read_metrics(), [benchmark.metric], title, "updates", directory.path / "curve.png")
    directory.finish(result)
    return result
