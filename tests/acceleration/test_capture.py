"""A replay matches eager mode, and is never stale."""

import copy
import dataclasses
import logging
import math
import pickle
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import ClassVar, NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.nn import functional as F

from recallrl.acceleration import backends, capture, cuda_graph, numba_kernel
from recallrl.acceleration.capture import CHECKED_CALLS, CapturedFunction
from recallrl.acceleration.cpu_jit import lowering, native, tracer
from recallrl.acceleration.guards import GuardSet
from recallrl.acceleration.matmul import add_matmul
from recallrl.acceleration.self_check import check_outputs
from recallrl.acceleration.thread_pool import run_parallel, use_thread_pool
from recallrl.memory_cores import CORES, make_core

pytestmark = pytest.mark.filterwarnings("error:cannot capture")


class Attributes(nn.Module):
    recordable = True

    def __init__(self, **attributes):
        super().__init__()
        for name, value in attributes.items():
            setattr(self, name, value)


class Harness:
    """Captures `function(module, *inputs)`, where `module` has `attributes`, and counts its calls from Python."""

    def __init__(self, function, **attributes):
        self.function, self.module = mock.Mock(side_effect=function), Attributes(**attributes)
        self.captured = CapturedFunction(self.function, self.module)

    def get_programs(self):
        return [entry.program for entry in self.captured._entries]

    def assert_matches_eager(self, *inputs):
        with torch.no_grad():
            expected = self.function(self.module, *inputs)
        torch.testing.assert_close(self.captured(*inputs), expected, rtol=2e-5, atol=2e-5, equal_nan=True)

    def is_replayed(self, *inputs):
        for _ in range(CHECKED_CALLS):
            self.captured(*inputs)
        self.function.reset_mock()
        self.captured(*inputs)
        return not self.function.called


def add_gradients(function):
    def compute_with_gradients(_, *tensors):
        with torch.enable_grad():
            tensors = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in tensors]
            out = function(*tensors)
            if not out.requires_grad:
                return out
            loss = (out * torch.arange(out.numel()).view(out.shape).cos()).sum()
            leaves = [tensor for tensor in tensors if tensor.requires_grad]
            return out.detach(), torch.autograd.grad(loss, leaves, materialize_grads=True)

    return compute_with_gradients


def apply_inplace_ops(x, y, index):
    z = x * 2
    z[1:, :, ::2] += y[1:, :, ::2]
    z[0] = 3.0
    return z.masked_fill_(y > 1, 2).relu_()


LOWERED = {
    "arithmetic": lambda x, y, index: (1 - x) * y[0] / (y.square() + 2) - x[:, :1].abs().sqrt().detach(),
    "squashing": lambda x, y, index: torch.addcmul(x.sigmoid(), y.tanh(), x.exp()) + (y * y + 1).log(),
    "clamps": lambda x, y, index: x.clamp(-0.5, 0.5) + y.clamp(min=0.1) + y.detach().clamp(-x.abs().detach(), None),
    "masks": lambda x, y, index: x.where((y > 0) & ~(x >= 0.3), -2.0).masked_fill(y[..., :1] < 0, 7),
    "joining": lambda x, y, index: torch.stack([torch.cat([x[1:], y[:1]]), F.pad(y[..., 1:], (1, 0), value=2)], -1),
    "transposes": lambda x, y, index: x.permute(2, 0, 1).contiguous() * y.permute(2, 0, 1) + x[0].T.clone()[:, None],
    "other orders": lambda x, y, index: (x.permute(1, 2, 0) * y[0, :, :, None]).relu() - y.permute(1, 2, 0),
    "sums": lambda x, y, index: x.sum(1) * y.mean(dim=(0, 2)).sum() + x.sum((0, 1)) + (y > 0).sum(),
    "products": lambda x, y, index: F.linear(x, y[0], y[1, :, 0]).relu_() + x[0, :1] @ y[0].T + x @ y.mT,
    "softmax": lambda x, y, index: x.log_softmax(-1).gather(-1, y.argmax(-1, keepdim=True)) + y.detach().softmax(2),
    "norm": lambda x, y, index: F.layer_norm(x, x.shape[-1:], y[0, 0], y[1, 0], eps=0.1),
    "lookups": lambda x, y, index: x.index_select(0, index) * (index[:, None, None] + 1 == 2),
    "in place": apply_inplace_ops,
}


