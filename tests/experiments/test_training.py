import dataclasses
import json
import signal

import gymnasium as gym
import numpy as np
import pytest
import torch

from recallrl.agents import MemoryPPO
from recallrl.envs import make_env
from recallrl.experiments import Experiment, Protocol, TrainConfig, adapt, rebuild, train, training
from recallrl.experiments.baselines.recurrent_ppo import BaselineEnv
from recallrl.experiments.builders import make_envs
from recallrl.experiments.recorder import evaluate_run
from recallrl.experiments.runs import RunDirectory
from recallrl.experiments.sweeps.plan import plan_runs
from recallrl.experiments.training import build_model, resolve_config
from recallrl.scripts.cli import main
from support.commands import get_error_message
from support.counted import Counted, Metered

SMALL = {"n_envs": 4, "n_steps": 16, "batch_size": 64, "n_epochs": 1, "hidden_size": 16, "eval_episodes": 4}
SMALL |= {"device": "cpu"}
CUE = TrainConfig("recallrl/CueRecall-v0", env_kwargs={"delay": 1}, steps=10**6, stop_success=0.9, device="cpu")


def make_scripted_config(settings, **script):
    return TrainConfig("support.counted:Scripted-v0", "none", env_kwargs=script, **SMALL | settings)


def train_until_interrupted(config, out, after_step):
    with pytest.raises(KeyboardInterrupt):
        train(config, out, on_row=lambda row: row["step"] >= after_step and signal.raise_signal(signal.SIGINT))


def read_untimed_metrics(directory):
    return [{**row, "seconds": 0} for row in RunDirectory(directory).read_metrics()]


def test_missing_is_success_counts_as_failure(tmp_path):
    result = train(make_scripted_config({"steps": 4096, "n_steps": 256, "stop_success": 0.5}, period=2**2), tmp_path)
    assert result["steps"] == 4096 and result["success"] == 0  # the evaluation ends before the first success
    assert [row["success"] for row in RunDirectory(tmp_path).read_metrics()] == [0.25] * 4


def test_metrics_row_covers_episodes_since_previous_row(tmp_path):
    train(make_scripted_config({"steps": 256}, first=41), tmp_path)
    rows = RunDirectory(tmp_path).read_metrics()
    assert [(row["episodes"], row["return"]) for row in rows] == [(64, 0), (64, 0), (64, 0.5), (64, 1)]


def test_early_stop_window_includes_unreported_failures(tmp_path):
    # 256 episodes per row, and the first 512 fail: rows 3 to 6 are the first window above the threshold.
    assert (
        train(make_scripted_config({"steps": 10**4, "n_steps": 64, "stop_success": 0.9}, first=129), tmp_path)["steps"]
        == 1536
    )


def test_early_stop_step_is_identical_after_resume(tmp_path):
    config = dataclasses.replace(CUE, n_envs=32, n_steps=24, batch_size=192)
    result = train(config, tmp_path / "whole")
    assert result["steps"] < 10**5 and result["success"] > 0.85
    rows, model = read_untimed_metrics(tmp_path / "whole"), MemoryPPO.load(tmp_path / "whole" / "model.zip")
    assert model._n_updates == (len(rows) - 1) * model.n_epochs  # no update after the last rollout
    train_until_interrupted(config, tmp_path / "resumed", rows[-2]["step"])
    train(config, tmp_path / "resumed", resume=True)
    assert read_untimed_metrics(tmp_path / "resumed") == rows


@pytest.mark.parametrize("algorithm", [TrainConfig.algorithm, "RecurrentPPO"])
def test_closes_every_environment_even_after_failure(algorithm, tmp_path):
    Counted.open_count = 0
    config = make_scripted_config({"steps": 128, "algorithm": algorithm})
    plan_runs(Experiment([{"env": config.env, "algorithm": algorithm}], ["none"], [0], settings=SMALL))
    train(config, tmp_path / "run")
    with pytest.raises(ZeroDivisionError):
        train(config, tmp_path / "failed", on_row=lambda _: 1 / 0)
    if algorithm != "RecurrentPPO":
        main(["eval", str(tmp_path / "run")])
        main(["watch", str(tmp_path / "run")])
    assert Counted.open_count == 0


