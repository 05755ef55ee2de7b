"""A worker takes seconds to start, so each test makes several assertions about one."""

import copy
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress

import numpy as np
import psutil
import pytest
from gymnasium import spaces

from recallrl.agents import MemoryPPO
from recallrl.envs import make_env
from recallrl.envs.vector import worker as worker_module
from recallrl.envs.vector.worker import WorkerDiedError
from support.toys import Masked, Sampled, get_weights, make_small_ppo


def collect_steps(env, count):
    results = [env.reset()]
    for _ in range(count):
        observation, rewards, dones, infos = env.step(np.arange(env.num_envs) % 3)
        results.append([observation, rewards, dones, [info.get("terminal_observation") for info in infos]])
    return results


def test_workers_match_one_process_and_propagate_errors():
    class LocalEnv(Sampled):
        def __init__(self):
            super().__init__(spaces.Tuple([spaces.Discrete(5), spaces.Box(0, 1, (2,))]))

        def reset(self, **options):
            return super().reset(**options)[0], {"token": self.np_random.random()}

        def run(self, function):
            return function()

    env, reference = (make_env(LocalEnv, 5, seed=1, workers=count) for count in (2, 1))
    np.testing.assert_equal(collect_steps(env, 20), collect_steps(reference, 20))
    assert env.reset_infos == reference.reset_infos
    assert [pid == os.getpid() for pid in env.env_method("run", os.getpid)] == [True, True, False, False, False]
    env.set_attr("level", 7, indices=[-1, 0])
    assert env.get_attr("level", [4]) == [7] and env.has_attr("run") and not env.has_attr("walk")

    original_method = LocalEnv.run
    assert type(env.get_attr("unwrapped", [4])[0]) is LocalEnv and LocalEnv.run is original_method

    with pytest.raises(ZeroDivisionError, match="In a worker process"):
        env.env_method("run", lambda: 1 / 0, indices=3)
    with pytest.raises(AttributeError):  # this process raises first, and leaves the worker's response unread
        env.get_attr("level")
    assert env.env_method("run", lambda: 5, indices=3) == [5]
    with pytest.raises(WorkerDiedError, match="environments 2 to 4 died with exit code 9"):
        env.env_method("run", lambda: os._exit(9), indices=3)
    env.close()


def test_masked_training_matches_one_process_despite_signals():
    parallel, serial = (make_env(Masked, 4, workers=count) for count in (2, 1))
    (worker,) = parallel.workers
    for signal_number in worker_module.STOP_SIGNALS:
        os.kill(worker.process.pid, signal_number)
    assert get_weights(make_small_ppo(parallel).learn(128)).equal(get_weights(make_small_ppo(serial).learn(128)))
    with pytest.raises(ValueError, match="workers=1"):
        parallel.envs  # noqa: B018
    parallel.close()
    assert worker.process.exitcode == 0


def test_close_kills_blocked_worker(monkeypatch):
    monkeypatch.setattr(worker_module, "CLOSE_TIMEOUT_SECONDS", 0.1)
    with closing(worker_module.Worker(range(1))) as worker:
        worker.send(time.sleep, 600)
    assert worker.process.exitcode == -signal.SIGKILL


def test_daemon_process_starts_no_workers(monkeypatch):
    monkeypatch.setitem(multiprocessing.current_process()._config, "daemon", True)
    assert not make_env(Sampled, 2, workers=2).workers


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
@pytest.mark.parametrize("factory", ["MainEnv", "lambda: MainEnv()"])
def test_copying_keeps_main_class_bound_to_script_globals(factory, clone, monkeypatch):
    script_globals = {"__name__": "__main__", "Sampled": Sampled, "level": 1}
    exec("class MainEnv(Sampled):\n    def get_level(self):\n        return level", script_globals)
    monkeypatch.setattr(sys.modules["__main__"], "MainEnv", script_globals["MainEnv"], raising=False)
    model = make_small_ppo(eval(factory, script_globals), n_envs=2)
    envs = [model.env, clone(model.env), clone(model).env]
    script_globals["level"] = 2
    assert [env.env_method("get_level") for env in envs] == [[2, 2]] * 3


SCRIPT = """
import weakref
weakref.finalize(weakref, int)  # registers weakref's exit handler first, so that it runs after multiprocessing's
import os, signal, sys, time, gymnasium as gym, psutil
from recallrl.envs import make_env

class BlockingEnv(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    def reset(self, seed=None, options=None):
        return 0, {}
    def terminate_parent_and_block(self, parent):
        os.kill(parent, signal.SIGTERM)
        time.sleep(600)

def make_single():
    for child in psutil.Process().children():  # the worker is still importing
        child.terminate()
    return gym.make("Blocking-v0")

gym.register("Blocking-v0", "__main__:BlockingEnv")
env = make_env(make_single, 2, workers=2)
env.reset()
print(env.workers[0].process.pid, flush=True)
if sys.argv[1] == "killed":
    env.env_method("terminate_parent_and_block", os.getpid(), indices=1)
"""


@pytest.mark.parametrize(("mode", "exit_code"), [("killed", -signal.SIGTERM), ("unclosed", 0)])
def test_worker_of_unguarded_script_survives_early_sigterm_and_exits_with_parent(mode, exit_code, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    # The worker inherits stdout, so `run` returns only after it has exited too.
    result = subprocess.run([sys.executable, tmp_path / "script.py", mode], capture_output=True, text=True, timeout=180)
    assert result.returncode == exit_code, result.stderr
    (worker_pid,) = map(int, result.stdout.split())
    with suppress(psutil.NoSuchProcess):  # also raised for a zombie
        assert not psutil.Process(worker_pid).cmdline()


def test_sigterm_to_process_group_writes_checkpoint(tmp_path):
    command = [sys.executable, "-m", "recallrl.scripts", "train", "--env", "CartPole-v1", "--core", "none"]
    command += ["--env-workers", "2", "--n-envs", "2", "--n-steps", "64", "--hidden-size", "8", "--steps", "10000000"]
    command += ["--checkpoint-seconds", "9999", "--out", tmp_path]
    metrics_path, deadline = tmp_path / "metrics.jsonl", time.monotonic() + 300
    with subprocess.Popen(command, start_new_session=True, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not (metrics_path.exists() and metrics_path.stat().st_size):
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.05)
            os.killpg(process.pid, signal.SIGTERM)
            _, stderr = process.communicate(timeout=120)  # the workers inherit stderr, so this waits for them too
        finally:
            process.kill()
    assert process.returncode == 130 and "continue with --resume" in stderr, stderr
    assert MemoryPPO.load(tmp_path / "checkpoint.zip").num_timesteps > 0