@pytest.mark.parametrize("name", LOWERED)
@pytest.mark.parametrize("shape", [(2, 1, 1), (3, 19, 83)])
def test_lowered_operations_match_eager_values_and_gradients(name, shape):
    harness = Harness(add_gradients(LOWERED[name]))
    for _ in range(CHECKED_CALLS + 1):
        harness.assert_matches_eager(torch.randn(shape), torch.randn(shape), torch.randint(2, (5,)))
    assert [program.python_calls for program in harness.get_programs()] == [[]]


def test_infinity_and_nan_propagate():
    harness = Harness(lambda _, x: (x.exp(), x.relu(), x.clamp(-1, 1), x.clamp(max=1), x.sigmoid(), x.argmax(-1)))
    assert harness.is_replayed(torch.randn(6))
    harness.assert_matches_eager(torch.tensor([-1e8, math.nan, math.inf, -math.inf, 85, 200]))


def test_large_integers_and_doubles_stay_exact():
    harness = Harness(lambda _, integers, doubles: (integers + 1, (doubles - 1e12).float()))
    arguments = torch.tensor([2**60 + 1]), torch.tensor([1e12 + 0.25], dtype=torch.float64)
    assert harness.is_replayed(*arguments)
    assert [tensor.item() for tensor in harness.captured(*arguments)] == [2**60 + 2, 0.25]


@pytest.mark.parametrize(("rows", "depth", "width"), [(1, 1, 1), (7, 5, 3), (15, 131, 115), (3, 300, 200)])
def test_matmul_writes_only_within_bounds(rows, depth, width):
    a, b = torch.randn(depth, rows).numpy().T, torch.randn(depth, width).numpy()
    padded = np.ones((rows + 2, width), np.float32)
    add_matmul(padded[1:-1], a, b)
    np.testing.assert_allclose(padded, 1 + np.pad(a @ b, [(1, 1), (0, 0)]), atol=1e-4)


def test_operation_without_a_rule_is_called_from_python():
    harness = Harness(lambda _, x: (x + 1).cumsum(0).mul_(2).sort(0).values.cumprod_(1) * 2)
    assert harness.is_replayed(torch.randn(4, 3))
    harness.assert_matches_eager(torch.randn(4, 3))
    assert len(harness.get_programs()[0].python_calls) == 3


def run_core(self, x, state, starts):
    with torch.enable_grad():
        output, state = self.core(x, state, starts)
        weights = list(self.core.parameters())
        gradients = torch.autograd.grad(output.sin().sum(), weights, materialize_grads=True) if weights else ()
    return output.detach(), [part.detach() for part in state], gradients


@pytest.mark.parametrize("name", CORES)
def test_every_core_is_replayed(name):
    harness = Harness(run_core, core=make_core(name, 8, hidden_size=16, horizon=8))
    state = harness.module.core.initial_state(3)
    for _ in range(CHECKED_CALLS + 1):
        arguments = torch.randn(5, 3, 8), tuple(state), torch.rand(5, 3) < 0.3
        harness.assert_matches_eager(*arguments)
        state = [part.clone() for part in harness.captured(*arguments)[1]]
    assert harness.is_replayed(*arguments)
    assert name == "attention" or harness.get_programs()[0].python_calls == []


def test_falls_back_to_eager_if_numba_changes_its_calling_convention(monkeypatch):
    monkeypatch.setattr(native, "HEADER", native.HEADER + 1)
    monkeypatch.setattr(native, "_compile_entry_point", native._compile_entry_point.__wrapped__)
    harness = Harness(run_core, core=make_core("gru", 8, hidden_size=16))
    with pytest.warns(UserWarning, match="the results of _forward are not returned as"):
        for _ in range(CHECKED_CALLS + 1):
            harness.assert_matches_eager(torch.randn(5, 3, 8), (torch.randn(3, 16),), None)
    assert harness.get_programs() == [None]


