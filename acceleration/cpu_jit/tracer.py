"""Traces a function while it runs eagerly, and aborts it before any operation that cannot be replayed."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tag, Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from recallrl.acceleration.cpu_jit.lowering import lower
from recallrl.acceleration.cpu_jit.program import Program
from recallrl.acceleration.cpu_jit.tape import Tape
from recallrl.acceleration.guards import UncapturableError
from recallrl.acceleration.numba_kernel import tracing
from recallrl.acceleration.signature import list_tensors

aten = torch.ops.aten
VALUE_READS = (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.data_ptr, Tensor.__dlpack__)
# Tagged as random because of its dropout argument, which it does not support.
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default


def trace_function(
    function: Callable[[list[Tensor]], Any], inputs: list[Tensor], weights: list[Tensor]
) -> tuple[Any, Callable[[], Program]]:
    """Run `function(inputs)` under the tracer. Return its results, and a function that compiles the trace."""
    tape = Tape()
    for tensor in (*inputs, *weights):
        tape.add(tensor, is_fixed=True)
    tracing.recorder = tracer = Tracer(tape)
    try:
        with _ForbidValueReads(), tracer:
            results = function(inputs)
    finally:
        tracing.recorder = None

    def compile_program() -> Program:
        # Outputs get memory of their own, so that the caller may modify them or load them as the next inputs.
        with tracer:
            outputs = [out.clone() if tape.get_view(out).buffer.is_fixed else out for out in list_tensors(results)]
        return Program(tape, inputs, outputs)

    return results, compile_program


class _ForbidValueReads(TorchFunctionMode):
    """Rejects the accesses to a tensor's values that bypass the dispatcher, and so the tracer."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in VALUE_READS:
            raise UncapturableError(f"it reads values with {func.__name__}")
        return func(*args, **(kwargs or {}))


class Tracer(TorchDispatchMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._add_operation(func, args, kwargs or {})

    def _add_operation(self, operation: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        tape = self.tape
        if operation is aten.lift_fresh.default and arguments[0].untyped_storage().resizable():
            tape.add(arguments[0], is_fixed=True)  # from torch.tensor; the storage of an array is not resizable
        if operation.is_view:
            return operation(*arguments, **keywords)
        _check_replayable(operation, arguments)
        written = _list_written_tensors(operation, arguments, keywords)
        if any(tape.get_view(tensor).buffer.is_fixed for tensor in written):
            raise UncapturableError(f"{operation} mutates a weight or an input")

        results = operation(*arguments, **keywords)
        tensors = tree_leaves(results)
        if not all(item is None or (type(item) is Tensor and item.is_cpu) for item in tensors):
            raise UncapturableError(f"{operation} returns something other than CPU tensors")
        allocated = [item if item is not None and item.numel() and not tape.find(item) else None for item in tensors]
        for tensor in allocated:
            if tensor is not None:
                tape.add(tensor)
        changes_values = any(item.numel() for item in written) and Tag.inplace_view not in operation.tags
        has_effect = changes_values or any(item is not None for item in allocated)
        if has_effect and not lower(tape, operation, results, arguments, keywords):
            tape.add_call(operation, arguments, keywords, allocated)
        return results

    def add_kernel_call(self, function: Any, arguments: tuple[Any, ...], results: Any) -> None:
        """Add a call that a kernel made to one of its compiled functions."""
        allocated = []
        for array in [] if results is None else tree_leaves(results):
            if not (isinstance(array, np.ndarray) and array.flags.c_contiguous):
                raise UncapturableError(f"{function.__name__} returns something other than contiguous arrays")
            is_new = self.tape.find(array) is None
            if is_new:
                self.tape.add(array)
            allocated.append(array if is_new else None)
        self.tape.add_call(function, arguments, {}, allocated)


def _check_replayable(operation: Any, arguments: tuple[Any, ...]) -> None:
    tags = operation.tags
    if operation.namespace != "aten" or operation.overloadpacket in (aten.resize_, aten.set_):
        raise UncapturableError(f"it uses {operation}")
    if Tag.nondeterministic_seeded in tags and operation is not ATTENTION:
        raise UncapturableError(f"{operation} is random")
    if operation is aten.index.Tensor and all(index is None or index.dtype == torch.int64 for index in arguments[1]):
        return  # only a mask makes the shape depend on values
    if Tag.data_dependent_output in tags or Tag.dynamic_output_shape in tags:
        raise UncapturableError(f"{operation} reads values")
    if "batch_norm" in operation.__name__ and any(argument is True for argument in arguments):
        raise UncapturableError("batch normalisation mutates its statistics")  # its schema omits this


def _list_written_tensors(operation: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Tensor]:
    if not operation._schema.is_mutable:
        return []
    declared = operation._schema.arguments
    values = dict(zip((item.name for item in declared), arguments, strict=False)) | keywords
    names = [item.name for item in declared if item.alias_info and item.alias_info.is_write]
    return [tensor for name in names for tensor in tree_leaves(values.get(name)) if tensor is not None]
