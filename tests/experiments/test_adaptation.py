import dataclasses
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest

from recallrl.agents import Actor
from recallrl.envs import make_env
from recallrl.experiments import TrainConfig, train
from recallrl.experiments.adaptation.conditions import evaluate_agent, evaluate_references
from recallrl.experiments.adaptation.experiment import adapt
from recallrl.experiments.adaptation.recovery import Trace, compute_level_records, compute_metrics, compute_recovery
from recallrl.experiments.adaptation.report import add_recovery
from recallrl.experiments.adaptation.streams import (
    ONLINE,
    RESET_AT_SWITCH,
    RESET_EVERY_STEP,
    STATE_KEPT,
    Protocol,
    RandomPolicy,
    build_streams,
)
from recallrl.experiments.report.video import record_video
from recallrl.experiments.runs import RunDirectory
from recallrl.experiments.saved_runs import load_config, load_model
from recallrl.experiments.sweeps.plan import Experiment
from recallrl.scripts.cli import main
from support.counted import Counted, act_with_true_regime
from support.toys import Sampled

pytestmark = pytest.mark.usefixtures("defer_capture")

BANDIT = "recallrl/SwitchingBandit-v0"
SMALL = {"steps": 128, "n_envs": 4, "n_steps": 16, "hidden_size": 16, "eval_episodes": 2, "device": "cpu"}


def test_recovery_matches_hand_computed_values():
    def compute_time_to(target, scores):
        return compute_recovery([compute_level_records(np.array(scores), window=2)], target)[0]

    assert compute_time_to(9, [9, 2, 8, 9, 9, 0]) == 3  # the first 9 is followed by a dip, and the second holds
    assert compute_time_to(9, [8, 12, 6]) == 1
    assert compute_time_to(9, [0, 2, 8, 9, 8, 9]) is None
    assert compute_time_to(-11, [-30, -12, -11, -11]) == 2


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (50, 1000), (1, -7)])
def test_constant_agent_never_recovers_at_any_scale_or_offset(scale, offset):
    def make_row(agent, before, after):
        before, after = scale * before + offset, scale * np.array(after) + offset
        measured = {"before": before, "score": after.mean(), "records": [compute_level_records(after, window=2)]}
        return {"agent": agent, "condition": STATE_KEPT} | measured

    rows = [
        make_row("none", 0.3, [0.3] * 6),
        make_row("memory", 0.8, [0.1, 0.4, 0.6, 0.8, 0.8, 0.8]),
        make_row("oracle", 1, [1] * 6),
    ]
    add_recovery(rows)
    assert [(row["recovery"], row["never"]) for row in rows] == [(None, 1), (3, 0), (0, 0)]


def test_metrics_count_trials_and_skip_short_regimes():
    no_score = np.nan
    scores = np.array([[1, no_score, 1, no_score, 0, no_score, 1, 1, 0, 0, 0, 1, 1, 1]]).T
    switches, ends = (np.isin(np.arange(14), steps)[:, None] for steps in ([2, 7, 10], [11]))
    metrics = compute_metrics(Trace(np.nan_to_num(scores), scores, switches, ends), window=1)
    assert (metrics["switches"], metrics["judged"], metrics["before"], metrics["after"]) == (3, 2, 1, 0.5)
    assert compute_recovery(metrics["records"], 0.9)[1] == 0.5
    assert metrics["aligned"] == {"-2": 1, "-1": 1, "0": 0, "1": 0.5, "2": 0.5}


