import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
from loky.backend.queues import Queue

from recallrl.agents import MemoryPPO
from recallrl.experiments import TrainConfig
from recallrl.experiments.recorder import Recorder
from recallrl.experiments.runs import RunDirectory
from recallrl.experiments.sweeps.workers import Worker


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.skipif(sys.platform == "win32", reason="sends signals to a process group")
@pytest.mark.parametrize("stop_method", ["Ctrl-C", "kill -9 of the driver"])
def test_interrupted_sweep_checkpoints_runs_and_terminates_workers(stop_method, tmp_path):
    command = [
        sys.executable,
        "-m",
        "recallrl.scripts",
        "compare",
        "--envs",
        "recallrl/MovingGoal-v0",
        "--out",
        tmp_path,
    ]
    command += ["--cores", "none", "--seeds", "0", "--steps", str(10**9), "--settings", "n_envs=4", "device=cpu"]
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job inherits SIG_IGN
    driver = psutil.Popen(command, start_new_session=True, preexec_fn=restore_sigint, stderr=subprocess.PIPE, text=True)
    workers = []
    try:
        wait_until(lambda: any(len(RunDirectory(path).read_metrics()) > 2 for path in tmp_path.glob("runs/*")))
        workers = driver.children(recursive=True)
        if stop_method == "Ctrl-C":
            os.killpg(driver.pid, signal.SIGINT)
            stderr = driver.communicate(timeout=180)[1]
            assert len(stderr.splitlines()) == 1, stderr
            assert driver.returncode == 130 and "the same command continues" in stderr
        else:
            driver.kill()
        wait_until(lambda: all(map(has_exited, workers)))
    finally:
        for process in [driver, *workers]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        driver.communicate()
    (directory,) = map(RunDirectory, tmp_path.glob("runs/*"))
    with RunDirectory(tmp_path).lock(), directory.lock():
        assert MemoryPPO.load(directory.checkpoint).num_timesteps == directory.read_metrics()[-1]["step"]
        assert directory.describe_failure() == "unfinished"


def test_worker_kill_joins_feeder_thread(monkeypatch):
    feed = Queue._feed

    def feed_and_sleep(*arguments):
        feed(*arguments)
        time.sleep(0.5)

    monkeypatch.setattr(Queue, "_feed", staticmethod(feed_and_sleep))
    before = set(threading.enumerate())
    worker = Worker()
    assert worker.submit(int, "7").result() == 7
    worker.kill()
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(("episodes", "successes", "stops"), [(50, 50, True), (50, 45, False), (0, 0, False)])
def test_early_stop_requires_success_in_latest_rollout(episodes, successes, stops):
    tracker = SimpleNamespace(rows=[{"success": 1.0, "episodes": 1000, "successes": 1000}])
    recorder = Recorder(tracker, TrainConfig(stop_success=0.99))
    recorder.episodes, recorder.successes = [{}] * episodes, successes
    assert recorder._is_solved() == stops
