"""The tables and figures of an adaptation experiment, from one row per agent, seed, stream and condition."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from recallrl.experiments.adaptation.conditions import ORACLE
from recallrl.experiments.adaptation.recovery import compute_recovery
from recallrl.experiments.adaptation.streams import LONG, STATE_KEPT
from recallrl.experiments.report import statistics
from recallrl.experiments.report.plots import Curves, Panels, draw_panels
from recallrl.experiments.report.statistics import compute_censored_median, summarize_seeds
from recallrl.experiments.report.tables import Report, Rows, format_number, format_seed_scores, group_rows

TARGET_FRACTION = 0.9  # of the way from the lowest score to the best, so invariant to the scores' scale and offset
TITLE = "Adaptation to switches"
NOTE = (
    f"An agent scores a step's reward, or in a task of trials a trial's success. {statistics.NOTE} Regret is the "
    "oracle's reward per step minus the agent's. Recovery is the median number of scores after a switch before the "
    "agent stays for a window at the target, which is the same for all on a stream: 90% of the way from the lowest "
    "score, usually random play's, to the best level before a switch, excluding the oracle. Never is the fraction of "
    "switches where the next one comes first, and a dash means that this is half or more. 'Before' and 'after' are the "
    "two windows before a switch and the second after it. State norm is the maximum, and gate the mean retention."
)
MEDIAN_COLUMNS = (
    *("reward", "regret", "before", "after", "target", "never", "first_tenth", "last_tenth"),
    *("state_norm", "state_norm_first", "state_norm_last", "gate"),
)


def fill_report(report: Report, rows: Rows, output_directory: Path, formats: Sequence[str]) -> None:
    for stream_rows in group_rows(rows, "task", "stream").values():
        oracle = {row["seed"]: row["reward"] for row in stream_rows if row["agent"] == ORACLE}
        for row in stream_rows:
            row["regret"] = oracle[row["seed"]] - row["reward"] if row["seed"] in oracle else None
        add_recovery(stream_rows)
    report.tables["runs"] = [{name: row[name] for name in row if name not in ("aligned", "records")} for row in rows]
    add_summaries(report, rows)
    _add_figures(report, rows, output_directory, formats)


def _compute_median(rows: Rows, name: str) -> float | None:
    values = [row[name] for row in rows if row.get(name) is not None]
    return float(np.median(values)) if values else None


def add_recovery(stream_rows: Rows) -> None:
    """Add recovery to a common target. Against its own level, an agent that never scores would recover at once."""
    candidates = [row for row in stream_rows if row["condition"] == STATE_KEPT and row["agent"] != ORACLE]
    agents = group_rows(candidates, "agent").values()
    scores = [score for agent_rows in agents if (score := _compute_median(agent_rows, "score")) is not None]
    levels = [level for agent_rows in agents if (level := _compute_median(agent_rows, "before")) is not None]
    target = min(scores) + TARGET_FRACTION * (max(levels) - min(scores)) if levels else None
    for row in stream_rows:
        row["target"] = target
        row["recovery"], row["never"] = (None, None) if target is None else compute_recovery(row["records"], target)


def add_summaries(report: Report, rows: Rows) -> None:
    report.tables["summary"] = []
    for (task, stream, condition), group in group_rows(rows, "task", "stream", "condition").items():
        table, reference = [], None
        for agent_rows in group_rows(group, "agent").values():
            scores = {run["seed"]: run["score"] for run in agent_rows if run["score"] is not None}
            seed_statistics = summarize_seeds(scores, reference)
            reference = scores if reference is None else reference
            summary = {
                **{name: agent_rows[0][name] for name in ("task", "stream", "condition", "agent")},
                "seeds": len(agent_rows),
                "score": seed_statistics.pop("median"),
                **seed_statistics,
                "recovery": compute_censored_median([run["recovery"] for run in agent_rows]),
                **{name: _compute_median(agent_rows, name) for name in MEDIAN_COLUMNS},
            }
            report.tables["summary"].append(summary)
            table.append(_format_summary(summary, list(scores.values())))
        report.formatted_tables[f"{task}: {stream} stream, {condition}"] = table


def _format_summary(summary: dict[str, Any], scores: list[float]) -> dict[str, str]:
    levels = ("first_tenth", "last_tenth") if summary["stream"] == LONG else ("before", "after")
    return {
        "agent": summary["agent"],
        "score": format_seed_scores(scores),
        **{name.replace("_", " "): format_number(summary[name]) for name in ("p", "regret", *levels, "target")},
        "recovery": format_number(summary["recovery"], "g"),
        "never": format_number(summary["never"], ".0%"),
        "state norm": format_number(summary["state_norm"], ".1f"),
        "gate": format_number(summary["gate"], ".2f"),
    }


def _build_aligned_curves(runs: Rows) -> Curves:
    curves: Curves = {}
    for (agent,), agent_rows in group_rows(runs, "agent").items():
        offsets = [offset for offset in agent_rows[0]["aligned"] if all(offset in run["aligned"] for run in agent_rows)]
        if offsets:
            scores = np.array([[run["aligned"][offset] for offset in offsets] for run in agent_rows])
            curves[agent] = np.array(offsets, dtype=int), scores
    return curves


def _add_figures(report: Report, rows: Rows, output_directory: Path, formats: Sequence[str]) -> None:
    """Add a figure per condition, of the score around a switch on each task's first stream."""
    first_streams = {task: agent_rows[0]["stream"] for (task,), agent_rows in group_rows(rows, "task").items()}
    first_stream_rows = [row for row in rows if row["stream"] == first_streams[row["task"]]]
    report.tables["aligned"] = []
    for (condition,), condition_rows in group_rows(first_stream_rows, "condition").items():
        panels: Panels = {}
        for (task,), runs in group_rows(condition_rows, "task").items():
            if curves := _build_aligned_curves(runs):
                panels[f"{task}\n{condition}"] = ("scores since the switch", "score", curves)
            if condition == STATE_KEPT:
                report.tables["aligned"] += [
                    {"task": task, "agent": agent, "offset": int(offset), "score": float(score)}
                    for agent, (offsets, scores) in curves.items()
                    for offset, score in zip(offsets, np.median(scores, axis=0), strict=True)
                ]
        if panels:
            report.figure_paths.append(output_directory / f"{condition.replace(' ', '-')}.png")
            draw_panels(panels, report.figure_paths[-1], formats, mark_zero=True)
