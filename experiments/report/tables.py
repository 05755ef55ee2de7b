"""Tables and figures as CSV files and one self-contained HTML page."""

import base64
import csv
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from recallrl.experiments.report.statistics import MIN_SEEDS, compute_median_interval

Rows = list[dict[str, Any]]


@dataclass
class Report:
    title: str
    note: str
    tables: dict[str, Rows] = field(default_factory=dict)
    """CSV tables by file name, at full precision."""
    formatted_tables: dict[str, list[dict[str, str]]] = field(default_factory=dict)
    """Formatted tables by heading, for the HTML page and the terminal."""
    figure_paths: list[Path] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    """Messages on which runs were reused, and why others were not."""
    verdicts: list[str] = field(default_factory=list)
    """Messages on whether each task needs memory."""

    def write(self, output_directory: Path) -> None:
        for name, rows in self.tables.items():
            write_csv(output_directory / f"{name}.csv", rows)
        source = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
        figures = {path.stem: base64.b64encode(path.read_bytes()).decode() for path in self.figure_paths}
        page = jinja2.Template(source, autoescape=True).render(report=self, figures=figures)
        (output_directory / "report.html").write_text(page, encoding="utf-8")


def write_csv(path: Path, rows: Rows) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)), lineterminator="\n")
        writer.writeheader()
        writer.writerows({name: format_csv_cell(value) for name, value in row.items()} for row in rows)


def format_csv_cell(value: Any) -> Any:
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"  # a spreadsheet would evaluate it as a formula
    if isinstance(value, float):
        return f"{value:.8g}" if value == value else None
    return value


def format_number(value: float | None, spec: str = ".3f") -> str:
    return "–" if value is None or value != value else format(value, spec)


def _choose_format(value: float | None) -> str:
    return ".1f" if abs(value or 0) >= 20 else ".3f"


def format_score(value: float | None) -> str:
    return format_number(value, _choose_format(value))


def format_seed_scores(scores: list[float]) -> str:
    """Return 'median [low, high]', or with fewer than `MIN_SEEDS` scores 'median (score, score, ...)'."""
    median = float(np.median(scores or [np.nan]))
    spec = _choose_format(median)
    if len(scores) >= MIN_SEEDS:
        low, high = (format_number(float(bound), spec) for bound in compute_median_interval(scores))
        return f"{format_number(median, spec)} [{low}, {high}]"
    each_seed = f" ({', '.join(format_number(value, spec) for value in scores)})" if len(scores) > 1 else ""
    return format_number(median, spec) + each_seed


def group_rows(rows: Rows, *keys: str) -> dict[tuple[Any, ...], Rows]:
    groups: dict[tuple[Any, ...], Rows] = {}
    for row in rows:
        groups.setdefault(tuple(row[key] for key in keys), []).append(row)
    return groups
