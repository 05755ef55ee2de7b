"""The tables, figures and memory verdicts that compare agents over tasks and seeds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from recallrl.experiments.report import statistics
from recallrl.experiments.report.curves import find_threshold_row, is_at_threshold, resample_curve, select_scored_rows
from recallrl.experiments.report.plots import FORMATS, Panels, draw_panels
from recallrl.experiments.report.statistics import compute_censored_median, compute_welch_p_value, summarize_seeds
from recallrl.experiments.report.suites import add_suites
from recallrl.experiments.report.tables import Report, Rows, format_number, format_score, format_seed_scores, group_rows
from recallrl.experiments.runs import RunDirectory
from recallrl.experiments.sizes import TOLERANCE
from recallrl.experiments.sweeps.run_types import get_run_type
from recallrl.sequence_bench.contract import LOWER_IS_BETTER

SUCCESS_THRESHOLD = 0.95
NOTE = (
    f"Scores are the final evaluation, on the stock environment or the test split. {statistics.NOTE} "
    "Steps and seconds to the threshold are medians over all seeds, during training; a dash means that half or more "
    "never reached it. A star marks a core that could not be sized within 5% of the first."
)
NON_CSV_KEYS = ("folder", "sources", "rows", "config", "measure", "suite", "figures", "curves")
MIN_RELATIVE_GAIN = 0.05  # as a fraction of the best agent's improvement during training


def write_comparison(entries: Rows, output_directory: Path, notices: list[str], formats: Sequence[str]) -> Report:
    """Write and return the report on `entries`, which hold each run's directory, task, agent and seed."""
    report = Report("Agents compared", NOTE, notices=notices)
    runs = [_read_run(entry) for entry in entries]
    report.failures = {run["folder"].name: run["status"] for run in runs if run["status"] != "finished"}
    finished = [run for run in runs if run["status"] == "finished"]
    # The dataset's label shows whether the run used only a subset.
    labels = {run["task"]: f"{run['task']} ({run['data']})" for run in finished if "data" in run}
    for run in runs:
        run["task"] = labels.get(run["task"], run["task"])
    for task_runs in group_rows(finished, "task").values():
        _add_threshold_metrics(task_runs)
        report.verdicts += [] if task_runs[0].get("suite") else format_verdicts(task_runs)

    report.tables["runs"] = [{name: value for name, value in run.items() if name not in NON_CSV_KEYS} for run in runs]
    add_summaries(report, runs)
    add_suites(report, runs)
    output_directory.mkdir(parents=True, exist_ok=True)
    panels_by_name = {
        "curves": _build_curve_panels(finished),
        "delays": _build_argument_panels(finished),
        "diagnostics": _build_diagnostic_panels(finished),
    }
    for name, panels in panels_by_name.items():
        path = output_directory / f"{name}.png"
        if panels:
            draw_panels(panels, path, formats, log_x=name != "curves")
            report.figure_paths.append(path)
        else:
            for suffix in ("png", *FORMATS):
                path.with_suffix(f".{suffix}").unlink(missing_ok=True)  # left by an earlier report
    report.write(output_directory)
    return report


def _read_run(entry: dict[str, Any]) -> dict[str, Any]:
    run_directory = RunDirectory(entry["folder"])
    if (result := run_directory.read_result()) is None:
        return entry | {"status": run_directory.describe_failure()}
    config = run_directory.read_metadata()["config"]
    run = entry | {"status": "finished"} | result | result.get("figures", {})
    return run | {"rows": run_directory.read_metrics(), "config": config, "hidden_size": config.get("hidden_size")}


def _add_threshold_metrics(runs: Rows) -> None:
    """Add the time to threshold to the runs of one task. Their metric is success if any run reported it."""
    has_success = any(run.get("success") is not None for run in runs)
    for run in runs:
        metric = run.setdefault("metric", "success" if has_success else "return")
        if metric == "success":
            run["success"] = run["success"] or 0.0
        if run.get("threshold") is None:
            run["threshold"] = SUCCESS_THRESHOLD if metric == "success" else None
        row = find_threshold_row(run["rows"], metric, run["threshold"], _is_lower_better(run))
        run["steps_to_threshold"] = row and row["step"]
        run["seconds_to_threshold"] = row and row["seconds"]
        run["steps_per_second"] = run["steps"] / run["seconds"] if run["steps"] else None


