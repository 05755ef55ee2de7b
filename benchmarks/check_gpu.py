"""Test, train and time every GPU path in one run, and write one JSON results file. Run it as .ci/check-gpu.

The stages under tests/, train/ and sequence/ run concurrently, so their times include contention. Those under speed/
then run one at a time.
"""

import argparse
import csv
import json
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatch
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from stage_runner import Figures, Stage, StageRunner

ROOT = Path(__file__).resolve().parent.parent
RECALLRL = [sys.executable, "-m", "recallrl.scripts"]
GPU_DEADLINE_SECONDS, CPU_DEADLINE_SECONDS = 460, 3600
CONCURRENT_FRACTION = 0.5  # of the deadline
MEASUREMENT_FRACTION = 0.1  # of the deadline, for one agent in a speed stage
TARGET_SUCCESS = 0.95
SEQUENCE_UPDATES = 3
TF32_VARIABLE = "RECALLRL_TEST_CUDNN_TF32"  # the test files that read it run a second time
FALLBACK_PATTERN = r"(?i)f[ae]ll(s|ing)?[ -]?back|Warning:.*(triton|cuda graph|captur|eager|slower)"
GPU_PATHS = {
    "eager": [],  # the slowest, so it starts first
    "triton": ["--triton"],
    "graphs": ["--cuda-graphs"],
    "triton-graphs": ["--triton", "--cuda-graphs"],
    "triton-graphs-bf16": ["--triton", "--cuda-graphs", "--bf16"],
}
SYSTEM_PROBE = """
import importlib.metadata, json, os, pathlib, platform, shutil, subprocess, sys

def save(**values):
    system.update(values)
    pathlib.Path("system.json").write_text(json.dumps(system))

system = {}
packages = ("torch", "triton", "jax", "jaxlib", "numba", "numpy", "gymnasium", "stable_baselines3", "sb3_contrib")
installed = {(package.name or "").replace("-", "_"): package.version for package in importlib.metadata.distributions()}
save(platform=platform.platform(), python=platform.python_version(), cpus=os.cpu_count())
save(versions={name: installed.get(name) for name in packages}, c_compiler=shutil.which("cc") or shutil.which("gcc"))
if shutil.which("nvidia-smi"):
    query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total,memory.used", "--format=csv"]
    save(nvidia_smi=subprocess.run(query, capture_output=True, text=True).stdout.splitlines())
import torch
save(device=sys.argv[1], cuda=torch.version.cuda)
torch.ones(1, device=sys.argv[1]).add(1).item()
if sys.argv[1] != "cpu":
    save(gpu=torch.cuda.get_device_name(sys.argv[1]), cudnn=str(torch.backends.cudnn.version()))
"""


def read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    """Return the complete lines; a killed process can leave a partial last one."""
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n")[:-1]] if path.exists() else []


def read_test_figures(directory: Path) -> Figures:
    events: dict[str, dict[str, Any]] = {}
    for event in read_json_lines(directory / "events.jsonl"):
        if events.get(event["test"], {}).get("outcome") != "failed":  # the first failure is the cause
            events[event["test"]] = event
    return {
        **Counter(event["outcome"] for event in events.values()),
        "failed_tests": [event for event in events.values() if event["outcome"] == "failed"],
        "unfinished_tests": [name for name, event in events.items() if event["outcome"] == "unfinished"],
    }