class CallCounter(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        self.seen.append(1)
        return x * len(self.seen)


def make_mlp_harness():
    layers = nn.Linear(3, 4), nn.LeakyReLU(0.1), nn.Dropout(1.0), nn.Linear(4, 2), nn.Linear(2, 2), nn.Sequential()
    net = nn.Sequential(*layers).eval()
    return Harness(lambda self, x: self.net(x) * self.gain, net=net, gain=2.0)


CHANGES = {
    "weights in place": lambda harness: harness.module.net[0].weight.data.numpy().fill(1),
    "storage": lambda harness: setattr(harness.module.net[0].weight, "data", torch.randn(4, 3)),
    "shared memory": lambda harness: harness.module.net.share_memory()[0].weight.data.mul_(3),
    "parameter": lambda harness: setattr(harness.module.net[0], "bias", nn.Parameter(torch.randn(4))),
    "equal parameter": lambda harness: (
        setattr(harness.module.net[3], "bias", nn.Parameter(harness.module.net[3].bias.clone())),
        harness.captured(torch.ones(2, 3)),
        harness.module.net[3].bias.data.add_(1),
    ),
    "no parameter": lambda harness: setattr(harness.module.net[3], "bias", None),
    "layer": lambda harness: harness.module.net.__setitem__(1, nn.Tanh()),
    "added layer": lambda harness: harness.module.net.append(nn.Tanh()),
    "network": lambda harness: setattr(harness.module, "net", nn.Linear(3, 2)),
    "layer's attribute": lambda harness: setattr(harness.module.net[1], "negative_slope", 5.0),
    "root attribute": lambda harness: setattr(harness.module, "gain", 3.0),
    "mode": lambda harness: harness.module.net.train(),
    "hook": lambda harness: harness.module.net[0].register_forward_hook(lambda module, inputs, output: -output),
    "transposed weight": lambda harness: setattr(
        harness.module.net[4].weight, "data", harness.module.net[4].weight.data.T
    ),
    "layer in an empty container": lambda harness: harness.module.net[5].append(nn.Tanh()),
    "class": lambda harness: setattr(harness.module.net[1], "__class__", nn.Tanh),
    "instance forward": lambda harness: setattr(harness.module.net[1], "forward", torch.sin),
}


@pytest.mark.parametrize("change", CHANGES)
def test_change_to_a_module_is_never_stale(change):
    harness, x = make_mlp_harness(), torch.randn(2, 3)
    assert harness.is_replayed(x)
    before = harness.captured(x).clone()
    CHANGES[change](harness)
    harness.assert_matches_eager(x)
    assert not torch.allclose(harness.captured(x), before)


def test_hooks_run_once_per_call_and_replay_resumes_after_removal():
    harness, x, calls = make_mlp_harness(), torch.randn(2, 3), []
    for register in (harness.module.net.register_forward_hook, nn.modules.module.register_module_forward_hook):
        assert harness.is_replayed(x)
        calls.clear()
        with register(lambda module, *_: calls.append(1) if module is harness.module.net else None):
            for _ in range(4):
                harness.captured(x)
        assert len(calls) == 4
    assert harness.is_replayed(x)


def test_user_modules_keep_their_python_state():
    harness = Harness(lambda self, x: self.net(x), net=CallCounter())
    assert [harness.captured(torch.ones(())).item() for _ in range(4)] == [1, 2, 3, 4]


GLOBAL_TENSOR = torch.ones(3)
UNCAPTURABLE = {
    "item": lambda _, x: x * x[0].item(),
    "branch": lambda _, x: x if x.sum() > 0 else -x,
    "tolist": lambda _, x: x * x.tolist()[0],
    "numpy": lambda _, x: torch.tensor(x.numpy() * 2),
    "mask": lambda _, x: x[x > 0],
    "unknown tensor": lambda _, x: x + GLOBAL_TENSOR,
    "numpy in a kernel": lambda _, x: numba_kernel.Kernel(lambda inputs: ((inputs[0] * 2,), ()), None)(x)[0] + 1,
}


@pytest.mark.parametrize("name", UNCAPTURABLE)
def test_uncapturable_function_runs_eagerly(name):
    harness = Harness(UNCAPTURABLE[name])
    for _ in range(4):
        harness.assert_matches_eager(torch.randn(3))
    assert harness.get_programs() == [None]


def test_wrong_trace_fails_the_second_self_check():
    def read_value(inputs):
        (array,) = inputs
        return ((torch.from_numpy(array) * float(array[0])).numpy(),), ()

    harness = Harness(lambda _, x: numba_kernel.Kernel(read_value, None)(x)[0])
    with pytest.warns(UserWarning, match="output 0 differs from eager mode: max_abs_error=2, atol=0.2"):
        for value in range(1, 5):
            harness.assert_matches_eager(torch.full((3,), float(value)))
    assert harness.get_programs() == [None]


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(3), nn.BatchNorm1d(3, momentum=None)])
def test_generator_and_running_statistics_advance_once_per_call(layer):
    x, reference = torch.randn(8, 3), copy.deepcopy(layer)
    harness, results = Harness(lambda self, x: self.net(x), net=layer), []
    for function in (harness.captured, reference):
        torch.manual_seed(1)
        results.append([function(x).detach().clone() for _ in range(4)])
    torch.testing.assert_close((results[0], layer.state_dict()), (results[1], reference.state_dict()))


