import math

import pytest
import torch

from recallrl.memory_cores import kernels, make_core
from recallrl.memory_cores.hybrid import TurningAnchor
from recallrl.memory_cores.ops.turning_anchor import run_turning_anchor
from recallrl.memory_cores.testing import check_core

MODES = 16
FREQUENCY = (torch.arange(MODES) + 0.5) * math.pi / MODES


@pytest.fixture(params=["kernel", "reference"])
def implementation(request):
    if request.param == "kernel":
        yield
    else:
        with kernels.disabled():
            yield


def test_turning_anchor_matches_the_complex_recurrence(implementation):
    projected, initial = torch.randn(9, 3, 2, MODES), torch.randn(3, 2, MODES)
    gamma, turn, starts = torch.rand(9, 3, 4), 2 * torch.rand(9, 3, 4) - 1, torch.rand(9, 3) < 0.2
    (anchors,) = run_turning_anchor(projected, gamma, turn, initial, FREQUENCY, starts)
    for head in range(4):
        x = torch.complex(*initial[..., head::4].unbind(1))
        for t in range(9):
            p = torch.complex(*projected[t, ..., head::4].unbind(1))
            decay, rotation = gamma[t, :, [head]], torch.exp(1j * FREQUENCY[head::4] * turn[t, :, [head]])
            x = decay * rotation * x * ~starts[t, :, None] + (1 - decay) * p / p.norm(dim=1, keepdim=True)
            torch.testing.assert_close(anchors[t, ..., head::4], torch.stack([x.real, x.imag], dim=1))


def test_forward_then_reverse_rotation_acts_as_a_stack():
    signs = torch.randn(10).sign()
    projected = torch.zeros(19, 1, 2, MODES)
    projected[:10, 0, 0] = signs[:, None]
    gamma = torch.tensor([0.99] * 10 + [1.0] * 9).view(-1, 1, 1).expand(-1, 1, 4)
    turn = torch.tensor([1.0] * 10 + [-1.0] * 9).view(-1, 1, 1).expand(-1, 1, 4)
    (anchors,) = run_turning_anchor(projected, gamma, turn, torch.zeros(1, 2, MODES), FREQUENCY, None)
    top = anchors[9:, 0, 0].mean(dim=-1)
    torch.testing.assert_close(top, 0.01 / 2 * 0.99 ** torch.arange(10) * signs.flip(0))


def test_delay_lines_shift_by_one_step_and_get_no_gradient():
    core = make_core("hybrid", 6, hidden_size=8, delay_lines=2).turning
    x = 100 * torch.randn(20, 3, 6)
    core(x, core.initial_state(3))[0].square().sum().backward()
    turns = core.turn(x).clamp(-1, 1)
    assert (turns[..., :2] == 1).all() and (turns[..., 2:] != 1).any()
    assert not core.turn.weight.grad[:2].any() and not core.turn.bias.grad[:2].any()
    with pytest.raises(ValueError, match="delay_lines must be an integer from 0 to 4"):
        make_core("hybrid", 6, hidden_size=8, delay_lines=5)


def test_every_head_stays_in_its_unit_ball_for_any_weights():
    core = TurningAnchor(6, 2 * MODES, horizon=50)
    with torch.no_grad():
        for parameter in core.parameters():
            parameter.normal_(std=3)
        x = torch.randn(3000, 4, 6)
        x[:, 0] = 1
        anchors = core(x, core.initial_state(4))[0] / core.gain
    lengths = anchors.unflatten(-1, (-1, 4)).norm(dim=-2)
    assert 0.9 < lengths.max() <= 1 + 1e-3


@pytest.mark.parametrize("workspace", [True, False])
def test_options_satisfy_the_contract_and_support_diagnostics(workspace):
    core = make_core("hybrid", 6, 16, horizon=12, modes=8, workspace=workspace)
    check_core(core, 6)
    state = core.initial_state(3)
    assert core.flatten_contents(state, 3).shape == (3, 16 + 2 * 8 + 16 * workspace)
    assert core.gates(torch.randn(3, 6), state).shape == (3, 8 + 4 + 16 * workspace)


def test_modes_must_be_a_multiple_of_the_head_count():
    with pytest.raises(ValueError, match=r"modes.*multiple of 4"):
        make_core("hybrid", 6, modes=10)


def test_kernel_rejects_shapes_that_would_read_out_of_bounds():
    core = TurningAnchor(4, 16)
    with pytest.raises(ValueError, match="state has shape"):
        core(torch.zeros(3, 4, 4), core.initial_state(1))
    with pytest.raises(ValueError, match="starts must be"):
        core(torch.zeros(3, 4, 4), core.initial_state(4), torch.zeros(2, 4, dtype=torch.bool))