@pytest.mark.slow
def test_trained_agent_uses_its_state_and_references_rank_as_expected(tmp_path, in_process_workers):
    experiment = Experiment(
        [BANDIT], ["gated-anchor"], [0], settings={"steps": 50_000, "eval_episodes": 2, "device": "cpu"}
    )
    protocol = Protocol({"given": {"period": 50}}, steps=200, long=3)
    report = adapt(experiment, tmp_path, protocol, workers=1)
    rows = {(row["agent"], row["stream"], row["condition"]): row for row in report.tables["runs"]}
    agent_rows = {
        condition: rows["gated-anchor", "given", condition]
        for condition in (STATE_KEPT, RESET_AT_SWITCH, RESET_EVERY_STEP, ONLINE)
    }
    assert (
        agent_rows[RESET_EVERY_STEP]["score"] == pytest.approx(0.325, abs=0.03)
        and agent_rows[STATE_KEPT]["score"] > 0.6
        and agent_rows[ONLINE]["score"] > 0.6
    )
    assert (
        agent_rows[RESET_AT_SWITCH]["score"] > agent_rows[STATE_KEPT]["score"]
    )  # a reset discards the evidence for the old arm
    oracle, bayes, ucb = (
        rows[name, "given", STATE_KEPT]["score"] for name in ("oracle", "Bayes filter", "sliding-window UCB")
    )
    assert oracle > bayes > ucb and agent_rows[STATE_KEPT]["regret"] == pytest.approx(
        oracle - agent_rows[STATE_KEPT]["score"]
    )
    assert (
        rows["gated-anchor", "long", STATE_KEPT]["switches"] == 32 * 7
        and agent_rows[STATE_KEPT]["state_norm"] <= 8**0.5 + 1e-5
    )
    assert (
        agent_rows[STATE_KEPT]["never"]
        < 0.5
        < min(agent_rows[RESET_EVERY_STEP]["never"], rows["random play", "given", STATE_KEPT]["never"])
    )
    assert (tmp_path / "memory-kept.png").exists()
    loaded = adapt([tmp_path], tmp_path / "loaded", protocol, workers=1)
    assert loaded.tables["runs"] == report.tables["runs"]


@pytest.mark.slow
def test_cli_runs_builtin_and_custom_tasks(tmp_path, capsys, in_process_workers):
    envs = [
        "recallrl/RuleFlip-v0",
        "recallrl/MovingGoal-v0",
        "recallrl/SwitchingPointMass-v0",
        "support.toys:ReversingPendulum-v0",
    ]
    settings = [f"{name}={value}" for name, value in SMALL.items()]
    options = ["--stream", "period=5", "--stream-steps", "120", "--window", "2", "--long", "0", "--workers", "1"]
    main(
        [
            "adapt",
            "--envs",
            *envs,
            "--cores",
            "none",
            "--seeds",
            "0",
            "--settings",
            *settings,
            *options,
            "--out",
            str(tmp_path),
        ]
    )
    assert capsys.readouterr().out.count(ONLINE) == 4


def test_custom_environment_follows_documented_protocol(tmp_path, monkeypatch):
    Counted.open_count = 0
    config = TrainConfig("support.counted:Alternating-v0", "gru", **SMALL)
    streams = build_streams(config, Protocol(window=1))
    assert [(stream.name, stream.steps) for stream in streams] == [("trained", 4 * 12), ("long", 100 * 12)]

    train(config, tmp_path / "run")
    run_directory, state_resets, reset = RunDirectory(tmp_path / "run"), [], Actor.reset
    monkeypatch.setattr(Actor, "reset", lambda actor, rows: (state_resets.append(rows[0]), reset(actor, rows)))
    evaluate_agent(run_directory.model.read_bytes(), load_config(run_directory), streams[:1], tmp_path / "agent")
    kept, at_switch, every_step = np.reshape(state_resets, (3, 48))
    # The regime changes halfway through each episode of 12, and back as the next one begins.
    assert not kept.any() and every_step.all() and np.flatnonzero(at_switch).tolist() == list(range(5, 48, 6))

    evaluate_references(streams[:1], [0], tmp_path / "references")
    (random,) = RunDirectory(tmp_path / "references").read_result()["rows"]
    assert random["score"] == pytest.approx(0.5, abs=0.05)
    assert Counted.open_count == 0


class MasksFirstAction(gym.Wrapper):
    def action_masks(self):
        return np.array([False, True])


