"""`MemorySAC` and `MemoryDQN` through their public interface."""

import copy
import inspect

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

from recallrl.agents import MemoryDQN, MemoryPolicy, MemorySAC, evaluate
from recallrl.optimizers.gradient_step import DivergedError
from support.off_policy import (
    compute_loss_terms,
    make_loss_inputs,
    make_sampled_env,
    make_small_agent,
    parametrize_algorithms,
    sample_batch,
)
from support.toys import Masked, Sampled, get_weights


class Recall(gym.Env):
    """The first observation holds a bit, with a large offset. The third action is rewarded if it matches the bit."""

    observation_space = spaces.Box(0, 10**4, (2,))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit, self.time = self.np_random.integers(2), 0
        return np.array([5000 + 40 * self.bit - 20, 0], np.float32), {}

    def step(self, action):
        self.time += 1
        is_high = np.ravel(action)[0] > (50 if isinstance(self.action_space, spaces.Box) else 0)
        reward = 1000.0 * (self.time == 3 and is_high == self.bit)
        return np.array([5000, self.time], np.float32), reward, self.time == 3, False, {}


@pytest.mark.parametrize(("algorithm", "actions"), [(MemorySAC, spaces.Box(0, 100)), (MemoryDQN, spaces.Discrete(2))])
def test_a_cue_in_raw_units_is_learned(algorithm, actions):
    env = make_vec_env(lambda: Recall(actions), 8)
    model = make_small_agent(
        algorithm, env, learning_starts=200, batch_size=64, gradient_steps=4, learning_rate=2e-3
    ).learn(1200)
    assert np.mean(evaluate(model, env, 40, deterministic=True).returns) == 1000


@parametrize_algorithms
def test_training_is_invariant_to_the_reward_scale(algorithm):
    def train_weights(scale):
        env = gym.wrappers.TransformReward(make_sampled_env(algorithm), lambda reward: scale * reward)
        return get_weights(make_small_agent(algorithm, env).learn(24))

    assert torch.equal(train_weights(2.0**-20), train_weights(2.0**20))


@pytest.mark.parametrize(
    ("algorithm", "observations", "actions"),
    [
        (MemoryDQN, spaces.Discrete(3), spaces.MultiDiscrete([2, 5], start=[1, -2])),
        (MemoryDQN, spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1)]), spaces.MultiDiscrete([20, 30])),
        (MemoryDQN, spaces.Box(0, 255, (36, 36, 3), np.uint8), spaces.MultiBinary(3)),
        (MemorySAC, spaces.Box(0, 1, (2, 2), np.float64), spaces.Box(0, 9, (2, 3))),
    ],
    ids=str,
)
def test_trains_and_evaluates_on_each_space(algorithm, observations, actions):
    model = make_small_agent(algorithm, Sampled(observations, actions))
    before = get_weights(model)
    assert not torch.equal(get_weights(model.learn(16)), before) and model._n_updates == 2
    assert len(evaluate(model, Sampled(observations, actions), 2).returns) == 2


def test_masks_apply_to_random_actions_greedy_actions_and_targets():
    model = make_small_agent(MemoryDQN, Masked(), exploration_final_eps=0.5, tau=0.1, gamma=0.5)
    model.learn(60)  # `Masked` asserts that each action is allowed
    evaluate(model, Masked(), 3)
    batch = sample_batch(model)
    assert (batch.masks.sum(dim=1) == 2).all() and batch.masks.gather(1, batch.actions).all()
    batch = batch._replace(masks=batch.masks.new_ones(batch.masks.shape).index_fill(1, torch.tensor(4), False))
    batch = batch._replace(actions=batch.actions % 4)
    before = compute_loss_terms(model, batch, torch.tensor(100.0))["td_loss"]
    for network in (model.policy.network, model.policy.target):
        network.head.linear.bias.data[4] += 1000
    assert torch.equal(compute_loss_terms(model, batch, torch.tensor(100.0))["td_loss"], before)


