import dataclasses
import importlib
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

import gymnasium as gym
import pytest

from recallrl.experiments import Experiment, TrainConfig, compare, provenance
from recallrl.experiments.provenance import compute_provenance, find_changes, select_code
from recallrl.experiments.sweeps.plan import plan_runs

FILES = {
    "my_task.py": "import gymnasium as gym\ngym.register('Mine-v0', 'my_package.world:World')\n",
    "my_package/__init__.py": "",
    "my_package/world.py": """
import importlib
from support.counted import Counted
from .rules import reward

class World(Counted):
    def __init__(self, **options):
        super().__init__()

    def step(self, action):
        return 0, reward.REWARD, True, False, {}

    def render(self):
        import my_late, my_installed
        importlib.import_module("my_dynamic")
        open("table.csv")
""",
    "my_package/rules/reward.py": "REWARD = 1.0\n",
    "my_package/table.csv": "",
    "my_late.py": "",
    "my_dynamic.py": "",
    "my_core.py": "import my_maths\nfrom support.toys import Leaky\n",
    "my_maths.py": "",
    "my_unrelated.py": "",
    "maze.txt": "",
    "levels/first/map.txt": "",
    "site-packages/my_installed.py": "",
    "site-packages/my_installed-1.dist-info/METADATA": "Name: my-installed\nVersion: 1\nRequires-Dist: my-engine>=1\n",
    "site-packages/my_installed-1.dist-info/RECORD": "my_installed.py,sha256=a,0\n",
    "site-packages/my_engine-1.dist-info/METADATA": "Name: my-engine\nVersion: 1\n",
}
CONFIG = TrainConfig("my_task:Mine-v0", "my_core:Leaky", env_kwargs={"maps": ["maze.txt"], "directory": "levels"})
SMALL = {"steps": 64, "n_envs": 4, "n_steps": 16, "hidden_size": 16, "eval_episodes": 2, "device": "cpu"}


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.setattr(provenance, "_get_distributions_by_module", cache(metadata.packages_distributions))
    yield
    gym.registry.pop("Mine-v0", None)
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]
    importlib.invalidate_caches()


def test_detects_edits_to_run_inputs_only(project):
    expected = {
        "my_task.py": ["module my_task"],
        "my_package/__init__.py": ["module my_package"],
        "my_package/world.py": ["module my_package.world"],
        "my_package/rules/reward.py": ["module my_package.rules.reward"],
        "my_package/table.csv": ["file table.csv"],
        "my_late.py": ["module my_late"],
        "my_dynamic.py": ["module my_dynamic"],
        "my_core.py": ["module my_core"],
        "my_maths.py": ["module my_maths"],
        "maze.txt": ["file maze.txt"],
        "levels/first/map.txt": ["file levels/first/map.txt"],
        "site-packages/my_installed-1.dist-info/RECORD": ["package my-installed"],
        "my_unrelated.py": [],
    }
    before = compute_provenance(CONFIG)
    for name, changed in expected.items():
        Path(name).write_text(FILES[name] + "# sha256=b\n")
        after = compute_provenance(CONFIG)
        assert find_changes(before, after) == changed
        before = after
    Path("site-packages/my_engine-1.dist-info/METADATA").write_text("Name: my-engine\nVersion: 2\n")
    assert find_changes(before, compute_provenance(CONFIG)) == ["package my-engine"]
    assert {"recallrl", "Python", "package torch", "package gymnasium"} <= before.keys()


def test_digest_covers_recallrl_source(tmp_path, monkeypatch):
    monkeypatch.setattr(provenance, "files", lambda _: tmp_path)
    digests = set()
    for text in ("gamma = 0.9", "gamma = 0.8"):
        (tmp_path / "settings.py").write_text(text)
        digests.add(provenance._hash_recallrl_source.__wrapped__())
    assert len(digests) == 2


@pytest.mark.slow
def test_sweep_retrains_after_edit_and_keeps_stale_run(project):
    experiment, reward_module = (
        Experiment([CONFIG.env], ["none"], [0], settings=SMALL),
        Path("my_package/rules/reward.py"),
    )
    returns, notices = [], []
    for text in ("REWARD = 1.0\n", "REWARD = 25.0\n", "REWARD = 1.0\n"):
        reward_module.write_text(text)
        report = compare(experiment, "out", workers=1)
        returns.append(report.tables["runs"][0]["return"])
        notices.append(report.notices[:1])
    assert returns == [1, 25, 1] and len(list(Path("out").glob("runs/*/result.json"))) == 2
    assert notices == [
        [],
        ["Not reused, because module my_package.rules.reward changed: none on my_task:Mine-v0, seed 0."],
        ["Reused 1 finished run(s) of 1: none on my_task:Mine-v0, seed 0."],
    ]


def test_worker_rejects_code_edited_after_planning(project):
    (run,) = plan_runs(Experiment([CONFIG.env], ["none"], [0], settings=SMALL))
    Path("my_late.py").write_text("edited = True")
    job = run.make_job()
    with pytest.raises(ValueError, match="module my_late changed since this sweep was planned"):
        job.function(*job.arguments, Path("run"))
    # A cluster's worker outlives the sweep, and keeps its imported modules.
    Path("my_late.py").write_text("edited = 'again'")
    job = dataclasses.replace(run, provenance=select_code(compute_provenance(run.config))).make_job()
    with pytest.raises(ValueError, match="new workers"):
        job.function(*job.arguments, Path("run"))


def test_job_name_depends_on_benchmark_fingerprint(monkeypatch):
    experiment, names = Experiment([{"benchmark": "delayed-bit"}], ["gru"], [0]), set()
    for fingerprint in ("one", "another"):
        monkeypatch.setattr("recallrl.sequence_bench.Benchmark.fingerprint", lambda _, text=fingerprint: text)
        names.add(plan_runs(experiment)[0].make_job().name)
    assert len(names) == 2