def test_input_is_mutated_once_per_call():
    harness, x = Harness(lambda _, x: x.add_(1)), torch.zeros(())
    for _ in range(4):
        harness.captured(x)
    assert x == 4


def test_an_index_out_of_range_raises_torchs_error():
    harness = Harness(lambda _, x, index: x.index_select(0, index))
    assert harness.is_replayed(torch.randn(3), torch.tensor([2]))
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        harness.captured(torch.randn(3), torch.tensor([3]))


def test_every_signature_has_its_own_trace():
    harness, x = Harness(lambda _, x, y, factor: (x * factor, y["y"] if y else None)), torch.randn(2, 3)
    for _ in range(4):
        for arguments in [(x, {"y": x}, 2), (x, {"y": -x}, 3), (x.T, {}, 2), (x.long(), {}, 2), (x.long(), {}, 2.0)]:
            harness.assert_matches_eager(*arguments)
    assert len(harness.get_programs()) == 5


def test_first_call_equals_later_calls_bit_for_bit():
    harness, x = make_mlp_harness(), torch.randn(50, 3)
    with torch.inference_mode():
        first = harness.captured(x.clone()).clone()
    later = [harness.captured(value).clone() for value in (-x, x, -x)]
    assert torch.equal(first, later[1]) and not torch.equal(first, later[2])


def test_threads_use_one_instance_under_its_lock_or_bound_calls_in_parallel():
    harness, inputs = make_mlp_harness(), list(torch.randn(40, 2, 3))

    def call_with_lock(x):
        with harness.captured.lock:
            return harness.captured(x).clone()

    expected = list(map(call_with_lock, inputs))
    with ThreadPoolExecutor(3) as threads:
        assert all(map(torch.equal, threads.map(call_with_lock, inputs), expected))
    instances = [CapturedFunction(harness.function, harness.module) for _ in range(3)]
    with use_thread_pool(2):
        for _ in range(4):
            results = run_parallel([instance.bind(x) for instance, x in zip(instances, inputs, strict=False)])
            assert all(map(torch.equal, results, expected))


def test_runs_eagerly_when_disabled_and_under_autocast():
    harness, x = make_mlp_harness(), torch.randn(2, 3)
    for context in (backends.disabled(), torch.autocast("cpu")):
        assert harness.is_replayed(x)
        with context:
            assert not harness.is_replayed(x)


