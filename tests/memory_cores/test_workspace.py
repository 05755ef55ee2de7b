import pytest
import torch

from recallrl.memory_cores import make_core
from recallrl.memory_cores.ops.workspace import iterate_rule

SIZE, PORTS = 16, 4
CELLS = slice(PORTS, SIZE - PORTS)


def make_frozen_workspace(g, **options):
    """Return a workspace whose rule is the identity and whose retention gate is the constant g."""
    core = make_core("workspace", 3, SIZE, **options).requires_grad_(False)
    core.rule.zero_()
    core.rule_bias[:SIZE] = -50
    if core.gate_from_input is not None:
        core.gate_from_pool.zero_()
        core.gate_from_input.weight.zero_()
        core.gate_from_input.bias.fill_(torch.tensor(g).logit())
    return core


@pytest.mark.parametrize("g", [0.5, 0.9, 0.99])
def test_retention_after_n_steps_is_g_to_the_n(g):
    _, (state,) = make_frozen_workspace(g)(torch.randn(12, 1, 3), (torch.ones(1, SIZE),))
    torch.testing.assert_close(state[0, CELLS], torch.full((8,), g**12))


def test_one_step_overwrites_one_minus_g_with_the_reset_state():
    core, s = make_frozen_workspace(0.7), torch.randn(1, SIZE)
    reset = core.reset_state.normal_()
    _, (offset,) = core(torch.randn(1, 1, 3), (s - reset,))
    torch.testing.assert_close((offset + reset)[:, CELLS], (0.7 * s + 0.3 * reset)[:, CELLS])


def test_ungated_ablation_retains_the_state():
    s = torch.randn(1, SIZE)
    _, (state,) = make_frozen_workspace(0.5, gated=False)(torch.randn(50, 1, 3), (s,))
    torch.testing.assert_close(state[:, CELLS], s[:, CELLS])


@pytest.mark.parametrize("g", [0.5, 0.9])
@pytest.mark.parametrize("loop_gain", [0.97, 1.03])
def test_a_small_state_grows_only_when_rule_gain_times_g_exceeds_one(g, loop_gain):
    core = make_frozen_workspace(g, microsteps=1)
    core.rule_bias[:SIZE] = 50
    core.rule[1, :, 1] = loop_gain / g * torch.eye(PORTS)
    _, (state,) = core(torch.zeros(40, 1, 3), (torch.full((1, SIZE), 3e-3),))
    torch.testing.assert_close(state[0, CELLS], torch.full((8,), 3e-3 * loop_gain**40), rtol=0.02, atol=0)


def test_write_changes_only_the_write_ports():
    core, s, x = make_frozen_workspace(0.5, gated=False), torch.randn(1, SIZE), torch.randn(1, 1, 3)
    _, (state,) = core(x, (s,))
    torch.testing.assert_close(state, torch.cat([core.encode(x[0]), s[:, PORTS:]], dim=1))


def test_decoder_depends_only_on_the_read_ports():
    core, x, s = (
        make_frozen_workspace(0.5),
        torch.randn(1, 1, 3, requires_grad=True),
        torch.randn(1, SIZE, requires_grad=True),
    )
    from_x, from_state = torch.autograd.grad(core(x, (s,))[0].sum(), [x, s])
    assert from_x.abs().max() < 1e-12 and from_state[0, :-PORTS].abs().max() < 1e-12
    assert from_state[0, -PORTS:].abs().min() > 1e-3


def test_the_rule_is_one_convolution_around_the_ring():
    core = make_core("workspace", 3, 24, cells=8, microsteps=1).requires_grad_(False)
    core.rule_bias.zero_()
    ring, order = torch.randn(8, 3), [0, 4, 1, 3, 5, 7, 2, 6]
    sums = sum(torch.einsum("ki,igo->gko", ring.roll(1 - n, 0), core.rule[n]) for n in range(3))
    expected = ring + sums[0].sigmoid() * (sums[1].tanh() - ring)
    actual = iterate_rule(ring[order].view(1, 24), core.build_rule_matrix(), core.rule_bias, core.microsteps)
    torch.testing.assert_close(actual.view(8, 3), expected[order])


def test_initial_weights_propagate_gradients_over_one_horizon():
    core, x = make_core("workspace", 8, 64, horizon=128), torch.randn(128, 32, 8, requires_grad=True)
    (gradient,) = torch.autograd.grad(core(x, core.initial_state(32))[0][-1].sum(), x)
    assert gradient[0].norm() > 1e-4 * gradient[-1].norm()