def test_random_actions_are_uniform_decay_once_and_do_not_affect_predict():
    model = make_small_agent(
        MemoryDQN, make_vec_env(Sampled, 30), learning_starts=600, gradient_steps=1, exploration_fraction=1
    )
    model.learn(600)
    assert np.bincount(model.replay_buffer.arrays["action"][:600, 0]).min() > 160 and model.exploration_rate == 1
    model.learn(120)
    assert model.exploration_rate == pytest.approx(0.05)
    observations = np.zeros((50, 3))
    assert len(set(model.predict(observations)[0])) == 1


@pytest.mark.parametrize(
    ("settings", "update_count"),
    [
        ({"train_freq": 8, "gradient_steps": None}, 4),
        ({"train_freq": 8, "gradient_steps": 3}, 6),
        ({"train_freq": (4, "step"), "gradient_steps": -1}, 32),
    ],
)
def test_the_update_count_is_based_on_the_steps_of_all_environments(settings, update_count):
    model = make_small_agent(
        MemoryDQN, make_vec_env(Sampled, 2), {"core": "none"}, learning_starts=16, **settings
    ).learn(48)
    assert (model.num_timesteps, model._n_updates) == (48, update_count)


def test_train_freq_can_count_episodes():
    model = make_small_agent(
        MemorySAC, make_sampled_env(MemorySAC), train_freq=(1, "episode"), gradient_steps=1, learning_starts=0
    ).learn(30)
    assert model._n_updates == model._episode_num - 1 and model._last_episode_starts.all()


def test_dqn_copies_its_target_at_target_update_interval_as_in_sb3():
    model = make_small_agent(MemoryDQN, Sampled(), target_update_interval=21, train_freq=1, gradient_steps=1).learn(20)
    target, network = model.policy.target, model.policy.network
    before = network.value.weight.clone()
    assert before.any() and not target.value.weight.any()
    model.learn(1, reset_num_timesteps=False)
    assert torch.equal(target.value.weight, before)


@parametrize_algorithms
def test_unfreezing_the_whole_policy_does_not_train_the_target_network(algorithm):
    expected, model = (make_small_agent(algorithm, make_sampled_env(algorithm), tau=0.1).learn(16) for _ in range(2))
    model.policy.requires_grad_(False).requires_grad_(True)
    assert torch.equal(get_weights(model.learn(16)), get_weights(expected.learn(16)))


@pytest.mark.parametrize(("ent_coef", "is_learned"), [(0.5, False), ("auto_0.5", True)])
def test_ent_coef_is_in_the_units_of_the_reward(ent_coef, is_learned):
    logs = make_small_agent(MemorySAC, make_sampled_env(MemorySAC), ent_coef=ent_coef).learn(16).logger.name_to_value
    assert ("train/ent_coef_loss" in logs) == is_learned and logs["train/ent_coef"] == pytest.approx(0.5, rel=0.02)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"use_sde": True}, [0, 5, 10, 15]),
        ({"use_sde": True, "sde_sample_freq": 3}, [0, 3, 5, 8, 10, 13, 15, 18]),
        ({"use_sde": False}, list(range(20))),
    ],
    ids=str,
)
def test_gsde_resamples_at_each_round_and_at_sde_sample_freq(settings, expected):
    model, noises = make_small_agent(MemorySAC, make_sampled_env(MemorySAC), train_freq=5, **settings), []
    head, sample = model.policy.network.head, model.policy.network.head.sample

    def record_sample(parameters, features, noise):
        noises.append(noise.clone())
        return sample(parameters, features, noise)

    head.sample = record_sample
    model.learn(20)
    assert len(noises) == 20
    assert [t for t in range(20) if t == 0 or not torch.equal(noises[t], noises[t - 1])] == expected


