import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar
from torch.nn.functional import normalize

from recallrl.memory_cores import make_core
from recallrl.memory_cores.anchor import compute_cost_bound, compute_default_gamma


def make_identity_anchor(dim, **options):
    """Return an anchor whose points are its inputs, and whose output is the anchor that it reads."""
    core = make_core("anchor", dim, dim, **options).requires_grad_(False)
    core.project.weight.copy_(torch.eye(dim))
    core.project.bias.zero_()
    scale = (dim / core.heads) ** -0.5
    core.read.mix.weight.copy_(torch.cat([torch.zeros(dim, dim), scale * torch.eye(dim)], dim=1))
    core.read.mix.bias.zero_()
    return core


@pytest.mark.parametrize("heads", [1, 3])
def test_step_t_reads_the_closed_form_of_the_previous_anchor(heads):
    gamma, x = 0.8, torch.randn(30, 1, 6)
    core = make_identity_anchor(6, gamma=gamma, heads=heads)
    points = normalize(x.view(30, heads, -1), dim=-1).view(30, 6)
    anchors = [
        gamma**i * points[0] + (1 - gamma) * sum(gamma ** (i - j) * points[j] for j in range(1, i + 1))
        for i in range(30)
    ]
    output, state = core(x, core.initial_state(1))
    torch.testing.assert_close(output[:, 0], torch.stack([points[0], *anchors[:-1]]))
    torch.testing.assert_close(state[0][0], anchors[-1])


@pytest.mark.parametrize("name", ["anchor", "gated-anchor"])
@pytest.mark.parametrize("scale", [0, 1, 1e4])
def test_every_head_stays_in_the_unit_ball(name, scale):
    core = make_core(name, 5, 16, heads=4)
    state = core.initial_state(8)
    for x in scale * torch.randn(200, 1, 8, 5):
        _, state = core(x, state)
        assert state[0].view(8, 4, 4).norm(dim=-1).max() <= 1 + 1e-5


@pytest.mark.parametrize("alpha", [1, 2, 3])
@pytest.mark.parametrize("gamma", [0.3, 0.9])
def test_alternating_points_approach_the_cost_bound_and_random_ones_stay_below(gamma, alpha):
    core = make_identity_anchor(4, gamma=gamma)
    points = normalize(torch.randn(4000, 2, 4), dim=-1)
    points[:, 0] = points[0, 0] * (-1) ** torch.arange(4000)[:, None]
    costs = ((points - core(points, core.initial_state(2))[0]).norm(dim=-1) ** alpha)[500:].mean(dim=0)
    assert costs[0] == pytest.approx(compute_cost_bound(gamma, alpha), rel=1e-3)
    assert costs[1] < compute_cost_bound(gamma, alpha)


@pytest.mark.parametrize("horizon", [64, 256, 1024])
def test_default_gamma_is_near_the_exact_minimiser(horizon):
    def compute_expected_cost(gamma):
        # For independent centred points, E‖p_i - x_{i-1}‖² grows with the sum of x's squared weights.
        first_weight = gamma ** (2 * np.arange(horizon))
        return np.sum(1 + first_weight + (1 - gamma) / (1 + gamma) * (1 - first_weight))

    exact = minimize_scalar(compute_expected_cost, bounds=(0, 1), options={"xatol": 1e-9}).x
    assert abs(compute_default_gamma(horizon) - exact) < 0.5 * horizon**-1.5
    assert make_core("anchor", 4, 4, horizon=horizon).gamma == compute_default_gamma(horizon)


def test_key_value_read_is_a_softmax_over_the_anchor_and_the_current_token():
    core, x = make_core("anchor", 4, 8, read="key-value", gamma=0.5), torch.randn(3, 1, 4)
    points = normalize(core.project(x[:, 0]), dim=-1)
    anchor_key, anchor_value = core.read.key_value(8**0.5 * (points[0] + points[1]) / 2).chunk(2)
    query, key, value = core.read.attention.query_key_value(x[2, 0]).chunk(3)
    weights = (torch.stack([key, anchor_key]) @ query / 8**0.5).softmax(0)
    expected = core.read.attention.output(weights @ torch.stack([value, anchor_value]))
    torch.testing.assert_close(core(x, core.initial_state(1))[0][2, 0], expected)
