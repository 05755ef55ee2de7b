import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from PIL import Image

from recallrl.agents import MemoryPPO
from recallrl.experiments.config import TrainConfig
from recallrl.experiments.runs import RunDirectory
from recallrl.scripts.cli import main
from support.commands import get_error_message
from support.toys import get_weights

SMALL = [
    "--n-envs",
    "8",
    "--n-steps",
    "16",
    "--batch-size",
    "64",
    "--hidden-size",
    "16",
    "--eval-episodes",
    "4",
    "--device",
    "cpu",
]
MINIGRID_FLAGS = ["--env", "MiniGrid-MemoryS7-v0", "--env-kwargs", "max_steps=20", *SMALL]


def read_metrics_without_timing(run_directory):
    return [{**row, "seconds": 0, "threads": 0} for row in RunDirectory(run_directory).read_metrics()]


def test_run_directory_supports_eval_watch_and_export_and_is_never_overwritten(tmp_path, capsys):
    out = tmp_path / "run [b]"
    main(["train", *MINIGRID_FLAGS, "--steps", "300", "--gamma", "0.5", "--out", str(out)])
    printed = capsys.readouterr().out
    assert "run [b]" in printed and "success" in printed
    assert [row["step"] for row in RunDirectory(out).read_metrics()] == [128, 256, 384]
    config = json.loads((out / "config.json").read_text())["config"]
    assert (config["gamma"], config["core"], MemoryPPO.load(out / "model.zip").gamma) == (0.5, "hybrid", 0.5)
    assert "MemoryPPO with hybrid: " in printed and "gamma=0.5" in printed
    assert Image.open(out / "curve.png").width > 400
    main(["eval", str(out)])
    assert capsys.readouterr().out.strip() == printed.splitlines()[-1]
    main(["watch", str(out)])
    assert Image.open(out / "episode-0.gif").n_frames > 1
    main(["export", str(out), "--formats", "pt2"])
    assert torch.export.load(out / "model.pt2").graph_signature.user_inputs
    before = (out / "model.zip").read_bytes()
    assert "already exists" in get_error_message(capsys, "train", "--out", out)
    assert "another gamma" in get_error_message(capsys, "train", "--out", out, "--resume", "--gamma", "0.6")
    assert (out / "model.zip").read_bytes() == before


def test_batched_evaluation_never_steps_stock_environment(tmp_path, monkeypatch, capsys):
    main(["train", *MINIGRID_FLAGS, "--steps", "1", "--out", str(tmp_path)])
    monkeypatch.setattr("minigrid.envs.MemoryEnv.step", lambda *_: 1 / 0)
    main(["eval", str(tmp_path), "--batched", "--episodes", "9"])
    assert "9 episodes" in capsys.readouterr().out
    assert "ZeroDivisionError" in get_error_message(capsys, "eval", tmp_path)


def test_custom_core_and_environment_are_imported_only_when_named(tmp_path, capsys):
    custom_flags = ["--core", "support.toys:Leaky", "--env", "support.toys:ReversingPendulum-v0"]
    main(["train", *SMALL, *custom_flags, "--core-kwargs", "keep=0.5", "--steps", "1", "--out", str(tmp_path)])
    assert "--core module:Leaky" in get_error_message(capsys, "eval", tmp_path)
    assert "add --core" in get_error_message(capsys, "train", "--resume", "--out", tmp_path)
    main(["eval", str(tmp_path), *custom_flags])
    assert "4 episodes of" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--env", "MiniGrid-MemorS13-v0"], "did you mean 'MiniGrid-MemoryS13-v0'"),
        (["--core", "workspce"], "did you mean 'workspace'"),
        (["--core", "support.toys:Leeky"], "cannot find the core"),
        (["--learning-rat", "1"], "did you mean --learning-rate"),
        (["--core-kwargs", "mode=2"], "did you mean 'modes'"),
        (["--hidden-size", "30"], "try 32"),
        (["--steps", "0"], "steps must be"),
        (["--steps", "many"], "steps"),
        (["--device", "cuda:99"], "use 'cpu'"),
    ],
)
def test_invalid_input_prints_one_line_and_creates_no_directory(arguments, message, tmp_path, capsys):
    assert message in get_error_message(capsys, "train", "--out", tmp_path / "run", *arguments)
    assert not (tmp_path / "run").exists()


