"""Statistics over seeds.

Scores are often skewed, or bimodal (solved or not). With few seeds, no confidence interval for a mean or an
interquartile mean keeps its nominal coverage on such data. The interval for the median does, for any distribution.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy  # scipy.stats takes a second to import, and is loaded on first use

CONFIDENCE_LEVEL, SIGNIFICANCE = 0.95, 0.05
MIN_SEEDS = 6  # n seeds all fall on one side of the median with probability 2^(1-n)
NOTE = (
    "A score is the median over seeds. Brackets and bands are its 95% confidence interval, which holds for any "
    f"distribution of scores and needs {MIN_SEEDS} seeds. With fewer, parentheses and thin lines show each seed. "
    "p is an exact paired sign-flip test against the first agent, not corrected for the number of comparisons; it "
    f"too needs {MIN_SEEDS} shared seeds to fall below 0.05, so with fewer a large p is uninformative."
)


def compute_median_interval(values: Any) -> tuple[Any, Any]:
    """Return a 95% interval of the median over axis 0: the k-th lowest and highest values; NaN below `MIN_SEEDS`.

    The number of values below the median is Binomial(n, 1/2), so k is the largest with P(fewer than k) <= 2.5%.
    """
    sorted_values = np.sort(np.asarray(values, dtype=float), axis=0)
    rank = int(scipy.stats.binom.ppf((1 - CONFIDENCE_LEVEL) / 2, len(sorted_values), 0.5))
    is_defined = (rank > 0) & ~np.isnan(sorted_values).any(axis=0)
    return np.where(is_defined, sorted_values[rank - 1], np.nan), np.where(is_defined, sorted_values[-rank], np.nan)


def compute_paired_p_value(first: Mapping[int, float], second: Mapping[int, float]) -> float | None:
    """Return the p-value of a two-sided sign-flip test on the common seeds. With n seeds it is at least 2^(1-n)."""
    differences = [first[seed] - second[seed] for seed in sorted(first.keys() & second.keys())]
    if len(differences) < 2:
        return None
    test = scipy.stats.permutation_test((differences,), np.mean, permutation_type="samples", rng=0)
    return float(test.pvalue)


def compute_welch_p_value(higher: Sequence[float], lower: Sequence[float]) -> float:
    """Return the p-value of Welch's one-sided test; NaN for one seed. Unlike the exact test, it can reject on three."""
    if min(len(higher), len(lower)) < 2:
        return np.nan
    first, second = ((np.mean(sample), max(np.std(sample, ddof=1), 1e-12), len(sample)) for sample in (higher, lower))
    return float(scipy.stats.ttest_ind_from_stats(*first, *second, equal_var=False, alternative="greater").pvalue)


def summarize_seeds(scores: Mapping[int, float], reference: Mapping[int, float] | None) -> dict[str, Any]:
    """Return the columns of every summary, from the scores by seed of an agent and of the `reference` agent."""
    values = list(scores.values()) or [np.nan]
    low, high = compute_median_interval(values)
    return {
        "median": float(np.median(values)),
        "low": float(low),
        "high": float(high),
        "iqm": float(scipy.stats.trim_mean(values, 0.25)),  # the interquartile mean
        "p": None if reference is None else compute_paired_p_value(scores, reference),
    }


def compute_censored_median(values: Sequence[float | None]) -> float | None:
    """Return the median with None as infinity, or None if that is infinite. Dropping None would bias it downward."""
    median = float(np.median([np.inf if value is None else value for value in values]))
    return median if np.isfinite(median) else None
