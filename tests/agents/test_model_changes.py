"""Changes that a user makes to the policy, before or during training, under every algorithm."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from recallrl.agents import MemoryDQN, MemoryPPO, MemorySAC
from support.off_policy import ACTIONS, make_small_agent
from support.toys import Sampled, make_small_ppo

pytestmark = pytest.mark.parametrize("algorithm", [MemoryPPO, MemorySAC, MemoryDQN], ids=lambda cls: cls.algorithm_name)

CHANGE_STEP, STEP_COUNT = 34, 64  # updates precede and follow the change


def make_model(algorithm, observation_space=None, **settings):
    env = Sampled(observation_space, ACTIONS.get(algorithm))
    return make_small_ppo(env, **settings) if algorithm is MemoryPPO else make_small_agent(algorithm, env, **settings)


def clone_parameters(module):
    return {name: parameter.detach().clone() for name, parameter in module.named_parameters()}


def learn_with_change(model, modify_model):
    """Call `modify_model` from a callback at `CHANGE_STEP`. Return the network's parameters at that time."""
    snapshot = {}

    def on_step(*_):
        if model.num_timesteps == CHANGE_STEP:
            assert model._n_updates
            modify_model()
            snapshot.update(clone_parameters(model.policy.network))
        return True

    model.learn(STEP_COUNT, on_step)
    return snapshot


def find_changed(module, snapshot):
    return {name for name, parameter in module.named_parameters() if not torch.equal(parameter, snapshot[name])}


def find_encoder_names(names):
    return {name for name in names if name.startswith("memory.encoder.")}


def test_a_layer_that_a_callback_unfreezes_is_trained_from_then_on(algorithm):
    model = make_model(algorithm)
    network = model.policy.network
    network.memory.encoder.requires_grad_(False)
    initial = clone_parameters(network)
    snapshot = learn_with_change(model, network.memory.encoder.requires_grad_)
    encoder_names = find_encoder_names(initial)
    assert encoder_names and all(torch.equal(snapshot[name], initial[name]) for name in encoder_names)
    assert find_changed(network, snapshot) >= encoder_names


def test_a_layer_that_a_callback_freezes_stops_changing(algorithm):
    model = make_model(algorithm)
    network = model.policy.network
    initial = clone_parameters(network)
    changed = find_changed(network, learn_with_change(model, lambda: network.memory.encoder.requires_grad_(False)))
    assert "head.linear.weight" in changed and not find_encoder_names(changed)
    assert find_changed(network, initial) >= find_encoder_names(initial)


def test_a_callback_can_freeze_the_whole_policy(algorithm):
    model = make_model(algorithm)
    snapshot = learn_with_change(model, lambda: model.policy.requires_grad_(False))
    assert model.num_timesteps == STEP_COUNT and not find_changed(model.policy.network, snapshot)


def test_an_optimizer_that_a_callback_assigns_is_used(algorithm):
    model, gradients = make_model(algorithm, learning_rate=0.01, anneal=False), []
    weight = model.policy.network.head.linear.weight
    optimizer = torch.optim.SGD([weight], lr=1.0)
    optimizer.register_step_pre_hook(lambda *_: gradients.append(weight.grad.clone()))
    snapshot = learn_with_change(model, lambda: setattr(model.policy, "optimizer", optimizer))
    assert len(gradients) == (2 if algorithm is MemoryPPO else 8)
    assert find_changed(model.policy.network, snapshot) == {"head.linear.weight"}
    torch.testing.assert_close(weight - snapshot["head.linear.weight"], -0.01 * sum(gradients), rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("optimizer", ["muon", "adam"])
def test_a_channels_last_policy_gets_the_same_update(algorithm, optimizer):
    updates = []
    for memory_format in (torch.contiguous_format, torch.channels_last):
        model = make_model(algorithm, spaces.Box(0, 255, (36, 36, 3), np.uint8), policy_kwargs={"optimizer": optimizer})
        network = model.policy.to(memory_format=memory_format).network
        initial = clone_parameters(network)
        model.learn(32)
        kernels = {name: parameter for name, parameter in network.named_parameters() if parameter.dim() == 4}
        assert kernels and all(kernel.is_contiguous(memory_format=memory_format) for kernel in kernels.values())
        updates.append({name: value - initial[name] for name, value in clone_parameters(network).items()})
    expected, actual = updates
    assert all(expected[name].any() for name in kernels)
    for name in expected:
        assert (actual[name] - expected[name]).norm() <= 0.02 * expected[name].norm(), name