@pytest.mark.slow
def test_gpu_run_resumes_and_adapts_on_cpu(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    run = tmp_path / "run"
    train_until_interrupted(TrainConfig("recallrl/SwitchingBandit-v0", "gru", steps=256, **SMALL), run, 64)
    stored = json.loads((run / "config.json").read_text())
    stored["config"] |= {"device": "cuda:1", "cuda_graphs": True}
    (run / "config.json").write_text(json.dumps(stored))
    assert "cuda:1" in get_error_message(capsys, "train", "--resume", "--out", run, "--device", "cuda:1")
    main(["train", "--resume", "--out", str(run)])
    assert RunDirectory(run).read_result()["steps"] == 256
    report = adapt([run], tmp_path / "adapt", Protocol({"given": {"period": 8}}, 40, 0, 2), workers=1)
    assert not report.failures and report.tables["runs"][0]["agent"] == "gru"


def test_baseline_applies_novelty_bonus_and_reports_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = SMALL | {"steps": 512, "novelty_bonus": 5, "scale_rewards": False}
    options = [f"--{name}={value}" for name, value in settings.items()]
    main(
        [
            "train",
            "--env",
            "MiniGrid-MemoryS7-v0",
            "--env-kwargs",
            "max_steps=8",
            "--algorithm",
            "RecurrentPPO",
            *options,
        ]
    )
    directory = RunDirectory("runs/MiniGrid-MemoryS7-v0-RecurrentPPO-0")
    first, *_, last = directory.read_metrics()
    assert last["step"] == 512 and first["return"] <= 1 < first["value_loss"]
    assert directory.read_metadata()["config"]["core"] == "lstm"
    assert rebuild([directory.path], "report").tables["summary"][0]["agent"] == "RecurrentPPO"


def test_baseline_observes_previous_action_and_reward_within_episode():
    config = TrainConfig(previous_action=True, previous_reward=True)
    env = BaselineEnv(make_env("recallrl/SwitchingBandit-v0", 1, 0, arms=2, good=1, bad=0, length=2, hazard=0), config)
    assert env.reset()[0, -3:].tolist() == [0, 0, 0]
    good = env.task.oracle()
    np.testing.assert_allclose(env.step(good)[0][0, -3:], [*np.eye(2)[good[0]], 1])
    observation, _, _, (info,) = env.step(1 - good)
    assert info["terminal_observation"][-3:].tolist() == [*np.eye(2)[1 - good[0]], 0]
    assert observation[0, -3:].tolist() == [0, 0, 0]


def test_baseline_standardises_observations_and_rescales_actions():
    def make_unscaled_env():
        env = gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(10), np.float32(110))
        space = gym.spaces.Box(-np.inf, np.inf, (3,))
        return gym.wrappers.TransformObservation(env, lambda observation: 5000 + 300 * observation, space)

    env, env_actions, rng = BaselineEnv(make_env(make_unscaled_env, 4, 0), TrainConfig()), [], np.random.default_rng(0)
    env.reset()
    for _ in range(2):
        observations = np.concatenate([env.step(rng.uniform(-1, 1, (4, 1)))[0] for _ in range(200)])[:, -3:]
        env.update_statistics()
    assert abs(observations.mean(axis=0)).max() < 1 and abs(np.log(observations.std(axis=0))).max() < 1
    env.venv.step_async = env_actions.append
    env.step_async(np.array([[-1.0], [0.0], [0.5], [1.0]]))
    assert env_actions[0].ravel().tolist() == [10, 60, 85, 110]


