"""The commands on a custom environment."""

import json
import signal
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from recallrl.agents import MemoryPPO
from recallrl.experiments import TrainConfig, train
from recallrl.experiments.recorder import Recorder
from recallrl.experiments.runs import RunDirectory
from recallrl.scripts.cli import main
from support import counted
from support.commands import get_error_message
from support.counted import Counted, Doubled, Metered
from support.toys import get_weights

SMALL = {"n_envs": 2, "n_steps": 16, "n_epochs": 1, "hidden_size": 16, "eval_episodes": 2, "device": "cpu"}
FLAGS = [f"--{name}={value}" for name, value in SMALL.items()] + ["--core", "gru"]
CUSTOM_ENV_FLAGS = ["--env", "support.counted:make_metered", "--wrappers", "support.counted:Doubled"]


def test_wrapped_factory_is_logged_and_imported_only_when_named(tmp_path, capsys, monkeypatch):
    logging_flags = ["--info-keys", "time", "--tensorboard"]
    main(
        [
            "train",
            *FLAGS,
            *CUSTOM_ENV_FLAGS,
            "--env-kwargs",
            "length=4",
            *logging_flags,
            "--steps",
            "64",
            "--out",
            str(tmp_path),
        ]
    )
    rows = RunDirectory(tmp_path).read_metrics()
    assert [(row["return"], row["info/time"], row["final/time"]) for row in rows] == [(8, 2.5, 4)] * 2
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("return")
    assert [(event.step, event.value) for event in events] == [(32, 8), (64, 8)]
    assert "module support.counted" in RunDirectory(tmp_path).read_metadata()["provenance"]

    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "support.counted")
        assert "name its module again: --env support.counted:make_metered" in get_error_message(
            capsys, "eval", tmp_path
        )
        assert "add --wrappers support.counted:Doubled" in get_error_message(
            capsys, "eval", tmp_path, "--env", "CartPole-v1"
        )
        assert "--wrappers" in get_error_message(capsys, "train", "--resume", "--out", tmp_path)
        assert "--wrappers" in get_error_message(capsys, "train", "--start-from", tmp_path)
        assert "support.counted" not in sys.modules
    main(["eval", str(tmp_path), *CUSTOM_ENV_FLAGS])
    assert "return 8.000" in capsys.readouterr().out


def test_train_accepts_classes_and_rejects_unimportable_factories(tmp_path):
    config = TrainConfig(Metered, "gru", wrappers=[Doubled], steps=32, **SMALL)
    assert train(config, tmp_path / "run")["return"] == 200
    with pytest.raises(ValueError, match="top level of a module"):
        train(TrainConfig(lambda: Metered()), tmp_path / "other")
    with pytest.raises(ValueError, match=r"info\['name'\] is 'meter'"):
        train(TrainConfig(Metered, "gru", info_keys=("name",), steps=32, **SMALL), tmp_path / "text")


def test_envs_rollouts_and_evaluation_respect_small_budget(tmp_path):
    Metered.steps = Metered.max_open_count = Counted.open_count = 0
    result = train(TrainConfig(Metered, "gru", steps=1000, device="cpu"), tmp_path)
    assert (result["steps"], result["episodes"], Metered.steps, Metered.max_open_count) == (1000, 2, 1200, 2)
    assert len(RunDirectory(tmp_path).read_metrics()) == 11  # three rollouts, then one for each episode


def test_periodic_evaluation_keeps_best_model_without_changing_training(tmp_path, monkeypatch):
    options = {"env": "recallrl/SwitchingPointMass-v0", "core": "gru", "env_kwargs": {"length": 8}, "steps": 160}
    train(TrainConfig(**options, **SMALL), tmp_path / "baseline")
    result = train(TrainConfig(**options, **SMALL, eval_every=64), tmp_path / "evaluated")
    assert torch.equal(
        *(get_weights(MemoryPPO.load(tmp_path / name / "model.zip")) for name in ("baseline", "evaluated"))
    )
    scores = {
        row["step"]: row["eval_return"]
        for row in RunDirectory(tmp_path / "evaluated").read_metrics()
        if "eval_return" in row
    }
    assert list(scores) == [64, 128, 160] and result["best"]["steps"] == max(scores, key=scores.get)

    run_directory, model = RunDirectory(tmp_path / "evaluated"), MemoryPPO.load(tmp_path / "baseline" / "model.zip")
    run_directory.best.unlink()
    recorder = Recorder(SimpleNamespace(rows=[], directory=run_directory), TrainConfig(**options, **SMALL))
    recorder.init_callback(model)
    recorder._validate_model([{"eval_return": 99.0}])
    assert not run_directory.best.exists()


