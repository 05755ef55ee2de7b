"""Learning-rate schedules, as factors of the base rate."""

import math


def compute_annealing_factor(remaining: float) -> float:
    """Return 1 while the `remaining` fraction of training exceeds one half, then decay linearly to 0."""
    return min(1.0, max(2 * remaining, 0.0))


def compute_rate_factor(schedule: str, update: int, updates: int) -> float:
    """Return a linear warm-up over 3% of `updates`, times cosine decay ("cosine") or the annealing factor."""
    warm_up = min(1, (update + 1) / (0.03 * updates))
    if schedule == "cosine":
        return warm_up * (1 + math.cos(math.pi * update / updates)) / 2
    return warm_up * compute_annealing_factor(1 - update / updates)
