"""The gradient as one flat vector, and the clipped optimiser step that applies it."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from recallrl.acceleration.backends import is_enabled
from recallrl.acceleration.cuda_graph import Graph, use_warmup_stream
from recallrl.acceleration.thread_pool import thread_pool
from recallrl.optimizers.muon import Muon, StepPlan, plan_adam_kernel

PLANNABLE_OPTIMIZERS = (Muon, torch.optim.Adam, torch.optim.AdamW)
# The state tensors of Muon, Adam and SGD that have one element for each element of their parameter.
MOMENT_KEYS = ("velocity", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")


class DivergedError(FloatingPointError, ValueError):
    """Also a ValueError, which is what SB3 raises and what tuners catch to prune a trial."""

    def __init__(self, message: str = "the loss or its gradient is not finite; try a lower learning_rate") -> None:
        super().__init__(message)


def compute_flat_gradient(loss: Tensor, parameters: Sequence[Tensor]) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Return the gradient of `loss` as one vector, and a view of that vector for each parameter.

    Elements are in row-major order whatever the parameter's strides. Unused parameters get zeros.
    """
    if not parameters:
        return loss.new_zeros(0), ()
    sizes = [parameter.numel() for parameter in parameters]
    if loss.requires_grad:
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        flat_gradient = torch.cat([gradient.reshape(-1) for gradient in gradients])
    else:
        flat_gradient = parameters[0].new_zeros(sum(sizes))
    chunks = flat_gradient.split(sizes)
    return flat_gradient, tuple(chunk.view(p.shape) for chunk, p in zip(chunks, parameters, strict=True))


