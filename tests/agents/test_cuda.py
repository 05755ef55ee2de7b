"""Training on a real GPU. The reference is the same run in eager torch, without CUDA graphs or Triton.

Set RECALLRL_TEST_CUDNN_TF32=1 to leave cuDNN at its default precision, as a user's run does.
"""

import logging
import os
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env

from recallrl.acceleration import capture
from recallrl.agents import MemoryPolicy, MemoryPPO, evaluate
from recallrl.envs import make_env
from recallrl.memory_cores import CORES
from recallrl.memory_cores.ops.dispatch import OPERATIONS
from support.off_policy import ACTIONS, make_small_agent, parametrize_algorithms
from support.toys import Leaky, Masked, Sampled, get_weights, make_small_ppo

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.filterwarnings("error:.*runs eagerly", "error:.*falling back to the slower torch reference"),
]

DICT_SPACE = spaces.Dict(code=spaces.Discrete(4), vector=spaces.Box(-1, 1, (2,)))
IMAGE_SPACE, BOX = spaces.Box(0, 255, (48, 48, 3), np.uint8), spaces.Box(-1, 1, (2,))
ALL_TERMS = {"novelty_bonus": 0.1, "reset_penalty": 0.1, "consistency_penalty": 0.1, "sequence_length": 8}
ACCELERATED = {"cuda_graphs": True, "triton": True}


@pytest.fixture(autouse=True)
def configure_cudnn(monkeypatch):
    if os.environ.get("RECALLRL_TEST_CUDNN_TF32") == "1":
        monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
        yield
    else:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False, deterministic=True):
            yield


@pytest.fixture(autouse=True)
def expose_fallbacks(caplog):
    """Enable the kernels that an earlier failure disabled, and add the reasons for eager execution to the report."""
    for operation in OPERATIONS.values():
        operation.disabled_backends.discard("gpu")
    caplog.set_level(logging.INFO, capture.logger.name)


def get_capture_status(model):
    """Return whether each function of the training run is replayed, by name."""
    return {captured.function.__name__: captured.is_captured for captured in model.runtime.functions.values()}


def assert_is_captured(model):
    status = get_capture_status(model)
    assert "choose_actions" in status and any("gradient" in name for name in status), status
    assert all(status.values()), status


def assert_trains_as_eager_torch(make_model, steps=192, modify_model=lambda model: None):
    """Return the accelerated model. Each run has two calls to `learn`, with `modify_model` between them."""
    updates = []
    for options in ({}, ACCELERATED):
        model = make_model(device="cuda", **options)
        before = flatten_parameters(model)
        modify_model(model.learn(steps // 2))
        model.learn(steps // 2, reset_num_timesteps=False)
        updates.append(flatten_parameters(model) - before)
    assert (updates[1] - updates[0]).norm() < 0.05 * updates[0].norm()
    return model


def flatten_parameters(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.policy.parameters()])


def make_ppo_factory(env, **settings):
    return lambda **options: make_small_ppo(make_vec_env(env, 4), **settings, **options)


@pytest.mark.parametrize("core", CORES)
def test_every_core_trains_in_graphs(core):
    options = {"core": core, "previous_action": True, "previous_reward": True}
    make_model = make_ppo_factory(partial(Sampled, DICT_SPACE), policy_kwargs=options, **ALL_TERMS)
    model = assert_trains_as_eager_torch(make_model)
    assert_is_captured(model)
    assert model.runtime.gradient_step.is_captured


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Masked, {}),
        (partial(Sampled, None, spaces.Discrete(20)), {}),
        (partial(Sampled, None, spaces.MultiDiscrete([4, 5])), {}),
        (partial(Sampled, None, spaces.MultiDiscrete([40, 30])), {}),
        (partial(Sampled, spaces.MultiBinary(4), spaces.MultiBinary(3)), {}),
        (partial(Sampled, spaces.Box(0, 10**9, (2,), np.float64), BOX), {}),
        (partial(Sampled, None, BOX), {"use_sde": True}),
        (partial(Sampled, IMAGE_SPACE), {"learning_rate": 1e-4}),
        (partial(Sampled, IMAGE_SPACE), {"policy": "CnnLstmPolicy"}),
        (Sampled, {"policy": "MlpLstmPolicy"}),
        (Sampled, {"target_kl": 1e-3}),
        (Sampled, {"policy_kwargs": {"optimizer": "adam", "weight_decay": 0.1}}),
        (Sampled, {"policy_kwargs": {"optimizer_class": torch.optim.SGD}}),
    ],
)
def test_spaces_and_settings_train_in_graphs(env, settings):
    assert_is_captured(assert_trains_as_eager_torch(make_ppo_factory(env, **settings)))


