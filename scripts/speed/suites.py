"""The agent suites of `recallrl speed`, and the speed ratios that it reports."""

import dataclasses
import json
import multiprocessing
import os
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil
import torch

from recallrl.common.checks import check_counts
from recallrl.common.devices import resolve_device
from recallrl.experiments.report.tables import format_number
from recallrl.memory_cores import CORES
from recallrl.scripts.speed import sequences, timing
from recallrl.scripts.speed.timing import IMAGE_ENV, PEERS, PHASES, AgentSpec, Workload, time_predict, time_training

Row = dict[str, Any]
Timer = Callable[..., Row]
CARTPOLE, MEMORY = "CartPole-v1", "MiniGrid-MemoryS13-v0"
NO_VELOCITY = "recallrl/CartPoleNoVelocity-v0"
SUITES: dict[str, list[tuple[Workload, list[str]]]] = {
    "jax": [
        (Workload(NO_VELOCITY, 32, 128, 512), ["gru", "gated-anchor", "gru, whole recipe", "hybrid, whole recipe"]),
        (Workload(NO_VELOCITY, 128, 64, 1024), ["gru", "gated-anchor"]),
        (Workload(NO_VELOCITY, 16, 128, 512), ["gru", "gated-anchor"]),
        (Workload(NO_VELOCITY, 48, 96, 768, width=96), ["gru", "gated-anchor"]),
    ],
    "cartpole": [(Workload(CARTPOLE, 16, 128, 512), ["lstm policy", "lstm", "gated-anchor"])],
    "minigrid": [(Workload(MEMORY, 128, 64, 1024), [*CORES])],
    "default-shapes": [(Workload(CARTPOLE, 1, 128, 128, 10, None), ["lstm policy"])],
    "image": [(Workload(IMAGE_ENV, 4, 64, 128, 2, None), ["lstm policy", "hybrid"])],
    "predict": [
        (Workload(CARTPOLE, 1, 128, 128), ["lstm policy", *CORES]),
        (Workload(MEMORY, 1, 128, 128), ["hybrid", "gated-anchor"]),
    ],
    "gpu-paths": [(Workload(MEMORY, 128, 64, 1024), ["hybrid, whole recipe"])],
    "gpu-jax": [(Workload(NO_VELOCITY, n_envs, 128, 32 * n_envs), ["gru"]) for n_envs in (4096, 16)],
}
CPU_SUITES, GPU_SUITES, JAX_SUITES = ("jax",), ("gpu-paths", "gpu-jax"), ("jax", "gpu-jax")
GPU_PATHS: dict[str, dict[str, bool]] = {  # by the suffix of the row's label
    " + Triton + graphs": {"triton": True, "cuda_graphs": True},
    " + Triton + graphs + bf16": {"triton": True, "cuda_graphs": True, "bf16": True},
    " + Triton": {"triton": True},
    " + graphs": {"cuda_graphs": True},
    "": {},
}
GPU_PATH_AGENTS = ("lstm policy", "hybrid", "gated-anchor")  # timed on every path, in any training suite on a GPU
FORMATS = {"steps_per_second": ",.0f", "peak_mb": ".0f", "threads": "d", "times_peer": ".2f", "times_jax": ".2f"}
FORMATS |= dict.fromkeys(PHASES, ".0%")


