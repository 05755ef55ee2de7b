"""Muon: orthogonalised momentum for the hidden weight matrices, and Adam for all other parameters."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from recallrl.acceleration.numba_kernel import supports_cpu_kernel
from recallrl.acceleration.thread_pool import run_parallel, thread_pool
from recallrl.optimizers import cpu_kernels
from recallrl.optimizers.cpu_kernels import NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_ITERATIONS

MIN_MUON_DIM, MAX_KERNEL_DIM = 16, 128  # both bound a matrix's smaller dimension
ADAM_UPDATE_RMS = 0.2  # Muon's update is scaled to this typical value, so that one learning rate serves both
StepPlan = list[Callable[[], Any]]


def orthogonalise(matrices: Tensor) -> Tensor:
    """Return `matrices` [N, rows, columns] with singular values near 1.

    Each Newton-Schulz iteration is X ← aX + b(XXᵀ)X + c(XXᵀ)²X.
    """
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


class Muon(torch.optim.Optimizer):
    """Unlike torch's Muon, this takes a whole model and computes in float32, which a CPU multiplies faster.

    A matrix gets the Muon update if both its dimensions are at least 16, unless its group sets `muon=False`.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 2e-3,
        momentum: float = 0.9,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        options = {"lr": lr, "momentum": momentum, "eps": eps, "weight_decay": weight_decay}
        for name, value in options.items():
            if not value >= 0:
                raise ValueError(f"{name} must be at least 0, got {value}")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers in [0, 1), got {betas}")
        # `fused` makes torch load the step counts onto the weights' device.
        super().__init__(params, options | {"betas": betas, "muon": True, "capturable": False, "fused": True})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. Call `closure` first, if there is one, and return its loss."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for operation in self.plan_step():
            operation()
        return loss

    def plan_step(self) -> StepPlan:
        """Return the operations of one step. They can be repeated while the tensors' addresses stay the same."""
        plan: StepPlan = []
        jobs: list[Callable[[], None]] = []
        for group in self.param_groups:
            muon_weights: list[Tensor] = []
            adam_weights: list[Tensor] = []
            for weight in group["params"]:
                if weight.grad is not None:
                    uses_muon = group["muon"] and weight.dim() == 2 and min(weight.shape) >= MIN_MUON_DIM
                    (muon_weights if uses_muon else adam_weights).append(weight)
            if group["weight_decay"] and (muon_weights or adam_weights):
                plan.append(partial(_decay_weights, muon_weights + adam_weights, group))
            if muon_weights:
                jobs[:0] = [self._plan_muon(partition, group) for partition in _partition_by_cost(muon_weights)]
            if adam_weights:
                jobs.append(self._plan_adam(adam_weights, group))  # last, for the thread that finishes first
        return [*plan, partial(run_parallel, jobs)]

    def _plan_muon(self, weights: list[Any], group: dict[str, Any]) -> Callable[[], None]:
        """Return one thread's job: a kernel call for the small matrices, and a batched torch update for each shape."""
        rows, has_kernel = [], supports_cpu_kernel(weights[0])
        by_shape: dict[torch.Size, list[Any]] = defaultdict(list)
        for weight in weights:
            state = self.state[weight]
            if not state:
                state["velocity"] = weight.new_zeros(weight.shape)
            tensors = weight, weight.grad.detach(), state["velocity"]
            if has_kernel and min(weight.shape) <= MAX_KERNEL_DIM and (addresses := _get_addresses(*tensors)):
                rows.append([*weight.shape, *addresses])
            else:
                by_shape[weight.shape].append(tensors)
        table, batches = np.array(rows), [list(zip(*members, strict=True)) for members in by_shape.values()]

        def update_matrices() -> None:
            if rows:
                cpu_kernels.apply_muon(table, group["momentum"], ADAM_UPDATE_RMS * float(group["lr"]))
            for batch in batches:
                _apply_muon(*batch, momentum=group["momentum"], learning_rate=group["lr"])

        return update_matrices

    def _plan_adam(self, weights: list[Tensor], group: dict[str, Any]) -> Callable[[], None]:
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state["step"] = weight.new_zeros((), dtype=torch.float32)
                state["exp_avg"], state["exp_avg_sq"] = weight.new_zeros(weight.shape), weight.new_zeros(weight.shape)
        return plan_adam_kernel(weights, states, group) or partial(_apply_adam, weights, states, group)


