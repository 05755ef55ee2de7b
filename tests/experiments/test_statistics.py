import itertools

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

from recallrl.experiments.report.curves import find_threshold_row, resample_curve
from recallrl.experiments.report.plots import draw_seeds
from recallrl.experiments.report.statistics import (
    compute_censored_median,
    compute_median_interval,
    compute_paired_p_value,
    summarize_seeds,
)
from recallrl.experiments.report.tables import format_seed_scores

TRIALS = 20_000


def make_bimodal_quantile(solved_fraction):
    """Return the quantile function of scores near 1 for `solved_fraction` of the seeds, and else near chance."""

    def compute_quantile(level):
        return np.where(level > 1 - solved_fraction, 0.95, 0.45) + 0.05 * level

    return compute_quantile


QUANTILES = {
    "normal": stats.norm.ppf,
    "skewed": stats.lognorm(1.5).ppf,
    "mostly solved": make_bimodal_quantile(0.8),
    "half solved": make_bimodal_quantile(0.55),
    "exactly 0 or 1": stats.bernoulli(0.6).ppf,
}


@pytest.mark.parametrize("name", QUANTILES)
def test_median_interval_has_nominal_coverage(name):
    quantile, rng = QUANTILES[name], np.random.default_rng(0)
    for seeds in (6, 7, 8, 9, 10, 12, 17, 30):
        low, high = compute_median_interval(quantile(rng.random((seeds, TRIALS))))
        coverage = np.mean((low <= quantile(0.5)) & (quantile(0.5) <= high))
        assert coverage > 0.946  # 95%, minus 2.6 standard errors of the simulation


def test_median_interval_matches_scipy():
    for seeds in range(6, 40):
        scores = np.random.default_rng(seeds).normal(size=seeds)
        assert compute_median_interval(scores) == tuple(stats.quantile_test(scores).confidence_interval())


@pytest.mark.parametrize("seeds", range(2, 8))
def test_tables_bands_and_p_values_agree_on_min_seeds(seeds):
    scores, axes, has_enough_seeds = [float(seed + 1) for seed in range(seeds)], Figure().add_subplot(), seeds >= 6
    draw_seeds(axes, [0, 1], np.array([scores, scores]).T, color="red")
    assert np.isfinite(compute_median_interval(scores)).all() == has_enough_seeds
    assert (len(axes.collections), len(axes.lines)) == ((1, 1) if has_enough_seeds else (0, seeds + 1))
    assert (compute_paired_p_value(dict(enumerate(scores)), dict.fromkeys(range(seeds), 0)) < 0.05) == has_enough_seeds
    assert ("[" in format_seed_scores(scores)) == has_enough_seeds


def test_statistics_match_hand_computed_values():
    assert summarize_seeds(dict(enumerate([0, 1, 2, 3, 4, 5, 6, 100])), None)["iqm"] == 3.5
    assert compute_censored_median([1, 5, None]) == 5 and compute_censored_median([1, None]) is None
    assert format_seed_scores([0.9, 0.1, 0.5]) == "0.500 (0.900, 0.100, 0.500)"
    assert format_seed_scores([10.0 * n for n in range(1, 10)]) == "50.0 [20.0, 80.0]"
    differences = np.array([3, 1, -2, 4, 5])
    extreme = [abs(differences @ signs) >= 11 for signs in itertools.product([1, -1], repeat=5)]
    assert compute_paired_p_value(dict(enumerate(differences)), dict.fromkeys(range(9), 0)) == pytest.approx(
        np.mean(extreme)
    )


def test_curves_weight_rows_by_episodes_and_threshold_ignores_single_outlier():
    counts = [(1, 1), (9, 0), (0, 0), (30, 15), (10, 10), (10, 10)]
    rows = [
        {"step": step, "episodes": episodes, "successes": successes, "success": None}
        for step, (episodes, successes) in enumerate(counts, start=1)
    ]
    assert resample_curve(rows, "success", np.array([2, 4, 6, 8])).tolist() == [0.1, 0.5, 1, 1]
    assert find_threshold_row(rows, "success", 0.95)["step"] == 6
    assert find_threshold_row(rows[:-1], "success", 0.95) is None
