import dataclasses
import errno
import json
from concurrent.futures import BrokenExecutor

import optuna
import pytest

from recallrl.experiments import TrainConfig, training, tune
from recallrl.experiments.runs import RunDirectory
from recallrl.experiments.sweeps import jobs
from recallrl.experiments.tracker import STOP
from recallrl.experiments.tuning.space import apply_options, build_default_space, build_distributions
from recallrl.scripts.cli import main
from support.commands import get_error_message

SMALL = {"n_envs": 4, "n_steps": 8, "batch_size": 32, "hidden_size": 8, "eval_episodes": 40, "device": "cpu"}
FROZEN = TrainConfig("support.counted:Counted", "none", steps=256, learning_rate=0.0, n_epochs=2, **SMALL)
DISK_FULL = OSError(errno.ENOSPC, "No space left on device")
RATES = {"learning_rate": [0.0, 0.03]}
pytestmark = pytest.mark.usefixtures("in_process_workers")


@pytest.fixture(autouse=True)
def skip_figures(monkeypatch):
    monkeypatch.setattr(training, "plot_learning_curve", lambda *_: None)


def test_interrupted_search_resumes_prunes_and_writes_best_json(tmp_path, monkeypatch):
    monkeypatch.setattr("recallrl.experiments.tuning.search.TRIALS_BEFORE_PRUNING", 1)
    out = tmp_path / "50% ?"
    try:
        with pytest.raises(KeyboardInterrupt, match="continues"):
            tune(FROZEN, out, 6, space=RATES, workers=1, on_done=lambda *_: STOP.set())
    finally:
        STOP.clear()
    (stopped,) = out.glob("trials/*/checkpoint.zip")
    report = tune(FROZEN, out, 6, space=RATES, check_seeds=2, workers=1, formats=())
    trials = report.tables["trials"]
    assert sorted(row["trial"] for row in trials) == list(range(6)) and len(list(out.glob("trials/*"))) == 6
    assert not stopped.exists() and trials[0]["learning_rate"] == 0.03
    assert any(row["status"] == "pruned" and row["trained"] < 256 and row["learning_rate"] == 0 for row in trials)
    assert {run["seed"] for run in report.tables["check"]} == {100_000, 100_001}

    main(["train", "--file", str(out / "best.json"), "--out", str(tmp_path / "run")])
    assert RunDirectory(tmp_path / "run").read_result()["return"] > 0.9
    assert TrainConfig.read(out / "best.json").learning_rate == 0.03
    with pytest.raises(ValueError, match="the options changed"):
        tune(dataclasses.replace(FROZEN, steps=64), out, 6, space=RATES)


def test_keeps_defaults_unless_best_trial_beats_them(tmp_path, capsys):
    settings = [f"{name}={value}" for name, value in (SMALL | {"learning_rate": 0.03}).items()]
    search = ["--cores", "none", "--space", "learning_rate=1e-9..1e-8", "--trials", "1", "--check-seeds", "1"]
    main(
        [
            "tune",
            "--env",
            FROZEN.env,
            "--steps",
            "128",
            "--settings",
            *settings,
            "core=none",
            *search,
            "--out",
            str(tmp_path),
        ]
    )
    assert "did not beat the defaults" in capsys.readouterr().out
    assert json.loads((tmp_path / "best.json").read_text())["learning_rate"] == 0.03


def test_default_space_preserves_explicit_options_and_annealing():
    config = TrainConfig("CartPole-v1", gamma=0.5)
    defaults = training.resolve_config(config)
    space = build_distributions(build_default_space(config, defaults))
    assert {"core", "learning_rate", "hidden_size"} <= space.keys() and "gamma" not in space
    assert training.resolve_config(apply_options(config, {"learning_rate": 0.1})).anneal == defaults.anneal


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--space", "gama=[0.5]"], "did you mean 'gamma'"),
        (["--space", "gamma=0.5"], "needs a list"),
        (["--space", "gamma=0.5..2"], "gamma must be"),
        (["--space", "steps=[1,2]"], "cannot be searched"),
        (["--space", "gamma=[0.5]", "--cores", "gur"], "did you mean 'gru'"),
    ],
)
def test_rejects_invalid_space_before_first_trial(arguments, message, tmp_path, capsys):
    assert message in get_error_message(capsys, "tune", "--env", "CartPole-v1", *arguments, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def inject_failures(patch, error, indices):
    """Make the trials `indices` raise `error`. A `BrokenExecutor` simulates a killed worker."""
    train, execute_job = training.train, jobs.execute_job

    def train_or_fail(config, *args, **kwargs):
        if config.seed in indices:
            raise error
        return train(config, *args, **kwargs)

    def execute_or_die(job, out):
        if job.arguments[0].seed in indices:
            raise error
        return execute_job(job, out)

    if isinstance(error, BrokenExecutor):
        patch.setattr(jobs, "execute_job", execute_or_die)
    else:
        patch.setattr(training, "train", train_or_fail)


def run_short_search(out, trial_count):
    config, space = dataclasses.replace(FROZEN, steps=32), {"gamma": "0.5..0.9"}
    report = tune(config, out, trial_count, space=space, check_seeds=1, workers=1, formats=())
    return sorted(report.tables["trials"], key=lambda row: row["trial"])


@pytest.mark.parametrize(
    ("error", "is_retried"),
    [(DISK_FULL, True), (MemoryError(), True), (BrokenExecutor("SIGKILL"), True), (FloatingPointError("NaN"), False)],
    ids=lambda value: type(value).__name__,
)
def test_next_search_retries_system_failures_only(error, is_retried, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        inject_failures(patch, error, [0])
        failed, finished = run_short_search(tmp_path, 2)
    assert failed["status"].startswith("failed") and finished["status"] == "finished"
    study = optuna.load_study(study_name="recallrl", storage=f"sqlite:///{tmp_path / 'study.db'}")
    assert [trial.state.name for trial in study.trials] == ["FAIL", "COMPLETE"]  # the sampler ignores FAIL

    first, second = run_short_search(tmp_path, 2)
    assert (first["status"] == "finished") == is_retried
    assert first["gamma"] == failed["gamma"] and second == finished


def test_full_disk_stops_sampling_and_consumes_no_budget(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        inject_failures(patch, DISK_FULL, range(5))
        with pytest.raises(OSError, match="No space left"):
            run_short_search(tmp_path, 5)
    assert len(list(tmp_path.glob("trials/*"))) == 3
    assert [row["status"] for row in run_short_search(tmp_path, 5)] == ["finished"] * 5


def test_persistent_system_failures_do_not_block_new_trials(tmp_path, monkeypatch):
    inject_failures(monkeypatch, MemoryError(), range(3))
    with pytest.raises(OSError, match="MemoryError"):
        run_short_search(tmp_path, 4)
    assert run_short_search(tmp_path, 4)[3]["status"] == "finished"
