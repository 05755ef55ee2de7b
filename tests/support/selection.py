"""Parametrisation for tests that take seconds per core."""

import pytest

FAST_SUITE_CORES = ("hybrid", "attention", "lstm")


def make_case(core, *arguments):
    """Return a test case that is marked `slow` unless `core` is in `FAST_SUITE_CORES`."""
    return pytest.param(core, *arguments, marks=() if core in FAST_SUITE_CORES else pytest.mark.slow)
