"""The GPU backend of capture: a CUDA graph launches all of its kernels in one call."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recallrl.acceleration.guards import UncapturableError
from recallrl.acceleration.signature import list_tensors


class Graph:
    """A capture of `function`, which must first have run under `use_warmup_stream`. Capturing does not execute it.

    If the capture fails, the error is raised and the device remains usable.

    :param inputs: the static tensors that `function` reads.
    :param sibling: a graph whose memory pool is reused. A replay of either may overwrite the outputs of the other.
    """

    def __init__(
        self, function: Callable[[], Any], inputs: list[Tensor], device: torch.device, sibling: "Graph | None" = None
    ) -> None:
        self.graph, self.inputs = torch.cuda.CUDAGraph(), inputs
        self.pool: Any = torch.cuda.graph_pool_handle() if sibling is None else sibling.pool
        try:
            with _capture_graph(self.graph, self.pool, device):
                self.outputs = function()
        except Exception:
            _reset_capture_state(self.pool, device)
            raise

    def load(self, tensors: list[Tensor], arrays: list[np.ndarray]) -> None:
        """Copy `tensors` into the leading inputs, with one kernel launch per dtype, and `arrays` into the rest."""
        for target, array in zip(self.inputs[len(tensors) :], arrays, strict=True):
            target.copy_(torch.from_numpy(np.array(array, order="C")))
        for dtype in {tensor.dtype for tensor in tensors}:
            indices = [index for index, tensor in enumerate(tensors) if tensor.dtype == dtype]
            torch._foreach_copy_([self.inputs[index] for index in indices], [tensors[index] for index in indices])

    def run_hoisted(self) -> bool:
        return True

    def run(self, skip_hoisted: bool = False) -> bool:
        """Replay and return True. The interface is that of `Program`; a graph has no hoisted steps."""
        self.graph.replay()
        return True


def warm_up(
    function: Callable[[list[Tensor]], Any], inputs: list[Tensor], device: torch.device, sibling: Graph | None
) -> tuple[Any, Callable[[], Graph]]:
    """Run `function(inputs)` eagerly. Return its results, and a function that captures it."""
    versions = [tensor._version for tensor in inputs]
    with use_warmup_stream(device), forbid_device_sync():
        results = function(inputs)
    if versions != [tensor._version for tensor in inputs]:
        raise UncapturableError("it mutates an input")

    def capture() -> Graph:
        static_inputs = [tensor.clone() for tensor in inputs]
        addresses = {tensor.untyped_storage().data_ptr() for tensor in static_inputs}

        def compute_outputs() -> list[Tensor]:
            # An output that aliased an input could be overwritten while it is being loaded as the next input.
            outputs = [tensor.detach() for tensor in list_tensors(function(static_inputs))]
            return [out.clone() if out.untyped_storage().data_ptr() in addresses else out for out in outputs]

        return Graph(compute_outputs, static_inputs, device, sibling)

    return results, capture


def is_capturing(device: torch.device) -> bool:
    """Return whether a capture or its warm-up is in progress. Graphs cannot be nested."""
    return torch.cuda.is_current_stream_capturing() or torch.cuda.current_stream(device) == _get_capture_stream(device)


@contextmanager
def use_warmup_stream(device: torch.device) -> Iterator[None]:
    """Run the block on the capture stream, so that libraries initialise their per-stream state before a capture."""
    capture_stream, current_stream = _get_capture_stream(device), torch.cuda.current_stream(device)
    capture_stream.wait_stream(current_stream)
    try:
        with torch.cuda.stream(capture_stream):
            yield
    finally:
        current_stream.wait_stream(capture_stream)


@contextmanager
def use_sync_debug_mode(mode: str) -> Iterator[None]:
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the debug mode is a prototype
        torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)


@contextmanager
def forbid_device_sync() -> Iterator[None]:
    """Raise UncapturableError if the block synchronises with the device, which would invalidate a capture."""
    try:
        with use_sync_debug_mode("error"):
            yield
    except RuntimeError as error:
        if "synchronizing CUDA operation" in str(error):
            raise UncapturableError(str(error)) from error
        raise


@contextmanager
def _capture_graph(graph: torch.cuda.CUDAGraph, pool: Any, device: torch.device) -> Iterator[None]:
    stream, was_collecting = _get_capture_stream(device), gc.isenabled()
    gc.disable()  # freeing an unreachable graph during a capture would invalidate it
    try:
        # torch.cuda.graph does not restore the current stream after an invalidated capture; the outer context does.
        capture = torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local")
        with torch.cuda.device(device), torch.cuda.stream(stream), capture:
            yield
    finally:
        if was_collecting:
            gc.enable()


def _reset_capture_state(pool: Any, device: torch.device) -> None:
    """An invalidated capture can leave the allocator and the random number generator in capture mode."""
    with suppress(Exception):  # raises if the allocator has already left it
        index = torch.cuda.current_device() if device.index is None else device.index
        torch._C._cuda_endAllocateToPool(index, pool)
    with suppress(Exception):  # the generator leaves it at the end of a successful capture
        scratch = torch.empty(1, device=device)
        with _capture_graph(torch.cuda.CUDAGraph(), None, device):
            scratch.zero_()


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
