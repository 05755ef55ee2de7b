"""Selects the implementation of an operation: its Triton kernel, its CPU kernel or its torch reference."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal

import torch
from torch import Tensor

from recallrl.acceleration.backends import is_enabled
from recallrl.acceleration.cuda_graph import use_sync_debug_mode
from recallrl.acceleration.numba_kernel import KernelCompileError, is_eager, supports_cpu_kernel

TRITON_DEVICE_TYPE = "cuda"  # Triton's interpreter runs the same kernels on "cpu"
SAMPLE_STEPS, SAMPLE_ROWS = 4, 3
RTOL, ATOL = 5e-3, 1e-4  # RTOL is relative to a tensor's largest element, and allows for TF32 matmuls

Outputs = tuple[Tensor, ...]
Function = Callable[..., Outputs]
GetShape = Callable[..., Sequence[int]]
Backend = Literal["cpu", "gpu"]
Role = Literal["sequence", "state", "weight", "starts", "constant"]
"""Of an input. Only a sequence [T, B, ...], a state [B, ...] and a weight have gradients."""
DYNAMIC_AXIS_COUNTS = {"sequence": 2, "state": 1, "weight": 0, "constant": 0}

OPERATIONS: dict[str, "Operation"] = {}


class Operation:
    """Calls a kernel where one applies to the first input, and `reference` otherwise, as under tracing and export.

    A Triton kernel is verified on its first use with each device and set of compile-time sizes. A kernel that fails
    is disabled for the rest of the process, with one warning.

    :param name: the module under `kernels.cpu` and `kernels.gpu` whose `run_kernel` is called like `reference`.
    :param roles: the role of each input. The first input of a recurrence is a sequence.
    :param get_state_shape: takes the inputs, and returns the shape that every state must have.
    """

    def __init__(
        self, name: str, reference: Function, roles: Sequence[Role] = (), get_state_shape: GetShape = lambda *_: ()
    ) -> None:
        self.name, self.reference, self.roles, self.get_state_shape = name, reference, roles, get_state_shape
        self.disabled_backends: set[Backend] = set()
        self.verified_keys: set[tuple[Any, ...]] = set()
        OPERATIONS[name] = self

    def __call__(self, *inputs: Any, triton: bool = False) -> Outputs:
        if triton and _supports_triton(inputs[0]):
            if "gpu" not in self.disabled_backends:
                self._check_shapes(inputs)
                try:
                    return self._run_triton(inputs)
                except Exception as error:
                    return self._run_fallback("gpu", error, inputs)
        elif supports_cpu_kernel(inputs[0]) and "cpu" not in self.disabled_backends:
            self._check_shapes(inputs)
            if "starts" in self.roles and inputs[index := self.roles.index("starts")] is None:
                inputs = (*inputs[:index], torch.zeros(inputs[0].shape[:2], dtype=torch.bool), *inputs[index + 1 :])
            try:
                return load_kernel("cpu", self.name)(*inputs)
            except KernelCompileError as error:
                return self._run_fallback("cpu", error, inputs)
        return self.reference(*inputs)

    def _check_shapes(self, inputs: Sequence[Any]) -> None:
        """Raise ValueError for a state or `starts` that does not fit the sequence: kernels do not check bounds."""
        for role, value in zip(self.roles, inputs, strict=False):
            if role == "state" and value.shape != (shape := self.get_state_shape(*inputs)):
                raise ValueError(f"the state has shape {list(value.shape)}, but the input needs {list(shape)}")
            if role == "starts" and value is not None:
                shape = inputs[0].shape[:2]
                if value.shape != shape or value.dtype is not torch.bool:
                    raise ValueError(f"starts must be boolean {list(shape)}, got {value.dtype} {list(value.shape)}")

    def _run_fallback(self, backend: Backend, error: Exception, inputs: Sequence[Any]) -> Outputs:
        outputs = self.reference(*inputs)  # if this raises too, the kernel is not at fault and stays enabled
        self.disabled_backends.add(backend)
        message = f"the {backend.upper()} kernel of {self.name!r} failed; falling back to the slower torch reference"
        warnings.warn(f"{message}: {type(error).__name__}: {error}", stacklevel=1)
        return outputs

    def _run_triton(self, inputs: Sequence[Any]) -> Outputs:
        device = inputs[0].device
        key = (device, *map(_get_static_size, self.roles, inputs))
        kernel = load_kernel("gpu", self.name)
        if key not in self.verified_keys:
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return self.reference(*inputs)  # verification synchronises, which would abort the capture
            self.verify_kernel(kernel, inputs)
            self.verified_keys.add(key)
        return kernel(*inputs)

    def verify_kernel(self, kernel: Function, inputs: Sequence[Any]) -> None:
        """Raise AssertionError if an output or input gradient differs from the float64 reference on a sample."""
        device, roles = inputs[0].device, self.roles
        # A CUDA graph's warm-up raises on any synchronisation. Leaving inference mode also enables gradients.
        allow_sync = use_sync_debug_mode("default") if device.type == "cuda" else nullcontext()
        with allow_sync, torch.inference_mode(False), torch.autocast(device.type, enabled=False):
            sample = [_sample_input(role, value, device) for role, value in zip(roles, inputs, strict=True)]
            actual = _compute_outputs_and_gradients(kernel, roles, sample, torch.float32)
            expected = _compute_outputs_and_gradients(self.reference, roles, sample, torch.float64)
            for label, value in expected.items():
                if actual[label].shape != value.shape:
                    raise AssertionError(f"{label} has shape {list(actual[label].shape)}, not {list(value.shape)}")
                error, tolerance = (actual[label] - value).abs().max().item(), ATOL + RTOL * value.abs().max().item()
                if not error <= tolerance:  # also true for NaN
                    raise AssertionError(f"{label} differs: max_abs_error={error:.3g}, tolerance={tolerance:.3g}")


@cache
def load_kernel(backend: Backend, name: str) -> Function:
    return import_module(f"recallrl.memory_cores.kernels.{backend}.{name}").run_kernel


@cache
def _is_triton_installed() -> bool:
    return find_spec("triton") is not None


def _supports_triton(x: Tensor) -> bool:
    is_supported = x.device.type == TRITON_DEVICE_TYPE and x.dtype is torch.float32 and is_eager(x)
    return is_supported and is_enabled() and _is_triton_installed()


def _get_static_size(role: Role, value: Any) -> Any:
    """Return the part of an input that Triton may compile into a kernel."""
    if role == "starts":
        return None
    return value.shape[DYNAMIC_AXIS_COUNTS[role] :] if isinstance(value, Tensor) else value


def _sample_input(role: Role, value: Any, device: torch.device) -> Any:
    """Return a finite copy of the first steps and rows of `value`, repeated if there are too few.

    The first call is often one step in which every row resets. Repetition and a fixed reset pattern make the sample
    exercise the recurrence even then.
    """
    if role == "starts":
        return torch.arange(SAMPLE_STEPS * SAMPLE_ROWS, device=device).view(SAMPLE_STEPS, SAMPLE_ROWS) % 7 == 0
    if not isinstance(value, Tensor):
        return value
    sample = value.detach()
    for axis, size in enumerate((SAMPLE_STEPS, SAMPLE_ROWS)[2 - DYNAMIC_AXIS_COUNTS[role] :]):
        sample = sample.index_select(axis, torch.arange(size, device=device) % sample.shape[axis])
    return sample.nan_to_num(0, 0, 0)


def _compute_outputs_and_gradients(
    function: Function, roles: Sequence[Role], sample: Sequence[Any], dtype: torch.dtype
) -> dict[str, Tensor]:
    """Return the outputs and input gradients by label. The output gradients are fixed, so no generator is used."""
    inputs, leaves = list(sample), {}
    for index, (role, value) in enumerate(zip(roles, sample, strict=True)):
        if role != "starts" and isinstance(value, Tensor):
            inputs[index] = value.to(dtype, copy=True)
            if role != "constant":
                leaves[f"the gradient of input {index}"] = inputs[index].requires_grad_()
    outputs = function(*inputs)
    d_outputs = [torch.arange(y.numel(), device=y.device).cos().view(y.shape).to(y.dtype) for y in outputs]
    gradients = torch.autograd.grad(outputs, list(leaves.values()), d_outputs, materialize_grads=True)
    return {f"output {index}": y for index, y in enumerate(outputs)} | dict(zip(leaves, gradients, strict=True))
