"""The steps of a trace and the buffers that they use. Tensors and arrays are identified by address."""

from bisect import bisect_right, insort
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recallrl.acceleration.guards import UncapturableError
from recallrl.acceleration.signature import map_leaves

MAX_BYTES = 2**27  # beyond this, arithmetic dominates Python's overhead


@dataclass(eq=False)
class Buffer:
    address: int
    size: int
    owner: Any  # kept alive, so that the address is not reused
    is_fixed: bool  # a weight or a constant, which a replay reads in place and never writes


class View(NamedTuple):
    """A tensor or an array within a buffer. The offset is in bytes, and the strides are in elements."""

    buffer: Buffer
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any  # torch's for a tensor, and numpy's for an array


class Step(NamedTuple):
    """`function(*arguments, **keywords)`. Each of its results is copied to the view in `results`, if there is one."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    results: list[View | None]
    buffers: list[Buffer]
    is_loop: bool  # takes every tensor as a pointer to its first element


class Tape:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.buffers: dict[int, Buffer] = {}
        self.addresses: list[int] = []
        self.bytes_used = 0
        self.constants: dict[tuple[str, int, torch.dtype], Tensor] = {}

    def find(self, value: Tensor | np.ndarray) -> Buffer | None:
        address = _get_address(value)
        if not (index := bisect_right(self.addresses, address)):
            return None
        buffer = self.buffers[self.addresses[index - 1]]
        return buffer if address < buffer.address + buffer.size else None

    def add(self, value: Tensor | np.ndarray, is_fixed: bool = False) -> None:
        """Register the memory of `value` as a buffer."""
        owner: Any = value
        if isinstance(value, Tensor):
            owner = value.untyped_storage()
            address, size = owner.data_ptr(), owner.nbytes()
        else:
            address, size = _get_address(value), value.nbytes
        if not size or address in self.buffers:
            return
        self.bytes_used += 0 if is_fixed else size
        if self.bytes_used > MAX_BYTES:
            raise UncapturableError(f"its tensors exceed {MAX_BYTES} bytes")
        self.buffers[address] = Buffer(address, size, owner, is_fixed)
        insort(self.addresses, address)

    def get_view(self, value: Tensor | np.ndarray) -> View:
        strides = value.stride() if isinstance(value, Tensor) else [step // value.itemsize for step in value.strides]
        if 0 in value.shape:
            return View(Buffer(0, 0, None, False), 0, tuple(value.shape), tuple(strides), value.dtype)
        if (buffer := self.find(value)) is None:
            raise UncapturableError("it uses a tensor that is not an input, a weight or a traced operation's result")
        offset = _get_address(value) - buffer.address
        last = sum((length - 1) * stride for length, stride in zip(value.shape, strides, strict=True))
        if min(strides, default=0) < 0 or offset + (last + 1) * value.itemsize > buffer.size:
            raise UncapturableError("an array extends beyond its buffer")
        return View(buffer, offset, tuple(value.shape), tuple(strides), value.dtype)

    def allocate(self, shape: Any, dtype: torch.dtype) -> Tensor:
        self.add(tensor := torch.empty(shape, dtype=dtype))
        return tensor

    def get_constant(self, value: float, length: int, dtype: torch.dtype) -> Tensor:
        key = (repr(value), length, dtype)
        if key not in self.constants:
            self.constants[key] = torch.full((length,), value, dtype=dtype)
            self.add(self.constants[key], is_fixed=True)
        return self.constants[key]

    def add_loop(self, function: Any, *arguments: Any) -> None:
        """Add a call of a compiled function on pointers, integers and tuples of them."""
        self.add_call(function, arguments, {}, [], is_loop=True)

    def add_call(self, function: Any, arguments: Any, keywords: Any, results: list[Any], is_loop: bool = False) -> None:
        """Add a call on tensors or arrays. `results` has its newly allocated outputs, and None for the others."""
        buffers: list[Buffer] = []

        def to_view(value: Any) -> Any:
            if not isinstance(value, Tensor | np.ndarray):
                return value
            buffers.append((view := self.get_view(value)).buffer)
            return view

        arguments, keywords, results = map_leaves(to_view, (arguments, keywords, results))
        self.steps.append(Step(function, arguments, keywords, results, buffers, is_loop))


def _get_address(value: Tensor | np.ndarray) -> int:
    return value.data_ptr() if isinstance(value, Tensor) else value.ctypes.data
