"""`compare` and `rebuild`, and sweep.json: a sweep's run directories with their task, agent and seed."""

import csv
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from recallrl.experiments.provenance import Provenance, compute_data_provenance, compute_digest, find_changes
from recallrl.experiments.report.comparison import write_comparison
from recallrl.experiments.report.plots import DEFAULT_FORMATS, check_formats
from recallrl.experiments.report.tables import Report, Rows, format_csv_cell, group_rows
from recallrl.experiments.runs import MANIFEST, MUTABLE_SETTINGS, RunDirectory, read_json, write_json
from recallrl.experiments.sweeps.jobs import OnDone, run_jobs
from recallrl.experiments.sweeps.plan import Experiment, PlannedRun, plan_runs
from recallrl.experiments.sweeps.run_types import format_task_name
from recallrl.experiments.training import get_agent_name

STREAMS = "streams"  # the subdirectory that identifies a sweep of `adapt`


def check_output(out: Path, adapts: bool = False) -> None:
    """Raise unless `out` is unused, or is the directory of a sweep of the same command."""
    if not (out / MANIFEST).exists() and RunDirectory(out).is_used():
        raise ValueError(f"{out} contains other files; choose another --out")
    if (out / "summary.csv").exists() and (out / STREAMS).exists() != adapts:
        raise ValueError(f"{out} contains the report of `{'compare' if adapts else 'adapt'}`; choose another --out")


def compare(
    experiment: Experiment,
    out: Path | str,
    workers: int | None = None,
    scheduler: str | None = None,
    on_done: OnDone | None = None,
    formats: Sequence[str] = DEFAULT_FORMATS,
) -> Report:
    """Train the unfinished and stale runs under `out`, then write the report there, with figures in `formats`."""
    check_formats(formats)
    out, runs = Path(out), plan_runs(experiment)
    check_output(out)
    with RunDirectory(out).lock():
        notices = write_manifest(out, runs)
        run_jobs([run.make_job() for run in runs], out / "runs", workers, scheduler, on_done)
        return write_comparison(read_entries([out]), out, notices, formats)


def rebuild(sources: Sequence[Path | str], out: Path | str, formats: Sequence[str] = DEFAULT_FORMATS) -> Report:
    """Report on existing sweeps or run directories, without training. Never overwrites a report on other runs."""
    check_formats(formats)
    out, entries = Path(out), read_entries(sources)
    has_report = any((out / name).exists() for name in ("runs.csv", "summary.csv", "report.html"))
    if (out / MANIFEST).exists():
        check_output(out)
        if [Path(source).resolve() for source in sources] != [out.resolve()]:
            raise ValueError(f"{out} contains another sweep's report; choose another --out")
    elif has_report and not _contains_reported_runs(entries, out):
        raise ValueError(f"{out} contains a report on other runs; choose another --out")
    return write_comparison(entries, out, [], formats)


def _contains_reported_runs(entries: Rows, out: Path) -> bool:
    """Return whether `entries` has every run of the report in `out`, ignoring suffixes of task and agent names."""
    if not (out / "runs.csv").exists():
        return False
    with (out / "runs.csv").open(encoding="utf-8", errors="replace", newline="") as file:
        reported = set(map(_get_run_key, csv.DictReader(file)))
    rows = [{name: format_csv_cell(value) for name, value in entry.items()} for entry in entries]
    return reported <= set(map(_get_run_key, rows))


def _get_run_key(row: dict[str, object]) -> tuple[str, ...]:
    return tuple(str(row.get(name)).partition(" (")[0] for name in ("task", "agent", "seed"))


def write_manifest(out: Path, runs: Sequence[PlannedRun]) -> list[str]:
    """Write the manifest of `runs` under `out`, and return notices on the reused and the stale runs."""
    entries: Rows = []
    for run in runs:
        directory = f"runs/{run.make_job().name}"
        entry = {"folder": directory, "task": run.task, "agent": run.agent, "seed": run.config.seed}
        entry |= {name: getattr(run, name) for name in ("threshold", "measure", "size_target", "suite")}
        is_reused = RunDirectory(out / directory).read_result() is not None
        entries.append(entry | {"sources": compute_digest(run.provenance), "reused": is_reused})
    notices = []
    if reused := [entry for entry in entries if entry["reused"]]:
        notices.append(f"Reused {len(reused)} finished run(s) of {len(entries)}: {_format_runs(reused)}.")
    previous = read_json(out / MANIFEST) if (out / MANIFEST).exists() else []
    directories = {entry["folder"] for entry in entries}
    dropped = [entry for entry in previous if entry["folder"] not in directories and (out / entry["folder"]).exists()]
    if dropped:
        notices += _describe_stale_runs(out, dropped, runs)
        backup = next(path for number in itertools.count(1) if not (path := out / f"sweep-{number}.json").exists())
        write_json(backup, previous)
        notices.append(f"The earlier runs are kept; `recallrl compare --rebuild {backup}` reports on them.")
    write_json(out / MANIFEST, entries)
    return notices