@parametrize_algorithms
@pytest.mark.parametrize(("n_envs", "step_count"), [(1, 128), (16, 1024), (64, 1024)])
def test_a_loaded_model_updates_once_per_8_steps_in_a_short_call(algorithm, n_envs, step_count, tmp_path):
    defaults = {"learning_starts": None, "train_freq": 8, "gradient_steps": None, "buffer_size": 5000}
    make_small_agent(algorithm, make_sampled_env(algorithm), {"core": "none"}, **defaults).learn(32).save(
        tmp_path / "model"
    )
    for reset_num_timesteps in (True, False):
        model = algorithm.load(tmp_path / "model", make_vec_env(lambda: make_sampled_env(algorithm), n_envs), "cpu")
        model.num_timesteps, update_count = 100_000, model._n_updates  # as after a long run
        model.learn(step_count, reset_num_timesteps=reset_num_timesteps)
        # An eighth of the call may refill the replay buffer.
        assert 7 / 8 * step_count / 8 <= model._n_updates - update_count <= step_count / 8


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, [0.05, 0.05, 0.05]),
        ({"exploration_final_eps": 0.3}, [0.3, 0.3, 0.3]),
        ({"exploration_initial_eps": 0.85}, [0.85, 0.05, 0.05]),
        ({"exploration_fraction": 1.0}, [1.0, 0.525, 0.05]),
        ({"exploration_initial_eps": 0.6, "exploration_final_eps": 0.2, "exploration_fraction": 1}, [0.6, 0.4, 0.2]),
    ],
    ids=str,
)
@pytest.mark.parametrize("uses_custom_objects", [False, True])
def test_exploration_settings_given_to_load_take_effect(overrides, expected, uses_custom_objects, tmp_path):
    make_small_agent(MemoryDQN, Sampled(), {"core": "none"}, exploration_fraction=0.2).learn(16).save(
        tmp_path / "model"
    )
    arguments = {"custom_objects": overrides} if uses_custom_objects else overrides
    model, rates = MemoryDQN.load(tmp_path / "model", Sampled(), "cpu", **arguments), []
    model.learn(40, lambda *_: rates.append(model.exploration_rate) or True)
    assert [rates[0], rates[20], model.exploration_rate] == pytest.approx(expected)


def test_default_exploration_does_not_depend_on_the_number_of_short_calls():
    single, repeated = (make_small_agent(MemoryDQN, Sampled(), {"core": "none"}) for _ in range(2))
    single.learn(160)
    for _ in range(10):
        repeated.learn(16, reset_num_timesteps=False)
    assert single.exploration_rate == repeated.exploration_rate == pytest.approx(1 - 0.95 * 160 / 8000)


@parametrize_algorithms
def test_learning_rate_decays_over_a_series_of_short_calls(algorithm):
    model, rates = make_small_agent(algorithm, make_sampled_env(algorithm), {"core": "none"}, learning_rate=1e-3), []
    for _ in range(12):
        rates.append(0)

        def record_rate(*_):
            rates[-1] = max(rates[-1], model.policy.optimizer.param_groups[-1]["lr"])
            return True

        model.learn(32, record_rate, reset_num_timesteps=False)
    assert rates[1:] == pytest.approx([1e-3 * min(1, 4 / call) for call in range(2, 13)], rel=0.02)


@parametrize_algorithms
def test_every_term_is_logged_and_a_custom_term_trains_the_memory(algorithm):
    class Term(torch.nn.Linear):
        def forward(self, context):
            return (super().forward(context.output.features) - 1).square().mean()

    term = Term(16, 1)
    before = term.weight.clone()
    model = make_small_agent(algorithm, make_sampled_env(algorithm), extra_losses={"custom": term}).learn(16)
    assert {f"train/{name}" for name in [*model.loss_names, "custom", "loss"]} <= model.logger.name_to_value.keys()
    assert not torch.equal(term.weight, before)
    batch = sample_batch(model)
    loss = compute_loss_terms(model, batch, *make_loss_inputs(model, batch))["custom"]
    assert torch.autograd.grad(loss, model.policy.network.memory.encoder.linear.weight)[0].any()


@parametrize_algorithms
def test_sb3_callbacks_saving_and_copying_do_not_change_training(algorithm, tmp_path):
    checkpoint_callback = CheckpointCallback(24, tmp_path, save_replay_buffer=True)
    eval_callback = EvalCallback(
        make_vec_env(lambda: make_sampled_env(algorithm)), eval_freq=12, n_eval_episodes=1, verbose=0
    )
    model = make_small_agent(algorithm, make_sampled_env(algorithm)).learn(24, [checkpoint_callback, eval_callback])
    assert torch.equal(
        get_weights(model), get_weights(make_small_agent(algorithm, make_sampled_env(algorithm)).learn(24))
    )
    assert np.isfinite(eval_callback.last_mean_reward)

    loaded = algorithm.load(tmp_path / "rl_model_24_steps", make_sampled_env(algorithm), device="cpu")
    assert len(loaded.replay_buffer or ()) == 0
    loaded.load_replay_buffer(tmp_path / "rl_model_replay_buffer_24_steps.pkl")
    assert loaded.learn(4)._n_updates == model._n_updates  # it was saved just before the last update

    model_copy = copy.deepcopy(model)
    for agent in (model, model_copy):
        agent.learn(8, reset_num_timesteps=False)
    assert torch.equal(get_weights(model), get_weights(model_copy))


