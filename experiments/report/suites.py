"""Each agent's mean over the tasks of a suite, compared with the published means."""

from typing import Any

import numpy as np

from recallrl.experiments.report.tables import Report, Rows, format_number, group_rows
from recallrl.experiments.suites.suite import BUILT_IN_SUITES, Suite, find_suite_file, read_suite

NOTE = "In a suite's tables, a task's score is the mean over seeds."


def add_suites(report: Report, runs: Rows) -> None:
    """Add tables for each suite that was requested, and for a built-in suite if several of its tasks were run.

    The suite files are read here, so that editing `tuned_on` or `published` requires no new runs.
    """
    finished = [run for run in runs if run["status"] == "finished"]
    explicit_paths = {path for run in runs if (path := find_suite_file(run.get("suite")))}
    for path in sorted(explicit_paths | set(BUILT_IN_SUITES.values())):
        if not path.exists():
            report.notices.append(f"The suite {path} no longer exists, so its means are omitted.")
            continue
        suite = read_suite(path)
        group_runs = [run for run in finished if run["task"] in suite.tasks]
        if len(group_rows(group_runs, "task")) > (0 if path in explicit_paths else 1):
            _add_suite(report, suite, group_runs)


def _add_suite(report: Report, suite: Suite, runs: Rows) -> None:
    scores: dict[str, dict[str, float]] = {}  # by agent, then by task
    for (agent, task), group_runs in group_rows(runs, "agent", "task").items():
        scores.setdefault(agent, {})[task] = float(np.mean([run[run["metric"]] for run in group_runs]))
    totals = {f"{name} (published)": published.mean for name, published in suite.published.items()}
    scores |= {f"{name} (published)": published.scores for name, published in suite.published.items()}

    means = []
    for agent, by_task in scores.items():
        for group, tasks in suite.group_tasks().items():
            available = [by_task[task] for task in tasks if task in by_task]
            mean, count = float(np.mean(available)) if available else None, len(available)
            if group == "all" and totals.get(agent) is not None:
                mean, count = totals[agent], len(tasks)
            labels = {"suite": suite.name, "agent": agent, "group": group}
            means.append(labels | {"mean": mean, "tasks": count, "of": len(tasks)})
    report.tables.setdefault("suites", []).extend(means)

    tuned, by_task_rows = suite.group_tasks().get("tuned on", []), []
    for task in suite.tasks:
        if report.formatted_tables.pop(task, None):  # summary.csv keeps its details
            cells = {agent: format_number(by_task.get(task)) for agent, by_task in scores.items() if by_task}
            by_task_rows.append({"task": task + (" (tuned on)" if task in tuned else ""), **cells})
    report.formatted_tables[f"{suite.name}: each task"] = by_task_rows
    report.formatted_tables[f"{suite.name}: mean over tasks"] = [
        {"agent": agent} | {f"{row['group']} ({row['of']})": _format_mean(row) for row in group_runs}
        for (agent,), group_runs in group_rows(means, "agent").items()
    ]
    report.notices.append(f"{NOTE} {suite.note}".strip())


def _format_mean(row: dict[str, Any]) -> str:
    is_partial = 0 < row["tasks"] < row["of"]
    return format_number(row["mean"]) + (f" ({row['tasks']} of {row['of']})" if is_partial else "")
