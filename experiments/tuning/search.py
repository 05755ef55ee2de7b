"""The trials of a search, sampled by Optuna and stored in study.db, so that an interrupted search resumes."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, distribution_to_json
from optuna.trial import FrozenTrial, TrialState

from recallrl.experiments import training
from recallrl.experiments.config import TrainConfig
from recallrl.experiments.provenance import Provenance, compute_digest, compute_provenance, find_changes, select_code
from recallrl.experiments.report.curves import resample_curve, select_scored_rows
from recallrl.experiments.report.tables import Rows
from recallrl.experiments.runs import MUTABLE_SETTINGS, RunDirectory
from recallrl.experiments.sweeps.jobs import Job, OnDone, dispatch_jobs, make_job_name
from recallrl.experiments.sweeps.plan import check_code
from recallrl.experiments.tuning.space import apply_options, decode_options, list_boundary_options

STUDY, STUDY_FILE, TRIALS_DIRECTORY = "recallrl", "study.db", "trials"
RANDOM_TRIALS = 6  # before the TPE sampler takes over
MAX_FAILURE_STREAK = 3  # else a full disk would fill the budget with trials that were sampled without any scores
STAGE_COUNT = 8
FIRST_PRUNED_STAGE = 3  # an agent with memory often stays at chance for a while
TRIALS_BEFORE_PRUNING = 4


@dataclass
class Search:
    config: TrainConfig
    defaults: TrainConfig
    """`config` resolved."""
    distributions: dict[str, BaseDistribution]
    metric: str
    out: Path
    retry_count: int = 0
    """The number of system failures, which the next search in `out` retries."""
    failure_streak: int = 0
    """Consecutive system failures of new trials. Retries do not count, so that they cannot block the search."""

    def compute_identity(self) -> dict[str, str]:
        """Return the digests of everything that must be equal for trials to be comparable."""
        fields = {name: value for name, value in vars(self.config).items() if name not in MUTABLE_SETTINGS}
        space = {name: distribution_to_json(domain) for name, domain in self.distributions.items()}
        identity = {"the options": compute_digest(fields), "the space": compute_digest(space)}
        # A choice may name user code.
        provenance = compute_provenance(self.defaults, list_boundary_options(self.distributions))
        return identity | {"the metric": self.metric} | provenance

    @contextmanager
    def open_study(self) -> Iterator[optuna.Study]:
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        # A connection factory, because not every path can be written as a URL.
        storage = optuna.storages.RDBStorage("sqlite://", {"creator": lambda: sqlite3.connect(self.out / STUDY_FILE)})
        try:
            study = optuna.create_study(storage=storage, study_name=STUDY, direction="maximize", load_if_exists=True)
            identity = self.compute_identity()
            if study.trials and (changed := find_changes(study.user_attrs["identity"], identity)):
                causes = ", ".join(changed[:5])
                raise ValueError(f"{causes} changed since the search in {self.out} began; choose another --out")
            study.set_user_attr("identity", identity)
            yield study
        finally:
            storage.engine.dispose()
            optuna.logging.set_verbosity(verbosity)

    def run(self, trial_count: int, workers: int | None, scheduler: str | None, on_done: OnDone | None) -> Rows:
        """Run until `trial_count` trials have ended, and return a row for each, the best first."""
        with self.open_study() as study:
            _requeue_trials(study)
            running: dict[str, optuna.Trial] = {}
            jobs, out = self._iter_jobs(study, trial_count, running), self.out / TRIALS_DIRECTORY
            with closing(dispatch_jobs(jobs, out, [self.config.device], workers, scheduler)) as completed:
                for job, output in completed:
                    status = self._record_trial(running.pop(job.name), output.is_system_failure)
                    if on_done:
                        on_done(len(_get_ended_trials(study)), trial_count, f"{job.name} {status}")
            rows = [self._build_row(trial) for trial in _get_ended_trials(study)]
        if len(rows) < trial_count:
            cause = next(row["status"] for row in reversed(rows) if row["status"].startswith("failed"))
            raise OSError(f"stopped after repeated system failures, which the same command retries; a trial {cause}")
        return sorted(rows, key=lambda row: (row[self.metric] is None, -(row[self.metric] or 0)))

    def _iter_jobs(self, study: optuna.Study, trial_count: int, running: dict[str, optuna.Trial]) -> Iterator[Job]:
        """Sample each trial lazily, when a worker is free, so that the sampler sees every trial that has ended."""
        while len(_get_ended_trials(study)) + len(running) < trial_count and self.failure_streak < MAX_FAILURE_STREAK:
            # Reseed for each trial; otherwise a resumed search would sample the first trials again.
            seed = (self.config.seed + len(study.trials)) % 2**32
            study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS, constant_liar=True)
            trial = study.ask(self.distributions)
            if "index" not in trial.user_attrs:
                trial.set_user_attr("index", 1 + max(_get_latest_attempts(study), default=-1))
            directory = self._get_directory(trial)
            if directory.read_result() is not None or directory.pruned_file.exists():
                self._record_trial(trial)  # it ended while the search was being interrupted
                continue
            options = decode_options(trial.params) | {"seed": self.config.seed + trial.user_attrs["index"]}
            config = apply_options(self.config, options)
            try:
                config = training.resolve_config(config)
            except ValueError as error:  # specific to this combination, since each value was validated separately
                self._record_trial(trial, status=f"failed: {error}")
                continue
            running[directory.path.name] = trial
            finished = study.get_trials(states=[TrialState.COMPLETE])
            arguments = (config, self.metric, finished, select_code(compute_provenance(config)))
            yield Job(directory.path.name, run_trial, arguments, resumable=True)

    def _get_directory(self, trial: Any) -> RunDirectory:
        name = make_job_name(f"trial {trial.user_attrs['index']}", trial.params)
        return RunDirectory(self.out / TRIALS_DIRECTORY / name)

    def _record_trial(self, trial: optuna.Trial, is_system_failure: bool = False, status: str | None = None) -> str:
        """Store the outcome of `trial` in its study, and return its status. The sampler ignores failed trials."""
        directory = self._get_directory(trial)
        result = directory.read_result()
        status = status or ("finished" if result else directory.describe_failure())
        if status == "unfinished":
            raise KeyboardInterrupt("a trial was stopped; the same command continues the search")
        for stage, score in compute_stage_scores(directory.read_metrics(), self.metric, self.defaults.steps).items():
            trial.report(score, stage)
        trial.set_user_attr("status", status)
        if is_system_failure and status.startswith("failed"):
            trial.set_user_attr("needs_retry", True)
            self.retry_count += 1
            self.failure_streak += "is_retry" not in trial.user_attrs
        else:
            self.failure_streak = 0
        if result:
            trial.study.tell(trial, result[self.metric] or 0.0)
        else:
            trial.study.tell(trial, state=TrialState.PRUNED if status == "pruned" else TrialState.FAIL)
        return status

    def _build_row(self, trial: FrozenTrial) -> dict[str, Any]:
        status, rows = trial.user_attrs["status"], self._get_directory(trial).read_metrics()
        return {
            "trial": trial.user_attrs["index"],
            self.metric: trial.value if status == "finished" else None,
            "status": status,
            "trained": rows[-1]["step"] if rows else 0,
            **decode_options(trial.params),
        }


def _get_latest_attempts(study: optuna.Study) -> dict[int, FrozenTrial]:
    """Return the latest Optuna trial of each index. A resumed or retried trial has several."""
    return {trial.user_attrs["index"]: trial for trial in study.trials if "index" in trial.user_attrs}


def _get_ended_trials(study: optuna.Study) -> list[FrozenTrial]:
    return [trial for trial in _get_latest_attempts(study).values() if trial.state.is_finished()]


def _requeue_trials(study: optuna.Study) -> None:
    """Enqueue a duplicate of each interrupted trial and each system failure, since Optuna cannot reopen a trial.

    The duplicate has the same index, so it takes over the original's budget slot, directory and checkpoint.
    """
    for index, trial in _get_latest_attempts(study).items():
        if trial.state == TrialState.RUNNING or "needs_retry" in trial.user_attrs:
            study.enqueue_trial(trial.params, {"index": index, "is_retry": True})
    for trial in study.get_trials(states=[TrialState.RUNNING]):
        study.tell(trial.number, state=TrialState.FAIL)


def compute_stage_scores(rows: list[dict[str, Any]], metric: str, steps: int) -> dict[int, float]:
    """Return the mean training score of each completed stage, by stage number. The last stage is excluded."""
    if not select_scored_rows(rows, metric):
        return {}
    stage_ends = steps * np.arange(1, STAGE_COUNT + 1) / STAGE_COUNT
    scores = resample_curve(rows, metric, stage_ends)
    last_step = rows[-1]["step"]
    return {stage: float(scores[stage - 1]) for stage in range(1, STAGE_COUNT) if stage_ends[stage - 1] <= last_step}


def should_prune(scores: dict[int, float], finished: list[FrozenTrial]) -> bool:
    """Return whether the best of `scores` is below the median of the `finished` trials at its latest stage.

    It needs no study, so a cluster's workers need no shared storage.
    """
    stage = max(scores, default=0)
    others = [trial.intermediate_values[stage] for trial in finished if stage in trial.intermediate_values]
    can_prune = stage >= FIRST_PRUNED_STAGE and len(finished) >= TRIALS_BEFORE_PRUNING and len(others) > 0
    return can_prune and max(scores.values()) < float(np.median(others))


def run_trial(
    config: TrainConfig, metric: str, finished: list[FrozenTrial], code: Provenance, out: Path, resume: bool = False
) -> None:
    """Train the resolved `config`. A pruned trial writes pruned.txt instead of result.json."""
    check_code(config, code)
    directory, checked_stage = RunDirectory(out), 0

    def check_pruning(row: dict[str, Any]) -> None:
        nonlocal checked_stage
        stage = STAGE_COUNT * row["step"] // config.steps
        if checked_stage < stage < STAGE_COUNT:
            checked_stage = stage
            if should_prune(compute_stage_scores(directory.read_metrics(), metric, config.steps), finished):
                raise optuna.TrialPruned(f"pruned at step {row['step']}\n")

    try:
        training.train(replace(config, env_workers=config.env_workers or 1), out, resume, check_pruning)
    except optuna.TrialPruned as pruned:
        directory.pruned_file.write_text(str(pruned), encoding="utf-8")
        directory.checkpoint.unlink(missing_ok=True)