@parametrize_algorithms
def test_a_resumable_checkpoint_keeps_the_replay_of_any_environment(algorithm, tmp_path):
    model = make_small_agent(algorithm, make_sampled_env(algorithm)).learn(24)
    model.save(tmp_path / "model", resumable=True)
    resumed = algorithm.load(
        tmp_path / "model", make_vec_env(lambda: make_sampled_env(algorithm), 2), "cpu", force_reset=False
    )
    np.testing.assert_equal(resumed.replay_buffer.arrays, model.replay_buffer.arrays)
    assert resumed.learn(8, reset_num_timesteps=False)._n_updates == model._n_updates + 1


@parametrize_algorithms
def test_the_loss_reads_no_value_and_mixes_no_devices(algorithm):
    model = make_small_agent(algorithm, make_sampled_env(algorithm)).learn(16)
    batch = sample_batch(model)
    arguments = (batch, *make_loss_inputs(model, batch))
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert compute_loss_terms(model, *tree_map_only(torch.Tensor, mode.from_tensor, arguments))["loss"].shape == ()
    model.policy.to("meta")
    arguments = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), arguments)
    assert compute_loss_terms(model, *arguments)["loss"].is_meta


@parametrize_algorithms
def test_divergence_raises_before_the_next_action(algorithm):
    model = make_small_agent(
        algorithm, make_sampled_env(algorithm), extra_losses={"bad": lambda context: context.output.features.sum() / 0}
    )
    with pytest.raises(DivergedError):
        model.learn(100)
    assert model.num_timesteps == 12


@pytest.mark.parametrize(("algorithm", "sb3_class"), [(MemorySAC, SAC), (MemoryDQN, DQN)])
def test_arguments_are_in_sb3s_order(algorithm, sb3_class):
    assert list(inspect.signature(algorithm).parameters)[:10] == list(inspect.signature(sb3_class).parameters)[:10]
    model = algorithm(MemoryPolicy, make_sampled_env(algorithm), 3e-4, 500, 7, 64, n_steps=3, device="cpu")
    assert (model.buffer_size, model.learning_starts, model.batch_size) == (500, 7, 64)
    assert (model.learning_rate, model.anneal, model.trace_lambda) == (3e-4, True, 1)


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        (MemorySAC, {"env": Sampled()}, "use MemoryDQN"),
        (MemoryDQN, {"env": make_sampled_env(MemorySAC)}, "use MemorySAC"),
        (MemorySAC, {"policy": "MlpPolicy"}, "MemoryPolicy"),
        (MemorySAC, {"ent_coef": "automatic"}, "ent_coef"),
        (MemorySAC, {"train_freq": (1, "epoch")}, "episode"),
        (MemoryDQN, {"sequence_length": 8, "burn_in": 7}, "burn_in"),
        (MemoryDQN, {"buffer_size": 2}, "buffer_size"),
        (MemoryDQN, {"extra_losses": {"td_loss": print}}, "choose another"),
    ],
)
def test_invalid_arguments_are_rejected(algorithm, settings, message):
    with pytest.raises(ValueError, match=message):
        algorithm(**{"policy": "MemoryPolicy", "env": make_sampled_env(algorithm)} | settings)


@pytest.mark.parametrize(("sb3_class", "algorithm"), [(SAC, MemorySAC), (TD3, MemorySAC), (DQN, MemoryDQN)])
def test_sb3_algorithms_reject_the_memory_policy_and_name_the_replacement(sb3_class, algorithm):
    env = Sampled() if sb3_class is DQN else make_sampled_env(algorithm)
    with pytest.raises(ValueError, match=algorithm.algorithm_name):
        sb3_class(MemoryPolicy, env, buffer_size=10)
