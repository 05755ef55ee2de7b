"""The schema of a suite file, and its loader."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from recallrl.common.checks import validate_dataclass
from recallrl.experiments.runs import read_toml

BUILT_IN_SUITES = {path.stem: path for path in Path(__file__).parent.glob("*.toml")}


@dataclass(frozen=True)
class Published:
    mean: float | None = None
    """The mean over all tasks of the suite."""
    scores: dict[str, float] = field(default_factory=dict)
    """The score of each task, where known."""


@dataclass(frozen=True)
class Suite:
    name: str
    tasks: list[str]
    settings: dict[str, Any] = field(default_factory=dict)
    """Options of `train`; the experiment's settings override them."""
    tuned_on: list[str] = field(default_factory=list)
    """Ids or patterns, such as "*Easy-v0", of the tasks on which the agents' defaults were tuned."""
    published: dict[str, Published] = field(default_factory=dict)
    note: str = ""
    """The source of the published scores."""

    def group_tasks(self) -> dict[str, list[str]]:
        tuned = [task for task in self.tasks if any(fnmatchcase(task, pattern) for pattern in self.tuned_on)]
        held_out = [task for task in self.tasks if task not in tuned]
        return {"all": self.tasks} | ({"tuned on": tuned, "not tuned on": held_out} if tuned and held_out else {})


def find_suite_file(name: object) -> Path | None:
    """Return the suite file for `name`, if it is a built-in suite's name or a TOML path; else None."""
    if not isinstance(name, str):
        return None
    return Path(name).absolute() if name.endswith(".toml") else BUILT_IN_SUITES.get(name)


def read_suite(path: Path) -> Suite:
    values = {"name": path.stem, "tasks": []} | read_toml(path)
    suite: Suite = validate_dataclass(Suite, values)
    if not suite.tasks:
        raise ValueError(f"the suite {path} lists no tasks")
    scored_tasks = [task for published in suite.published.values() for task in published.scores]
    for pattern in [*suite.tuned_on, *scored_tasks]:
        if not any(fnmatchcase(task, pattern) for task in suite.tasks):
            raise ValueError(f"{pattern!r} in {path} matches none of its tasks")
    return suite