def test_falls_back_to_eager_after_recompile_limit(monkeypatch):
    monkeypatch.setattr(capture, "INITIAL_TRACE_BUDGET", 3)
    harness = make_mlp_harness()
    for step in range(10):
        harness.module.gain = step
        harness.captured(torch.ones(2, 3))
    assert harness.function.call_count == 10 and harness.captured._trace_budget < 1
    harness.assert_matches_eager(torch.ones(2, 3))


def make_accumulator():
    """The scaled and transposed weight does not depend on the inputs."""
    return Harness(lambda self, x, total: total + x @ (2 * self.layer.weight).T, layer=nn.Linear(3, 4))


def test_constant_weights_are_recomputed_in_every_block():
    harness, rows, total, expected = make_accumulator(), torch.randn(5, 2, 3), torch.zeros(2, 4), torch.zeros(2, 4)
    for _ in range(3):
        weight = harness.module.layer.weight.data.normal_()
        rows.normal_()
        harness.function.reset_mock()
        with harness.captured.assume_unchanged(constant_weights=True):
            for row in rows:
                total = harness.captured(row, total)
        expected += rows.sum(0) @ (2 * weight).T
        torch.testing.assert_close(total, expected, rtol=1e-4, atol=1e-4)
    assert not harness.function.called and harness.get_programs()[0].hoisted_segments


def test_assume_unchanged_reads_current_weights_by_default():
    harness = make_accumulator()
    with harness.captured.assume_unchanged():
        for _ in range(5):
            harness.module.layer.weight.data.normal_()
            harness.assert_matches_eager(torch.randn(2, 3), torch.randn(2, 4))


@pytest.mark.parametrize("context", [nullcontext, backends.disabled])
def test_array_inputs_follow_new_weights_and_layers(context):
    harness = make_accumulator()
    for call in range(10):
        if call == 5:
            harness.module.layer = nn.Linear(3, 4)
        weight = harness.module.layer.weight.data.normal_()
        x, total = torch.randn(2, 3), torch.randn(2, 4)
        harness.function.reset_mock()
        with context():
            result = harness.captured(x.numpy()[::-1], total)
        torch.testing.assert_close(result, total + 2 * x.flip(0) @ weight.T, rtol=0, atol=1e-4)
    assert harness.captured.is_captured == (not harness.function.called) == (context is nullcontext)


class Pair(NamedTuple):
    first: torch.Tensor
    second: torch.Tensor


def swap_and_transpose(pair):
    return Pair(pair.second.T, pair.first)


def assert_outputs_can_be_fed_back(captured, device="cpu"):
    pair = expected = Pair(*torch.randn(2, 3, 3, device=device))
    for _ in range(6):
        pair, expected = captured(pair), swap_and_transpose(expected)
        torch.testing.assert_close(pair, expected, rtol=0, atol=0)
    assert captured.is_captured


def test_outputs_that_are_views_of_inputs_can_be_fed_back():
    assert_outputs_can_be_fed_back(CapturedFunction(swap_and_transpose))


def test_modifying_results_does_not_affect_later_calls():
    harness = Harness(lambda self, x: [self.scale, self.scale * 2, torch.tensor([1.0]), x], scale=torch.ones(2))
    with harness.captured.assume_unchanged(constant_weights=True):
        for _ in range(5):
            results = harness.captured(torch.ones(1))
            assert [result.sum().item() for result in results] == [2, 4, 1, 1]
            while results:
                results.pop().zero_()


def test_copies_have_no_traces_and_keep_the_flag():
    captured = CapturedFunction(nn.Linear.forward, nn.Linear(3, 4), use_cuda_graphs=True)
    expected = captured(x := torch.randn(2, 3))
    for duplicate in (copy.deepcopy(captured), pickle.loads(pickle.dumps(captured))):
        assert duplicate.use_cuda_graphs and not duplicate.is_captured
        assert torch.equal(duplicate(x), expected) and duplicate.constants[0] is not captured.constants[0]


@dataclasses.dataclass
class Options:
    scale: float = 2.0