def test_help_does_not_import_torch():
    code = "import sys, recallrl.scripts.cli; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_output_escapes_control_characters(tmp_path, capsys):
    main(["train", *MINIGRID_FLAGS, "--steps", "1", "--out", str(tmp_path / "\x1b[2Jrun")])
    assert "\\x1b[2Jrun" in capsys.readouterr().out


def test_error_escapes_control_characters(tmp_path, capsys):
    assert "\\x1b[2Jrun is not a run directory" in get_error_message(capsys, "eval", tmp_path / "\x1b[2Jrun")


def test_resume_rejects_explicit_default_and_edited_config(tmp_path, capsys):
    main(["train", *MINIGRID_FLAGS, "--seed", "3", "--core", "gru", "--steps", "1", "--out", str(tmp_path)])
    resume = ["train", "--resume", "--out", tmp_path]
    assert "another seed" in get_error_message(capsys, *resume, "--seed=0")
    assert "another core" in get_error_message(capsys, *resume, "--core", TrainConfig.core)
    file = tmp_path / "config.json"
    file.write_text(file.read_text().replace('"seed": 3', '"seed": 4'))
    assert "config.json was edited" in get_error_message(capsys, *resume)


def test_partial_config_file_does_not_block_directory(tmp_path):
    (tmp_path / ".config.json.partial").write_text("{")
    main(["train", *MINIGRID_FLAGS, "--steps", "1", "--out", str(tmp_path)])
    assert RunDirectory(tmp_path).read_result()["steps"] == 128


def test_rejects_locked_run_directory(tmp_path, capsys):
    with RunDirectory(tmp_path).lock():
        assert "another process" in get_error_message(capsys, "train", *MINIGRID_FLAGS, "--out", tmp_path)


@pytest.mark.parametrize(("fault", "message"), [("raise", "the motor is on fire"), ("reward", "reward is not finite")])
def test_environment_failure_is_reported_and_leaves_checkpoint(fault, message, tmp_path, capsys):
    faulty = ["--env", "Faulty-v0", "--env-kwargs", f"fault={fault}", "--checkpoint-seconds", "0"]
    assert message in get_error_message(capsys, "train", *SMALL, *faulty, "--out", tmp_path)
    assert MemoryPPO.load(tmp_path / "checkpoint.zip").num_timesteps == 256


@pytest.mark.parametrize("signal_number", [pytest.param(signal.SIGTERM, marks=pytest.mark.slow), signal.SIGKILL])
def test_interrupted_run_resumes_bit_for_bit(signal_number, tmp_path):
    command = [
        "train",
        *MINIGRID_FLAGS,
        "--steps",
        "6000",
        "--anneal",
        "True",
        "--scale-rewards",
        "True",
        "--previous-reward",
        "True",
    ]
    main([*command, "--out", str(tmp_path / "uninterrupted")])
    out, interval = tmp_path / "stopped", "0.03" if signal_number == signal.SIGKILL else "99"
    with subprocess.Popen(
        [sys.executable, "-m", "recallrl.scripts", *command, "--out", out, "--checkpoint-seconds", interval]
    ) as process:
        while len(RunDirectory(out).read_metrics()) < 12 and process.poll() is None:
            time.sleep(0.002)
        os.kill(process.pid, signal_number)
    assert MemoryPPO.load(out / "checkpoint.zip").num_timesteps < 6000
    main(["train", "--resume", "--out", str(out)])
    assert read_metrics_without_timing(out) == read_metrics_without_timing(tmp_path / "uninterrupted")
    assert torch.equal(
        *(
            get_weights(MemoryPPO.load(run_directory / "model.zip"))
            for run_directory in (out, tmp_path / "uninterrupted")
        )
    )


def test_long_episode_has_bounded_frame_count(tmp_path):
    cue = ["--env", "recallrl/CueRecall-v0", "--env-kwargs", "delay=449", *SMALL]
    main(["train", *cue, "--steps", "1", "--out", str(tmp_path)])
    main(["watch", str(tmp_path)])
    assert 100 <= Image.open(tmp_path / "episode-0.gif").n_frames <= 201