def test_agent_trained_with_masks_acts_with_and_without_them(tmp_path):
    config = TrainConfig("support.counted:Alternating-v0", "gru", wrappers=[MasksFirstAction], **SMALL)
    train(config, tmp_path / "run")
    run_directory, chosen_actions = RunDirectory(tmp_path / "run"), {}
    for name, wrappers in {"masked": None, "unmasked": ()}.items():
        (stream,) = build_streams(load_config(run_directory), Protocol(window=1, long=0, wrappers=wrappers))
        stream = dataclasses.replace(stream, conditions=(STATE_KEPT,))
        with mock.patch.object(Counted, "step", autospec=True, side_effect=Counted.step) as step:
            evaluate_agent(run_directory.model.read_bytes(), load_config(run_directory), [stream], tmp_path / name)
        chosen_actions[name] = {int(call.args[1]) for call in step.call_args_list}
    assert chosen_actions == {"masked": {1}, "unmasked": {0, 1}}

    model = load_model(run_directory.model, "gru")
    for name, wrappers in {"masked": load_config(run_directory).wrappers, "unmasked": ()}.items():
        watched = dataclasses.replace(load_config(run_directory), wrappers=wrappers)
        with mock.patch.object(Counted, "step", autospec=True, side_effect=Counted.step) as step:
            record_video(model, watched, seed=0, max_steps=12, path=tmp_path / f"{name}.gif")
        assert {int(call.args[1]) for call in step.call_args_list} == chosen_actions[name]


def test_previous_reward_is_enabled_except_for_memoryless_core(tmp_path, monkeypatch):
    planned = []
    monkeypatch.setattr("recallrl.experiments.adaptation.experiment.run_jobs", lambda jobs, *_: planned.extend(jobs))
    adapt(Experiment(["support.counted:Alternating-v0"], ["gru", "none"], [0], settings=SMALL), tmp_path)
    assert [job.arguments[0].previous_reward for job in planned[:2]] == [True, False]


def test_evaluates_on_other_environment_against_oracle(tmp_path, in_process_workers):
    experiment = Experiment([Counted], ["frame-stack"], [0], settings=SMALL)
    protocol = Protocol(long=0, window=1, env="support.counted:Alternating-v0", oracle=act_with_true_regime)
    rows = adapt(experiment, tmp_path, protocol, formats=()).tables["runs"]
    kept = {row["agent"]: row for row in rows if row["condition"] == STATE_KEPT}
    assert kept["oracle"]["reward"] == 1 and kept["frame-stack-4"]["switches"] > 0
    assert kept["frame-stack-4"]["regret"] == pytest.approx(0.5, abs=0.1)
    with pytest.raises(ValueError, match="observation_space is Discrete"):
        adapt(experiment, tmp_path / "other", Protocol(env=BANDIT))


def test_module_prefixed_task_keeps_declared_streams():
    streams = build_streams(TrainConfig(f"recallrl.envs:{BANDIT}"), Protocol(steps=50, long=0))
    assert [(stream.name, stream.env_kwargs.get("hazard")) for stream in streams[:2]] == [
        ("trained", None),
        ("faster", 0.05),
    ]


@pytest.mark.parametrize(
    ("env", "stream", "message"),
    [
        ("CartPole-v1", {}, "has no switches"),
        (BANDIT, {"hazard": 0}, "no switch happens"),
        (BANDIT, {"times": [999]}, "can never happen"),
    ],
)
def test_rejects_stream_without_switch_before_training(env, stream, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        adapt(Experiment([env], ["none"], [0], settings=SMALL), tmp_path / "out", Protocol({"given": stream}))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (gym.spaces.Discrete(4, start=1), [0, 1, 0, 1], {(2,), (4,)}),
        (gym.spaces.MultiDiscrete([2, 3]), [0, 1, 1, 0, 1], {(1, 0), (1, 2)}),
        (gym.spaces.MultiBinary(2), [1, 0, 1, 1], {(0, 0), (0, 1)}),
    ],
)
def test_random_policy_samples_exactly_the_allowed_actions(space, mask, expected):
    class MaskedSampled(Sampled):
        def action_masks(self):
            return np.array(mask, bool)

    policy = RandomPolicy(make_env(lambda: MaskedSampled(action_space=space), 32), seed=0)
    assert set(map(tuple, policy.act().reshape(32, -1).tolist())) == expected
