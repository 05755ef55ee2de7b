import warnings
from unittest import mock

import pytest
import torch

from recallrl.acceleration.numba_kernel import KernelCompileError
from recallrl.memory_cores import kernels
from recallrl.memory_cores.ops import dispatch
from recallrl.memory_cores.ops.gated_rnn import compute_gru, run_gru

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def make_operation(monkeypatch):
    """Returns a new GRU operation whose CPU and Triton kernels are one mock, with Triton enabled on the CPU."""
    kernel_by_name = {}
    monkeypatch.setattr(dispatch, "OPERATIONS", {})
    monkeypatch.setattr(dispatch, "TRITON_DEVICE_TYPE", "cpu")
    monkeypatch.setattr(dispatch, "_is_triton_installed", lambda: True)
    monkeypatch.setattr(dispatch, "load_kernel", lambda backend, name: kernel_by_name[name])

    def make(side_effect=compute_gru, name="mock"):
        kernel_by_name[name] = mock.Mock(side_effect=side_effect)
        return dispatch.Operation(name, compute_gru, run_gru.roles, run_gru.get_state_shape), kernel_by_name[name]

    return make


def make_inputs(step_count=1, row_count=1, size=4):
    """Return the inputs of an agent's first step by default: the state is zero and every row resets."""
    starts = torch.ones(step_count, row_count, dtype=torch.bool)
    return (
        torch.randn(step_count, row_count, 3 * size),
        torch.randn(size, 3 * size),
        torch.zeros(row_count, size),
        starts,
    )


def scale_output(*inputs):
    output, hidden = compute_gru(*inputs)
    return output, 1.05 * hidden


def make_kernel_without_gradient(index):
    return lambda *inputs: compute_gru(*inputs[:index], inputs[index].detach(), *inputs[index + 1 :])


@pytest.mark.parametrize(
    ("side_effect", "message"),
    [
        (scale_output, "output 1 differs: max_abs_error="),
        *[(make_kernel_without_gradient(index), f"gradient of input {index} differs") for index in range(3)],
        (lambda *inputs: compute_gru(*inputs[:-1], None), "output 0 differs"),
        (lambda *inputs: [torch.nan * output for output in compute_gru(*inputs)], "max_abs_error=nan"),
        (lambda *inputs: [output[None] for output in compute_gru(*inputs)], "output 0 has shape"),
        (ValueError("no C compiler"), "ValueError: no C compiler"),
    ],
)
@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_faulty_triton_kernel_falls_back_with_one_warning(make_operation, side_effect, message, grad_mode):
    (faulty, _), (healthy, healthy_kernel) = make_operation(side_effect), make_operation(name="healthy")
    with grad_mode(), warnings.catch_warnings(record=True, action="always") as caught:
        inputs = make_inputs()
        for operation in (faulty, faulty, healthy):
            torch.testing.assert_close(operation(*inputs, triton=True), compute_gru(*inputs), rtol=0, atol=0)
    assert len(caught) == 1 and message in str(caught[0].message)
    assert faulty.disabled_backends == {"gpu"}
    assert healthy_kernel.called and not healthy.disabled_backends


def test_verifies_a_small_sample_once_per_compile_time_size(make_operation):
    operation, kernel = make_operation()
    for sizes in [(9, 8, 4), (1, 5, 4), (9, 8, 2)]:
        operation(*make_inputs(*sizes), triton=True)
    shapes = [call.args[0].shape for call in kernel.call_args_list]
    assert shapes == [(4, 3, 12), (9, 8, 12), (1, 5, 12), (4, 3, 6), (9, 8, 6)]


def test_verification_leaves_the_generator_and_gradients_unchanged(make_operation):
    inputs = make_inputs()
    weight, rng_state = inputs[1].requires_grad_(), torch.get_rng_state()
    make_operation()[0](*inputs, triton=True)
    assert torch.equal(torch.get_rng_state(), rng_state) and weight.grad is None


def test_verification_suspends_the_sync_debug_mode(monkeypatch):
    modes = [2]
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: modes[-1])
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    with pytest.raises(AssertionError), dispatch.use_sync_debug_mode("default"):
        raise AssertionError
    assert modes == [2, "default", 2]


def test_non_finite_inputs_do_not_disable_the_kernel(make_operation):
    (operation, _), inputs = make_operation(), make_inputs()
    inputs[0].fill_(torch.nan)
    assert operation(*inputs, triton=True)[0].isnan().all() and not operation.disabled_backends


def test_invalid_inputs_raise_and_do_not_disable_the_kernel(make_operation):
    (operation, kernel), (inputs, recurrent, hidden, starts) = make_operation(), make_inputs(row_count=2)
    with pytest.raises(ValueError, match="the state has shape"):
        operation(inputs, recurrent, hidden[:1], starts, triton=True)
    with pytest.raises(ValueError, match="starts must be"):
        operation(inputs, recurrent, hidden, starts[:, :1], triton=True)
    assert not kernel.called
    with pytest.raises(RuntimeError):
        operation(torch.zeros(1, 1, 6), *make_inputs()[1:], triton=True)
    assert not operation.disabled_backends


def test_cpu_compile_error_falls_back_with_one_warning_and_leaves_triton_enabled(make_operation):
    (operation, kernel), inputs = make_operation(KernelCompileError("unsupported numba")), make_inputs()
    with pytest.warns(UserWarning, match="CPU kernel of 'mock' failed.*unsupported numba") as caught:
        for _ in range(2):
            torch.testing.assert_close(operation(*inputs), compute_gru(*inputs))
    assert len(caught) == kernel.call_count == 1
    kernel.side_effect = compute_gru
    operation(*inputs, triton=True)
    assert operation.verified_keys


@pytest.mark.parametrize("triton", [False, True])
def test_disabling_kernels_selects_the_reference(make_operation, triton):
    operation, kernel = make_operation()
    with kernels.disabled():
        operation(*make_inputs(), triton=triton)
    assert not kernel.called