def test_baseline_uses_cnn_for_stacked_images():
    pixels = {"wrappers": ["minigrid.wrappers:RGBImgPartialObsWrapper"], "env_kwargs": {"max_steps": 3}}
    sizes = SMALL | {"n_envs": 1, "n_steps": 4, "batch_size": 4, "eval_episodes": 1}
    config = resolve_config(
        TrainConfig("MiniGrid-MemoryS7-v0", algorithm="RecurrentPPO", frame_stack=2, steps=4, **pixels, **sizes)
    )
    model = build_model(config, make_envs(config)).learn(4)
    assert model.policy.features_extractor.extractors["picture_0"].cnn[0].in_channels == 6
    assert evaluate_run(model, config, 0, episodes=1)["length"] <= 3


@pytest.mark.parametrize(
    "task",
    [
        {"env": "recallrl/MovingGoal-v0", "novelty_bonus": 0.1, "env_kwargs": {"length": 20}},
        {"env": "recallrl/SwitchingPointMass-v0", "use_sde": True, "previous_action": True},
    ],
)
def test_baseline_resumes_bit_for_bit(task, tmp_path):
    config = TrainConfig(algorithm="RecurrentPPO", steps=384, scale_rewards=True, **SMALL, **task)
    train(config, tmp_path / "whole")
    train_until_interrupted(config, tmp_path / "resumed", 192)
    new_steps = []
    train(config, tmp_path / "resumed", resume=True, on_row=lambda row: new_steps.append(row["step"]))
    assert new_steps == [256, 320, 384] and read_untimed_metrics(tmp_path / "resumed") == read_untimed_metrics(
        tmp_path / "whole"
    )


@pytest.mark.parametrize(
    ("overrides", "expected_workers"),
    [
        ({}, 3),
        ({"env_workers": 2}, 2),
        ({"n_envs": 1}, 1),
        ({"steps": 9_999}, 1),
        ({"env": "recallrl/CueRecall-v0"}, 1),
    ],
    ids=["chosen", "explicit", "one environment", "small budget", "batched"],
)
def test_chooses_env_workers_once_and_does_not_store_them(overrides, expected_workers, tmp_path, monkeypatch):
    probes, worker_counts = [], []

    def choose_three_workers(make_single, n_envs):
        with make_single() as env:
            probes.append((type(env.unwrapped), n_envs))
        return 3

    def make_serial_env(*args, workers, **kwargs):
        worker_counts.append(workers)
        return make_env(*args, workers=1, **kwargs)

    monkeypatch.setattr(training, "choose_worker_count", choose_three_workers)
    monkeypatch.setattr("recallrl.experiments.builders.make_env", make_serial_env)
    config = TrainConfig(**SMALL | {"env": Metered, "core": "none", "steps": 10_000} | overrides)
    train_until_interrupted(config, tmp_path, 1)
    assert worker_counts[-1] == expected_workers and probes == [(Metered, 4)] * (not overrides)
    assert RunDirectory(tmp_path).read_config()["env_workers"] == config.env_workers
    RunDirectory(tmp_path).check_ready(resolve_config(config), resume=True)


@pytest.mark.parametrize("anneal", [False, True])
def test_explicit_rates_keep_stored_schedules_on_resume_and_fine_tuning(anneal, tmp_path):
    config = make_scripted_config({"steps": 128, "learning_rate": 0.01, "ent_coef": 0.1})
    train_until_interrupted(dataclasses.replace(config, anneal=anneal, anneal_exploration=anneal), tmp_path, 64)
    train(config, tmp_path, resume=True)
    resumed = MemoryPPO.load(tmp_path / "model.zip")
    fine_tuned = resolve_config(dataclasses.replace(config, start_from=tmp_path, learning_rate=0.02))
    assert {resumed.anneal, resumed.anneal_exploration, fine_tuned.anneal, fine_tuned.anneal_exploration} == {anneal}