def read_training_figures(directory: Path) -> Figures:
    rows, result = read_json_lines(directory / "run/metrics.jsonl"), read_json(directory / "run/result.json")
    if not rows:
        return {}
    curve = [f"{row['step']} {row['success']:.3f}" for row in rows if row["success"] is not None]
    return {
        "steps": rows[-1]["step"],
        "train_seconds": rows[-1]["seconds"],
        "train_success": rows[-1]["success"],
        "eval_success": result.get("success"),
        "success_by_step": curve[:: 1 + len(curve) // 20],
    }


def read_sequence_figures(directory: Path) -> Figures:
    rows, result = read_json_lines(directory / "run/metrics.jsonl"), read_json(directory / "run/result.json")
    figures = (
        {"updates": rows[-1]["step"], "train_seconds": rows[-1]["seconds"], "loss": rows[-1]["loss"]} if rows else {}
    )
    return figures | ({result["metric"]: result[result["metric"]], "diagnostics": result["figures"]} if result else {})


def read_speed_figures(directory: Path) -> Figures:
    path = directory / "speed.csv"
    return {"rows": list(csv.DictReader(path.read_text(encoding="utf-8").splitlines())) if path.exists() else []}


def find_training_error(figures: Figures) -> str | None:
    success = figures.get("train_success") or 0
    return None if success >= TARGET_SUCCESS else f"train_success={success:.3f} is below {TARGET_SUCCESS}"


def build_training_stages(device: str) -> Iterator[Stage]:
    is_dry_run = device == "cpu"
    sizes = "--steps 256 --n-envs 4 --n-steps 32 --eval-episodes 1" if is_dry_run else "--eval-episodes 64"
    options = f"--env MiniGrid-MemoryS13-v0 --stop-success {TARGET_SUCCESS} --device {device} --out run {sizes}"
    for name, flags in GPU_PATHS.items():
        yield Stage(
            f"train/{name}",
            [*RECALLRL, "train", *options.split(), *flags],
            {"OMP_NUM_THREADS": "1"},
            read_training_figures,
            lambda figures: None if is_dry_run else find_training_error(figures),
            forbidden_output=FALLBACK_PATTERN,
        )


def build_test_stages(device: str) -> Iterator[Stage]:
    # Every worker collects every file that it is given, and other files may need optional packages.
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if b"mark.cuda" in path.read_bytes()]
    tf32_files = [path for path in files if TF32_VARIABLE.encode() in path.read_bytes()] or files
    options = "-m cuda --dist worksteal -q --tb=short -p pytest_event_log -p no:cacheprovider --basetemp=tmp"
    python_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "benchmarks")]))
    environment = {"OMP_NUM_THREADS": "1", "PYTHONPATH": python_path}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    variants = [("cuda", files, {}, 7), ("cuda-cudnn-tf32", tf32_files, {TF32_VARIABLE: "1"}, 4)]
    for name, paths, variables, max_workers in variants:
        workers = min(max_workers, max(1, (os.cpu_count() or 1) // 2))
        yield Stage(
            f"tests/{name}",
            [sys.executable, "-m", "pytest", "-n", str(workers), *options.split(), *map(str, paths)],
            environment | variables,
            read_test_figures,
            lambda figures: None if figures.get("skipped" if device == "cpu" else "passed") else "no test ran",
        )


def write_sequence_inputs(directory: Path) -> dict[str, Path]:
    """Write small random inputs for the benchmarks that take a file, and return the paths by benchmark."""
    generator, paths = np.random.default_rng(0), {"text": directory / "text.txt", "arrays": directory / "arrays.npz"}
    np.savetxt(paths["text"], generator.zipf(1.3, size=(1000, 20)) % 20_000, "w%d")
    inputs = generator.normal(size=(256, 32, 4))
    np.savez(paths["arrays"], inputs=inputs, targets=inputs[:, 0, 0])
    return paths


def build_sequence_stages(device: str, data_directory: Path | None, work_directory: Path) -> Iterator[Stage]:
    def find_files(pattern: str) -> list[Path]:
        return sorted(data_directory.glob(pattern)) if data_directory else []

    task_kwargs = {name: [f"file={path}"] for name, path in write_sequence_inputs(work_directory).items()}
    task_kwargs["enwik8"] = ["first_bytes=100000"]
    if not find_files("enwik8/enwik8.zip"):  # an uncompressed copy or a prefix serves too
        task_kwargs["enwik8"] += [f"file={path}" for path in find_files("enwik8*/enwik8*")[:1]]
    datasets = {"wikitext-2": "wikitext-2/*", "enwik8": "enwik8*/enwik8*", "mnist": "mnist/*"}
    datasets["switching-mnist"] = datasets["mnist"]
    options = ["--preset", "gpu", "--device", device, "--evaluations", "1", "--out", "run"]
    options += ["--data-dir", str(data_directory)] if data_directory else []
    if device == "cpu":
        options += ["--batch-size", "2", "--hidden-size", "16", "--n-layers", "1"]
    variants = {name: (name, []) for name in [*datasets, "text", "arrays", "delayed-bit"]}
    variants["enwik8-triton"] = ("enwik8", ["--triton"])
    for name, (benchmark, flags) in variants.items():
        # These two cannot evaluate on part of a split, so they are stopped before their first evaluation.
        # A run of 100 updates writes a row of metrics after each one.
        stops_early = benchmark in ("wikitext-2", "mnist")
        arguments = ["--benchmark", benchmark, "--steps", str(100 if stops_early else SEQUENCE_UPDATES), *flags]
        arguments += ["--task-kwargs", *task_kwargs[benchmark]] if benchmark in task_kwargs else []
        is_missing = benchmark in datasets and not find_files(datasets[benchmark])
        yield Stage(
            f"sequence/{name}",
            [*RECALLRL, "sequence", *options, *arguments],
            {"OMP_NUM_THREADS": "1"},
            read_sequence_figures,
            is_complete=(lambda figures: figures.get("updates", 0) >= SEQUENCE_UPDATES) if stops_early else None,
            forbidden_output=FALLBACK_PATTERN,
            skip_reason=f"needs {datasets[benchmark]} under --data-dir" if is_missing else None,
        )


def build_speed_stages(device: str, jax_python: Path | None, timeout: float) -> Iterator[Stage]:
    options = ["--device", device, "--timeout", str(timeout), "--out", "speed.csv"]
    options += ["--jax-python", str(jax_python)] if jax_python else []
    options += ["--dry-run", "--repeats", "1"] if device == "cpu" else []
    jax_reason = None if jax_python or find_spec("jax") else "jax is not installed; pass --jax-python"
    for name, suite, skip_reason in [("recurrent-ppo", "gpu-paths", None), ("jax", "gpu-jax", jax_reason)]:
        yield Stage(
            f"speed/{name}",
            [*RECALLRL, "speed", "--suites", suite, *options],
            read_figures=read_speed_figures,
            forbidden_output=FALLBACK_PATTERN,
            skip_reason=skip_reason,
        )


def parse_arguments() -> argparse.Namespace:
    def make_absolute(text: str) -> Path:
        return Path(text).absolute()  # resolve() would follow a virtual environment's link to its base interpreter

    parser = argparse.ArgumentParser(prog=".ci/check-gpu", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is a dry run at small sizes")
    parser.add_argument("--out", type=make_absolute, default="runs/gpu-check.json", help="default: %(default)s")
    parser.add_argument("--data-dir", type=make_absolute, help="as in `recallrl sequence`; nothing is downloaded")
    parser.add_argument("--jax-python", type=make_absolute, help="an interpreter with jax; default: this one")
    parser.add_argument("--stages", nargs="+", default=["*"], help="groups, names or globs: tests train/eager '*/jax'")
    parser.add_argument("--skip", nargs="+", default=[], help="stages to leave out, as in --stages")
    parser.add_argument("--deadline", type=float, help=f"in seconds; default: {GPU_DEADLINE_SECONDS} on a GPU")
    return parser.parse_args()


def select_stages(stages: list[Stage], included: list[str], excluded: list[str]) -> list[Stage]:
    def is_match(stage: Stage, patterns: list[str]) -> bool:
        return any(fnmatch(stage.name, pattern) or stage.name.startswith(f"{pattern}/") for pattern in patterns)

    for pattern in [*included, *excluded]:
        if not any(is_match(stage, [pattern]) for stage in stages):
            sys.exit(f"{pattern!r} matches none of the stages: {', '.join(stage.name for stage in stages)}")
    return [stage for stage in stages if is_match(stage, included) and not is_match(stage, excluded)]


def print_speed_rows(runner: StageRunner) -> None:
    rows = [row for result in runner.results.values() for row in result.get("figures", {}).get("rows", [])]
    for title in dict.fromkeys(row["work"] for row in rows):
        print(title)
        for row in rows:
            if row["work"] == title:
                print(f"  {row['agent']:50} {float(row['steps_per_second']):12,.0f} steps/s")


def run_check(arguments: argparse.Namespace, work_directory: Path) -> int:
    """Run the selected stages and return the exit code."""
    device = arguments.device
    total_seconds = arguments.deadline or (CPU_DEADLINE_SECONDS if device == "cpu" else GPU_DEADLINE_SECONDS)
    deadline = time.monotonic() + total_seconds
    stages = [
        *build_training_stages(device),
        *build_test_stages(device),
        *build_sequence_stages(device, arguments.data_dir, work_directory),
        *build_speed_stages(device, arguments.jax_python, MEASUREMENT_FRACTION * total_seconds),
    ]
    stages = select_stages(stages, arguments.stages, arguments.skip)
    probe = [sys.executable, "-c", SYSTEM_PROBE, device]
    stages.insert(0, Stage("system", probe, read_figures=lambda directory: read_json(directory / "system.json")))
    exclusive = [stage for stage in stages if stage.name.startswith("speed/")]
    concurrent = [stage for stage in stages if stage not in exclusive]
    runner = StageRunner(stages, work_directory, arguments.out)
    try:
        max_parallel = max(1, (os.cpu_count() or 1) // 2) if device == "cpu" else len(concurrent)
        runner.run_stages(concurrent, total_seconds * (CONCURRENT_FRACTION if exclusive else 1), max_parallel)
        for index, stage in enumerate(exclusive):
            runner.run_stages([stage], (deadline - time.monotonic()) / (len(exclusive) - index))
    finally:
        print()
        print_speed_rows(runner)
        print(f"{runner.format_table()}\nResults: {arguments.out}")
    return int(runner.has_failures())


def main() -> None:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that running stages are killed and recorded
    if python_path := os.environ.get("PYTHONPATH"):  # each stage has its own working directory
        os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(path).absolute()) for path in python_path.split(os.pathsep))
    os.environ["RECALLRL_TRACEBACK"] = "1"
    os.environ.pop("PYTEST_XDIST_WORKER", None)  # set when a test runs this script; pytest_event_log reads it
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as work_directory:
        sys.exit(run_check(arguments, Path(work_directory)))


if __name__ == "__main__":
    main()
