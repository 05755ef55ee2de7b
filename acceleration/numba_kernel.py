"""Wraps numba functions on numpy arrays as differentiable torch functions."""

import threading
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numba.core.registry import CPUDispatcher
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils._python_dispatch import _disable_current_modes

from recallrl.acceleration.backends import is_numba_available
from recallrl.common.jit import compile_cached

# These flags allow vectorisation, and still propagate NaN and infinity to the trainer's checks.
_OPTIONS: dict[str, Any] = {"fastmath": {"contract", "reassoc", "arcp", "nsz"}, "error_model": "numpy"}
_OPTIONS["no_cfunc_wrapper"] = True  # unused, and slow to compile
# numba invalidates its cache only when a kernel's own file changes, but these are inlined into other files' kernels.
_SHARED_FILES = ("numba_kernel.py", "elementwise.py", "matmul.py")
_SHARED_STAMP = zlib.crc32(b"".join(Path(__file__).with_name(name).read_bytes() for name in _SHARED_FILES))
Arrays = tuple[Any, ...]  # the inputs of a kernel may also include scalars and None


class KernelCompileError(Exception):
    """numba cannot compile a kernel, so the caller should run the reference implementation."""


class _TracingState(threading.local):
    recorder: Any = None  # the CPU JIT's `Tracer`, while this thread is being traced


tracing = _TracingState()


class _Dispatcher(CPUDispatcher):
    """A compiled function whose compilation errors can be told from its runtime errors."""

    def _compile_for_args(self: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            return super()._compile_for_args(*arguments, **keywords)  # type: ignore[misc]
        except Exception as error:
            raise KernelCompileError(f"numba cannot compile {self.__name__}: {error}") from error


class _TracedDispatcher(_Dispatcher):
    """A compiled function that reports its calls from Python to the active tracer."""

    def __call__(self, *arguments: Any) -> Any:
        results = CPUDispatcher.__call__(self, *arguments)
        if tracing.recorder is not None:
            tracing.recorder.add_kernel_call(self, arguments, results)
        return results


def _compile_lazily(function: Callable[..., Any], dispatcher_class: type = _Dispatcher, **options: Any) -> Any:
    function.__qualname__ += f"_{_SHARED_STAMP:08x}"  # numba names its cache files after this
    dispatcher = compile_cached(function, **_OPTIONS | options)
    if isinstance(dispatcher, CPUDispatcher):  # False under NUMBA_DISABLE_JIT
        dispatcher.__class__ = dispatcher_class
    return dispatcher


jit = partial(_compile_lazily, dispatcher_class=_TracedDispatcher, nogil=True)
jit_untraced = partial(_compile_lazily, nogil=True)
"""For a function that is never part of a trace. It has less call overhead."""
jit_exact = partial(_compile_lazily, nogil=True, fastmath=False)
"""Without fastmath, so that a loop rounds alike whether its runtime alias check picks vectors or not."""
jit_internal = partial(_compile_lazily, no_cpython_wrapper=True)
"""For a function that only compiled code calls. Omitting the Python wrapper shortens compilation."""
jit_inline = partial(_compile_lazily, forceinline=True)


def is_eager(x: Tensor) -> bool:
    """Return False while torch compiles, traces or exports, which supports only torch's own operations."""
    return not torch.compiler.is_compiling() and type(x) in (Tensor, nn.Parameter) and not torch._C._get_tracing_state()


def supports_cpu_kernel(x: Tensor) -> bool:
    """Return whether a numba kernel may replace the torch code that reads `x`."""
    is_supported = x.is_cpu and x.dtype is torch.float32 and is_eager(x)
    return is_supported and not torch.is_autocast_enabled("cpu") and is_numba_available()


class Kernel:
    """A differentiable torch function, built from two functions on arrays.

    `forward(inputs)` returns (outputs, saved). `backward(output_gradients, inputs, saved)` returns the gradients of
    the leading inputs. All of these are tuples. Inputs that are not tensors are passed through unchanged.

    Both delegate all arithmetic to `jit` functions, and themselves only check shapes and create views, so that the
    CPU JIT can replay the kernel without Python. A `jit` function may mutate only its first argument.
    """

    def __init__(self, forward: Callable[..., Any], backward: Callable[..., Sequence[Any]]) -> None:
        self.forward, self.backward = forward, backward
        self._compiled_signatures: set[tuple[Any, ...]] = set()

    def __call__(self, *inputs: Any) -> tuple[Tensor, ...]:
        """Raise KernelCompileError if numba cannot compile `forward`, or `backward` if gradients are required."""
        if tracing.recorder is None:
            return self._apply(inputs)
        with torch._C.DisableTorchFunction():  # the tracer allows only kernels to convert tensors to arrays
            return self._apply(inputs)

    def _apply(self, inputs: tuple[Any, ...]) -> tuple[Tensor, ...]:
        if not torch.is_grad_enabled():
            return tuple(map(torch.from_numpy, self.forward(_to_arrays(inputs))[0]))
        outputs = _Differentiable.apply(self, *inputs)
        signature = tuple([(value.dtype, value.ndim) if isinstance(value, Tensor) else type(value) for value in inputs])
        if signature not in self._compiled_signatures and any(output.requires_grad for output in outputs):
            self._compile_backward(inputs)
            self._compiled_signatures.add(signature)
        return outputs

    def _compile_backward(self, inputs: tuple[Any, ...]) -> None:
        """Run `backward` once now, because during backpropagation it is too late to fall back."""
        recorder, tracing.recorder = tracing.recorder, None
        try:
            with torch.no_grad(), _disable_current_modes():
                arrays = _to_arrays(inputs)
                outputs, saved = self.forward(arrays)
                self.backward(tuple(np.zeros(output.shape, output.dtype) for output in outputs), arrays, saved)
        finally:
            tracing.recorder = recorder


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, *inputs: Any) -> tuple[Tensor, ...]:
        arrays, saved = kernel.forward(_to_arrays(inputs))
        outputs = tuple(map(torch.from_numpy, arrays))
        ctx.kernel = kernel
        ctx.constants = [None if isinstance(value, Tensor) else value for value in inputs]
        # Saved as tensors, so that torch frees them after use and detects in-place modification.
        tensors = [value if isinstance(value, Tensor) else None for value in inputs]
        outputs_by_id = {id(array): output for array, output in zip(arrays, outputs, strict=True)}
        saved_tensors = [outputs_by_id.get(id(array), torch.from_numpy(array)) for array in saved]
        ctx.save_for_backward(*tensors, *saved_tensors)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        values, input_count = _to_arrays(ctx.saved_tensors), len(ctx.constants)
        inputs = [constant if value is None else value for value, constant in zip(values, ctx.constants, strict=False)]
        results = ctx.kernel.backward(_to_arrays(gradients), tuple(inputs), values[input_count:])
        tensors = [None if result is None else torch.from_numpy(result) for result in results]
        return None, *tensors, *[None] * (input_count - len(tensors))


def _to_arrays(values: Sequence[Any]) -> Arrays:
    return tuple([value.contiguous().numpy() if isinstance(value, Tensor) else value for value in values])