def get_process_context() -> Any:
    """Return a fork server's context where the system has one, which saves each measurement the imports."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    # Without this, an import that calls torch.cuda.is_available() makes CUDA unusable in the forked processes.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([timing.__name__, "torch._dynamo"])
    return context


@dataclasses.dataclass
class SuiteRunner:
    """Measures each agent in a process of its own. A failed measurement has no row, and is listed in `failures`."""

    repeats: int
    device: str
    jax_python: Path | str | None = None
    timeout: float | None = None
    dry_run: bool = False

    def __post_init__(self) -> None:
        check_counts(repeats=self.repeats)
        self.device = str(resolve_device(self.device))
        self.jax_python = self.jax_python or (sys.executable if find_spec("jax") else None)
        self.failures: list[str] = []

    def run_suites(self, suites: Sequence[str]) -> Iterator[tuple[str, Iterable[Row]]]:
        """Yield each table's title and rows. An agent is measured when its row is requested."""
        unavailable = () if self.jax_python else JAX_SUITES
        if requested := [suite for suite in suites if suite in unavailable]:
            raise ValueError(f"the suite {requested[0]} needs --jax-python, an interpreter that has jax")
        excluded = (*unavailable, *(GPU_SUITES if self.device == "cpu" else CPU_SUITES))
        for suite in suites or [name for name in SUITES | sequences.SUITES if name not in excluded]:
            if suite in sequences.SUITES:
                yield from sequences.SUITES[suite](self.repeats, torch.device(self.device))
            for workload, agents in SUITES.get(suite, []):
                if self.dry_run:
                    workload = dataclasses.replace(workload, n_envs=2, n_steps=8, batch_size=8, n_epochs=1)
                yield self._build_table(suite, workload, agents)

    def _build_table(self, suite: str, workload: Workload, agents: list[str]) -> tuple[str, Iterable[Row]]:
        shape = f"{workload.n_envs} x {workload.n_steps}, batch {workload.batch_size}, {workload.n_epochs} epochs"
        shape = "one observation" if suite == "predict" else shape
        title = f"{suite}: {workload.env}, {shape}, width {workload.width or 256}"
        specs, is_gpu_training = {}, self.device != "cpu" and suite != "predict"
        for agent in agents:
            has_paths = suite in GPU_SUITES or (is_gpu_training and agent in GPU_PATH_AGENTS)
            for suffix, options in GPU_PATHS.items() if has_paths else [("", {})]:
                specs[agent + suffix] = AgentSpec(agent, options=options)
        if suite in JAX_SUITES:
            return title, self.compare_with_jax(workload, specs)
        return title, self.compare_with_peers(time_predict if suite == "predict" else time_training, workload, specs)

    def _record_failure(self, label: str, workload: Workload, error: Exception) -> None:
        self.failures.append(f"{label} at n_envs={workload.n_envs}: {type(error).__name__}: {error}")
        if os.environ.get("RECALLRL_TRACEBACK"):
            traceback.print_exception(error)

    def measure_agent(self, timer: Timer, workload: Workload, label: str, spec: AgentSpec) -> Row | None:
        """Return the row of `timer`, run in a new process, or None if it fails or exceeds the timeout."""
        try:
            with ProcessPoolExecutor(1, get_process_context()) as pool:
                worker = psutil.Process(pool.submit(os.getpid).result())
                future = pool.submit(timer, workload, spec, self.repeats, self.device)
                if wait([future], self.timeout).not_done:
                    worker.kill()
                    raise TimeoutError(f"no result after timeout={self.timeout} s")
                return {"agent": label} | future.result()
        except Exception as error:
            self._record_failure(label, workload, error)
            return None

    def measure_jax(self, workload: Workload) -> Row | None:
        sizes = (workload.n_envs, workload.n_steps, workload.batch_size, workload.n_epochs, workload.width)
        # -P keeps the modules of this directory off the peer's import path.
        command = list(map(str, [self.jax_python, "-P", Path(__file__).with_name("jax_peer.py"), *sizes, self.repeats]))
        device = torch.device(self.device)
        environment = os.environ | {"JAX_PLATFORMS": device.type, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        environment |= {} if device.index is None else {"JAX_CUDA_VISIBLE_DEVICES": str(device.index)}
        try:
            process = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=self.timeout)
            if process.returncode:
                raise ValueError(f"exit code {process.returncode}: {process.stderr.strip()[-500:]}")
            speed = json.loads(process.stdout)["steps_per_second"]
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            self._record_failure("JAX gru", workload, error)
            return None
        return {"agent": "JAX gru", "steps_per_second": speed} | dict.fromkeys([*PHASES, "peak_mb"])

    def compare_with_jax(self, workload: Workload, specs: dict[str, AgentSpec]) -> Iterator[Row]:
        peer_rows = {"jax": self.measure_jax(workload)}
        yield from (_add_ratios(row, peer_rows) for row in peer_rows.values() if row)
        for label, spec in specs.items():
            if row := self.measure_agent(time_training, workload, label, spec):
                yield _add_ratios(row, peer_rows)

    def compare_with_peers(self, timer: Timer, workload: Workload, specs: dict[str, AgentSpec]) -> Iterator[Row]:
        """Yield a row for stock and patched RecurrentPPO, each at its fastest thread count, and then for `specs`."""
        max_threads, peer_rows = torch.get_num_threads(), {}
        for peer in PEERS:
            candidates = [
                row | {"threads": threads}
                for threads in (sorted({1, min(max_threads, 4), max_threads}) if self.device == "cpu" else [1])
                if (row := self.measure_agent(timer, workload, f"RecurrentPPO, {peer}", AgentSpec(peer, threads)))
            ]
            peer_rows[peer] = max(candidates, key=lambda row: row["steps_per_second"]) if candidates else None
        yield from (_add_ratios(row, peer_rows) for row in peer_rows.values() if row)
        for label, spec in specs.items():
            if row := self.measure_agent(timer, workload, label, spec):
                yield _add_ratios(row | {"threads": None}, peer_rows)


def _add_ratios(row: Row, peer_rows: dict[str, Row | None]) -> Row:
    speed = row["steps_per_second"]
    return row | {f"times_{name}": peer and speed / peer["steps_per_second"] for name, peer in peer_rows.items()}


def format_row(row: Row) -> dict[str, str]:
    numbers = {name: format_number(row[name], FORMATS.get(name, ".1f")) for name in row if name != "agent"}
    return {name.replace("_", " "): text for name, text in (row | numbers).items()}
