"""The targets and losses, against values computed by hand."""

import numpy as np
import pytest
import torch
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from recallrl.agents import MemoryDQN, MemorySAC
from recallrl.agents.networks.heads import MASKED_LOGIT
from recallrl.agents.off_policy.losses import (
    compute_change_loss,
    compute_lambda_returns,
    compute_q_values,
    sample_squashed_gaussian,
)
from recallrl.agents.off_policy.sequences import Batch
from support.off_policy import ACTIONS, compute_loss_terms, make_loss_inputs, make_small_agent, sample_batch
from support.toys import Sampled


def make_column(*values):
    return torch.tensor(values)[:, None]


# Three steps that terminate; then two steps, and the last observation before a time limit; then a row's end.
REWARDS = make_column(1.0, 2, 4, 8, 16, 0, 32, 64)
VALUES = make_column(99.0, 10, 20, 99, 40, 80, 99, 6)
TERMINATED = make_column(0, 0, 1, 0, 0, 0, 0, 0).bool()
CONTINUES = make_column(1, 1, 0, 1, 1, 0, 1, 0).bool()


@pytest.mark.parametrize(
    ("trace", "n_steps", "expected"),
    [
        (0.0, None, [1 + 5, 2 + 10, 4, 8 + 20, 16 + 40, 32 + 3]),
        (1.0, 1, [1 + 5, 2 + 10, 4, 8 + 20, 16 + 40, 32 + 3]),
        (1.0, 2, [1 + 1 + 5, 2 + 2, 4, 8 + 8 + 20, 16 + 40, 32 + 3]),
        (1.0, None, [1 + 1 + 1, 2 + 2, 4, 8 + 8 + 20, 16 + 40, 32 + 3]),
        (0.5, None, [1 + (10 + 8) / 4, 2 + (20 + 4) / 4, 4, 8 + (40 + 56) / 4, 16 + 40, 32 + 3]),
        (make_column(1, 1, 0, 1, 0, 1, 1, 1), None, [1 + 6, 2 + 10, 4, 8 + 20, 16 + 40, 32 + 3]),
        (0.5, 100, [1 + (10 + 8) / 4, 2 + (20 + 4) / 4, 4, 8 + (40 + 56) / 4, 16 + 40, 32 + 3]),
    ],
)
def test_returns_stop_at_a_termination_and_bootstrap_at_a_time_limit(trace, n_steps, expected):
    returns = compute_lambda_returns(REWARDS, VALUES, TERMINATED, CONTINUES, 0.5, trace, n_steps)
    assert returns[TERMINATED | CONTINUES].tolist() == expected


def test_action_values_sum_over_entries_and_exclude_masked_choices():
    advantages = torch.tensor([[[1.0, 3.0, MASKED_LOGIT], [0.0, 3.0, 6.0]]])
    assert compute_q_values(torch.tensor([10.0]), advantages, torch.tensor([[1, 0]])).item() == 10 + (3 - 2) + (0 - 3)


def test_the_squashed_density_matches_torch_and_is_finite_at_the_bounds():
    parameters, noise = torch.randn(50, 2, 3, dtype=torch.float64) / 2, torch.randn(50, 3, dtype=torch.float64)
    actions, log_probs = sample_squashed_gaussian(parameters, noise)
    reference = TransformedDistribution(Normal(parameters[:, 0], parameters[:, 1].exp()), TanhTransform())
    torch.testing.assert_close(log_probs, reference.log_prob(actions).sum(dim=1))
    assert sample_squashed_gaussian(torch.tensor([[[50.0], [0.0]]]), torch.zeros(1, 1))[1].isfinite()


def test_the_change_loss_is_normalised_and_excludes_resets():
    encoded, continues = make_column(0.0, 1, 8, 1000)[..., None], make_column(1.0, 1, 0, 0)  # changes of 1 and 7: rms 5
    assert compute_change_loss(torch.zeros(4, 1, 1), encoded, continues).item() == pytest.approx(1)
    assert compute_change_loss(make_column(0.2, 1.4, 9, 9)[..., None], encoded, continues).item() == pytest.approx(
        0, abs=1e-10
    )


def set_constant_output(layer, *biases):
    layer.weight.data.zero_()
    layer.bias.data = torch.tensor(biases)


def compute_squared_error(batch, values, next_value):
    errors = values.view_as(batch.rewards) - batch.rewards - 0.5 * next_value * ~batch.terminated
    return errors[batch.weights > 0].square().mean().item()