def test_rollouts_without_resets_train_in_graphs():
    def make_model(**options):
        return make_small_ppo(make_env("recallrl/CueRecall-v0", 4, delay=60), "MlpLstmPolicy", **options)

    assert_is_captured(assert_trains_as_eager_torch(make_model))


@parametrize_algorithms
def test_off_policy_agents_train_in_graphs(algorithm):
    def make_model(**options):
        return make_small_agent(algorithm, Sampled(action_space=ACTIONS[algorithm]), **options)

    model = assert_trains_as_eager_torch(make_model, steps=60)
    assert_is_captured(model)
    assert model.runtime.gradient_step.is_captured


MODEL_CHANGES = {
    "setting": lambda model: setattr(model, "reward_coef", 50.0),
    "frozen_layer": lambda model: model.policy.network.memory.requires_grad_(False),
    "hook": lambda model: model.policy.network.head.register_forward_hook(lambda _, __, output: 5 * output),
    "optimizer": lambda model: setattr(
        model.policy, "optimizer", torch.optim.Adam(model.policy.parameters(), eps=1e-5, fused=True)
    ),
}


@pytest.mark.parametrize("change", MODEL_CHANGES)
def test_graphs_follow_changes_to_the_model(change):
    assert_trains_as_eager_torch(make_ppo_factory(Sampled), modify_model=MODEL_CHANGES[change])


class SynchronisingCore(Leaky):
    recordable = True

    def forward(self, x, state, starts=None):
        return super().forward(x / max(1.0, x.detach().abs().max().item()), state, starts)


class RecordableCore(Leaky):
    recordable = True


@pytest.mark.parametrize(("core", "expected"), [(Leaky, False), (SynchronisingCore, False), (RecordableCore, True)])
def test_a_custom_core_is_captured_only_if_that_is_safe(core, expected):
    model = assert_trains_as_eager_torch(make_ppo_factory(Sampled, policy_kwargs={"core": core}))
    assert set(get_capture_status(model).values()) == {expected}


def test_a_seed_reproduces_its_run():
    make_model = make_ppo_factory(partial(Sampled, DICT_SPACE))
    first, second = (get_weights(make_model(device="cuda", **ACCELERATED).learn(256)) for _ in range(2))
    assert torch.equal(first, second)


def test_predict_matches_the_cpu(tmp_path):
    model = make_small_ppo(Sampled(None, BOX), device="cuda", **ACCELERATED).learn(32)
    model.save(tmp_path / "model")
    cpu_model, results = MemoryPPO.load(tmp_path / "model", device="cpu"), [(None, None)] * 2
    for observation in np.random.default_rng(0).uniform(-1, 1, (8, 3)).astype(np.float32):
        pairs = zip((model, cpu_model), results, strict=True)
        results = [agent.predict(observation, state, deterministic=True) for agent, (_, state) in pairs]
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    assert model.policy.captured_step.is_captured


def test_recurrent_ppo_trains_the_memory_policy():
    model = RecurrentPPO(MemoryPolicy, make_vec_env(Sampled, 2), n_steps=16, batch_size=16, device="cuda")
    before = get_weights(model)
    after = get_weights(model.learn(64))
    assert after.isfinite().all() and not torch.equal(before, after)


@pytest.mark.parametrize("options", [{}, ACCELERATED, ACCELERATED | {"bf16": True}], ids=str)
def test_learns_a_cue_and_continues_training_on_the_cpu(options, tmp_path):
    env = make_env("recallrl/CueRecall-v0", 128, delay=4, symbols=2)
    MemoryPPO("MemoryPolicy", env, seed=0, device="cuda", **options).learn(50_000).save(tmp_path / "model")
    cpu_model = MemoryPPO.load(tmp_path / "model", env, device="cpu")
    assert evaluate(cpu_model, env, 200).summary()["success"] > 0.95
    assert get_weights(cpu_model.learn(1)).isfinite().all()