def add_summaries(report: Report, runs: Rows) -> None:
    report.tables["summary"] = []
    planned = group_rows(runs, "task", "agent")
    finished = [run for run in runs if run["status"] == "finished"]
    for (task,), task_runs in group_rows(finished, "task").items():
        agents = list(group_rows(task_runs, "agent").values())
        report.formatted_tables[task] = []
        for agent_runs in agents:
            reference = None if agent_runs is agents[0] else _get_scores_by_seed(agents[0])
            summary = _summarize_agent(agent_runs, reference, len(planned[task, agent_runs[0]["agent"]]))
            report.tables["summary"].append(summary)
            report.formatted_tables[task].append(_format_summary(summary, agent_runs))
        if task_runs[0].get("figures"):
            report.formatted_tables[f"{task}: diagnostics"] = _format_diagnostics(agents)


def _is_lower_better(run: dict[str, Any]) -> bool:
    return run.get("lower_is_better", run["metric"] in LOWER_IS_BETTER)


def _get_scores_by_seed(runs: Rows) -> dict[int, float]:
    return {run["seed"]: run[run["metric"]] for run in runs}


def _summarize_agent(runs: Rows, reference: dict[int, float] | None, planned_count: int) -> dict[str, Any]:
    first, scores = runs[0], _get_scores_by_seed(runs)
    threshold, size_target = first["threshold"], first.get("size_target")
    reached = sum(is_at_threshold(score, threshold, _is_lower_better(first)) for score in scores.values())
    timings = ("steps_to_threshold", "seconds_to_threshold", "steps_per_second")
    return {
        **{name: first[name] for name in ("task", "agent", "metric", "threshold")},
        "seeds": len(runs),
        "failed": planned_count - len(runs),
        **summarize_seeds(scores, reference),
        "reached": None if threshold is None else reached,
        **{name: compute_censored_median([run[name] for run in runs]) for name in timings},
        **{name: first.get(name) for name in ("hidden_size", "parameters", "core_parameters", "state_bytes")},
        "matched": abs(first[first["measure"]] / size_target - 1) <= TOLERANCE if size_target else None,
    }


def _format_summary(summary: dict[str, Any], runs: Rows) -> dict[str, str]:
    failed = f" (+{summary['failed']} failed)" if summary["failed"] else ""
    threshold = {
        f"seeds at {summary['threshold']}": f"{summary['reached']}",
        "steps to threshold": format_number(summary["steps_to_threshold"], ",.0f"),
        "seconds": format_number(summary["seconds_to_threshold"], ".1f"),
    }
    return {
        "agent": summary["agent"] + (" *" if summary["matched"] is False else ""),
        "seeds": f"{summary['seeds']}{failed}",
        summary["metric"]: format_seed_scores([run[run["metric"]] for run in runs]),
        "p": format_number(summary["p"]),
        **({} if summary["threshold"] is None else threshold),
        "core parameters": format_number(summary["core_parameters"], ","),
        "state bytes": format_number(summary["state_bytes"], ","),
        "steps/s": format_number(summary["steps_per_second"], ",.0f"),
    }


def _format_diagnostics(agents: list[Rows]) -> list[dict[str, str]]:
    names = dict.fromkeys(name for agent_runs in agents for name in agent_runs[0]["figures"])
    rows = [{"agent": agent_runs[0]["agent"]} for agent_runs in agents]
    for row, agent_runs in zip(rows, agents, strict=True):
        for name in names:
            median = float(np.median([run.get(name, np.nan) for run in agent_runs]))
            row[name] = format_number(median, ",.0f" if name.endswith("/s") else ".3g")
    return rows


def _build_diagnostic_panels(finished: Rows) -> Panels:
    panels: Panels = {}
    for (task, agent), agent_runs in group_rows(finished, "task", "agent").items():
        for name, curve in agent_runs[0].get("curves", {}).items():
            _, _, curves = panels.setdefault(f"{task}\n{name}", (curve["x_label"], curve["y_label"], {}))
            curves[agent] = curve["x"], np.array([run["curves"][name]["y"] for run in agent_runs])
    return panels


