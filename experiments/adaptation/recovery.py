"""Adaptation metrics of a stream. A score is a step's reward, or in a task of trials a trial's outcome."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from recallrl.experiments.report.statistics import compute_censored_median

WINDOWS_BEFORE, WINDOWS_AFTER = 2, 5  # the extent of the aligned curve around a switch
MAX_SWITCHES = 1000  # per stream, whose records are stored
Records = list[tuple[int, float]]


class Trace(NamedTuple):
    """The arrays of one stream, each [steps, n_envs]."""

    rewards: np.ndarray
    scores: np.ndarray
    """NaN on steps without a score."""
    switches: np.ndarray
    """True where a new regime starts at the next step."""
    ends: np.ndarray


def compute_level_records(scores: np.ndarray, window: int) -> Records:
    """Return (index, level) for each new maximum of the level that `scores` sustain after a switch.

    A level is sustained from an index if the running mean from there stays at or above it for `window` scores.
    The records give the time to any target, which is known only after every agent has been evaluated.
    """
    running_means = sliding_window_view(scores, window).cumsum(axis=1) / np.arange(1, window + 1)
    levels, times = np.unique(np.maximum.accumulate(running_means.min(axis=1)), return_index=True)
    return list(zip(times.tolist(), levels.tolist(), strict=True))


def compute_recovery(switches: list[Records], target: float) -> tuple[float | None, float | None]:
    """Return the median number of scores before `target` is sustained, and the fraction of switches without that."""
    times = [next((time for time, level in records if level >= target - 1e-9), None) for records in switches]
    if not times:
        return None, None
    return compute_censored_median(times), times.count(None) / len(times)


def split_at_switches(trace: Trace) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the scores of the regimes before and after each switch."""
    for scores, switches, ends in zip(trace.scores.T, trace.switches.T, trace.ends.T, strict=True):
        boundaries = np.flatnonzero(switches | ends)
        segments = [segment[~np.isnan(segment)] for segment in np.split(scores, boundaries + 1)]
        for index in np.flatnonzero(~ends[boundaries]):
            yield segments[index], segments[index + 1]


def compute_metrics(trace: Trace, window: int) -> dict[str, Any]:
    """Return the metrics of `trace`. Recovery uses only the switches with two windows of scores on each side."""
    pairs, margin = list(split_at_switches(trace)), WINDOWS_BEFORE * window
    eligible = [(before, after) for before, after in pairs if min(len(before), len(after)) >= margin]
    aligned = np.full((len(eligible), margin + WINDOWS_AFTER * window), np.nan)
    for row, (before, after) in zip(aligned, eligible, strict=True):
        joined = np.concatenate([before[-margin:], after[: WINDOWS_AFTER * window]])
        row[: len(joined)] = joined
    curve = np.ma.masked_invalid(aligned).mean(axis=0).filled(np.nan)
    stride = 1 + len(eligible) // (MAX_SWITCHES + 1)
    first, *_, last = np.array_split(trace.scores, 10)
    return {
        "reward": float(trace.rewards.mean()),
        "score": _compute_nanmean(trace.scores),
        "switches": len(pairs),
        "judged": len(eligible),
        "before": _compute_nanmean(curve[:margin]),
        "after": _compute_nanmean(curve[margin + window : margin + 2 * window]),
        "records": [compute_level_records(after, window) for _, after in eligible[::stride]],
        "first_tenth": _compute_nanmean(first),
        "last_tenth": _compute_nanmean(last),
        "aligned": {str(offset): float(score) for offset, score in enumerate(curve, -margin) if not np.isnan(score)},
    }


def _compute_nanmean(values: np.ndarray) -> float | None:
    return None if np.isnan(values).all() else float(np.nanmean(values))
