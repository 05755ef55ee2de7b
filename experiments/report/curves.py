"""Learning curves from a run's rows of metrics."""

from typing import Any

import numpy as np

from recallrl.experiments.report.tables import Rows

MIN_EPISODES, MAX_EPISODES = 20, 100  # bounds of the window whose mean must reach the threshold


def select_scored_rows(rows: Rows, metric: str) -> Rows:
    """Return the rows that have `metric`. Episodes that ended before the first reported success count as failures."""
    if metric == "success":
        rows = [row | {"success": row["successes"] / row["episodes"]} if row.get("episodes") else row for row in rows]
    return [row for row in rows if row.get(metric) is not None]


def resample_curve(rows: Rows, metric: str, steps: np.ndarray) -> np.ndarray:
    """Return the mean over the episodes in each bin that ends at one of `steps`. The last value is extended."""
    rows = select_scored_rows(rows, metric)
    if not rows:
        return np.full(len(steps), np.nan)
    row_steps, scores, weights = np.array([(row["step"], row[metric], row.get("episodes", 1)) for row in rows]).T
    bins = np.searchsorted(steps, row_steps).clip(max=len(steps) - 1)
    nonempty_bins = np.unique(bins)
    means = np.bincount(bins, weights * scores)[nonempty_bins] / np.bincount(bins, weights)[nonempty_bins]
    return np.interp(steps, steps[nonempty_bins], means)


def is_at_threshold(score: float | None, threshold: float | None, lower_is_better: bool) -> bool:
    if score is None or threshold is None:
        return False
    return score <= threshold if lower_is_better else score >= threshold


def find_threshold_row(
    rows: Rows, metric: str, threshold: float | None, lower_is_better: bool = False
) -> dict[str, Any] | None:
    """Return the first row at which the mean over the latest episodes reaches `threshold`.

    The window is a tenth of the run's episodes, clipped to [20, 100], so that a single outlier does not count.
    A row without an episode count is already a mean, and fills a window by itself.
    """
    rows = select_scored_rows(rows, metric)
    counts = np.array([row.get("episodes", MAX_EPISODES) for row in rows])
    window_episodes = np.clip(counts.sum() // 10, MIN_EPISODES, MAX_EPISODES)
    scores, start = np.array([row[metric] for row in rows]), 0
    for end, row in enumerate(rows, start=1):
        while counts[start + 1 : end].sum() >= window_episodes:
            start += 1
        if counts[start:end].sum() >= window_episodes:
            mean = np.average(scores[start:end], weights=counts[start:end])
            if is_at_threshold(round(float(mean), 9), threshold, lower_is_better):
                return row
    return None
