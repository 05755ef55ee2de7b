"""Runs commands as independent stages with timeouts, and records their results in one JSON file."""

import json
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

POLL_SECONDS = 0.1
KILL_SECONDS = 2.0
LOG_TAIL_CHARACTERS = 6000
MAX_WARNINGS = 20

Figures = dict[str, Any]


@dataclass(frozen=True)
class Stage:
    """One command. Each callable receives the stage's output directory, or the figures that were read from it."""

    name: str
    command: Sequence[str]
    """Runs in the stage's output directory."""
    environment: dict[str, str] = field(default_factory=dict)
    read_figures: Callable[[Path], Figures] = lambda directory: {}
    """Also called after a failure or a timeout, so that partial progress is recorded."""
    find_error: Callable[[Figures], str | None] = lambda figures: None
    """Returns the reason to fail a command that exited with status 0."""
    is_complete: Callable[[Figures], bool] | None = None
    """Ends a command early, as a success."""
    forbidden_output: str | None = None
    """A regular expression; a line of the log that matches it fails the stage."""
    skip_reason: str | None = None


class StageProcess:
    """A running stage, in its own process group."""

    def __init__(self, stage: Stage, directory: Path) -> None:
        self.stage, self.directory, self.start_time = stage, directory, time.monotonic()
        self.log_path = directory / "stage.log"
        directory.mkdir(parents=True)
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(
                stage.command,
                cwd=directory,
                env=os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"} | stage.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def read_figures(self) -> Figures:
        try:
            return self.stage.read_figures(self.directory)
        except Exception as error:
            return {"read_error": repr(error)}

    def has_finished(self) -> bool:
        return self.process.poll() is not None or self.is_complete()

    def is_complete(self) -> bool:
        return self.stage.is_complete is not None and self.stage.is_complete(self.read_figures())

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # a process that is blocked in a driver may not exit
            self.process.wait(KILL_SECONDS)

    def collect_result(self) -> dict[str, Any]:
        """Kill the process group and return the stage's entry in the results file."""
        exit_code, seconds = self.process.poll(), time.monotonic() - self.start_time
        timed_out = exit_code is None and not self.is_complete()
        if timed_out:
            self.process.send_signal(signal.SIGABRT)  # faulthandler writes the Python stack to the log
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(0.2)
        self.kill()
        log, figures = self.log_path.read_text(encoding="utf-8", errors="replace"), self.read_figures()
        lines = list(dict.fromkeys(log.splitlines()))
        pattern = self.stage.forbidden_output
        error: str | None
        if timed_out:
            error = f"killed after {seconds:.0f} s"
        elif exit_code:
            error = f"exit code {exit_code}"
        else:
            forbidden = (f"unexpected output: {line}" for line in lines if pattern and re.search(pattern, line))
            error = next(forbidden, None) or figures.get("read_error") or self.stage.find_error(figures)
        result = {
            "status": "timeout" if timed_out else "failed" if error else "passed",
            "seconds": round(seconds, 1),
            "command": list(self.stage.command),
            "figures": figures,
            "warnings": [line for line in lines if "Warning:" in line][:MAX_WARNINGS],
        }
        return result | ({"reason": error, "log_tail": log[-LOG_TAIL_CHARACTERS:]} if error else {})


class StageRunner:
    """Rewrites `results_path` after every stage. A stage that never finishes keeps the status "not run"."""

    def __init__(self, stages: Sequence[Stage], work_directory: Path, results_path: Path) -> None:
        self.work_directory, self.results_path, self.start_time = work_directory, results_path, time.monotonic()
        self.results: dict[str, dict[str, Any]] = {stage.name: {"status": "not run"} for stage in stages}
        results_path.parent.mkdir(parents=True, exist_ok=True)
        self.write_results()

    def write_results(self) -> None:
        contents = {"seconds": round(time.monotonic() - self.start_time, 1), "stages": self.results}
        temporary_path = self.results_path.with_name(self.results_path.name + ".tmp")
        temporary_path.write_text(json.dumps(contents, indent=1) + "\n", encoding="utf-8")
        temporary_path.replace(self.results_path)

    def record_result(self, stage: Stage, result: dict[str, Any]) -> None:
        self.results[stage.name] = result
        self.write_results()
        print(f"{time.monotonic() - self.start_time:4.0f} s  {stage.name}: {result['status']}", flush=True)

    def run_stages(self, stages: Sequence[Stage], timeout: float, max_parallel: int = 1) -> None:
        """Start `stages` in order, `max_parallel` at a time, and kill those still running after `timeout` seconds."""
        deadline, pending = time.monotonic() + timeout, list(stages)
        running: list[StageProcess] = []
        try:
            while (pending or running) and time.monotonic() < deadline:
                while pending and len(running) < max_parallel:
                    running += self._start_stage(pending.pop(0))
                time.sleep(POLL_SECONDS)
                for process in [process for process in running if process.has_finished()]:
                    self.record_result(process.stage, process.collect_result())
                    running.remove(process)
        finally:
            for process in running:
                self.record_result(process.stage, process.collect_result())

    def _start_stage(self, stage: Stage) -> list[StageProcess]:
        if stage.skip_reason:
            self.record_result(stage, {"status": "skipped", "reason": stage.skip_reason})
            return []
        try:
            return [StageProcess(stage, self.work_directory / stage.name)]
        except OSError as error:
            self.record_result(stage, {"status": "failed", "reason": str(error)})
            return []

    def has_failures(self) -> bool:
        return any(result["status"] not in ("passed", "skipped") for result in self.results.values())

    def format_table(self) -> str:
        """Return one line per stage, with its numeric figures."""
        lines = []
        for name, result in self.results.items():
            figures = result.get("figures", {})
            numbers = {key: value for key, value in figures.items() if isinstance(value, int | float)}
            details = [f"{key}={value:{',.0f' if abs(value) >= 1000 else '.3g'}}" for key, value in numbers.items()]
            details += [result["reason"][:120]] if "reason" in result else []
            lines.append(f"{name:28} {result['status']:8} {result.get('seconds', 0):4.0f} s  {'; '.join(details)}")
        return "\n".join(lines)
