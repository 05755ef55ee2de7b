"""Reports on existing directories, including those of format 1 (stored without their figures)."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from recallrl.experiments import Experiment, Protocol, TrainConfig, adapt, compare, rebuild, train
from recallrl.experiments.runs import RunDirectory
from recallrl.scripts.cli import main
from support.commands import get_error_message

pytestmark = pytest.mark.usefixtures("defer_capture")

FIXTURES = Path(__file__).parent.parent / "fixtures" / "folders-format-1"
SETTINGS = {"steps": 256, "n_envs": 4, "n_steps": 16, "hidden_size": 8, "eval_episodes": 20, "device": "cpu"}


@pytest.fixture
def legacy(tmp_path):
    return shutil.copytree(FIXTURES, tmp_path / "old")


def read_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file() and file.name != ".lock"}


def test_format_1_run_reproduces_evaluation_and_report(legacy, capsys):
    result = RunDirectory(legacy / "run").read_result()
    main(["eval", str(legacy / "run")])
    assert f"success {result['success']:.1%}, return {result['return']:.3f}" in capsys.readouterr().out
    main(["train", "--resume", "--out", str(legacy / "run")])
    (summary,) = rebuild([legacy / "run"], legacy / "report").tables["summary"]
    assert (summary["agent"], summary["median"]) == ("gru", result["success"])


def test_format_1_sweep_reports_and_resumes(legacy):
    sweep = legacy / "compare"
    with (sweep / "summary.csv").open() as file:
        (reported,) = csv.DictReader(file)
    (summary,) = rebuild([sweep], sweep).tables["summary"]
    assert (summary["seeds"], summary["failed"], summary["median"]) == (1, 1, float(reported["iqm"]))
    (unfinished,) = (RunDirectory(path.parent) for path in sweep.glob("runs/*/checkpoint.zip"))
    initial_rows = unfinished.read_metrics()
    main(["train", "--resume", "--out", str(unfinished.path)])
    assert unfinished.read_metrics()[: len(initial_rows)] == initial_rows and unfinished.read_result()["steps"] == 256
    (summary,) = rebuild([sweep], sweep).tables["summary"]
    assert (summary["agent"], summary["seeds"], summary["failed"]) == ("gru", 2, 0)


def test_format_1_run_rejects_edited_config(legacy, capsys):
    (file,) = (path.with_name("config.json") for path in legacy.glob("compare/runs/*/checkpoint.zip"))
    stored = json.loads(file.read_text())
    stored["config"] |= {"gamma": 0.5, "hidden_size": 16}
    file.write_text(json.dumps(stored))
    line = get_error_message(capsys, "train", "--resume", "--out", file.parent)
    assert "was edited" in line and "gamma" in line and "hidden_size" in line


def test_format_1_runs_are_stale_kept_and_not_pooled(legacy):
    sweep = legacy / "compare"
    before = read_files(sweep / "runs")
    task = {"env": "recallrl/CueRecall-v0", "env_kwargs": {"delay": 1}}
    report = compare(Experiment([task], ["gru"], [0], settings=SETTINGS), sweep, workers=1)
    assert "Not reused, because an earlier release" in report.notices[0] and not report.failures
    assert before.items() < read_files(sweep / "runs").items()
    both = rebuild([sweep / "sweep-1.json", sweep], legacy / "both").tables["summary"]
    assert [(row["seeds"], row["failed"]) for row in both] == [(1, 1), (1, 0)]


@pytest.mark.slow
def test_format_1_adapt_directory_reproduces_scores(legacy):
    with (legacy / "adapt" / "runs.csv").open() as file:
        reported = {(row["agent"], row["condition"]): float(row["score"]) for row in csv.DictReader(file)}
    del reported["gru", "learning online"]  # which follows today's training
    report = adapt([legacy / "adapt"], legacy / "adapt", Protocol({"given": {"period": 8}}, 40, 0, 2), workers=1)
    scores = {(row["agent"], row["condition"]): row["score"] for row in report.tables["runs"]}
    assert {key: scores[key] for key in reported} == pytest.approx(reported)
    assert rebuild([legacy / "adapt"], legacy / "report").tables["summary"][0]["seeds"] == 1


def test_does_not_overwrite_unrelated_report(legacy):
    rebuild([legacy / "run"], legacy / "report")
    before = read_files(legacy)
    for sources, out in [(["run"], "compare"), (["adapt"], "adapt"), (["adapt"], "report")]:
        with pytest.raises(ValueError, match="choose another --out"):
            rebuild([legacy / source for source in sources], legacy / out)
    with pytest.raises(ValueError, match="report of `compare`"):
        adapt([legacy / "adapt"], legacy / "compare")
    assert read_files(legacy) == before
    assert len(rebuild([legacy / "run", legacy / "adapt"], legacy / "report").tables["summary"]) == 2


def test_pools_runs_that_differ_in_seed_only(tmp_path):
    for seed, gamma in enumerate([0.5, 0.9, 0.5]):
        train(TrainConfig("CartPole-v1", "none", seed, gamma=gamma, **SETTINGS), tmp_path / str(seed))
    summary = rebuild([tmp_path / name for name in "012"], tmp_path / "report").tables["summary"]
    assert [(row["agent"], row["seeds"]) for row in summary] == [("none (gamma=0.5)", 2), ("none (gamma=0.9)", 1)]
