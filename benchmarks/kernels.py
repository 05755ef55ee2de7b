"""End-to-end training time with each CPU kernel enabled and disabled, in process CPU time on one thread.

python benchmarks/kernels.py --operations lstm scan > kernels.csv
"""

import io
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, redirect_stdout
from unittest import mock

import torch
import tyro

from recallrl.agents import MemoryPPO
from recallrl.envs import make_env
from recallrl.memory_cores.ops import action_slots, dispatch, scan, turning_anchor

# For each operation, a task and a core that use it.
WORKLOADS = {
    "scan": ("recallrl/CueRecall-v0", "ssm"),
    "turning_anchor": ("recallrl/CueRecall-v0", "hybrid"),
    "workspace": ("recallrl/CueRecall-v0", "hybrid"),
    "lstm": ("recallrl/CueRecall-v0", "lstm"),
    "gru": ("recallrl/CueRecall-v0", "gru"),
    "delta": ("recallrl/CueRecall-v0", "delta"),
    "action_slots": ("popgym-ConcentrationEasy-v0", "hybrid"),
    "code_sums": ("MiniGrid-MemoryS13-v0", "hybrid"),
}


def make_trainer(task: str, core: str, timesteps: int, n_envs: int, stack: ExitStack) -> Callable[[], object]:
    """Return a function that trains for `timesteps` environment steps."""
    env = stack.enter_context(closing(make_env(task, n_envs)))
    model = MemoryPPO("MemoryPolicy", env, policy_kwargs={"core": core}, seed=0, device="cpu", threads=1)
    return lambda: model.learn(timesteps, reset_num_timesteps=False)


def measure_training_seconds(name: str, is_enabled: bool, timesteps: int, n_envs: int) -> float:
    """Return the CPU time of one training call, after a warm-up call that compiles and captures."""
    with ExitStack() as stack, redirect_stdout(io.StringIO()):
        if not is_enabled:
            stack.enter_context(mock.patch.object(dispatch.OPERATIONS[name], "disabled_backends", {"cpu"}))
            for module in (action_slots, turning_anchor):  # without their own kernels, these could use the scan's
                stack.enter_context(mock.patch.object(module, "compute_scan", scan.SCAN))
        train = make_trainer(*WORKLOADS[name], timesteps, n_envs, stack)
        with mock.patch.object(dispatch, "load_kernel", wraps=dispatch.load_kernel) as load_kernel:
            train()
        if (mock.call("cpu", name) in load_kernel.call_args_list) != is_enabled:
            raise RuntimeError(f"the kernel {name!r} {'did not run' if is_enabled else 'ran while disabled'}")
        start = time.process_time()
        train()
        return time.process_time() - start


def main(
    operations: tuple[str, ...] = tuple(WORKLOADS), timesteps: int = 16384, n_envs: int = 16, repeats: int = 3
) -> None:
    """Print CSV with each operation's minimum time over `repeats` runs with its kernel and with its reference."""
    torch.set_num_threads(1)
    print("operation,task,core,kernel_seconds,reference_seconds,speedup")
    for name in operations:
        runs = [
            [measure_training_seconds(name, flag, timesteps, n_envs) for flag in (True, False)] for _ in range(repeats)
        ]
        kernel, reference = map(min, zip(*runs, strict=True))
        print(name, *WORKLOADS[name], f"{kernel:.3f},{reference:.3f},{reference / kernel:.2f}", sep=",", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
