"""Training speed with the CPU JIT, without it, and with torch.compile in its place. Compilation is not timed.

python benchmarks/capture.py > runs/reference/capture.csv
"""

import statistics
import time
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
import tyro

from recallrl.acceleration import capture
from recallrl.agents import MemoryPPO
from recallrl.agents.ppo import iteration
from recallrl.memory_cores.ops.dispatch import Operation

MODES = ("cpu_jit", "eager", "torch.compile")
ENV_ID = "recallrl/CartPoleNoVelocity-v0"


def use_torch_compile(stack: ExitStack) -> None:
    """Compile the acting step whole, and the loss around the recurrence kernels, which beat an unrolled loop."""
    traced_call, kernel_call = Operation.__call__, torch.compiler.disable(Operation.__call__)

    def call_operation(*arguments: Any, **options: Any) -> Any:
        return (kernel_call if torch.is_grad_enabled() else traced_call)(*arguments, **options)

    stack.enter_context(mock.patch.object(Operation, "__call__", call_operation))
    stack.enter_context(torch._dynamo.config.patch(recompile_limit=64))
    for name in ("choose_actions", "compute_loss"):
        stack.enter_context(mock.patch.object(iteration, name, torch.compile(getattr(iteration, name), dynamic=False)))


def measure_speed(mode: str, core: str, n_envs: int, threads: int, timesteps: int) -> tuple[float, float]:
    """Return the seconds of the first three iterations, and the median steps per second of three further runs."""
    with ExitStack() as stack:
        if mode != "cpu_jit":
            stack.enter_context(mock.patch.object(capture.CapturedFunction, "bind", lambda *_: None))
        if mode == "torch.compile":
            use_torch_compile(stack)
        settings = {"n_envs": n_envs, "n_steps": 128, "seed": 0, "device": "cpu", "threads": threads}
        model = MemoryPPO("MemoryPolicy", ENV_ID, policy_kwargs={"core": core}, **settings)
        start = time.perf_counter()
        model.learn(3 * 128 * n_envs)
        warmup_seconds, speeds = time.perf_counter() - start, []
        for _ in range(3):
            start, first_step = time.perf_counter(), model.num_timesteps
            model.learn(timesteps, reset_num_timesteps=False)
            speeds.append((model.num_timesteps - first_step) / (time.perf_counter() - start))
    return warmup_seconds, statistics.median(speeds)


def main(
    cores: tuple[str, ...] = ("hybrid",), env_counts: tuple[int, ...] = (16, 1024), timesteps: int = 40_960
) -> None:
    """Print a CSV row for each core, number of environments and mode, at the better of 1 and 2 threads."""
    print("core,n_envs,mode,threads,warmup_seconds,steps_per_second")
    for core in cores:
        for n_envs in env_counts:
            for mode in MODES:
                torch.compiler.reset()
                results = {threads: measure_speed(mode, core, n_envs, threads, timesteps) for threads in (2, 1)}
                threads = max(results, key=lambda count: results[count][1])
                print(f"{core},{n_envs},{mode},{threads},{results[2][0]:.1f},{results[threads][1]:.0f}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
