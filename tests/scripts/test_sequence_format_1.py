"""Run directories written by release 0.1.0. `ssm-stopped` is `ssm-finished`, interrupted after 7 of its 12 updates."""

import shutil
from pathlib import Path

import pytest
import torch

from recallrl.experiments import load_sequence_model, train_sequence
from recallrl.experiments.runs import RunDirectory
from recallrl.scripts.cli import main
from recallrl.sequence_bench import SequenceConfig
from support.commands import get_error_message


@pytest.fixture(autouse=True)
def old_runs(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "sequence-format-1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_finished_run_reproduces_saved_score():
    model, text = load_sequence_model("ssm-finished")
    assert text.score(model, "test") == pytest.approx(
        RunDirectory("ssm-finished").read_result()["perplexity"], rel=1e-4
    )


def test_resumed_run_matches_released_weights():
    main(["sequence", "--resume", "--out", "ssm-stopped"])
    resumed, uninterrupted = (load_sequence_model(name)[0].state_dict() for name in ("ssm-stopped", "ssm-finished"))
    torch.testing.assert_close(resumed, uninterrupted, rtol=1e-3, atol=1e-4)


def test_python_resume_uses_saved_presets():
    saved = RunDirectory("ssm-stopped").read_metadata()["config"]
    explicit = {name: saved[name] for name in ("benchmark", "core", "task_kwargs", "seed", "device", "precision")}
    result = train_sequence(SequenceConfig(**explicit), "ssm-stopped", resume=True)
    assert result["perplexity"] == pytest.approx(RunDirectory("ssm-finished").read_result()["perplexity"], rel=1e-3)


def test_resume_rejects_other_optimizer(capsys):
    assert "another optimizer" in get_error_message(
        capsys, "sequence", "--resume", "--out", "ssm-stopped", "--optimizer", "muon"
    )
