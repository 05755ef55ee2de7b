import copy
import threading

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from recallrl.acceleration import backends
from recallrl.acceleration.thread_pool import use_thread_pool
from recallrl.common.devices import use_cpu_threads
from recallrl.optimizers import cpu_kernels, muon
from recallrl.optimizers.muon import Muon, orthogonalise


def compute_svd_update(direction):
    """Apply the Newton-Schulz polynomial to the singular values, in float64, and scale the result as Muon does."""
    left, values, right = torch.linalg.svd(direction.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (0.2 * max(direction.shape) ** 0.5 * (left * values) @ right).float()


def test_orthogonalise_keeps_singular_vectors_and_moves_singular_values_near_one():
    gradient = torch.randn(40, 24) * torch.logspace(0, -1, 24)
    left, _, right = torch.linalg.svd(gradient, full_matrices=False)
    values = left.T @ orthogonalise(gradient[None])[0] @ right.T
    assert (values - values.diag().diag()).abs().max() < 1e-3 and 0.6 < values.diag().min() < values.max() < 1.25


@pytest.mark.parametrize("shape", [(64, 64), (20, 83), (130, 17), (140, 150)])
@pytest.mark.parametrize("use_kernels", [True, False])
def test_matrix_update_matches_svd_reference(shape, use_kernels, monkeypatch):
    kernel_calls, kernel = [], cpu_kernels.apply_muon
    monkeypatch.setattr(cpu_kernels, "apply_muon", lambda *arguments: kernel_calls.append(kernel(*arguments)))
    weight, *gradients = torch.randn(3, *shape)
    expected, velocity = weight.clone(), torch.zeros(shape)
    optimizer = Muon([weight], lr=0.1, weight_decay=0.5)
    for weight.grad in gradients:
        (optimizer.step if use_kernels else backends.disabled()(optimizer.step))()
        velocity = 0.9 * velocity + weight.grad
        expected = 0.95 * expected - 0.1 * compute_svd_update(weight.grad + 0.9 * velocity)
    assert bool(kernel_calls) == (use_kernels and min(shape) <= 128)
    torch.testing.assert_close(
        (weight, optimizer.state[weight]["velocity"]), (expected, velocity), rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize("thread_count", [1, 2], ids=["kernel", "torch"])
def test_small_parameters_match_torch_adam(thread_count):
    layer, inputs = nn.Linear(30, 3), torch.randn(8, 30)
    reference = copy.deepcopy(layer)
    for module, optimizer_class in [(layer, Muon), (reference, torch.optim.Adam)]:
        optimizer = optimizer_class(module.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            module(inputs).square().sum().backward()
            with use_cpu_threads(thread_count):
                optimizer.step()
    torch.testing.assert_close(layer.state_dict(), reference.state_dict())


@pytest.mark.parametrize("shape", [(20, 30), (4, 3, 2, 2)], ids=["muon", "adam"])
@pytest.mark.parametrize("strided", ["weight", "gradient", "state"])
def test_update_does_not_depend_on_strides(shape, strided):
    def permute_strides(tensor):
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)

    weight = nn.Parameter(torch.randn(shape))
    expected = copy.deepcopy(weight)
    optimizer, reference = Muon([weight], lr=0.1), Muon([expected], lr=0.1)
    for gradient in torch.randn(3, *shape):
        weight.grad, expected.grad = permute_strides(gradient) if strided == "gradient" else gradient, gradient
        optimizer.step()
        reference.step()
        if strided == "weight":
            weight.data = permute_strides(weight.data)
        elif strided == "state":
            state = optimizer.state[weight]
            state.update({key: permute_strides(value) for key, value in state.items()})
    torch.testing.assert_close(weight, expected, rtol=1e-4, atol=1e-4)


def test_large_matrices_are_updated_in_parallel(monkeypatch):
    weights = [nn.Parameter(torch.randn(shape)) for shape in [(130, 140), (130, 140), (150, 130), (150, 130)]]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    expected = [weight.detach() - 0.1 * compute_svd_update(weight.grad) for weight in weights]
    barrier = threading.Barrier(2, timeout=30)

    def wait_for_other_thread(matrices):
        barrier.wait()
        return orthogonalise(matrices)

    monkeypatch.setattr(muon, "orthogonalise", wait_for_other_thread)
    with use_thread_pool(2):
        Muon(weights, lr=0.1).step()
    torch.testing.assert_close(weights, expected, rtol=1e-3, atol=1e-3)


def test_step_calls_closure_with_gradients_enabled_and_returns_its_loss():
    weight = nn.Parameter(torch.ones(3))

    def compute_loss():
        loss = weight.sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert Muon([weight], lr=0.1).step(compute_loss) == 3
    torch.testing.assert_close(weight, torch.full((3,), 0.9))


@pytest.mark.parametrize("register_hook", [register_optimizer_step_pre_hook, register_optimizer_step_post_hook])
def test_step_runs_global_hooks(register_hook):
    optimizer, calls = Muon([nn.Parameter(torch.ones(3))]), []
    with register_hook(lambda hooked, *_: calls.append(hooked)):
        optimizer.step()
    assert calls == [optimizer]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[(name, -0.1) for name in ("lr", "momentum", "eps", "weight_decay")],
        ("lr", float("nan")),
        *[("betas", betas) for betas in [(1.0, 0.9), (0.9, -0.1), (0.9,)]],
    ],
)
def test_rejects_invalid_arguments(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        Muon([nn.Parameter(torch.ones(3))], **{name: value})