MUTATIONS = {  # the attribute, how it is read, and how it is changed in place
    "list": ([2.0], lambda value: value[0], lambda value: value.insert(0, 3.0)),
    "empty list": ([], len, lambda value: value.append(1)),
    "dict": ({"a": 2.0}, lambda value: value["a"], lambda value: value.update(a=3.0)),
    "dict order": (
        {"a": 2, "b": 3},
        lambda value: next(iter(value.values())),
        lambda value: value.update(a=value.pop("a")),
    ),
    "set": ({1}, len, lambda value: value.add(2)),
    "array": (np.ones(2), lambda value: float(value[0]), lambda value: value.fill(3)),
    "nested": (({"a": [[2.0]]},), lambda value: value[0]["a"][0][0], lambda value: value[0]["a"][0].insert(0, 3.0)),
    "tensor in a list": ([torch.ones(3)], lambda value: value[0], lambda value: value.insert(0, torch.zeros(3))),
    "dataclass": (Options(), lambda value: value.scale, lambda value: setattr(value, "scale", 3.0)),
    "namespace": (SimpleNamespace(a=[1]), lambda value: len(value.a), lambda value: value.a.append(1)),
    "space": (spaces.Box(0, 2, (1,)), lambda value: float(value.high[0]), lambda value: value.high.fill(3)),
    "deque": (deque([1]), len, lambda value: value.append(1)),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_in_place_change_to_an_attribute_is_never_stale(name):
    value, read, mutate = MUTATIONS[name]
    harness, x = Harness(lambda self, x: x * read(self.value), value=value), torch.ones(3)
    assert harness.is_replayed(x) == (GuardSet((harness.module,)).rejection is None) == (name != "deque")
    before = harness.captured(x).clone()
    mutate(value)
    harness.assert_matches_eager(x)
    assert not torch.equal(harness.captured(x), before)


def test_change_to_a_class_attribute_is_never_stale():
    class Base(nn.Module):
        offsets: ClassVar = [0.0]

    class Scale(Base):
        recordable, scale = True, 2.0

        def forward(self, x):
            return x * self.scale + self.offsets[-1]

    harness, x = Harness(lambda self, x: self.net(x), net=Scale()), torch.ones(())
    assert harness.is_replayed(x)
    Scale.scale = 3.0
    assert harness.is_replayed(x) and harness.captured(x) == 3
    Base.offsets.append(1.0)
    assert harness.captured(x) == 4


@pytest.mark.parametrize("reinterpret", [lambda data: data.view(torch.int32), lambda data: data[:1]])
@pytest.mark.parametrize("read", [torch.sum, len, lambda table: table.is_floating_point()])
def test_new_dtype_or_shape_at_the_same_address_is_never_stale(reinterpret, read):
    harness = Harness(lambda self, x: x + read(self.table), table=torch.ones(2))
    assert harness.is_replayed(torch.ones(()))
    harness.module.table.data = reinterpret(harness.module.table.data)
    harness.assert_matches_eager(torch.ones(()))


@pytest.mark.parametrize("has_native_check", [True, False])
def test_guards_detect_layout_changes_and_ignore_inference_mode(has_native_check, monkeypatch):
    if not has_native_check:
        monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    weight = nn.Parameter(torch.ones(2, 2))
    guards = GuardSet((weight,))
    assert guards._check_layouts(weight) == has_native_check
    with torch.inference_mode():
        assert guards.is_valid()
    weight.data = weight.data.T
    assert not guards.is_valid()
    guards = GuardSet((weight,))
    weight.requires_grad_(False)
    assert not guards.is_valid()


def test_recordable_module_that_mutates_itself_runs_once_per_call():
    harness = Harness(lambda self, x: self.net(x), net=type("Recordable", (CallCounter,), {"recordable": True})())
    assert [harness.captured(torch.ones(())).item() for _ in range(4)] == [1, 2, 3, 4]


@pytest.mark.parametrize("constant", [{}, [1], len, Options(), CallCounter(), (1, CallCounter())])
def test_unsupported_constant_runs_eagerly_with_an_info_message(constant, caplog):
    captured = CapturedFunction(lambda _, x: x + 1, constant)
    with caplog.at_level(logging.INFO, capture.logger.name):
        assert [captured(torch.zeros(())).item() for _ in range(3)] == [1, 1, 1]
    assert len(caplog.records) == 1 and captured.bind(torch.zeros(())) is None
    assert GuardSet((constant,)).rejection is not None and not captured.is_captured


@pytest.mark.parametrize("stage", [(tracer, "Tape"), (lowering, "require"), (tracer, "Program")])
def test_compiler_error_falls_back_with_one_warning(stage, monkeypatch):
    monkeypatch.setattr(*stage, mock.Mock(side_effect=TypeError("internal")))
    harness = make_mlp_harness()
    with pytest.warns(UserWarning, match="runs eagerly: TypeError: internal") as caught:
        for row_count in (1, 1, 2, 2):
            harness.assert_matches_eager(torch.randn(row_count, 3))
    assert len(caught) == 1 and harness.get_programs() == [None, None]


def test_error_of_the_function_is_raised_and_does_not_prevent_capture():
    harness = Harness(lambda _, x, index: x.index_select(0, index))
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        harness.captured(torch.randn(3), torch.tensor([3]))
    assert harness.is_replayed(torch.randn(3), torch.tensor([2]))


@pytest.mark.parametrize("factor", [0, 1.2, -1, math.nan])
def test_self_check_rejects_a_wrong_small_output_beside_a_large_one(factor):
    def compute(inputs):
        return [inputs[0] * 1e3, inputs[0] * 1e-5]

    inputs = [torch.randn(20)]
    large, small = compute(inputs)
    with pytest.raises(RuntimeError, match="output 1 differs from eager mode: max_abs_error="):
        check_outputs([large, small * factor], [large, small], inputs, compute)


def test_self_check_accepts_cancellation_noise_and_a_flipped_threshold():
    x = 1e3 * torch.randn(500)

    def compute(inputs):
        return [(inputs[0] - inputs[0].mean()).sum(), (inputs[0][:4] > x[0]).float(), torch.zeros(2)]

    noise, mask, zeros = compute([x])
    flipped = mask.index_fill(0, torch.tensor(0), 1)
    check_outputs([noise + 0.01, flipped, zeros + 1e-7], [noise, mask, zeros], [x], compute)


@pytest.fixture
def mock_cuda(monkeypatch):
    """Runs the CUDA graph backend on CPU tensors. A replay reruns the captured function into its static outputs."""
    cuda = SimpleNamespace(
        stream=mock.Mock(), pool_ids=iter(range(100)), captures=[], failures=[], end_pool=mock.Mock()
    )

    @contextmanager
    def use_stream(stream):
        previous, cuda.stream = cuda.stream, stream
        try:
            yield
        finally:
            cuda.stream = previous

    @contextmanager
    def capture_graph(graph, pool, stream, capture_error_mode):
        previous, cuda.stream = cuda.stream, stream
        cuda.captures.append(pool)
        yield
        if cuda.failures:  # as torch does, without restoring the stream
            raise cuda.failures.pop()
        cuda.stream = previous

    class Graph(cuda_graph.Graph):
        def __init__(self, function, *arguments):
            with torch.random.fork_rng([]):
                super().__init__(function, *arguments)
            self.graph.replay = torch.no_grad()(lambda: torch._foreach_copy_(self.outputs, function()))

    replacements = {"stream": use_stream, "graph": capture_graph, "graph_pool_handle": lambda: next(cuda.pool_ids)}
    replacements |= {"CUDAGraph": SimpleNamespace, "device": nullcontext, "current_stream": lambda _: cuda.stream}
    replacements["is_current_stream_capturing"] = lambda: False
    for name in ("current_device", "get_sync_debug_mode", "set_sync_debug_mode"):
        replacements[name] = mock.Mock()
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", cuda.end_pool, raising=False)
    monkeypatch.setattr(cuda_graph, "_get_capture_stream", mock.Mock())
    monkeypatch.setattr(cuda_graph, "Graph", Graph)
    monkeypatch.setattr(capture, "GRAPH_DEVICE_TYPE", "cpu")
    monkeypatch.setattr(backends, "_can_compile_matmul", lambda: False)  # graphs must not depend on numba
    return cuda


@pytest.fixture(params=["mock", pytest.param("cuda", marks=pytest.mark.cuda)])
def graph_device(request):
    if request.param == "mock":
        request.getfixturevalue("mock_cuda")
    return "cuda" if request.param == "cuda" else "cpu"


def test_graph_outputs_can_be_fed_back(graph_device):
    assert_outputs_can_be_fed_back(CapturedFunction(swap_and_transpose, use_cuda_graphs=True), graph_device)


def test_graph_loads_arrays_and_tensors_and_follows_the_flag(graph_device):
    layer = nn.Linear(3, 4).to(graph_device)
    captured = CapturedFunction(lambda layer, x, mask: layer(x) * mask, layer)
    for use_graphs in (False, True, True, True, True, False):
        captured.use_cuda_graphs = use_graphs
        x, mask = torch.randn(2, 3), torch.rand(2, 4, device=graph_device) < 0.5
        torch.testing.assert_close(captured(x.numpy(), mask), layer(x.to(graph_device)).detach() * mask)
        assert captured.is_captured == use_graphs


def test_graph_self_check_does_not_advance_the_generator(graph_device):
    layer, x, results = nn.Dropout(), torch.ones(50, device=graph_device), []
    captured = CapturedFunction(nn.Dropout.forward, layer, use_cuda_graphs=True)
    for function in (captured, layer):
        torch.manual_seed(1)
        results.append([function(x).clone() for _ in range(4)])
    torch.testing.assert_close(*results)
    assert captured.is_captured


def test_function_runs_eagerly_during_an_enclosing_warmup(graph_device):
    captured, x = CapturedFunction(torch.neg, use_cuda_graphs=True), torch.ones(2, device=graph_device)
    for _ in range(CHECKED_CALLS + 1):
        with cuda_graph.use_warmup_stream(x.device):
            assert captured.bind(x) is None
        assert captured.bind(x) is not None


def test_only_graphs_of_one_instance_use_the_same_pool(mock_cuda):
    for captured in [CapturedFunction(torch.neg, use_cuda_graphs=True) for _ in range(2)]:
        captured(torch.ones(1)), captured(torch.ones(2))
    assert mock_cuda.captures == [0, 0, 1, 1]


def test_failed_graph_capture_restores_the_device_and_falls_back(mock_cuda):
    mock_cuda.failures.append(RuntimeError("operation failed due to a previous error during capture"))
    captured, stream = CapturedFunction(torch.neg, use_cuda_graphs=True), mock_cuda.stream
    with pytest.warns(UserWarning, match="error during capture"):
        assert [captured(torch.ones(())).item() for _ in range(3)] == [-1] * 3
    assert mock_cuda.stream is stream and mock_cuda.end_pool.called and mock_cuda.captures == [0, None]


@pytest.mark.cuda
def test_device_is_usable_after_an_invalidated_capture():
    def synchronize_during_capture(x):
        return x * (x.sum().item() if torch.cuda.is_current_stream_capturing() else 2)

    x, stream = torch.ones(2, device="cuda"), torch.cuda.current_stream()
    with pytest.warns(UserWarning, match="runs eagerly"):
        assert CapturedFunction(synchronize_during_capture, use_cuda_graphs=True)(x).tolist() == [2, 2]
    assert torch.cuda.current_stream() == stream and torch.randn(2, device="cuda").isfinite().all()
    assert_outputs_can_be_fed_back(CapturedFunction(swap_and_transpose, use_cuda_graphs=True), "cuda")


def test_wrong_graph_fails_the_self_check(mock_cuda):
    captured = CapturedFunction(torch.neg, use_cuda_graphs=True)
    captured(torch.ones(()))
    captured._last_entry.program.graph.replay = lambda: None
    with pytest.warns(UserWarning, match="output 0 differs from eager mode"):
        assert captured(torch.zeros(())) == 0