def test_extending_finished_run_preserves_its_outputs(tmp_path, capsys):
    main(["train", *FLAGS, "--env", "CartPole-v1", "--steps", "64", "--out", str(tmp_path)])
    run_directory, resume = RunDirectory(tmp_path), ["train", "--resume", "--out", str(tmp_path)]
    rows, model = run_directory.read_metrics(), run_directory.model.read_bytes()
    assert "64 steps already" in get_error_message(capsys, *resume, "--steps", "32")
    assert "another gamma" in get_error_message(capsys, *resume, "--steps", "160", "--gamma", "0.1")
    assert run_directory.read_result()["steps"] == 64
    with pytest.raises(KeyboardInterrupt):
        config = TrainConfig("CartPole-v1", "gru", steps=160)
        train(config, tmp_path, resume=True, on_row=lambda _: signal.raise_signal(signal.SIGINT))
    main(resume)
    assert run_directory.read_metrics()[:2] == rows and [row["step"] for row in run_directory.read_metrics()] == [
        32,
        64,
        96,
        128,
        160,
    ]
    assert (tmp_path / "model-64.zip").read_bytes() == model and run_directory.read_result()["steps"] == 160
    assert json.loads((tmp_path / "result-64.json").read_text())["steps"] == 64


def test_zip_from_python_supports_eval_watch_export_and_fine_tuning(tmp_path, capsys):
    policy_kwargs = {"core": "gru", "hidden_size": 8}
    source = MemoryPPO(
        "MemoryPolicy", counted.make_metered(), n_steps=16, gamma=0.5, policy_kwargs=policy_kwargs
    ).learn(16)
    source.save(tmp_path / "mine.zip")
    (tmp_path / "config.json").write_text("{}")  # an unrelated file of the user's
    file, env = str(tmp_path / "mine.zip"), ["--env", "support.counted:make_metered", "--env-kwargs", "length=3"]
    assert "add --env" in get_error_message(capsys, "eval", file)
    main(["eval", file, *env])
    assert "100 episodes of support.counted:make_metered: return 3.000" in capsys.readouterr().out
    main(["watch", file, *env])
    with Image.open(tmp_path / "episode-0.gif") as video:
        assert video.n_frames == 3
    main(["export", file, "--formats", "pt2"])
    assert (tmp_path / "mine.pt2").exists()

    tune = ["train", "--start-from", file, *env, "--steps", "24"]
    assert "hidden_size=8" in get_error_message(capsys, *tune, "--hidden-size", "16")
    main([*tune, "--learning-rate", "0", "--out", str(tmp_path / "tuned")])
    tuned = MemoryPPO.load(tmp_path / "tuned" / "model.zip")
    assert (tuned.num_timesteps, tuned.gamma) == (24, 0.5)
    for actual, expected in zip(tuned.policy.parameters(), source.policy.parameters(), strict=True):
        np.testing.assert_array_equal(actual.detach(), expected.detach().cpu())


def test_fine_tuning_inherits_task_and_reads_options_file(tmp_path):
    main(["train", *FLAGS, "--env", "CartPole-v1", "--steps", "32", "--out", str(tmp_path / "first")])
    (tmp_path / "options.toml").write_text("steps = 24\ngamma = 0.25\nseed = 5")
    flags = ["--file", str(tmp_path / "options.toml"), "--seed", "6", "--out", str(tmp_path / "second")]
    main(["train", "--start-from", str(tmp_path / "first"), *flags])
    config = RunDirectory(tmp_path / "second").read_metadata()["config"]
    assert [config[name] for name in ("env", "core", "gamma", "seed", "n_epochs")] == ["CartPole-v1", "gru", 0.25, 6, 1]


def test_help_shows_defaults_and_lists_common_options_first(capsys):
    for arguments in (["--version"], ["train", "--help"]):
        with pytest.raises(SystemExit):
            main(arguments)
    text = capsys.readouterr().out
    assert text.startswith("recallrl 0.") and "None" not in text
    assert text.index("--env ") < text.index("--wrappers") < text.index("--gamma") < text.index("--checkpoint-seconds")
