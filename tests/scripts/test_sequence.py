import csv
import json
import os
import signal

import pytest
import torch

from recallrl.common import archive
from recallrl.experiments import load_sequence_model, train_sequence
from recallrl.experiments.runs import RunDirectory
from recallrl.scripts.cli import main
from recallrl.sequence_bench import builders
from recallrl.sequence_bench.config import SequenceConfig
from recallrl.sequence_bench.training import Learner
from support.commands import get_error_message


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "corpus.txt").write_text("one fish two fish red fish blue fish\n" * 120)
    return str(tmp_path / "corpus.txt")


@pytest.mark.parametrize(("core", "low", "high"), [("hybrid", 0.99, 1), ("workspace", 0.99, 1), ("none", 0.4, 0.6)])
def test_delayed_bit_is_learned_only_with_memory(core, low, high, tmp_path):
    result = train_sequence(SequenceConfig(core=core, task_kwargs={"gap": 16}, steps=300, device="cpu"), tmp_path)
    assert low <= result["accuracy"] <= high and low <= result["curves"]["probe"]["y"][-1] <= high


def test_interrupted_run_resumes_bit_for_bit_and_keeps_best_weights(corpus, tmp_path):
    options = {"file": corpus, "context": 8}
    config = SequenceConfig("text", task_kwargs=options, steps=60, hidden_size=16, learning_rate=0.02, device="cpu")
    result = train_sequence(config, tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        train_sequence(
            config, tmp_path / "stopped", on_row=lambda row: row["step"] == 21 and os.kill(os.getpid(), signal.SIGTERM)
        )
    main(["sequence", "--resume", "--out", str(tmp_path / "stopped")])
    (uninterrupted, benchmark), (resumed, _) = (load_sequence_model(tmp_path / name) for name in ("whole", "stopped"))
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)
    rows = RunDirectory(tmp_path / "stopped").read_metrics()
    assert [row["step"] for row in rows] == list(range(1, 61))
    assert benchmark.score(uninterrupted, "valid") == pytest.approx(
        min(row["perplexity"] or 99 for row in rows), rel=1e-4
    )
    assert result["perplexity"] < 1.3


def test_progress_total_comes_from_preset(tmp_path, capsys):
    main(["sequence", "--core", "none", "--task-kwargs", "gap=2", "--device", "cpu", "--out", str(tmp_path)])
    updates = [int(line.split()[0]) for line in capsys.readouterr().out.splitlines() if " updates " in line]
    assert updates[1:] == list(range(20, 201, 20))


@pytest.mark.slow
def test_compare_sweeps_benchmark_and_labels_enwik8_subset(tmp_path, capsys):
    (tmp_path / "part").write_bytes(b"<mediawiki " * 200)
    options = [
        "--vary",
        f"file={tmp_path / 'part'}",
        "context=8",
        "--settings",
        "hidden_size=32",
        "device=cpu",
        "--workers",
        "1",
    ]
    main(
        [
            "compare",
            "--benchmarks",
            "enwik8",
            "--cores",
            "gated-anchor",
            "anchor",
            "--seeds",
            "0",
            "--steps",
            "3",
            *options,
            "--out",
            str(tmp_path / "out"),
        ]
    )
    with (tmp_path / "out" / "summary.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["matched"] for row in rows] == ["True", "True"]
    for text in (rows[0]["task"], capsys.readouterr().out, (tmp_path / "out" / "report.html").read_text()):
        assert "only its first 2,200 bytes" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--core", "attention", "--horizon", "1000000000"], "GiB, mostly for the state"),
        (["--task-kwargs", "gap=1000000000"], "GiB, mostly for one batch"),
        (["--core", "lstm", "--hidden-size", "1000000"], "GiB, mostly for the weights"),
        (["--n-layers", "1000000000"], "GiB"),
        (["--dropout", "1"], "dropout"),
        (["--step-dropout", "1"], "step_dropout must be less than 1"),
        (["--output-dropout", "-0.1"], "output_dropout"),
        (["--task-kwargs", "gapp=3"], "did you mean 'gap'"),
    ],
)
def test_invalid_input_prints_one_line_and_creates_no_directory(arguments, message, tmp_path, capsys):
    assert message in get_error_message(capsys, "sequence", "--out", tmp_path / "run", *arguments)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_muon_updates_only_backbone_matrices(corpus, optimizer):
    options = {"file": corpus, "context": 8, "level": "byte"}
    config = builders.resolve_config(
        SequenceConfig("text", "gru", task_kwargs=options, hidden_size=16, optimizer=optimizer)
    )
    learner = Learner(config, builders.build_benchmark(config))
    learner.update()
    for name, weight in learner.model.named_parameters():
        uses_muon = optimizer == "muon" and name.startswith("backbone.") and weight.dim() == 2
        if weight.grad is not None:
            assert ("velocity" in learner.optimizer.state[weight]) == uses_muon, name


def test_non_finite_gradient_never_reaches_checkpoint(tmp_path, monkeypatch):
    update = Learner.update

    def update_with_nan_gradient(learner):
        if learner.updates == 2:
            learner.model.norm.weight.register_hook(lambda gradient: gradient * torch.nan)
        return update(learner)

    monkeypatch.setattr(Learner, "update", update_with_nan_gradient)
    with pytest.raises(FloatingPointError):
        train_sequence(SequenceConfig(task_kwargs={"gap": 2}, stop_score=2), tmp_path, checkpoint_seconds=0)
    saved = archive.read(tmp_path / "checkpoint.zip", [])
    assert saved["updates"] == 2 and all(value.isfinite().all() for value in saved["weights"].values())


@pytest.mark.parametrize(
    ("width", "message"), [(8, "does not describe this run's"), (2**28, "larger than the weights")]
)
def test_rejects_config_whose_sizes_differ_from_weights(width, message, tmp_path):
    train_sequence(SequenceConfig(task_kwargs={"gap": 2}, steps=1), tmp_path)
    description = RunDirectory(tmp_path).read_metadata()
    description["config"]["width"] = width
    (tmp_path / "config.json").write_text(json.dumps(description))
    with pytest.raises(ValueError, match=message):
        load_sequence_model(tmp_path)


@pytest.mark.parametrize(
    ("schedule", "expected"), [("trapezoid", [1 / 30, 1, 1, 0.5]), ("cosine", [1 / 30, 0.8536, 0.5, 0.1464])]
)
def test_learning_rate_follows_schedule(schedule, expected):
    config = builders.resolve_config(SequenceConfig(core="gru", task_kwargs={"gap": 2}, steps=1000, schedule=schedule))
    learner, rates = Learner(config, builders.build_benchmark(config)), []
    for update in (0, 250, 500, 750):
        learner.updates = update
        learner.update()
        rates.append(learner.optimizer.param_groups[0]["lr"] / config.learning_rate)
    assert rates == pytest.approx(expected, abs=1e-4)
