import pytest

from recallrl.envs.registry import find_spec
from recallrl.experiments import Experiment, rebuild
from recallrl.experiments.runs import RunDirectory, write_json
from recallrl.experiments.suites.suite import BUILT_IN_SUITES, read_suite
from recallrl.experiments.sweeps.comparison import write_manifest
from recallrl.experiments.sweeps.plan import plan_runs

SUITE = """
tasks = ["CartPole-v1", "Acrobot-v1", "MountainCar-v0"]
settings = { steps = 77, eval_episodes = 3 }
tuned_on = ["Cart*"]
note = "From our old paper."
published.old = { mean = 0.25, scores = { Acrobot-v1 = 7 } }
"""


def write_result(out, run, score):
    directory = RunDirectory(out / "runs" / run.make_job().name)
    sizes = {"parameters": 1, "core_parameters": 1, "state_bytes": 1, "steps": 1, "seconds": 1}
    directory.path.mkdir(parents=True)
    write_json(directory.config_file, {"format": 2, "config": vars(run.config)})
    directory.finish({"return": score, "success": None} | sizes)


def test_suite_expands_to_tasks_and_averages_groups_separately(tmp_path):
    file, out = tmp_path / "mine.toml", tmp_path / "out"
    file.write_text(SUITE)
    runs = plan_runs(Experiment([str(file)], ["none"], [0, 1], "none", {"eval_episodes": 2}))
    assert {(run.config.steps, run.config.eval_episodes) for run in runs} == {(77, 2)}
    for run, score in zip(runs, [1, 3, 4, 6, 10, 12], strict=True):
        write_result(out, run, score)
    write_manifest(out, runs)
    report = rebuild([out], out)
    measured, published = (list(row.values()) for row in report.formatted_tables["mine: mean over tasks"])
    assert measured == ["none", "6.000", "2.000", "8.000"]
    assert published == ["old (published)", "0.250", "–", "7.000 (1 of 2)"]
    assert report.formatted_tables["mine: each task"][1] == {
        "task": "Acrobot-v1",
        "none": "5.000",
        "old (published)": "7.000",
    }
    assert "From our old paper." in (out / "report.html").read_text()

    file.write_text(SUITE.replace("Cart*", "Kart*"))
    with pytest.raises(ValueError, match="none of its tasks"):
        rebuild([out], out)


def test_popgym_suite_lists_39_registered_tasks():
    tasks = read_suite(BUILT_IN_SUITES["popgym"]).tasks
    assert len({find_spec(task).id for task in tasks}) == 39