def _format_runs(entries: Rows) -> str:
    seeds = {key: [str(run["seed"]) for run in group] for key, group in group_rows(entries, "agent", "task").items()}
    return "; ".join(f"{agent} on {task}, seed {', '.join(seeds[agent, task])}" for agent, task in seeds)


def _get_stored_provenance(description: dict[str, Any]) -> Provenance | None:
    if "provenance" not in description:
        return None
    label, fingerprint = description.get("data"), description.get("data_fingerprint")
    return description["provenance"] | ({} if label is None else compute_data_provenance(label, fingerprint))


def _describe_stale_runs(out: Path, dropped: Rows, runs: Sequence[PlannedRun]) -> list[str]:
    replacements = {(run.task, run.agent, run.config.seed): run for run in runs}
    stale = []
    for entry in dropped:
        directory = RunDirectory(out / entry["folder"])
        run = replacements.get((entry["task"], entry["agent"], entry["seed"]))
        if run is None or not directory.config_file.exists():
            continue
        if (before := _get_stored_provenance(directory.read_metadata())) is None:
            cause = "an earlier release of recallrl made them"
        else:
            cause = f"{', '.join(find_changes(before, run.provenance)[:5]) or 'the settings'} changed"
        stale.append(entry | {"cause": cause})
    by_cause = group_rows(stale, "cause")
    return [f"Not reused, because {cause}: {_format_runs(group)}." for (cause,), group in by_cause.items()]


def _read_source_entries(source: Path) -> Rows:
    """Return the entries of a sweep directory or manifest file, or the single entry of a run directory."""
    manifest = source if source.is_file() else source / MANIFEST
    if manifest.exists():
        entries = read_json(manifest)
        if not isinstance(entries, list):
            raise ValueError(f"{manifest} is not a sweep's list of runs")
        return [entry | {"folder": manifest.parent / entry["folder"]} for entry in entries]
    config = RunDirectory(source).read_metadata()["config"]
    task, agent = format_task_name(config), get_agent_name(config)
    return [{"folder": source, "task": task, "agent": agent, "seed": config["seed"]}]


def read_entries(sources: Sequence[Path | str]) -> Rows:
    """Return the runs in `sources`. Runs have the same task and agent name only if they differ in seed alone."""
    entries = [entry for source in sources for entry in _read_source_entries(Path(source))]
    for group in group_rows(entries, "task", "agent").values():
        _disambiguate_agents(group)
    for (task, agent, seed), runs in group_rows(entries, "task", "agent", "seed").items():
        if len(runs) > 1:
            raise ValueError(f"{runs[0]['folder']} and {runs[1]['folder']} are both {agent} on {task} with seed {seed}")
    return entries


def _read_identity(entry: dict[str, Any]) -> dict[str, Any]:
    description = RunDirectory(entry["folder"]).read_metadata()
    settings = {name: value for name, value in description["config"].items() if name != "seed"}
    sources = entry.get("sources") or compute_digest(_get_stored_provenance(description) or description.get("versions"))
    return settings | {"sources": sources[:6]}


def _disambiguate_agents(group: Rows) -> None:
    """Append to each agent's name the settings in which its run differs from the others in `group`."""
    started = [entry for entry in group if RunDirectory(entry["folder"]).config_file.exists()]
    identities = [_read_identity(entry) for entry in started]
    # Ignore settings that older runs lack: those runs already differ in their sources.
    common_names = [name for name in (identities or [{}])[0] if all(name in identity for identity in identities)]
    varied = [name for name in common_names if any(identity[name] != identities[0][name] for identity in identities)]
    varied = [name for name in varied if name not in MUTABLE_SETTINGS or name == "bf16"]
    for entry, identity in zip(started, identities, strict=True):
        if varied:
            entry["agent"] += f" ({', '.join(f'{name}={identity[name]}' for name in varied)})"