class GradientStep:
    """Sums, clips and applies flat gradients. Each `.grad` is a view of `gradient`, so one operation scales them all.

    The step of Muon or a fused Adam is planned once and then repeated: as compiled kernels on a CPU, or with
    `use_cuda_graph` as a CUDA graph. Any other optimiser, and any with step hooks, runs its own `step`.
    """

    def __init__(self, optimizer: Optimizer, use_cuda_graph: bool = False) -> None:
        self.optimizer, self.use_cuda_graph = optimizer, use_cuda_graph
        self.parameters = _get_trainable_parameters(optimizer)
        self.gradient, self._gradient_views = compute_flat_gradient(torch.zeros(()), self.parameters)
        self._signature = _describe_parameters(self.parameters)
        self._can_capture = use_cuda_graph and self.gradient.is_cuda
        self._cache_key: list[Any] = []
        self._plan: StepPlan | None = None  # None until the next step; empty if the optimiser's own step runs
        self._learning_rates: list[Tensor] = []  # on the device, since a CUDA graph would freeze a Python float
        self._staging_buffers: list[tuple[Tensor, Tensor]] = []  # each non-contiguous parameter, and its buffer

    @property
    def is_captured(self) -> bool:
        """Whether the step replays a CUDA graph."""
        return bool(self._learning_rates)

    def matches(self, optimizer: Optimizer, use_cuda_graph: bool) -> bool:
        """Return whether the arguments, and the trainable parameters' shapes, dtypes and devices, are unchanged."""
        return (
            optimizer is self.optimizer
            and use_cuda_graph == self.use_cuda_graph
            and _describe_parameters(_get_trainable_parameters(optimizer)) == self._signature
        )

    def prepare(self, learning_rate: float) -> None:
        """Call before each series of steps: other code may have changed the optimiser, the weights or the gradients."""
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group.get("rate_share", 1.0)
            for parameter in group["params"]:
                parameter.grad = None
        for parameter, view in zip(self.parameters, self._gradient_views, strict=True):
            parameter.grad = view.detach()  # an alias, since `Module.to` replaces the storage of `.grad`
        if self._cache_key != self._compute_cache_key():
            self._cache_key, self._plan, self._learning_rates = [], None, []
            self._staging_buffers = [(p, p.new_empty(p.shape)) for p in self.parameters if not p.is_contiguous()]
            states, is_fused = self.optimizer.state, self.optimizer.defaults.get("fused")
            has_fused_momentum = is_fused and any("momentum_buffer" in state for state in states.values())
            for parameter in self.parameters:
                _align_state(states.get(parameter, {}), parameter)
                if has_fused_momentum:  # fused SGD raises if only some parameters have a buffer, as after unfreezing
                    states[parameter].setdefault("momentum_buffer", parameter.new_zeros(parameter.shape))
        for device_rate, group in zip(self._learning_rates, self.optimizer.param_groups, strict=False):
            device_rate.fill_(group["lr"])

    def apply_gradients(self, shards: Sequence[Tensor], max_norm: float) -> None:
        """Sum `shards`, each a flat gradient for `parameters`, clip the sum's norm to `max_norm`, and step."""
        if not self.parameters:
            return
        total = shards[0]
        for shard in shards[1:]:
            total = torch.add(total, shard, out=self.gradient)
        squared_norm = total.dot(total)
        if squared_norm.is_cpu:  # where reading a scalar costs less than a tensor operation
            torch.mul(total, min(max_norm / (math.sqrt(squared_norm.item()) + 1e-6), 1), out=self.gradient)
        else:
            torch.mul(total, (max_norm / (squared_norm.sqrt() + 1e-6)).clamp(max=1), out=self.gradient)

        is_first_step = self._plan is None
        # Fused optimisers and the kernels ignore strides, so a non-contiguous weight is updated in a contiguous buffer.
        strided_weights = [parameter.data for parameter, _ in self._staging_buffers]
        for parameter, buffer in self._staging_buffers:
            parameter.data = buffer.copy_(parameter.data)
        try:
            self._run_step()
        finally:
            for (parameter, buffer), weight in zip(self._staging_buffers, strided_weights, strict=True):
                parameter.data = weight.copy_(buffer)
        if is_first_step:
            self._cache_key = self._compute_cache_key()

    def check_finite(self) -> None:
        """Raise `DivergedError` if the last gradient, which no loss reflects yet, is not finite. Syncs the device."""
        if not math.isfinite(self.gradient.sum()):
            raise DivergedError

    def _run_step(self) -> None:
        if self._plan:
            for operation in self._plan:
                operation()
        elif self._plan is not None:
            self.optimizer.step()
        elif self._can_capture and self._is_plannable():
            with use_warmup_stream(self.gradient.device):  # also restores the current stream after a failed capture
                self.optimizer.step()
                self._plan = self._capture_step()
        else:
            self.optimizer.step()  # creates any missing state
            self._plan = self._plan_step() if self._is_plannable() else []

    def _is_plannable(self) -> bool:
        optimizer = self.optimizer
        has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        if has_hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks or "step" in vars(optimizer):
            return False
        is_fused = all(group.get("fused") for group in optimizer.param_groups)
        return type(optimizer) in PLANNABLE_OPTIMIZERS and is_fused and is_enabled()

    def _compute_cache_key(self) -> list[Any]:
        """Return everything that the plan depends on. It reads the learning rates at each step."""
        key: list[Any] = [self._is_plannable(), thread_pool.size, torch.get_num_threads()]
        tensors = [value for state in self.optimizer.state.values() for value in state.values()]
        for group in self.optimizer.param_groups:
            key += [id(group), group | {"lr": None, "params": list(map(id, group["params"]))}]
            tensors += group["params"]
        return key + [(tensor.data_ptr(), tensor.is_contiguous()) for tensor in tensors if isinstance(tensor, Tensor)]

    def _plan_step(self) -> StepPlan:
        """Return the operations of one step, or an empty plan if the kernels do not cover the optimiser's settings."""
        if isinstance(self.optimizer, Muon):
            return self.optimizer.plan_step()
        plan = []
        for group in self.optimizer.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                operation = plan_adam_kernel(weights, [self.optimizer.state[weight] for weight in weights], group)
                if operation is None or group["weight_decay"] or group["amsgrad"] or group["maximize"]:
                    return []
                plan.append(operation)
        return plan

    def _capture_step(self) -> StepPlan:
        """Return a plan that replays the step as a CUDA graph, or an empty plan if the capture fails."""
        optimizer, groups, device = self.optimizer, self.optimizer.param_groups, self.gradient.device
        learning_rates = [torch.full((), group["lr"], device=device) for group in groups]
        overrides = [{"lr": rate, "capturable": True} for rate in learning_rates]
        optimizer.param_groups = [group | override for group, override in zip(groups, overrides, strict=True)]
        try:
            graph = Graph(lambda: optimizer.step() or [], [], device)
        except Exception as error:
            warnings.warn(f"CUDA graph capture of the optimiser step failed, so it runs eagerly: {error}", stacklevel=1)
            self._can_capture = False
            return []
        finally:
            optimizer.param_groups = groups
        self._learning_rates = learning_rates
        return [graph.run]


def _get_trainable_parameters(optimizer: Optimizer) -> tuple[Tensor, ...]:
    return tuple(p for group in optimizer.param_groups for p in group["params"] if p.requires_grad)


def _describe_parameters(parameters: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    return [(id(parameter), parameter.shape, parameter.dtype, parameter.device) for parameter in parameters]


def _align_state(state: dict[str, Any], parameter: Tensor) -> None:
    """Make the moments contiguous, with the dtype and device of `parameter`. Reset them if its shape has changed."""
    moments = {key: state[key] for key in MOMENT_KEYS if isinstance(state.get(key), Tensor)}
    if any(moment.shape != parameter.shape for moment in moments.values()):
        state.clear()
        return
    if isinstance(state.get("step"), Tensor) and any(moment.device != parameter.device for moment in moments.values()):
        state["step"] = state["step"].to(parameter.device)
    state.update({key: moment.to(parameter).contiguous() for key, moment in moments.items()})
