"""A pytest plugin for check_gpu.py. It logs each outcome at once, so that a killed session leaves its results."""

import json
import os
from pathlib import Path

import pytest

MAX_ERROR_LINES = 8


def is_xdist_worker() -> bool:
    return "PYTEST_XDIST_WORKER" in os.environ


def append_event(**event: object) -> None:
    if not is_xdist_worker():
        with Path("events.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(event) + "\n")


def append_failure(report: pytest.TestReport | pytest.CollectReport) -> None:
    lines = report.longreprtext.splitlines()
    error_lines = [line[1:].strip() for line in lines if line.startswith("E ")] or lines
    append_event(test=report.nodeid, outcome="failed", error=error_lines[:MAX_ERROR_LINES], traceback=lines[-40:])


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        append_failure(report)


def pytest_runtest_logstart(nodeid: str) -> None:
    append_event(test=nodeid, outcome="unfinished")


@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.failed:
        append_failure(report)
        if is_xdist_worker() and "CUDA error" in report.longreprtext:
            os._exit(1)  # a CUDA error can fail every later test of the process; xdist starts a new worker
    elif report.skipped or report.when == "call":
        append_event(test=report.nodeid, outcome=report.outcome)
