"""The run directory: config.json, metrics.jsonl, curve.png, model.zip and, once finished, result.json."""

import dataclasses
import json
import math
import platform
import shutil
import tomllib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

from recallrl.common.archive import open_atomic
from recallrl.common.devices import resolve_device
from recallrl.experiments.provenance import PACKAGES, compute_digest, compute_provenance

FORMAT_VERSION = 2
HARDWARE_SETTINGS = ("device", "cuda_graphs", "bf16", "triton", "threads")
MUTABLE_SETTINGS = (*HARDWARE_SETTINGS, "env_workers", "tensorboard")  # may change on resume
MANIFEST = "sweep.json"
# The implicit values of settings that format 1 lacks.
LEGACY_AGENT_VALUES: dict[str, Any] = {"wrappers": [], "frame_stack": None, "start_from": None}
LEGACY_SEQUENCE_VALUES: dict[str, Any] = {"optimizer": "adamw", "schedule": "cosine", "input_width": None}
LEGACY_SEQUENCE_VALUES |= dict.fromkeys(["step_dropout", "output_dropout", "adversarial"], 0.0)


def write_json(path: Path, contents: Any) -> None:
    with open_atomic(path) as file:
        file.write(json.dumps(contents, indent=1).encode() + b"\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error


def read_toml(path: Path | str) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not TOML in UTF-8: {error}") from error


def read_options(path: Path | str) -> dict[str, Any]:
    options = read_json(Path(path)) if Path(path).suffix == ".json" else read_toml(path)
    if not isinstance(options, dict) or not options:
        raise ValueError(f"{path} contains no options")
    return options


def adapt_to_hardware(saved: dict[str, Any]) -> dict[str, Any]:
    """Return the configuration `saved`, with device="auto" if its device is unavailable."""
    try:
        resolve_device(saved["device"])
    except ValueError:
        return saved | {"device": "auto"}
    return saved


def fill_unset(config: Any, saved: Any, also_unset: Collection[str] = ()) -> Any:
    """Return `config` with its None fields and `also_unset` taken from `saved`, not from the current defaults."""
    names = [name for name, value in vars(config).items() if value is None or name in also_unset]
    return dataclasses.replace(config, **{name: getattr(saved, name) for name in names})


def _compute_checksum(config: dict[str, Any]) -> str:
    return compute_digest({name: value for name, value in config.items() if name not in HARDWARE_SETTINGS})


class RunDirectory:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.model, self.checkpoint = self.path / "model.zip", self.path / "checkpoint.zip"
        self.best, self.pruned_file = self.path / "best.zip", self.path / "pruned.txt"
        self.config_file, self.metrics_file = self.path / "config.json", self.path / "metrics.jsonl"
        self.result_file, self.error_file = self.path / "result.json", self.path / "error.txt"

    def check_ready(self, config: Any, resume: bool) -> None:
        """Raise unless the directory is unused (new run), or was started with `config` (resumed run)."""
        if not resume:
            if self.is_used():
                raise ValueError(f"{self.path} already exists; choose another --out, or continue its run with --resume")
            return
        saved, requested = self.read_config(), json.loads(json.dumps(dataclasses.asdict(config)))
        stored = self.read_metadata()
        if "checksum" in stored and stored["checksum"] != _compute_checksum(stored["config"]):
            raise ValueError(f"{self.config_file} was edited after its run began; undo that, or start a new run")
        # Format 1 stores a core that the baseline never used.
        mutable = [*MUTABLE_SETTINGS, "core"] if saved.get("algorithm") == "RecurrentPPO" else MUTABLE_SETTINGS
        if changed := [name for name in saved if name not in mutable and saved[name] != requested.get(name)]:
            raise ValueError(f"{self.path} was started with another {', '.join(changed)}")

    def is_used(self) -> bool:
        """Return whether the path has contents, ignoring the lock and partial files of a run killed at startup."""
        if not self.path.is_dir():
            return self.path.exists()
        return any(not (file.match(".lock") or file.match(".*.partial")) for file in self.path.iterdir())

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the directory's lock. The operating system releases it if the process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            acquired_lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise ValueError(f"another process is writing to {self.path}") from None
        with acquired_lock:
            yield

    @contextmanager
    def claim(self, config: Any, resume: bool, **labels: Any) -> Iterator[None]:
        with self.lock():
            self.check_ready(config, resume)
            if not resume:
                fields = json.loads(json.dumps(dataclasses.asdict(config)))
                stored = {"format": FORMAT_VERSION, "config": fields, "checksum": _compute_checksum(fields), **labels}
                versions = {"python": platform.python_version()}
                versions |= {package: version(package) for package in ("recallrl", *PACKAGES)}
                stored |= {"versions": versions, "machine": platform.machine(), "cpus": psutil.cpu_count()}
                write_json(self.config_file, stored | {"provenance": compute_provenance(config)})
            yield

    def extend(self, config: Any, steps_done: int) -> None:
        """Reopen the run with the budget of `config`. The run stays resumable if this is killed at any point."""
        if (self.path.resolve().parent.parent / MANIFEST).exists():
            raise ValueError(f"{self.path} belongs to a sweep, which requires a fixed budget; use --start-from instead")
        if self.result_file.exists():
            with self.model.open("rb") as model, open_atomic(self.checkpoint) as checkpoint:
                shutil.copyfileobj(model, checkpoint)
            for file in (self.result_file, self.model):
                file.replace(file.with_stem(f"{file.stem}-{steps_done}"))
        stored = read_json(self.config_file)
        extension = {"at_step": steps_done, "earlier_budget": stored["config"]["steps"]}
        stored.setdefault("extensions", []).append(extension | {"provenance": compute_provenance(config)})
        stored["config"] |= {"steps": config.steps, "stop_success": config.stop_success}
        if "checksum" in stored:
            stored["checksum"] = _compute_checksum(stored["config"])
        write_json(self.config_file, stored)

    def finish(self, result: dict[str, Any]) -> None:
        write_json(self.result_file, result)
        self.checkpoint.unlink(missing_ok=True)

    def read_metadata(self) -> dict[str, Any]:
        if not self.config_file.is_file():
            raise ValueError(f"{self.path} is not a run directory: it has no config.json")
        description = read_json(self.config_file)
        if not isinstance(description, dict) or not {"format", "config"} <= description.keys():
            raise ValueError(f"{self.config_file} does not describe a recallrl run")
        if (stored := description["format"]) > FORMAT_VERSION:
            raise ValueError(f"{self.path} has format {stored}, newer than {FORMAT_VERSION}; upgrade recallrl")
        return description

    def read_config(self) -> dict[str, Any]:
        """Return the stored configuration, with legacy values for the settings that were added later."""
        saved = self.read_metadata()["config"]
        return (LEGACY_SEQUENCE_VALUES if "benchmark" in saved else LEGACY_AGENT_VALUES) | saved

    def append_metrics(self, row: dict[str, Any]) -> None:
        rounded = {name: _round_metric(value) for name, value in row.items()}
        with self.metrics_file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(rounded) + "\n")

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return the complete metrics rows; a killed run may leave a partial one."""
        text = self.metrics_file.read_text(encoding="utf-8-sig") if self.metrics_file.exists() else ""
        return [json.loads(line) for line in text.splitlines() if line.endswith("}")]

    def truncate_metrics(self, step: int) -> None:
        rows = [row for row in self.read_metrics() if row["step"] <= step]
        with open_atomic(self.metrics_file) as file:
            file.writelines(json.dumps(row).encode() + b"\n" for row in rows)

    def describe_failure(self) -> str:
        """Return the status of a run without a result: "pruned", "unfinished" or "failed: CAUSE"."""
        if self.pruned_file.exists():
            return "pruned"
        if not self.error_file.exists():
            return "unfinished"
        return "failed: " + self.error_file.read_text(encoding="utf-8").strip().splitlines()[-1]

    def read_result(self) -> dict[str, Any] | None:
        return read_json(self.result_file) if self.result_file.exists() else None


def _round_metric(value: Any) -> Any:
    """Round a float to five digits to keep the file small. Non-finite values become None: JSON has no NaN."""
    if not isinstance(value, float):
        return value
    return float(f"{value:.5g}") if math.isfinite(value) else None
