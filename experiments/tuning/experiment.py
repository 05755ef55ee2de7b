"""`tune`: search, compare the best trial with the defaults on held-out seeds, and write the better options."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from recallrl.common.checks import check_choice, check_counts
from recallrl.common.devices import use_cpu_threads
from recallrl.experiments import training
from recallrl.experiments.config import TrainConfig
from recallrl.experiments.report.plots import DEFAULT_FORMATS, check_formats
from recallrl.experiments.report.statistics import SIGNIFICANCE, compute_welch_p_value
from recallrl.experiments.report.tables import Report, Rows, format_score, format_seed_scores, group_rows
from recallrl.experiments.runs import RunDirectory, write_json
from recallrl.experiments.sweeps.comparison import compare
from recallrl.experiments.sweeps.jobs import OnDone
from recallrl.experiments.sweeps.plan import Experiment, check_importable
from recallrl.experiments.sweeps.run_types import AGENTS
from recallrl.experiments.tuning import space as search_space
from recallrl.experiments.tuning.search import STUDY_FILE, Search
from recallrl.experiments.tuning.space import Space, apply_options, build_default_space, build_distributions

TITLE = "Tuning"
NOTE = (
    "The best trial's score is biased upward, since it is the maximum of many single-seed runs. The check retrains it "
    "and the defaults on seeds that no trial used. A pruned trial was stopped for scoring below the median."
)
CHECK_SEED_OFFSET = 100_000  # added to the search's seed; a trial adds its index instead
MAX_DISPLAYED_TRIALS = 10


def tune(
    config: TrainConfig,
    out: Path | str,
    trials: int = 20,
    cores: Sequence[str] = (),
    space: Space | None = None,
    metric: str = "return",
    check_seeds: int = 3,
    workers: int | None = None,
    scheduler: str | None = None,
    on_done: OnDone | None = None,
    formats: Sequence[str] = DEFAULT_FORMATS,
) -> Report:
    """Write best.json under `out`, for `TrainConfig.read` and `recallrl train --file`. Call again to resume.

    :param config: the task, each trial's `steps`, and any fixed options.
    :param cores: the cores to choose from.
    :param space: replaces the default space: for each option a list of choices, or a range such as "1e-4..1e-2".
    :param metric: "return" or "success".
    """
    out, config = Path(out), training.stringify_references(config)
    check_counts(trials=trials, check_seeds=check_seeds)
    check_choice("metric", metric, ("return", "success"))
    check_formats(formats)
    check_importable(vars(config))
    if RunDirectory(out).is_used() and not (out / STUDY_FILE).exists():
        raise ValueError(f"{out} contains other files; choose another --out")
    defaults = training.resolve_config(config)
    space = build_default_space(config, defaults) if space is None else space
    space = space | ({"core": list(cores)} if cores else {})
    search = Search(config, defaults, build_distributions(space), metric, out)
    with use_cpu_threads(1):  # an invalid choice or range bound raises before the first trial
        for options in search_space.list_boundary_options(search.distributions):
            AGENTS.try_building(training.resolve_config(apply_options(config, options)))

    with RunDirectory(out).lock():
        rows = search.run(trials, workers, scheduler, on_done)
        if rows[0][metric] is None:
            raise ValueError(f"no trial finished; the first {rows[0]['status']}")
        tuned = apply_options(config, {name: rows[0][name] for name in space})
        candidates = {"defaults": _get_explicit_options(config), "tuned": _get_explicit_options(tuned)}
        seeds = [config.seed + CHECK_SEED_OFFSET + index for index in range(check_seeds)]
        task = {name: value for name, value in candidates["defaults"].items() if name in ("env", "env_kwargs")}
        agents: list[Any] = [options | {"name": name} for name, options in candidates.items()]
        experiment = Experiment([task], agents, seeds, match="none")
        check = compare(experiment, out / "check", workers, scheduler, on_done, formats)

        report = Report(TITLE, NOTE, {"trials": rows}, figure_paths=check.figure_paths, failures=check.failures)
        report.formatted_tables["The best trials"] = [_format_trial(row, metric) for row in rows[:MAX_DISPLAYED_TRIALS]]
        if failed := [row for row in rows if row["status"].startswith("failed")]:
            report.notices.append(f"{len(failed)} trial(s) failed; trial {failed[0]['trial']} {failed[0]['status']}")
        if search.retry_count:
            report.notices.append(f"Run the same command again to retry {search.retry_count} system failure(s).")
        if not check.failures:
            winner = _add_check(report, check.tables["runs"], metric)
            write_json(out / "best.json", candidates[winner] | {"steps": defaults.steps})
            report.notices.append(f"Train with: recallrl train --file {out / 'best.json'}")
        report.write(out)
    return report


def _get_explicit_options(config: TrainConfig) -> dict[str, Any]:
    """Return `env`, `core` and the options that differ from the `TrainConfig` defaults, excluding the seed."""
    defaults = TrainConfig(seed=config.seed)
    explicit = {name: value for name, value in dataclasses.asdict(config).items() if value != getattr(defaults, name)}
    return {"env": config.env, "core": config.core} | explicit


def _format_trial(row: dict[str, Any], metric: str) -> dict[str, str]:
    status, trained = row["status"].partition(":")[0], f"{row['trained']:,}"
    cells = {name: str(value) for name, value in row.items()}
    return cells | {metric: format_score(row[metric]), "status": status, "trained": trained}


def _add_check(report: Report, runs: Rows, metric: str) -> str:
    """Add the check to `report`, and return the candidate with the higher mean; in a tie, "defaults"."""
    scores = {agent: [run[metric] or 0.0 for run in group] for (agent,), group in group_rows(runs, "agent").items()}
    tuned, defaults = scores["tuned"], scores["defaults"]
    report.tables["check"] = runs
    report.formatted_tables["The check, on fresh seeds"] = [
        {"agent": agent, "mean": format_score(float(np.mean(values))), f"median {metric}": format_seed_scores(values)}
        for agent, values in scores.items()
    ]
    if np.mean(tuned) <= np.mean(defaults):
        report.notices.append("The best trial did not beat the defaults on fresh seeds, so best.json contains those.")
        return "defaults"
    caveat = "" if compute_welch_p_value(tuned, defaults) < SIGNIFICANCE else ", but not significantly"
    report.notices.append(f"The best trial beat the defaults on fresh seeds{caveat}. best.json contains its options.")
    return "tuned"
