"""One interface to the CPU JIT and to CUDA graphs: trace a function once, then replay it."""

import logging
import math
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recallrl.acceleration import cuda_graph
from recallrl.acceleration.backends import is_enabled, is_numba_available
from recallrl.acceleration.guards import GuardSet, UncapturableError
from recallrl.acceleration.self_check import check_outputs
from recallrl.acceleration.signature import Leaves, compile_matcher, list_tensors, map_leaves

logger = logging.getLogger(__name__)

CHECKED_CALLS = 2
MAX_SIGNATURES = 24
# A trace costs tens of eager calls, so a function whose guards keep failing runs eagerly until it earns another.
INITIAL_TRACE_BUDGET, CALLS_PER_TRACE = 64, 200
GRAPH_DEVICE_TYPE = "cuda"
_CPU = torch.device("cpu")


@dataclass(eq=False)
class _CacheEntry:
    """The capture of one input signature. `program` is a `Program` or a `Graph`; None means eager execution."""

    guards: GuardSet
    device: torch.device
    match: Callable[[Any], Leaves | None]
    remaining_checks: int = CHECKED_CALLS
    program: Any = None
    get_results: Any = None  # returns the function's results over the program's outputs
    get_inputs: Any = None  # returns the function's inputs over the program's inputs


class CapturedFunction:
    """`function(*constants, *inputs)`, traced once per input signature and replayed by the CPU JIT or as a CUDA graph.

    `function` is a module-level function. It runs under no_grad (it may enable gradients itself), and must not mutate
    its arguments or draw random numbers.

    `constants` are modules, parameters, scalars (None, bool, int, float, str) and tuples of these. Guards re-trace when
    anything in them changes; the values of weights and buffers are read in place. With any other constant, the
    function runs eagerly, and this module's logger gives the reason at level INFO.

    `inputs` are tensors, numpy arrays and scalars inside tuples, NamedTuples, lists and dicts. An array stands for a
    tensor on the device of the weights.

    THE RETURNED TENSORS MAY BE OVERWRITTEN BY THE NEXT CALL, so clone what must last. They may be passed back as
    inputs. The first call already returns a replay, so results do not depend on the number of earlier calls. Pickling
    or deep-copying gives an instance without traces.
    """

    def __init__(self, function: Callable[..., Any], *constants: Any, use_cuda_graphs: bool = False) -> None:
        self.function, self.constants, self.use_cuda_graphs = function, constants, use_cuda_graphs
        self.lock = threading.RLock()  # calls do not acquire it; for callers that use one instance in several threads
        self._entries: list[_CacheEntry] = []
        self._last_entry: _CacheEntry | None = None  # None if the last call ran eagerly
        self._trace_budget = float(INITIAL_TRACE_BUDGET)
        self._validated: set[_CacheEntry] | None = None  # within `assume_unchanged`
        self._has_constant_weights = self._has_warned = False

    def __reduce__(self) -> Any:
        return CapturedFunction, (self.function, *self.constants), {"use_cuda_graphs": self.use_cuda_graphs}

    def __call__(self, *inputs: Any) -> Any:
        """Replay if possible, else run eagerly."""
        replay = self.bind(*inputs)
        return self._run_eagerly(inputs) if replay is None else replay()

    def bind(self, *inputs: Any) -> Callable[[], Any] | None:
        """Trace if needed, load `inputs`, and return a callable that replays; or None if they would run eagerly.

        The callable releases the GIL and may run in another thread.
        """
        entry, self._last_entry = self._last_entry, None
        is_trusted = bool(self._validated) and entry in self._validated  # type: ignore[operator]
        if not is_trusted and (not is_enabled() or _is_transformed()):
            return None
        self._trace_budget += 1 / CALLS_PER_TRACE
        leaves = entry and entry.match((torch.get_num_threads(), inputs))
        if not (entry and leaves and (is_trusted or (self._can_capture_on(entry.device) and self._validate(entry)))):
            if (match := self._find_entry(inputs)) is None:
                return None
            entry, leaves = match
        if entry.remaining_checks:
            return self._bind_with_check(entry, inputs, leaves)
        if entry.program is None:
            return None
        self._last_entry = entry
        entry.program.load(*leaves)
        return partial(self._replay, entry, self._has_constant_weights)

    @contextmanager
    def assume_unchanged(self, constant_weights: bool = False) -> Iterator[None]:
        """Within the block, check the guards only on the first call for each signature.

        :param constant_weights: also compute what depends on the weights alone only once.
        """
        previous = self._validated, self._has_constant_weights
        self._validated, self._has_constant_weights = set(), constant_weights
        try:
            yield
        finally:
            self._validated, self._has_constant_weights = previous

    @property
    def is_captured(self) -> bool:
        """Whether the function has been called, and every signature so far is replayed."""
        return self._last_entry is not None and all(entry.program is not None for entry in self._entries)

    def _replay(self, entry: _CacheEntry, skip_hoisted: bool) -> Any:
        if entry.program.run(skip_hoisted):
            return entry.get_results()
        return self._run_eagerly(entry.get_inputs())  # raises torch's own error, such as for an index out of range

    def _run_eagerly(self, inputs: tuple[Any, ...]) -> Any:
        device = _find_device(self.constants) or _CPU
        inputs = map_leaves(lambda leaf: _copy_to(leaf, device) if isinstance(leaf, np.ndarray) else leaf, inputs)
        with torch.no_grad():
            return self.function(*self.constants, *inputs)

    def _can_capture_on(self, device: torch.device) -> bool:
        if device.type == GRAPH_DEVICE_TYPE:
            return self.use_cuda_graphs and not cuda_graph.is_capturing(device)
        return device == _CPU and is_numba_available()

    def _validate(self, entry: _CacheEntry) -> bool:
        """Check the guards of `entry`, unless that was already done in this `assume_unchanged` block."""
        validated = self._validated
        if validated is None:
            return entry.guards.is_valid()
        if entry not in validated and entry.guards.is_valid():
            should_hoist = self._has_constant_weights and entry.program is not None
            if not should_hoist or entry.program.run_hoisted():
                validated.add(entry)
        return entry in validated

    def _find_entry(self, inputs: tuple[Any, ...]) -> tuple[_CacheEntry, Leaves] | None:
        """Return a valid entry for `inputs`, creating it if the trace budget allows, and their leaves."""
        key = (torch.get_num_threads(), inputs)
        entry = next((entry for entry in self._entries if entry.match(key)), None)
        if entry is None or not (self._can_capture_on(entry.device) and self._validate(entry)):
            device = _find_device((inputs, self.constants)) or _CPU
            if self._trace_budget < 1 or not self._can_capture_on(device):
                return None
            try:
                matcher = compile_matcher(key)
            except UncapturableError:
                return None
            self._trace_budget -= 1
            others = [other for other in self._entries if other is not entry]
            entry = _CacheEntry(GuardSet(self.constants), device, matcher)
            self._entries = [*others, entry][-MAX_SIGNATURES:]
        return entry, entry.match(key)  # type: ignore[return-value]

    def _bind_with_check(self, entry: _CacheEntry, inputs: tuple[Any, ...], leaves: Leaves) -> Callable[[], Any] | None:
        """Run the function, compile `entry` if necessary, and compare its replay with the eager results."""
        name = getattr(self.function, "__qualname__", self.function)
        try:
            if entry.guards.rejection is not None:
                raise UncapturableError(entry.guards.rejection)
            with torch.inference_mode(False), torch.no_grad():
                results = self._compile_and_check(entry, inputs, leaves)
            if entry.program is None:  # its side effect has happened, so it must not run again for this call
                logger.info("%s runs eagerly: it mutates its constants", name)
                self._trace_budget, entry.remaining_checks = -math.inf, 0
                return lambda: results
        except UncapturableError as reason:
            logger.info("%s runs eagerly: %s", name, reason)
            entry.program, entry.remaining_checks = None, 0
            return None
        except Exception as error:
            if not self._has_eager_error(entry, inputs):  # otherwise the caller's eager call raises that error
                entry.program, entry.remaining_checks = None, 0
                message = f"cannot capture {name}, so it runs eagerly: {type(error).__name__}: {error}"
                if self._has_warned:
                    logger.info(message)
                else:
                    self._has_warned = True
                    warnings.warn(message, stacklevel=3)
            return None
        entry.remaining_checks -= 1
        self._last_entry = entry
        return partial(self._replay, entry, False)

    def _has_eager_error(self, entry: _CacheEntry, inputs: tuple[Any, ...]) -> bool:
        try:
            with _preserve_state(entry):
                self._run_eagerly(inputs)
        except Exception:
            return True
        return False

    def _compile_and_check(self, entry: _CacheEntry, inputs: tuple[Any, ...], leaves: Leaves) -> Any:
        """Return the eager results, and leave `inputs` loaded. Clear `entry.program` if the call broke the guards."""
        device, weights = entry.device, entry.guards.tensors
        if any(tensor.device != device or tensor.layout != torch.strided for tensor in (*weights, *leaves[0])):
            raise UncapturableError(f"its inputs and weights are not all dense tensors on {device}")
        # Tensors come first, then arrays. `leaves` may alias memory that a replay overwrites, so it is read only here.
        tensors = [_copy_to(leaf, device) for group in leaves for leaf in group]
        tensor_count = len(leaves[0])
        template = map_leaves(lambda leaf: type(leaf) if isinstance(leaf, Tensor | np.ndarray) else leaf, inputs)

        def build_inputs(values: list[Tensor]) -> Any:
            sources = {Tensor: iter(values[:tensor_count]), np.ndarray: iter(values[tensor_count:])}
            return map_leaves(lambda leaf: next(sources[leaf]) if leaf in sources else leaf, template)

        def run_function(values: list[Tensor]) -> Any:
            return self.function(*self.constants, *build_inputs(values))

        def compute_outputs(values: list[Tensor]) -> list[Tensor]:
            with _preserve_state(entry):
                return list_tensors(run_function(values))

        compile_program: Callable[[], Any]
        if device.type == GRAPH_DEVICE_TYPE:
            # Graphs that use one memory pool overwrite each other's outputs, so they must belong to one instance.
            programs = [other.program for other in self._entries if other.device == device]
            sibling = next(filter(None, programs), None)
            with _preserve_state(entry):
                results, compile_program = cuda_graph.warm_up(run_function, tensors, device, sibling)
        else:
            from recallrl.acceleration.cpu_jit.tracer import trace_function

            results, compile_program = trace_function(run_function, tensors, weights)
        if not entry.guards.is_valid():
            entry.program = None
            return results

        expected, program = list_tensors(results), entry.program or compile_program()
        program.load(tensors[:tensor_count], [tensor.cpu().numpy() for tensor in tensors[tensor_count:]])
        with _preserve_state(entry):
            if not program.run():
                raise UncapturableError("its shapes depend on values")
        check_outputs(program.outputs, expected, tensors, compute_outputs)
        if entry.program is None:
            entry.program, entry.get_inputs = program, partial(build_inputs, program.inputs)
            entry.get_results = _make_results_getter(results, program.outputs)
        return results


