"""Calls a table of compiled functions in one call from Python, without the GIL.

numba passes an array as a few machine words, and the C calling convention allows surplus arguments. So one call
site serves every function whose arguments are all words, and nothing is compiled for a new network or shape.

A table row is: the function's address, the word count and the result count; the words; and for every returned array
its offset among the returned words, its size in bytes, and the address to copy it to.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
import torch
from numba import types
from numba.extending import intrinsic

from recallrl.acceleration.block_copy import copy_bytes
from recallrl.acceleration.cpu_jit.tape import Step, View
from recallrl.acceleration.numba_kernel import jit_untraced

SHORT_CALL_WORDS, MAX_WORDS = 20, 160
MEMINFO, ITEM_COUNT, ITEM_SIZE, DATA, HEADER = 0, 2, 3, 4, 5  # offsets in an array struct; shape and strides follow

_release = types.ExternalFunction("NRT_MemInfo_release", types.void(types.intp))


def _define_caller(count: int) -> Any:
    @intrinsic
    def call(typing_context: Any, function: Any, returned: Any, words: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            from llvmlite import ir

            function, returned, words = arguments
            word = function.type
            first, target = (builder.inttoptr(address, ir.PointerType()) for address in (words, function))
            values = [builder.load(builder.gep(first, [word(n)], source_etype=word), typ=word) for n in range(count)]
            exception = builder.add(returned, word(8 * MAX_WORDS))
            # An opaque pointer has no function type, which llvmlite reads from the callee.
            kind = ir.FunctionType(ir.IntType(32), [word] * (count + 2))
            callee = SimpleNamespace(function_type=kind, name=target.name, get_reference=target.get_reference)
            return builder.call(callee, [returned, exception, *values])

        return types.int32(types.intp, types.intp, types.intp), generate

    return call


_call_short, _call_long = _define_caller(SHORT_CALL_WORDS), _define_caller(MAX_WORDS)


@jit_untraced
def run_table(table: np.ndarray, returned: np.ndarray) -> bool:
    """Return False if a function raised an error, or returned an array of another size than in the trace."""
    cursor = 0
    while table[cursor]:
        function, words, results = table[cursor], table[cursor + 1], table[cursor + 2]
        call = (function, returned.ctypes.data, table.ctypes.data + 8 * (cursor + 3))
        status = _call_short(*call) if words <= SHORT_CALL_WORDS else _call_long(*call)
        if status != 0 and status != -2:  # -2 is numba's status for returning None
            return False
        cursor += 3 + words
        sizes_match = True
        for _ in range(results):
            array, size, target = table[cursor], table[cursor + 1], table[cursor + 2]
            if target:
                sizes_match = sizes_match and returned[array + ITEM_COUNT] * returned[array + ITEM_SIZE] == size
                if sizes_match:
                    copy_bytes(target, returned[array + DATA], size)
            if returned[array + MEMINFO]:
                _release(returned[array + MEMINFO])
            cursor += 3
        if not sizes_match:
            return False
    return True


def build_native_segments(rows: list[int]) -> list[Callable[[], bool]]:
    """Return the call that runs `rows`, if any. Zeros terminate the table and supply the last call's surplus words."""
    table, returned = np.array(rows + [0] * MAX_WORDS, np.int64), np.zeros(MAX_WORDS + 1, np.int64)
    return [partial(run_table, table, returned)] if rows else []


def encode_step(step: Step, get_address: Callable[[View], int]) -> list[int]:
    """Return the table row for `step`, whose function is compiled."""
    signature = tuple(_infer_type(argument) for argument in step.arguments)
    words = [word for argument in step.arguments for word in _encode_words(argument, get_address)]
    function, offsets = _compile_entry_point(step.function, signature, len(words))
    row = [function, len(words), len(offsets), *words]
    for offset, view in zip(offsets, step.results, strict=True):
        size = 0 if view is None else math.prod(view.shape) * view.dtype.itemsize
        row += [offset, size, 0 if view is None else get_address(view)]
    return row


@cache
def _get_pointer_type(dtype: torch.dtype) -> Any:
    if dtype == torch.bool:  # numba cannot store a bool through a pointer
        return types.CPointer(types.uint8)
    return types.CPointer(numba.from_dtype(torch.empty(0, dtype=dtype).numpy().dtype))


def _infer_type(value: Any) -> Any:
    if isinstance(value, View) and isinstance(value.dtype, torch.dtype):
        return _get_pointer_type(value.dtype)
    if isinstance(value, View):
        strides = [stride * value.dtype.itemsize for stride in value.strides]
        return numba.typeof(np.lib.stride_tricks.as_strided(np.empty(1, value.dtype), value.shape, strides))
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([_infer_type(item) for item in value])
    return types.intp if type(value) is int else numba.typeof(value)


def _encode_words(value: Any, get_address: Callable[[View], int]) -> Iterator[int]:
    if isinstance(value, View) and isinstance(value.dtype, torch.dtype):
        yield get_address(value)
    elif isinstance(value, View):
        size = value.dtype.itemsize
        yield from (0, 0, math.prod(value.shape), size, get_address(value), *value.shape)
        yield from (stride * size for stride in value.strides)
    elif isinstance(value, tuple):
        for item in value:
            yield from _encode_words(item, get_address)
    else:
        yield int(value) if isinstance(value, int | np.integer | np.bool_) else 0


@cache
def _compile_entry_point(function: Any, signature: tuple[Any, ...], words: int) -> tuple[int, list[int]]:
    """Return the function's address and its result offsets. Raise if numba's ABI is not the expected one."""
    function.compile(signature)
    result = function.overloads[signature]
    context, returned = result.target_context, result.signature.return_type
    declared = context.call_conv.get_function_type(returned, signature)
    kinds = ["i64" if str(kind).endswith(("*", "ptr")) else str(kind) for kind in declared.args]
    # One bool occupies a whole word on every platform, but two may be packed into one.
    if len(kinds) != words + 2 or words > MAX_WORDS or [kind for kind in kinds if kind != "i64"] not in ([], ["i8"]):
        raise RuntimeError(f"the arguments of {function.__name__} are not passed as {words} words: {kinds}")
    *offsets, size = accumulate((HEADER + 2 * array.ndim for array in _flatten_type(returned)), initial=0)
    result_type = context.data_model_manager[returned].get_return_type()
    if size > MAX_WORDS or (offsets and context.get_abi_sizeof(result_type) != 8 * size):
        raise RuntimeError(f"the results of {function.__name__} are not returned as {size} words")
    return result.library.get_pointer_to_function(result.fndesc.llvm_func_name), offsets


def _flatten_type(kind: Any) -> list[Any]:
    if isinstance(kind, types.Tuple | types.UniTuple):
        return [leaf for part in kind.types for leaf in _flatten_type(part)]
    return [] if kind == types.none else [kind]
