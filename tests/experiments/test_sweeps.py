import csv
import dataclasses
import errno
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from recallrl.agents import MemoryPPO
from recallrl.experiments import TrainConfig, tune
from recallrl.experiments.runs import RunDirectory
from recallrl.experiments.sizes import compute_core_sizes
from recallrl.experiments.sweeps.comparison import compare, rebuild, write_manifest
from recallrl.experiments.sweeps.jobs import Job, dispatch_jobs
from recallrl.experiments.sweeps.plan import Experiment, plan_runs
from recallrl.experiments.training import train
from recallrl.scripts.cli import main

SMALL = {"steps": 128, "n_envs": 4, "n_steps": 16, "hidden_size": 16, "eval_episodes": 8, "device": "cpu"}
FAULTS = ("raise", "die", "exit")
EXPERIMENT = """
seeds = [0, 1]
cores = ["gated-anchor", { name = "=1+1 <b>$x^$ [red]", core = "lstm" }]

[settings]
steps = 128
n_envs = 4
n_steps = 16
eval_episodes = 8

[[tasks]]
env = "recallrl/CueRecall-v0"
vary = { delay = [1, 3] }
"""


def read_csv(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("match", "measure", "cores"),
    [
        ("parameters", "core_parameters", Experiment().cores),
        ("state", "state_bytes", ["gated-anchor", "anchor", "workspace", "lstm", "gru", "ssm"]),
    ],
)
def test_matches_core_sizes_within_five_percent(match, measure, cores):
    sizes = [
        compute_core_sizes(run.config)[measure] for run in plan_runs(Experiment(cores=cores, seeds=[0], match=match))
    ]
    np.testing.assert_allclose(sizes, sizes[0], rtol=0.05)