def _make_results_getter(example: Any, outputs: list[Tensor]) -> Callable[[], Any]:
    """Return a function that gives `outputs` in the structure of `example`."""
    remaining = iter(outputs)
    results = map_leaves(lambda leaf: next(remaining) if isinstance(leaf, Tensor) else leaf, example)
    try:
        hash(results)
    except TypeError:  # it contains a list or a dict, which the caller may modify
        return partial(map_leaves, lambda leaf: leaf, results)
    return lambda: results


@contextmanager
def _preserve_state(entry: _CacheEntry) -> Iterator[None]:
    """Undo what an additional run does to the random number generators and to buffers, such as running statistics."""
    buffers = [tensor.data for tensor in entry.guards.tensors if not isinstance(tensor, nn.Parameter)]
    snapshots = [buffer.clone() for buffer in buffers]
    try:
        with torch.random.fork_rng([entry.device] if entry.device.type == "cuda" else [], device_type="cuda"):
            yield
    finally:
        for buffer, snapshot in zip(buffers, snapshots, strict=True):
            if not torch.equal(buffer, snapshot):
                buffer.copy_(snapshot)


def _copy_to(leaf: Any, device: torch.device) -> Tensor:
    if isinstance(leaf, Tensor):
        return leaf.clone(memory_format=torch.contiguous_format)
    return torch.from_numpy(np.array(leaf, order="C")).to(device, copy=True)


def _find_device(value: Any) -> torch.device | None:
    """Return the device of the first tensor, weight or buffer in `value`."""
    if isinstance(value, nn.Module):
        return next((tensor.device for tensor in chain(value.parameters(), value.buffers())), None)
    if isinstance(value, tuple | list | dict):
        return next(filter(None, map(_find_device, value.values() if isinstance(value, dict) else value)), None)
    return value.device if isinstance(value, Tensor) else None


def _is_transformed() -> bool:
    """Return whether autocast, tracing, anomaly detection or a torch mode changes what operations do."""
    modes = torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack()
    is_tracing = torch._C._get_tracing_state()
    return bool(modes or is_tracing or torch._C._is_any_autocast_enabled() or torch.is_anomaly_enabled())
