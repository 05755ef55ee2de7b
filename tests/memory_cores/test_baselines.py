import pytest
import torch
from torch import nn

from recallrl.memory_cores import make_core
from recallrl.memory_cores.groups import parameter_groups


@pytest.mark.parametrize(("name", "layer"), [("lstm", nn.LSTM), ("gru", nn.GRU)])
def test_kernel_and_fused_path_match_torch_layer(name, layer):
    core, reference, x = make_core(name, 5, 20), layer(5, 20), 3 * torch.randn(30, 4, 5)
    weights = [core.inputs.weight, core.recurrent.T, core.inputs.bias, 0 * core.inputs.bias]
    reference.load_state_dict(dict(zip(reference.state_dict(), weights, strict=True)))
    kernel_result = core(x, core.initial_state(4), torch.zeros(30, 4, dtype=torch.bool))
    torch.testing.assert_close(kernel_result[0], reference(x)[0])
    torch.testing.assert_close(core.run_fused(x, core.initial_state(4)), kernel_result)


def test_attention_depends_on_exactly_its_window_at_any_position():
    core, x = make_core("attention", 4, 16, window=5), torch.randn(700, 1, 4)
    streamed, _ = core(x, core.initial_state(1))
    for end in [5, 81, 130, 162, 258, 700]:
        torch.testing.assert_close(core(x[end - 5 : end], core.initial_state(1))[0][-1], streamed[end - 1])
        assert not torch.allclose(core(x[end - 4 : end], core.initial_state(1))[0][-1], streamed[end - 1])


def test_attention_depends_on_input_order():
    core, x = make_core("attention", 4, 16), torch.randn(3, 1, 4)
    outputs = [core(x[order], core.initial_state(1))[0][-1] for order in ([0, 1, 2], [1, 0, 2])]
    assert not torch.allclose(*outputs, atol=1e-4)


def test_ssm_equals_its_convolution_kernel():
    core, x = make_core("ssm", 3, 8), torch.randn(25, 1, 3)
    eigenvalues = torch.complex(-core.log_rate.exp(), core.frequency).exp()
    drive = torch.view_as_complex(core.B(x[:, 0]).view(25, 4, 2)) * (1 - eigenvalues.abs() ** 2).sqrt()
    last = (eigenvalues ** torch.arange(24, -1, -1)[:, None] * drive).sum(0)
    expected = core.C(torch.view_as_real(last).flatten())
    torch.testing.assert_close(core(x, core.initial_state(1))[0][-1, 0], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "summary"), [("none", lambda x: x[-1]), ("last", lambda x: x[-2]), ("mean", lambda x: x.mean(0))]
)
def test_controls_project_their_summary(name, summary):
    core, x = make_core(name, 3, 8), torch.randn(9, 2, 3)
    torch.testing.assert_close(core(x, core.initial_state(2))[0][-1], core.read(summary(x)))


def test_weight_decay_skips_time_constants():
    core = make_core("ssm", 3, 8)
    rates, weights = core.log_rate.clone(), core.B.weight.clone()
    for parameter in core.parameters():
        parameter.grad = torch.zeros_like(parameter)
    torch.optim.AdamW(parameter_groups(core), lr=0.1, weight_decay=1).step()
    assert torch.equal(core.log_rate, rates)
    torch.testing.assert_close(core.B.weight, 0.9 * weights)