def plan_adam_kernel(weights: list[Tensor], states: list[Any], group: dict[str, Any]) -> Callable[[], None] | None:
    """Return Adam's step as one kernel call on torch's own state, or None if the kernel does not apply."""
    if not supports_cpu_kernel(weights[0]) or torch.get_num_threads() > 1:
        return None
    rows = []
    for weight, state in zip(weights, states, strict=True):
        addresses = _get_addresses(weight, weight.grad, state["exp_avg"], state["exp_avg_sq"])
        step_address = _get_addresses(state["step"])
        if not (addresses and step_address):
            return None
        rows.append([weight.numel(), *addresses, *step_address])
    table = np.array(rows)
    return lambda: cpu_kernels.apply_adam(table, float(group["lr"]), *group["betas"], group["eps"])


def _partition_by_cost(matrices: list[Tensor]) -> list[list[Tensor]]:
    """Split `matrices` into at most one list for each pool thread, with similar Newton-Schulz costs."""
    thread_count = min(thread_pool.size, len(matrices)) if matrices[0].is_cpu else 1  # a CUDA stream is thread-local
    partitions: list[list[Tensor]] = [[] for _ in range(thread_count)]
    costs = [0] * thread_count
    for matrix in sorted(matrices, key=_estimate_cost, reverse=True):
        index = costs.index(min(costs))
        partitions[index].append(matrix)
        costs[index] += _estimate_cost(matrix)
    return partitions


def _estimate_cost(matrix: Tensor) -> int:
    return matrix.numel() * min(matrix.shape)


@torch.no_grad()
def _decay_weights(weights: list[Tensor], group: dict[str, Any]) -> None:
    torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])


@torch.no_grad()
def _apply_muon(weights: Any, gradients: Any, velocities: Any, *, momentum: float, learning_rate: Any) -> None:
    """Update `weights` and `velocities`, all of one shape, in place with orthogonalised Nesterov momentum."""
    step_size = learning_rate * (ADAM_UPDATE_RMS * max(weights[0].shape) ** 0.5)
    torch._foreach_mul_(velocities, momentum)
    torch._foreach_add_(velocities, gradients)
    directions = torch.stack(torch._foreach_add(gradients, velocities, alpha=momentum))
    torch._foreach_sub_(weights, (step_size * orthogonalise(directions)).contiguous().unbind())


@torch.no_grad()
def _apply_adam(weights: list[Tensor], states: list[Any], group: dict[str, Any]) -> None:
    gradients: Any = [weight.grad for weight in weights]
    exp_avgs, exp_avg_sqs, steps = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step"))
    # torch's fused implementation ignores strides.
    can_fuse = not weights[0].is_meta and all(map(Tensor.is_contiguous, weights + gradients + exp_avgs + exp_avg_sqs))
    beta1, beta2 = group["betas"]
    options = {"lr": group["lr"], "eps": group["eps"], "weight_decay": 0.0, "amsgrad": False, "maximize": False}
    options |= {"fused": can_fuse, "foreach": False, "capturable": group["capturable"]}
    adam(weights, gradients, exp_avgs, exp_avg_sqs, [], steps, beta1=beta1, beta2=beta2, **options)


def _get_addresses(*tensors: Any) -> list[int]:
    """Return the data pointers if all `tensors` are contiguous float32 CPU tensors of one size, else an empty list."""
    size = tensors[0].numel()
    if all(t.is_cpu and t.dtype is torch.float32 and t.is_contiguous() and t.numel() == size for t in tensors):
        return [tensor.data_ptr() for tensor in tensors]
    return []
