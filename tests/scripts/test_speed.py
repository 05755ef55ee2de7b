import runpy
import sys
from operator import itemgetter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from recallrl.scripts.speed import sequences as sequence_speed
from recallrl.scripts.speed import suites as speed_suites
from recallrl.scripts.speed import timing
from recallrl.scripts.speed.suites import SuiteRunner
from recallrl.scripts.speed.timing import AgentSpec, Workload, build_model
from support.toys import get_weights

TINY = Workload("CartPole-v1", 2, 64, 32, 2, 8)


def test_patched_peer_learns_same_weights_as_stock():
    stock, patched = (
        get_weights(build_model(TINY, AgentSpec(peer), "cpu").learn(256)) for peer in ("stock", "patched")
    )
    torch.testing.assert_close(patched, stock)


def test_lstm_policy_matches_stock_parameter_count():
    reference, ours = (
        len(get_weights(build_model(TINY, AgentSpec(agent), "cpu"))) for agent in ("stock", "lstm policy")
    )
    assert ours == reference - 4 * 8  # torch's LSTM has a second, redundant bias


class FakeTimedModel:
    """A model whose environment, acting and update take 1, 3 and 4 seconds on a fake clock."""

    def __init__(self, has_step_arrays, stepping_method):
        self.now, self.stepping_method = 0.0, stepping_method
        self.env = SimpleNamespace(step=lambda: self.advance_clock(0.5))
        if has_step_arrays:
            self.env = SimpleNamespace(step_arrays=self.env.step, step=lambda: self.env.step_arrays())

    def advance_clock(self, seconds):
        self.now += seconds

    def collect_rollouts(self):
        for _ in range(2):
            self.advance_clock(1.5)
            getattr(self.env, self.stepping_method)()

    def train(self):
        self.advance_clock(4)

    def learn(self, steps, reset_num_timesteps=True):
        self.advance_clock(100 * reset_num_timesteps)  # the warm-up
        self.collect_rollouts()
        self.train()


@pytest.mark.parametrize(("has_step_arrays", "method"), [(False, "step"), (True, "step"), (True, "step_arrays")])
def test_reports_speed_and_phase_fractions(has_step_arrays, method, monkeypatch):
    model = FakeTimedModel(has_step_arrays, method)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: model.now))
    measurements = timing.time_iterations(model, 800, 3, "cpu")
    assert measurements == {"steps_per_second": 100, "environment": 1 / 8, "acting": 3 / 8, "update": 1 / 2}


def test_ratios_use_fastest_thread_count_of_each_peer(monkeypatch):
    speeds = {("stock", 1): 100, ("stock", 2): 80, ("patched", 1): 150, ("patched", 2): 250, ("gru", None): 1000}
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)

    def measure_agent(timer, workload, label, spec):
        return {"steps_per_second": speeds[spec.agent, spec.threads]}

    runner = SuiteRunner(1, "cpu")
    monkeypatch.setattr(runner, "measure_agent", measure_agent)
    stock, patched, ours = runner.compare_with_peers(None, TINY, {"gru": AgentSpec("gru")})
    assert (stock["threads"], patched["threads"], ours["times_stock"], ours["times_patched"]) == (1, 2, 10, 4)


def test_suite_measures_agents_in_subprocesses(monkeypatch):
    monkeypatch.setitem(speed_suites.SUITES, "cartpole", [(TINY, ["gru"])])
    (rows,) = (list(rows) for _, rows in SuiteRunner(1, "cpu").run_suites(["cartpole"]))
    assert [row["agent"] for row in rows] == ["RecurrentPPO, stock", "RecurrentPPO, patched", "gru"]
    assert min(rows[-1][name] for name in ("environment", "acting", "update")) > 0
    assert speed_suites.format_row(rows[0])["times stock"] == "1.0"


def test_failed_measurements_do_not_stop_the_suite():
    runner = SuiteRunner(1, "cpu", jax_python=Path("missing-python"))
    specs = {"broken": AgentSpec("gru", options={"gamma": -1}), "gru": AgentSpec("gru")}
    (row,) = runner.compare_with_jax(TINY, specs)
    assert (row["agent"], row["times_jax"]) == ("gru", None)
    runner.timeout = 0.001
    assert runner.measure_agent(timing.time_training, TINY, "slow", AgentSpec("stock")) is None
    assert [failure.split(" at ")[0] for failure in runner.failures] == ["JAX gru", "broken", "slow"]
    assert "TimeoutError" in runner.failures[-1]


def test_supports_windows(monkeypatch):
    monkeypatch.setitem(sys.modules, "resource", None)
    get_peak_bytes = runpy.run_path(timing.__file__)["_get_peak_bytes"]
    process = SimpleNamespace(memory_info=lambda: SimpleNamespace(peak_wset=123))
    monkeypatch.setitem(get_peak_bytes.__globals__, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setitem(get_peak_bytes.__globals__, "psutil", SimpleNamespace(Process=lambda: process))
    assert get_peak_bytes("cpu") == 123
    monkeypatch.setattr("multiprocessing.get_all_start_methods", lambda: ["spawn"])
    assert speed_suites.get_process_context().get_start_method() == "spawn"


@pytest.mark.parametrize(("core", "extra_bias_count"), [("attention", 0), ("lstm", 4 * 16)])
def test_torch_block_matches_our_parameter_count(core, extra_bias_count):
    ours = sequence_speed._build_model(core, 16, 8, torch.device("cpu"), {}).backbone.blocks[0]
    reference = sequence_speed.TorchBlock(16, core)
    reference(torch.randn(8, 2, 16)).sum().backward()
    trained = sum(value.numel() for value in reference.parameters() if value.grad is not None)
    assert trained - extra_bias_count == sum(value.numel() for value in ours.parameters())


def test_sequence_suites_compare_with_fastest_peer(monkeypatch):
    monkeypatch.setattr(sequence_speed, "SHAPES", [(16, 16, 2)])
    monkeypatch.setattr(sequence_speed, "STREAM_CONTEXT", 8)
    tables = [rows for _, rows in SuiteRunner(1, "cpu").run_suites(list(sequence_speed.SUITES))]
    assert len(tables) == 4
    for rows in tables:
        peers = [row for row in rows if row is rows[0] or "torch" in row["agent"]]
        by_speed, by_ratio = (sorted(rows, key=itemgetter(name)) for name in ("steps_per_second", "times_peer"))
        assert max(row["times_peer"] for row in peers) == 1 and by_speed == by_ratio
