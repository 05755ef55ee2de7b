"""Online adaptation: train or load agents, evaluate them on streams with switches, and report."""

import dataclasses
import hashlib
import itertools
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from recallrl.envs import make_env
from recallrl.experiments.adaptation.conditions import evaluate_agent, evaluate_references
from recallrl.experiments.adaptation.report import NOTE, TITLE, fill_report
from recallrl.experiments.adaptation.streams import Protocol, Stream, build_streams, is_switching_task
from recallrl.experiments.config import TrainConfig
from recallrl.experiments.provenance import compute_provenance
from recallrl.experiments.report.plots import DEFAULT_FORMATS, check_formats
from recallrl.experiments.report.tables import Report, Rows, group_rows
from recallrl.experiments.runs import MANIFEST, RunDirectory
from recallrl.experiments.saved_runs import load_config
from recallrl.experiments.sweeps.comparison import STREAMS, check_output, read_entries, write_manifest
from recallrl.experiments.sweeps.jobs import Job, OnDone, make_job_name, run_jobs
from recallrl.experiments.sweeps.plan import Experiment, plan_runs
from recallrl.experiments.user_code import list_imports


def adapt(
    source: Experiment | Sequence[Path | str],
    out: Path | str,
    protocol: Protocol | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    on_done: OnDone | None = None,
    allowed_imports: Sequence[str] = (),
    formats: Sequence[str] = DEFAULT_FORMATS,
) -> Report:
    """Measure how agents recover from switches, and return the report.

    :param source: an experiment to train, or run directories and sweeps to load.
    :param allowed_imports: the module:name entries that the loaded runs may import.
    """
    out, protocol, report = Path(out), protocol or Protocol(), Report(TITLE, NOTE)
    check_output(out, adapts=True)
    check_formats(formats)
    if isinstance(source, Experiment):
        runs = plan_runs(source, _enable_previous_reward)
        configs = {run.task: run.config for run in runs}
        if any("policy" in vars(run.config) for run in runs):
            raise ValueError("adapt evaluates trained agents; pass a policy function as the oracle instead")
        if any(run.config.is_baseline for run in runs):
            raise ValueError("the RecurrentPPO baseline saves no model to evaluate; use the lstm core")
    else:
        runs, entries = [], read_entries(source)
        results = {entry["folder"]: RunDirectory(entry["folder"]).read_result() or {} for entry in entries}
        # A sweep of `compare` may include policy functions, which have no training steps.
        entries = [entry for entry in entries if results[entry["folder"]].get("steps") != 0]
        finished = [entry for entry in entries if results[entry["folder"]]]
        configs = {entry["task"]: _load_trusted_config(entry["folder"], allowed_imports) for entry in finished}
    streams = {task: build_streams(config, protocol) for task, config in configs.items()}

    with RunDirectory(out).lock():
        (out / STREAMS).mkdir(exist_ok=True)
        if isinstance(source, Experiment):
            report.notices += write_manifest(out, runs)
            run_jobs([run.make_job() for run in runs], out / "runs", workers, scheduler, on_done)
            entries = read_entries([out])
        elif not (out / MANIFEST).exists():
            write_manifest(out, [])
        jobs = _plan_jobs(entries, configs, streams, report)
        if reused := [job.name for _, job in jobs if RunDirectory(out / STREAMS / job.name).read_result()]:
            report.notices.append(f"Reused {len(reused)} measurement(s) of {len(jobs)}: {', '.join(reused)}.")
        run_jobs([job for _, job in jobs], out / STREAMS, workers, scheduler, on_done)
        rows: Rows = []
        for labels, job in jobs:
            run_directory = RunDirectory(out / STREAMS / job.name)
            if (result := run_directory.read_result()) is None:
                report.failures[job.name] = run_directory.describe_failure()
            else:
                rows += [labels | row for row in result["rows"]]
        fill_report(report, rows, out, formats)
        report.write(out)
    return report


def _enable_previous_reward(values: dict[str, Any]) -> dict[str, Any]:
    """Default to previous_reward=True, since a switch may be visible only in the reward.

    Built-in tasks declare this themselves, and the core `none` must not observe the reward.
    """
    if "env" not in values:
        raise ValueError("adapt evaluates agents, so each task needs an env")
    if values.get("core") == "none":
        return values
    with closing(make_env(values["env"], wrappers=(), **values["env_kwargs"])) as env:
        return values if is_switching_task(env) else {"previous_reward": True} | values


def _load_trusted_config(path: Path, allowed_imports: Sequence[str]) -> TrainConfig:
    config, flags = load_config(RunDirectory(path)), "--cores, --envs or --wrappers"
    for name in itertools.chain(*list_imports(vars(config)).values()):
        if name not in allowed_imports:
            raise ValueError(f"{path} imports your own code; to allow that, name {name} in {flags}")
    return config


def _make_job_name(label: str, config: TrainConfig, streams: list[Stream], subject: Any) -> str:
    """Return a name that changes with `subject`, `streams` or their provenance, so that no stale result is reused."""
    stream_config = dataclasses.replace(config, env=streams[0].env, wrappers=streams[0].wrappers)
    provenance = compute_provenance(stream_config, streams[0].oracle, *(stream.env_kwargs for stream in streams))
    return make_job_name(label, [subject, [dataclasses.asdict(stream) for stream in streams], provenance])


def _plan_jobs(
    entries: Rows, configs: dict[str, TrainConfig], streams: dict[str, list[Stream]], report: Report
) -> list[tuple[dict[str, Any], Job]]:
    """Return a (row labels, job) pair for each agent, and for each task's reference policies."""
    jobs = []
    for (task,), task_entries in group_rows(entries, "task").items():
        for entry in task_entries:
            run_directory = RunDirectory(entry["folder"])
            if not (result := run_directory.read_result()) or not run_directory.model.exists():
                cause = "saves no model" if result else run_directory.describe_failure()
                report.failures[run_directory.path.name] = cause
                continue
            model, config = run_directory.model.read_bytes(), load_config(run_directory)
            labels = {key: entry[key] for key in ("task", "agent", "seed")}
            subject = [hashlib.sha256(model).hexdigest(), config.seed, config.deterministic]
            name = _make_job_name(f"{task} {entry['agent']} {entry['seed']}", config, streams[task], subject)
            jobs.append((labels, Job(name, evaluate_agent, (model, config, streams[task]), device=config.device)))
        if task in streams:
            seeds = sorted({entry["seed"] for entry in task_entries})
            name = _make_job_name(f"{task} references", configs[task], streams[task], seeds)
            jobs.append(({"task": task}, Job(name, evaluate_references, (streams[task], seeds))))
    return jobs
