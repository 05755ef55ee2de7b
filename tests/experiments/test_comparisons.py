"""Swept settings, baselines and verdicts in `compare`."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

from recallrl.experiments import Experiment, compare, rebuild
from recallrl.experiments.baselines.frame_stack import FrameStack
from recallrl.experiments.report.comparison import format_verdicts
from recallrl.experiments.report.plots import draw_panels
from recallrl.experiments.sizes import compute_core_sizes
from recallrl.experiments.sweeps.plan import plan_runs
from recallrl.experiments.sweeps.workers import assign_worker_gpus
from recallrl.scripts.cli import main
from support.counted import Counted, EveryOther, choose_one

pytestmark = pytest.mark.usefixtures("defer_capture")

SMALL = {"steps": 32, "n_envs": 2, "n_steps": 16, "hidden_size": 16, "eval_episodes": 4, "device": "cpu"}


def test_sweeps_list_settings_and_matches_sizes_per_value():
    swept = {"hidden_size": [16, 64], "net_arch": [8, 8], "gamma": [0.5]}
    runs = plan_runs(Experiment(["CartPole-v1"], ["gru", "lstm"], [0], settings=SMALL | swept))
    assert [run.agent for run in runs] == [
        f"{core} (hidden_size={size}, gamma=0.5)" for core in ("gru", "lstm") for size in (16, 64)
    ]
    assert {(run.config.net_arch, run.config.gamma) for run in runs} == {((8, 8), 0.5)}
    sizes = [compute_core_sizes(run.config)["core_parameters"] for run in runs]
    assert sizes[1] > 10 * sizes[0] and sizes[2:] == pytest.approx(sizes[:2], rel=0.06)
    heads = plan_runs(Experiment(["CartPole-v1"], ["attention"], [0], settings=SMALL | {"core_kwargs.heads": [1, 2]}))
    assert [run.config.core_kwargs for run in heads] == [{"heads": 1}, {"heads": 2}]


def test_frame_stack_matches_gymnasium_across_resets():
    env, reference = (
        FrameStack(gym.make("CartPole-v1"), 3),
        gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 3),
    )
    for seed in (0, 1):
        pairs = [(env.reset(seed=seed)[0], reference.reset(seed=seed)[0])]
        pairs += [(env.step(1)[0], reference.step(1)[0]) for _ in range(4)]
        for actual, expected in pairs:
            np.testing.assert_array_equal([actual["_2"], actual["_1"], actual["_0"]], expected)


def test_compares_frame_stack_and_user_policies(tmp_path, capsys, in_process_workers):
    options = ["--settings", *(f"{name}={value}" for name, value in SMALL.items()), "--formats", "pdf", "svg"]
    task = ["--envs", "support.counted:Counted", "--vary", "length=6", "--wrappers", "support.counted:Doubled"]
    entries = ["--cores", "frame-stack-2", "none", "--policies", "support.counted:choose_one", "--seeds", "0"]
    main(["compare", *task, *entries, *options, "--out", str(tmp_path)])
    assert "support.counted:Counted length=6" in capsys.readouterr().out.splitlines()[-2]  # the verdict
    assert "frame-stack-2</text>" in (tmp_path / "curves.svg").read_text()
    assert b"/Type3" not in (tmp_path / "curves.pdf").read_bytes()
    summary = rebuild([tmp_path], tmp_path, formats=()).tables["summary"]
    assert [row["agent"] for row in summary] == ["frame-stack-2", "none", "support.counted:choose_one"]
    assert summary[2]["median"] == 12 and not (tmp_path / "curves.svg").exists()

    task = {"env": Counted, "env_kwargs": {"length": 3}}
    experiment = Experiment([task], [{"policy": EveryOther}], [0], settings={"steps": 120}, policies=[choose_one])
    runs = compare(experiment, tmp_path / "python", formats=()).tables["runs"]
    assert [(run["return"], run["episodes"]) for run in runs] == [(2, 10), (3, 10)]


@pytest.mark.parametrize(
    ("memory", "control", "verdict"),
    [
        ([0.99, 0.97, 1.0], [0.5, 0.52, 0.49], "maze needs memory"),
        ([1.0, 1.0, 1.0], [0.99, 0.99, 0.99], "shows no need"),
        ([0.8, 0.82, 0.81], [0.99, 0.98, 1.0], "shows no need"),
        ([0.51, 0.49, 0.52], [0.5, 0.52, 0.49], "Too early"),
        ([1.0, 0.95, 0.9], [0.6, 1.0, 0.7], "may need memory"),
        ([1.0], [0.5], "may need memory"),
    ],
)
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (3000, -9000)])
def test_memory_verdict_is_invariant_to_reward_scale(memory, control, verdict, scale, offset):
    def make_run(core, seed, score):
        config = {"core": core, "algorithm": "any", "previous_action": False, "previous_reward": False}
        rows = [{"return": scale * (0.49 + 0.01 * seed) + offset}]
        return {
            "task": "maze",
            "agent": core,
            "config": config,
            "metric": "return",
            "rows": rows,
            "return": scale * score + offset,
        }

    runs = [
        make_run(core, *pair) for core, scores in [("gru", memory), ("none", control)] for pair in enumerate(scores)
    ]
    (sentence,) = format_verdicts(runs)
    assert verdict in sentence and not format_verdicts(runs[: len(memory)])


@pytest.mark.parametrize("agents", [3, 9])
def test_draws_offset_error_bars_instead_of_bands_for_many_agents(agents, tmp_path, monkeypatch):
    figures, scores = [], np.random.default_rng(0).random((agents, 6, 80))
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    draw_panels({"task": ("x", "y", {str(n): (np.arange(80), y) for n, y in enumerate(scores)})}, tmp_path / "a.png")
    (axes,) = figures[0].axes
    assert len({(line.get_color(), line.get_marker()) for line in axes.lines}) == agents
    positions = [
        bar[0, 0] for lines in axes.collections if hasattr(lines, "get_segments") for bar in lines.get_segments()
    ]
    assert len(set(positions)) == len(positions) == (36 if agents == 9 else 0)


def test_assigns_one_worker_per_gpu_by_default(monkeypatch):
    monkeypatch.setattr("recallrl.experiments.sweeps.workers.resolve_device", torch.device)
    monkeypatch.setattr("loky.cpu_count", lambda: 16)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    assert assign_worker_gpus(["cpu"], None) == [None] * 16
    assert assign_worker_gpus(["cuda"], None) == ["3", "5"] and assign_worker_gpus(["cuda"], 3) == ["3", "5", "3"]
    assert assign_worker_gpus(["cuda:1"], None) == [None]
