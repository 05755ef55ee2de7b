import copy

import pytest
import torch

from recallrl.acceleration.numba_kernel import Kernel
from recallrl.memory_cores import CORES, kernels, make_core
from recallrl.memory_cores.gated_anchor import GatedAnchor
from recallrl.memory_cores.testing import CHECKS, check_core

VARIANTS = [
    *[(name, {}) for name in CORES],
    ("anchor", {"heads": 4, "gamma": 0.99}),
    ("anchor", {"read": "key-value"}),
    ("anchor", {"read": "key-value", "window": 4, "heads": 2}),
    ("workspace", {"gated": False}),
    ("workspace", {"cells": 8, "microsteps": 3}),
    ("attention", {"window": 1}),
    ("ssm", {"spectrum": "linear", "modes": 5}),
]
KERNELS = {
    "hybrid": {"scan", "turning_anchor", "workspace"},
    **{name: {name} for name in ("workspace", "lstm", "gru", "delta")},
    **{name: {"scan"} for name in ("anchor", "gated-anchor", "ssm", "mean")},
    **{name: set() for name in ("attention", "last", "none")},
}
every_variant = pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)


def make_perturbed_core(name, options, size=16):
    core = make_core(name, input_dim=6, hidden_size=size, horizon=12, **options)
    for parameter in core.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return core


@every_variant
@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_contract(name, options, check, device):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check(make_perturbed_core(name, options).to(device), 6)


@pytest.fixture
def called_kernels(monkeypatch):
    """The module names of the CPU kernels that have been called."""
    names, call = set(), Kernel.__call__

    def record_call(kernel, *inputs):
        names.add(kernel.forward.__module__.rpartition(".")[2])
        return call(kernel, *inputs)

    monkeypatch.setattr(Kernel, "__call__", record_call)
    return names


@every_variant
@pytest.mark.parametrize(("size", "rows"), [(16, 1), (88, 7)])
def test_cpu_kernels_match_the_reference(name, options, size, rows, called_kernels):
    """Kernels are float32 only, so the same core in float64 runs its reference."""
    core = make_perturbed_core(name, options, size)
    x, starts = torch.randn(19, rows, 6), torch.rand(19, rows) < 0.15

    def run(core, x):
        x.requires_grad_()
        _, state = core(x[:4], core.initial_state(rows))
        output, state = core(x[4:], state, starts[4:])
        loss = output.sin().sum() + sum(tensor.cos().sum() for tensor in state)
        return output, state, torch.autograd.grad(loss, [x, *core.parameters()])

    expected = run(copy.deepcopy(core).double(), x.double())
    with kernels.disabled():
        torch.testing.assert_close(run(core, x), expected, check_dtype=False, rtol=1e-3, atol=2e-4)
    assert not called_kernels
    torch.testing.assert_close(run(core, x), expected, check_dtype=False, rtol=1e-3, atol=2e-4)
    assert called_kernels == KERNELS[name]


@every_variant
def test_traces_as_one_graph_with_its_gradient(name, options):
    core = make_perturbed_core(name, options)
    x, starts = torch.randn(3, 2, 6), torch.rand(3, 2) < 0.3
    torch.compiler.reset()
    traced = torch.compile(core, fullgraph=True, backend="eager")
    results = [run(x, core.initial_state(2), starts)[0] for run in (traced, core)]
    gradients = [
        torch.autograd.grad(y.sum(), list(core.parameters()), allow_unused=True, materialize_grads=True)
        for y in results
    ]
    torch.testing.assert_close((results[0], gradients[0]), (results[1], gradients[1]), rtol=1e-3, atol=1e-4)


class IgnoresResets(GatedAnchor):
    def forward(self, x, state, starts=None):
        return super().forward(x, state, None)


class MixesRows(GatedAnchor):
    def forward(self, x, state, starts=None):
        return super().forward(x - x.mean(1, keepdim=True), state, starts)


class ReadsFuture(GatedAnchor):
    def forward(self, x, state, starts=None):
        return super().forward(x.flip(0), state, starts)


@pytest.mark.parametrize("core_type", [IgnoresResets, MixesRows, ReadsFuture])
def test_check_core_rejects_contract_violations(core_type):
    with pytest.raises(AssertionError):
        check_core(core_type(6, 16), 6)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ancor", {}, "did you mean 'anchor'"),
        ("anchor", {"gama": 0.5}, "did you mean 'gamma'"),
        ("anchor", {"gamma": 1.5}, "gamma must be a number from 0 to 1"),
        ("gated-anchor", {"hidden_size": 30}, "multiple of 8.*try 32"),
        ("lstm", {"hidden_size": 0}, "at least 1"),
    ],
)
def test_invalid_options_suggest_the_nearest_valid_value(name, options, message):
    with pytest.raises(ValueError, match=message):
        make_core(name, input_dim=4, **options)


@pytest.mark.parametrize("name", ["workspace", "lstm", "gru", "ssm"])
def test_kernels_reject_shapes_that_would_read_out_of_bounds(name):
    core = make_core(name, 4, 16)
    with pytest.raises(ValueError, match="state has shape"):
        core(torch.zeros(3, 4, 4), core.initial_state(1))
    with pytest.raises(ValueError, match="starts must be"):
        core(torch.zeros(3, 4, 4), core.initial_state(4), torch.zeros(2, 4, dtype=torch.bool))
