"""A tape compiled for replay: every buffer has a fixed offset in one arena, which is reused after its last use."""

import operator
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numba.core.dispatcher import Dispatcher
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from recallrl.acceleration.block_copy import plan_copy
from recallrl.acceleration.cpu_jit.native import build_native_segments, encode_step
from recallrl.acceleration.cpu_jit.tape import Buffer, Step, Tape, View

CACHE_LINE = 64
Segment = Callable[[], bool]


class Program:
    """Call `load` and `run`, then read `outputs`, which the next run overwrites. No output may alias an input."""

    def __init__(self, tape: Tape, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        input_views, output_views = [list(map(tape.get_view, tensors)) for tensors in (inputs, outputs)]
        for view in input_views:
            view.buffer.is_fixed = False
        external = [view.buffer for view in input_views + output_views]
        hoisted_indices = _find_hoistable_steps(tape.steps, external)
        hoisted = [step for index, step in enumerate(tape.steps) if index in hoisted_indices]
        main = [step for index, step in enumerate(tape.steps) if index not in hoisted_indices]
        persistent = external + [buffer for step in hoisted for buffer in step.buffers]
        offsets, size = _assign_offsets(hoisted + main, external[: len(inputs)], persistent)
        arena = torch.zeros(size + CACHE_LINE, dtype=torch.uint8).untyped_storage()
        self.storages = [arena, *(buffer.owner for buffer in tape.buffers.values() if buffer.is_fixed)]

        def get_location(view: View) -> tuple[Any, int]:
            buffer = view.buffer
            return (buffer.owner, view.offset) if buffer.is_fixed else (arena, offsets[buffer] + view.offset)

        def get_address(view: View) -> int:
            storage, offset = get_location(view)
            return storage.data_ptr() + offset

        def resolve(value: Any) -> Any:
            if not isinstance(value, View):
                return value
            (storage, offset), size = get_location(value), value.dtype.itemsize
            return torch.empty(0, dtype=value.dtype).set_(storage, offset // size, value.shape, value.strides)

        self.inputs, self.outputs = list(map(resolve, input_views)), list(map(resolve, output_views))
        self.copy_tensors: Any = None  # the first `load` tells which inputs come from tensors
        self.python_calls: list[str] = []
        self.hoisted_segments = self._build_segments(hoisted, get_address, resolve)
        self.main_segments = self._build_segments(main, get_address, resolve)

    def _build_segments(
        self, steps: list[Step], get_address: Callable[[View], int], resolve: Callable[[Any], Any]
    ) -> list[Segment]:
        """Return tables of compiled calls, interleaved with the calls that need Python."""
        segments: list[Segment] = []
        rows: list[int] = []
        for step in steps:
            if isinstance(step.function, Dispatcher):
                rows += encode_step(step, get_address)
                continue
            call = (step.arguments, step.keywords, step.results)
            call = tree_map(resolve, call, is_leaf=lambda value: isinstance(value, View))
            segments += [*build_native_segments(rows), partial(_call_from_python, step.function, *call)]
            self.python_calls.append(step.function.__name__)
            rows = []
        return segments + build_native_segments(rows)

    def load(self, tensors: list[Tensor], arrays: list[np.ndarray]) -> None:
        """Copy `tensors` into the leading inputs, and `arrays` into the rest."""
        if self.copy_tensors is None:
            self.copy_tensors = plan_copy(self.inputs[: len(tensors)], is_checked=True)
            self.array_inputs = [tensor.numpy() for tensor in self.inputs[len(tensors) :]]
        if tensors:
            self.copy_tensors(tensors)
        for target, array in zip(self.array_inputs, arrays, strict=True):
            target[...] = array

    def run_hoisted(self) -> bool:
        """Compute what depends only on the weights."""
        return all(map(operator.call, self.hoisted_segments))

    def run(self, skip_hoisted: bool = False) -> bool:
        """Return False if the trace does not cover these inputs, such as an index that is out of range."""
        return (skip_hoisted or self.run_hoisted()) and all(map(operator.call, self.main_segments))


def _find_hoistable_steps(steps: list[Step], external: list[Buffer]) -> set[int]:
    """Return the indices of the steps that can run before all others, and whose results nothing else overwrites.

    They depend only on weights, as transposes do, and need not repeat while those are constant.

    :param external: the inputs and outputs, which the caller may modify between replays.
    """
    written = list(map(_list_written_buffers, steps))
    varying = set(external)
    while True:
        varying_count, hoisted = len(varying), set()
        used: set[Buffer] = set()
        for index, step in enumerate(steps):
            if step.is_loop and varying.isdisjoint(step.buffers) and used.isdisjoint(written[index]):
                hoisted.add(index)
            else:
                varying.update(written[index])
                used.update(step.buffers)
        if len(varying) == varying_count:
            return hoisted


def _list_written_buffers(step: Step) -> list[Buffer]:
    """Return the buffers that `step` may write: its results, its first argument and its keyword arguments."""
    destinations = (step.arguments[:1], step.keywords, step.results)
    leaves = tree_leaves(destinations, is_leaf=lambda value: isinstance(value, View))
    return [leaf.buffer for leaf in leaves if isinstance(leaf, View) and not leaf.buffer.is_fixed]


def _assign_offsets(steps: list[Step], inputs: list[Buffer], persistent: list[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Return every buffer's offset and the arena size. The block freed last is reused first, since it is cached."""
    last_use = {buffer: index for index, step in enumerate(steps) for buffer in step.buffers}
    last_use |= dict.fromkeys(persistent, len(steps) + 1)
    offsets: dict[Buffer, int] = {}
    free: dict[int, list[int]] = defaultdict(list)
    size = 0
    for index, used in enumerate([inputs, *(step.buffers for step in steps), persistent], start=-1):
        buffers = [buffer for buffer in dict.fromkeys(used) if not buffer.is_fixed]
        for buffer in buffers:
            if buffer not in offsets and free[buffer.size]:
                offsets[buffer] = free[buffer.size].pop()
            elif buffer not in offsets:
                offsets[buffer] = size
                size += -(-buffer.size // CACHE_LINE) * CACHE_LINE
        for buffer in buffers:
            if last_use[buffer] == index:
                free[buffer.size].append(offsets[buffer])
    return offsets, size


def _call_from_python(function: Any, arguments: Any, keywords: Any, targets: list[Tensor | None]) -> bool:
    results = function(*arguments, **keywords)
    tensors = [results] if isinstance(results, Tensor) else tree_leaves(results)
    for target, result in zip(targets, tensors, strict=False):
        if target is not None:
            target.copy_(result)
    return True
