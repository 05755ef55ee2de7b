"""`.ci/check-gpu` and its stage runner."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")

HANGING_CODE = """
import pathlib, subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
pathlib.Path("pid").write_text(str(child.pid))
time.sleep(600)
"""
SAMPLE_TESTS = """
def test_poisons_worker():
    raise RuntimeError("CUDA error: an illegal memory access was encountered")

def test_fails():
    assert 1 == 2

def test_passes():
    pass
"""


@pytest.fixture
def check_gpu(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return runpy.run_path(str(ROOT / "benchmarks" / "check_gpu.py"))


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_failing_and_hanging_stages_do_not_stop_other_stages(check_gpu, tmp_path):
    def make_stage(name, code, **options):
        return check_gpu["Stage"](name, [sys.executable, "-c", code], **options)

    warning = "import warnings; warnings.warn('Triton cannot run here')"
    stages = [
        make_stage("hangs", HANGING_CODE, read_figures=lambda path: {"pid": int((path / "pid").read_text())}),
        make_stage("fails", "raise RuntimeError('out of memory')"),
        make_stage("warns", warning, forbidden_output=check_gpu["FALLBACK_PATTERN"]),
        make_stage("unsolved", "pass", find_error=check_gpu["find_training_error"]),
        make_stage("stops-early", "import time; time.sleep(600)", is_complete=lambda figures: True),
        make_stage("skipped", "", skip_reason="no jax"),
        make_stage("later", "pass"),
    ]
    runner = check_gpu["StageRunner"](stages, tmp_path, tmp_path / "results.json")
    runner.run_stages(stages[:-1], timeout=3, max_parallel=len(stages))
    assert json.loads((tmp_path / "results.json").read_text())["stages"]["later"] == {"status": "not run"}
    runner.run_stages(stages[-1:], timeout=60)

    results = json.loads((tmp_path / "results.json").read_text())["stages"]
    statuses = [result["status"] for result in results.values()]
    assert statuses == ["timeout", "failed", "failed", "failed", "passed", "skipped", "passed"]
    assert "RuntimeError: out of memory" in results["fails"]["log_tail"]
    assert not is_running(results["hangs"]["figures"]["pid"])
    assert runner.has_failures() and len(runner.format_table().splitlines()) == len(stages)


@pytest.mark.slow
def test_lists_failed_tests_and_replaces_worker_after_cuda_error(check_gpu, tmp_path):
    (tmp_path / "test_sample.py").write_text(SAMPLE_TESTS)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", "-n", "1", "--dist", "worksteal", "-p", "pytest_event_log"]
    environment["PYTHONPATH"] = str(ROOT / "benchmarks")
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    figures = check_gpu["read_test_figures"](tmp_path)
    assert (figures["passed"], figures["failed"]) == (1, 2) and "replacing crashed worker" in output
    errors = [test["error"][0] for test in figures["failed_tests"]]
    assert errors == ["RuntimeError: CUDA error: an illegal memory access was encountered", "assert 1 == 2"]


@pytest.mark.slow
def test_dry_run_passes_every_stage_on_cpu(tmp_path):
    command = [ROOT / ".ci" / "check-gpu", "--device", "cpu", "--out", tmp_path / "results.json"]
    subprocess.run(command, env=os.environ | {"PYTHON": sys.executable}, check=True)
    results = json.loads((tmp_path / "results.json").read_text())["stages"]
    passed_groups = {name.partition("/")[0] for name, result in results.items() if result["status"] == "passed"}
    assert passed_groups == {"system", "tests", "train", "sequence", "speed"}
    assert results["system"]["figures"]["versions"]["torch"]
    assert results["train/eager"]["figures"]["steps"] > 0
    assert len(results["speed/recurrent-ppo"]["figures"]["rows"]) == 7