@pytest.mark.parametrize(("action_gap", "max_value"), [(0, 100), (0.5, 100), (0, 4)])
def test_dqn_selects_the_next_action_online_and_evaluates_it_with_the_target(action_gap, max_value):
    settings = {"gamma": 0.5, "trace_lambda": 0.0, "tau": 0.1, "learning_starts": 40, "action_gap": action_gap}
    model = make_small_agent(MemoryDQN, Sampled(), **settings).learn(40)
    network, target, batch = model.policy.network, model.policy.target, sample_batch(model)
    set_constant_output(network.value, 1.0)
    set_constant_output(network.head.linear, 0.0, 3.0, 0.0)  # Q = 0, 3, 0
    set_constant_output(target.value, 10.0)
    set_constant_output(target.head.linear, 9.0, 0.0, 0.0)  # Q = 16, 7, 7
    gaps = action_gap * (16 - 7) * (batch.actions == 0)
    expected = compute_squared_error(batch, 3.0 * (batch.actions == 1) - gaps, min(7, max_value))
    assert compute_loss_terms(model, batch, torch.tensor(max_value))["td_loss"].item() == pytest.approx(expected)


def test_dqn_bounds_values_by_the_discounted_sum_of_the_max_reward():
    model = make_small_agent(MemoryDQN, Sampled(), gamma=0.75, scale_rewards=False, learning_starts=40).learn(40)
    (max_value,) = make_loss_inputs(model, sample_batch(model))
    assert max_value.item() == pytest.approx(4 * np.abs(model.replay_buffer.arrays["reward"][:40]).max())


@pytest.mark.parametrize("n_steps", [None, 2])
def test_dqn_cuts_the_trace_at_non_greedy_actions_unless_n_steps_is_set(n_steps):
    model = make_small_agent(
        MemoryDQN, Sampled(), gamma=0.5, trace_lambda=1.0, n_steps=n_steps, learning_starts=40
    ).learn(40)
    set_constant_output(model.policy.network.head.linear, 0.0, 3.0, 0.0)  # Q = -1, 2, -1
    flags = make_column(1, 1, 0).bool()
    batch = sample_batch(model)
    inputs = batch.inputs._replace(observations=torch.zeros(3, 3), shape=(3, 1), starts=None, rewards=None)
    batch = Batch(inputs, make_column(1, 0, 1), None, make_column(1.0, 8, 0), ~flags, flags, make_column(1.0, 0, 0))
    target = 1 + 2 / 2 if n_steps is None else 1 + 8 / 2 + 2 / 4
    assert compute_loss_terms(model, batch, torch.tensor(100))["td_loss"].item() == pytest.approx((2 - target) ** 2)


def test_sac_takes_the_minimum_of_the_target_critics_and_adds_the_entropy():
    env = Sampled(action_space=ACTIONS[MemorySAC])
    model = make_small_agent(MemorySAC, env, gamma=0.5, trace_lambda=0.0, ent_coef=6.0, learning_starts=40).learn(40)
    policy, batch = model.policy, sample_batch(model)
    for critic, value in zip([*policy.critics.twins, *policy.target.twins], [1.0, 3.0, 9.0, 5.0], strict=True):
        set_constant_output(critic[-1], value)
    set_constant_output(policy.network.head.linear, 0.0, 0.0)
    soft_value = 5 + 2 * np.log(2 * np.pi)  # two standard normals, at their mean
    logs = compute_loss_terms(model, batch, torch.zeros_like(batch.actions), torch.tensor(3.0))  # temperature 6 / 3
    errors = [compute_squared_error(batch, torch.full_like(batch.rewards, value), soft_value) for value in (1.0, 3.0)]
    assert logs["critic_loss"].item() == pytest.approx(np.mean(errors))
    assert logs["actor_loss"].item() == pytest.approx(-soft_value)


@pytest.mark.parametrize("critic_memory", ["shared", "separate"])
def test_each_of_sacs_terms_trains_only_its_own_weights(critic_memory):
    model = make_small_agent(
        MemorySAC, Sampled(action_space=ACTIONS[MemorySAC]), {"critic_memory": critic_memory}
    ).learn(40)
    policy, batch = model.policy, sample_batch(model)
    components = {"head": policy.network.head, "critics": policy.critics, "memory": policy.get_memories()[-1]}
    components = {name: list(module.parameters()) for name, module in components.items()} | {
        "temperature": [policy.log_temperature]
    }
    logs = compute_loss_terms(model, batch, *make_loss_inputs(model, batch))

    def has_gradient(term, parameters):
        gradients = torch.autograd.grad(logs[term], parameters, retain_graph=True, materialize_grads=True)
        return any(gradient.any() for gradient in gradients)

    expected = {"actor_loss": ["head"], "critic_loss": ["critics", "memory"], "ent_coef_loss": ["temperature"]}
    assert {
        term: [name for name in components if has_gradient(term, components[name])] for term in expected
    } == expected