def _build_curve_panels(finished: Rows) -> Panels:
    panels: Panels = {}
    for (task,), runs in group_rows(finished, "task").items():
        metric, curves = runs[0]["metric"], {}
        steps = np.linspace(0, max(run["steps"] for run in runs), 81)[1:]
        for (agent,), agent_runs in group_rows(runs, "agent").items():
            # A policy that is not trained has a constant curve.
            rows = [run["rows"] if run["steps"] else [{"step": 0, metric: run[metric]}] for run in agent_runs]
            curves[agent] = steps, np.stack([resample_curve(run_rows, metric, steps) for run_rows in rows])
        if steps[-1] > 0:
            panels[task] = (get_run_type(runs[0]["config"]).unit, f"{metric} during training", curves)
    return panels


def _build_argument_panels(finished: Rows) -> Panels:
    """Return panels of the final score against a numeric argument, such as delay, if tasks differ only in it."""
    tasks = []
    for run in finished:
        config, run_type = run["config"], get_run_type(run["config"])
        tasks.append(run | {"id": run.get("data") or config[run_type.task], "options": config[run_type.options]})
    panels: Panels = {}
    for (task_id,), runs in group_rows(tasks, "id").items():
        names = {name for run in runs for name in run["options"]}
        varied = [name for name in names if len({repr(run["options"].get(name)) for run in runs}) > 1]
        if len(varied) != 1 or not all(isinstance(run["options"].get(varied[0]), int | float) for run in runs):
            continue
        metric, curves = runs[0]["metric"], {}
        for (agent,), agent_runs in group_rows(runs, "agent").items():
            scores = {(run["seed"], run["options"][varied[0]]): run[metric] or 0.0 for run in agent_runs}
            values = sorted({value for _, value in scores})
            seeds = sorted({seed for seed, _ in scores if all((seed, value) in scores for value in values)})
            if seeds:
                curves[agent] = (values, np.array([[scores[seed, value] for value in values] for seed in seeds]))
        panels[task_id] = (varied[0], metric, curves)
    return panels


def has_memory(config: dict[str, Any]) -> bool:
    observes_history = (config.get("frame_stack") or 1) > 1 or config["previous_action"] or config["previous_reward"]
    return config["core"] != "none" or bool(observes_history)


def format_verdicts(runs: Rows) -> list[str]:
    """Return a sentence for each algorithm that ran with and without memory among the finished `runs` of one task."""
    trained = [run | {"algorithm": run["config"]["algorithm"]} for run in runs if "algorithm" in run["config"]]
    by_algorithm = group_rows(trained, "algorithm").values()
    return [_format_verdict(group) for group in by_algorithm if len({has_memory(run["config"]) for run in group}) == 2]


def _format_verdict(runs: Rows) -> str:
    task, metric = runs[0]["task"], runs[0]["metric"]
    scores = {agent: [run[metric] for run in group] for (agent,), group in group_rows(runs, "agent").items()}
    means = {agent: float(np.mean(values)) for agent, values in scores.items()}
    with_memory = dict.fromkeys(run["agent"] for run in runs if has_memory(run["config"]))
    best = max(with_memory, key=means.__getitem__)
    control = max((agent for agent in means if agent not in with_memory), key=means.__getitem__)
    summary = f"mean {metric} {format_score(means[best])} for {best}, {format_score(means[control])} for {control}"

    leader = max(best, control, key=means.__getitem__)
    initial_scores = [rows[0][metric] for run in runs if (rows := select_scored_rows(run["rows"], metric))]
    improvement = means[leader] - np.mean(initial_scores) if initial_scores else 0.0
    gain = means[best] - means[control]
    is_large = gain > MIN_RELATIVE_GAIN * max(improvement, 0.0)
    # Bonferroni correction for selecting the best of several agents.
    if is_large and len(with_memory) * compute_welch_p_value(scores[best], scores[control]) < statistics.SIGNIFICANCE:
        return f"{task} needs memory, at this budget: {summary}."
    if improvement <= 0 or compute_welch_p_value(scores[leader], initial_scores) >= statistics.SIGNIFICANCE:
        return f"Too early to tell if {task} needs memory: no agent has clearly learned ({summary}). Raise --steps."
    if is_large:
        return f"{task} may need memory: {summary}, but the seeds are too few or too far apart to be sure. Add --seeds."
    return f"{task} shows no need for memory, at this budget: {summary}."