def test_core_entry_overrides_match():
    cores = ["gru", {"core": "lstm", "match": "state"}, {"core": "ssm", "match": "none", "hidden_size": 6}, "workspace"]
    gru, lstm, ssm, workspace = (run.config for run in plan_runs(Experiment(cores=cores, seeds=[0])))
    assert (lstm.hidden_size, ssm.hidden_size) == (gru.hidden_size // 2, 6)
    assert compute_core_sizes(workspace)["core_parameters"] == pytest.approx(
        compute_core_sizes(gru)["core_parameters"], rel=0.05
    )


def test_sweep_reports_reuses_runs_and_detects_changes(tmp_path, capsys, in_process_workers):
    file, out = tmp_path / "experiment.toml", tmp_path / "out"
    file.write_text(EXPERIMENT.replace("\n", "\r\n").rstrip(), encoding="utf-8-sig")
    command = ["compare", "--file", str(file), "--out", str(out), "--workers", "1"]
    main(command)
    assert "=1+1 <b>$x^$ [red]" in capsys.readouterr().out
    summary, runs = read_csv(out / "summary.csv"), read_csv(out / "runs.csv")
    assert [row["agent"] for row in summary] == ["gated-anchor", "'=1+1 <b>$x^$ [red]"] * 2
    assert float(summary[0]["median"]) == pytest.approx(np.mean([float(run["success"]) for run in runs[:2]]))
    page = (out / "report.html").read_text()
    assert "&lt;b&gt;" in page and "<b>" not in page and page.count("data:image/png") == 2

    def get_result_mtimes():
        return {path: path.stat().st_mtime_ns for path in out.glob("runs/*/result.json")}

    finished = get_result_mtimes()
    main(command)
    assert get_result_mtimes() == finished and len(finished) == 8
    assert (
        "Reused 8 finished run(s) of 8: gated-anchor on recallrl/CueRecall-v0 delay=1, seed 0, 1;"
        in capsys.readouterr().out
    )
    assert {row["reused"] for row in runs} == {"False"} and {row["reused"] for row in read_csv(out / "runs.csv")} == {
        "True"
    }
    rebuild([out], tmp_path / "again")
    assert read_csv(tmp_path / "again" / "summary.csv") == summary
    assert len(rebuild([path.parent for path in finished], tmp_path / "loose").tables["summary"]) == 4
    main([*command, "--seeds", "0", "--cores", "gated-anchor", "--settings", "gamma=0.123"])
    assert len(get_result_mtimes()) == 10 and len(read_csv(out / "runs.csv")) == 2
    assert "Not reused, because the settings changed" in capsys.readouterr().out
    assert rebuild([out / "sweep-1.json"], tmp_path / "earlier").tables["summary"][0]["seeds"] == 2


@pytest.mark.slow
def test_isolates_failed_runs_and_dead_workers(tmp_path):
    faults = [{"env": "support.toys:Faulty-v0", "env_kwargs": {"fault": fault, "after": 5}} for fault in FAULTS]
    report = compare(Experiment([*faults, "CartPole-v1"], ["none"], [0], settings=SMALL), tmp_path, workers=1)
    first, second, third, fourth = (row["status"] for row in read_csv(tmp_path / "runs.csv"))
    assert "the motor is on fire" in first and "the worker died" in second
    assert "SystemExit: 3" in third and fourth == "finished"
    assert len(report.failures) == 3 and "the motor is on fire" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"cores": ["lstm", "gur"]}, "did you mean 'gru'"),
        ({"cores": ["lstm", "lstm"]}, "appears twice"),
        ({"settings": {"stepz": 1}}, "did you mean 'steps'"),
        ({"settings": {"gamma": "high"}}, "gamma cannot be 'high'"),
        ({"seeds": []}, "seeds must be"),
        ({"tasks": [{"steps": 1}]}, "needs an env or a benchmark"),
    ],
)
def test_rejects_invalid_experiment_before_training(overrides, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        compare(dataclasses.replace(Experiment(["CartPole-v1"]), **overrides), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_rejects_empty_experiment_file(tmp_path):
    (tmp_path / "empty.toml").write_text("\n")
    with pytest.raises(ValueError, match="is empty"):
        Experiment.read(tmp_path / "empty.toml")


@pytest.mark.slow
def test_dask_sweep_survives_worker_loss(tmp_path):
    from distributed import Client, LocalCluster

    task = {"env": "support.toys:Faulty-v0", "env_kwargs": {"fault": "slow", "after": 0}}
    experiment = Experiment([task], ["none"], [0, 1, 2], settings=SMALL)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with (
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster) as client,
    ):
        address, killed = cluster.scheduler_address, []
        command = [
            sys.executable,
            "-m",
            "distributed.cli.dask_worker",
            address,
            "--host",
            "127.0.0.1",
            "--nthreads",
            "1",
        ]
        command += ["--no-nanny", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--name"]
        workers = {name: subprocess.Popen([*command, name], env=environment, cwd=tmp_path) for name in "ab"}

        def kill_busy_worker():
            for _ in range(3000):
                if busy := [worker.name for worker in list(cluster.scheduler.workers.values()) if worker.processing]:
                    workers[busy[0]].send_signal(signal.SIGKILL)
                    return killed.append(busy[0])
                time.sleep(0.02)

        try:
            client.wait_for_workers(2, timeout=120)
            threading.Thread(target=kill_busy_worker, daemon=True).start()
            report = compare(experiment, tmp_path / "cluster", scheduler=address)
            config, space = TrainConfig("CartPole-v1", "none", **SMALL), {"gamma": "0.5..0.9"}
            search = tune(config, tmp_path / "search", 2, space=space, check_seeds=1, scheduler=address, formats=())
        finally:
            for worker in workers.values():
                worker.kill()
                worker.wait()
    assert killed and not report.failures and len(search.tables["trials"]) == 2 and not search.failures
    local = compare(experiment, tmp_path / "local", workers=1)
    assert [run["return"] for run in report.tables["runs"]] == [run["return"] for run in local.tables["runs"]]


def test_sweep_resumes_interrupted_run_from_checkpoint(tmp_path, in_process_workers):
    experiment = Experiment(["recallrl/CueRecall-v0"], ["none"], [0], settings=SMALL | {"steps": 1000})
    (run,) = plan_runs(experiment)
    directory = RunDirectory(tmp_path / "runs" / run.make_job().name)
    with pytest.raises(KeyboardInterrupt):
        train(run.config, directory.path, on_row=lambda _: signal.raise_signal(signal.SIGTERM))
    initial_rows = directory.read_metrics()
    write_manifest(tmp_path, [run])
    assert not compare(experiment, tmp_path, workers=1).failures
    assert (
        directory.read_metrics()[: len(initial_rows)] == initial_rows
        and len(directory.read_metrics()) > len(initial_rows) > 0
    )


def test_sweep_retries_run_that_failed_on_full_disk(tmp_path, monkeypatch, in_process_workers):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    experiment = Experiment(["CartPole-v1"], ["none"], [0], settings=SMALL)
    with monkeypatch.context() as patch:
        patch.setattr(MemoryPPO, "save", raise_disk_full)
        (status,) = compare(experiment, tmp_path, workers=1, formats=()).failures.values()
    assert "No space left" in status
    report = compare(experiment, tmp_path, workers=1, formats=())
    assert not report.failures and report.tables["summary"][0]["seeds"] == 1


def test_multithreaded_dask_worker_that_joins_late_refuses_jobs(tmp_path):
    from distributed import Client, LocalCluster

    options = {"processes": False, "protocol": "inproc://", "dashboard_address": None, "threads_per_worker": 2}
    with LocalCluster(n_workers=0, **options) as cluster, Client(cluster) as client:

        def iter_jobs():
            cluster.scale(1)  # the driver has checked the empty cluster by now
            client.wait_for_workers(1, timeout=60)
            yield Job("late", os.mkdir, ())

        ((_, output),) = dispatch_jobs(iter_jobs(), tmp_path, ["cpu"], None, cluster.scheduler_address)
    assert output.is_system_failure and "--nthreads 1" in RunDirectory(tmp_path / "late").describe_failure()
