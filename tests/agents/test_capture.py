"""Training and acting through functions that the CPU JIT has captured, against eager torch."""

import copy
import gc

import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env

from recallrl.acceleration import backends
from recallrl.acceleration.capture import CapturedFunction
from recallrl.acceleration.thread_pool import use_thread_pool
from recallrl.agents import MemoryPPO
from recallrl.agents.ppo import minibatches
from recallrl.agents.ppo.iteration import (
    LossSettings,
    choose_actions,
    compute_gradients,
    compute_shard_gradient,
    evaluate_schedules,
)
from recallrl.envs import make_env
from support.toys import Sampled, collect_one_rollout, get_weights, make_small_ppo, sample_minibatch

MIXED_SPACE = spaces.Dict({"codes": spaces.MultiDiscrete([3, 4]), "numbers": spaces.Box(-1, 1, (3,))})


def list_programs(captured):
    return [entry.program for entry in captured._entries]


def capture_gradient(model):
    return CapturedFunction(compute_shard_gradient, model.policy.network, tuple(model.policy.parameters()), None)


def make_loss_settings(model):
    term_weights = evaluate_schedules(model.targets, model.train_state, model.settings)[2]
    return LossSettings(torch.tensor([0.2, 1, 0.1, 0.5, 0.3]), dict.fromkeys(term_weights, torch.tensor(0.5)), True)


@pytest.mark.parametrize(
    ("observations", "actions"),
    [(MIXED_SPACE, spaces.Box(-1, 1, (2,))), (spaces.Discrete(3), spaces.Discrete(9))],
    ids=["continuous", "duplicate observations"],
)
def test_replayed_shards_sum_to_the_eager_gradient_and_logs(observations, actions, monkeypatch):
    monkeypatch.setattr(minibatches, "MIN_SHARD_STEPS", 1)
    env = make_vec_env(lambda: Sampled(observations, actions), 5)
    model = make_small_ppo(env, policy_kwargs={"previous_reward": True}, consistency_penalty=0.1).learn(1)
    batch, settings = sample_minibatch(collect_one_rollout(model), 10**6), make_loss_settings(model)
    functions = [capture_gradient(model) for _ in range(2)]
    with use_thread_pool(2):
        first, second = compute_gradients(functions, batch, settings)
    with backends.disabled():
        (expected,) = compute_gradients(functions, batch, settings)
    assert first.log_names == expected.log_names and "consistency_loss" in first.log_names
    torch.testing.assert_close(first.vector + second.vector, expected.vector, rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(first.log_values + second.log_values, expected.log_values, rtol=1e-3, atol=1e-5)


def test_the_default_agent_replays_without_python_calls():
    model = make_small_ppo(Sampled(spaces.MultiDiscrete([3] * 9), spaces.MultiDiscrete([3, 3]))).learn(32)
    model.predict(model.observation_space.sample())
    assert model.runtime.functions.keys() >= {(choose_actions, 0), (compute_shard_gradient, 0)}
    for captured in (*model.runtime.functions.values(), model.policy.captured_step):
        assert captured.is_captured and not any(program.python_calls for program in list_programs(captured))


def test_the_lstm_policy_is_captured_with_categorical_observations():
    model = make_small_ppo(Sampled(spaces.MultiDiscrete([3, 4], start=[1, -2])), "MlpLstmPolicy").learn(32)
    assert model.runtime.functions[compute_shard_gradient, 0].is_captured
    encoded = model.policy.network.memory.encoder(torch.tensor([[3, -2]]))
    assert encoded.tolist() == [[0, 0, 1, 1, 0, 0, 0]]


def test_a_run_on_two_threads_is_reproduced_and_resumed_bit_for_bit(monkeypatch, tmp_path):
    monkeypatch.setattr(minibatches, "MIN_SHARD_STEPS", 1)

    def make_task():
        return make_env("recallrl/CueRecall-v0", 4, delay=3)

    def make_model():
        return MemoryPPO("MemoryPolicy", make_task(), n_steps=8, batch_size=16, learning_rate=1e-3, threads=2, seed=0)

    uninterrupted = make_model().learn(32).learn(64, reset_num_timesteps=False)
    assert all(uninterrupted.runtime.functions[compute_shard_gradient, index].is_captured for index in range(2))
    make_model().learn(32).save(tmp_path / "checkpoint", resumable=True)
    resumed = MemoryPPO.load(tmp_path / "checkpoint", make_task(), force_reset=False, threads=2)
    resumed.learn(64, reset_num_timesteps=False)
    assert torch.equal(get_weights(uninterrupted), get_weights(resumed))


def test_changes_that_a_callback_makes_take_effect():
    def modify_model(variables, _):
        model = variables["self"]
        if model.num_timesteps == 40:
            model.barrier_coef, model.policy.network.value.weight.data = 0.5, torch.zeros_like(value.weight)
            model.policy.network.value.bias.data.fill_(7)
        return True

    model = make_small_ppo(Sampled()).learn(32)
    value = model.policy.network.value
    model.learn(16, ConvertCallback(modify_model), reset_num_timesteps=False)
    assert model.targets.values[-1] == 7 and "train/barrier_loss" in model.logger.name_to_value


def test_a_copy_predicts_with_its_own_weights():
    policy = make_small_ppo(Sampled()).policy
    observation = policy.observation_space.sample()
    before = [policy.predict(observation, deterministic=True)[1] for _ in range(3)][-1]
    policy_copy = copy.deepcopy(policy)
    for parameter in policy.parameters():
        parameter.data.normal_()
    np.testing.assert_equal(policy_copy.predict(observation, deterministic=True)[1], before)
    assert not np.array_equal(policy.predict(observation, deterministic=True)[1][0], before[0])


def test_replays_free_what_kernels_allocate():
    model = make_small_ppo(make_vec_env(Sampled, 16), policy_kwargs={"core": "gru", "hidden_size": 64})
    inputs = sample_minibatch(collect_one_rollout(model), 256), make_loss_settings(model), 0, 1
    compute_gradient, resident_bytes = capture_gradient(model), []
    for _ in range(2):
        for _ in range(200):  # each allocates about 1 MiB
            compute_gradient(*inputs)
            assert compute_gradient.is_captured
        gc.collect()
        resident_bytes.append(psutil.Process().memory_info().rss)
    assert resident_bytes[1] - resident_bytes[0] < 20 * 2**20
