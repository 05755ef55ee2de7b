import copy
import inspect

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack

from recallrl.agents import Actor, MemoryPolicy, MemoryPPO, RecurrentExtractor, WindowExtractor
from recallrl.agents.networks.state import flatten_state, map_state, unflatten_state
from recallrl.envs import make_env
from recallrl.memory_cores import CORES
from support.toys import Faulty, Leaky, Sampled, get_weights, make_small_ppo

pytestmark = pytest.mark.usefixtures("defer_capture")

SMALL_SETTINGS = {"n_steps": 24, "batch_size": 20, "n_epochs": 1, "seed": 0, "device": "cpu"}


@pytest.mark.parametrize(
    ("core", "options", "env"),
    [
        *[(core, {}, lambda: make_env("MiniGrid-MemoryS7-v0", 3, max_steps=7)) for core in [*CORES, Leaky]],
        (
            "lstm",
            {"previous_action": True, "critic_memory": "separate"},
            lambda: Sampled(spaces.Discrete(3, start=2), spaces.Discrete(2, start=4)),
        ),
        (
            "ssm",
            {"previous_action": True},
            lambda: Sampled(spaces.Box(0, 255, (36, 36, 3), np.uint8), spaces.Box(-1, 1, (2,))),
        ),
    ],
)
def test_replay_matches_acting_and_core_trains_in_recurrent_ppo(core, options, env, tmp_path):
    env = env()
    model = RecurrentPPO(
        MemoryPolicy, env, 0, policy_kwargs={"core": core, "hidden_size": 16, "horizon": 4, **options}, **SMALL_SETTINGS
    )
    model.policy.network.head.linear.weight.data.normal_(std=0.3)
    model.learn(100)
    for batch in model.rollout_buffer.get(20):
        values, log_probs, _ = model.policy.evaluate_actions(
            batch.observations, batch.actions, batch.lstm_states, batch.episode_starts
        )
        is_valid = batch.mask > 0
        torch.testing.assert_close(
            (values[is_valid, 0], log_probs[is_valid]),
            (batch.old_values[is_valid], batch.old_log_prob[is_valid]),
            atol=1e-4,
            rtol=0,
        )
    before = copy.deepcopy(model.policy.network.memory.backbone.state_dict())
    model.lr_schedule = lambda _: 1e-3
    model.learn(24).save(tmp_path / "stock")
    after = model.policy.network.memory.backbone.state_dict()
    assert [name for name in before if torch.equal(before[name], after[name])] == []
    assert np.isfinite(evaluate_policy(RecurrentPPO.load(tmp_path / "stock"), env, 2, warn=False)[0])


@pytest.mark.parametrize("algorithm", [PPO, A2C, DQN, SAC])
@pytest.mark.parametrize("is_concatenated", [False, True])
def test_window_extractor_trains_in_feed_forward_algorithms(algorithm, is_concatenated):
    env_id = "Pendulum-v1" if algorithm is SAC else "CartPole-v1"
    env = (
        VecFrameStack(make_vec_env(env_id), 4)
        if is_concatenated
        else gym.wrappers.FrameStackObservation(gym.make(env_id), 4)
    )
    kwargs = {"core": "workspace", "hidden_size": 16, "n_stack": 4 if is_concatenated else None}
    settings = (
        {"n_steps": 16, "batch_size": 16}
        if algorithm is PPO
        else {}
        if algorithm is A2C
        else {"learning_starts": 24, "buffer_size": 99}
    )
    model = algorithm(
        "MlpPolicy",
        env,
        policy_kwargs={"features_extractor_class": WindowExtractor, "features_extractor_kwargs": kwargs},
        **settings,
    )
    core = next(module for module in model.policy.modules() if isinstance(module, CORES["workspace"]))
    before = copy.deepcopy(core.state_dict())
    model.learn(32)
    assert [name for name, after in core.state_dict().items() if torch.equal(before[name], after)] == []


@pytest.mark.parametrize("core", CORES)
def test_window_extractor_matches_on_stacked_and_concatenated_frames(core):
    frames = torch.randint(256, (2, 3, 1, 36, 36)).float()
    stacked = WindowExtractor(spaces.Box(0, 255, (3, 1, 36, 36), np.uint8), core, 16)
    concatenated = WindowExtractor(spaces.Box(0, 255, (3, 36, 36), np.uint8), core, 16, n_stack=3)
    concatenated.load_state_dict(stacked.state_dict())
    torch.testing.assert_close(stacked(frames), concatenated(frames[:, :, 0] / 255))
    modified_frames = frames.clone()
    modified_frames[:, 1] = 0
    assert torch.allclose(stacked(modified_frames), stacked(frames)) == (core == "none")


def test_recurrent_extractor_raises_in_feed_forward_algorithm():
    with pytest.raises(ValueError, match="use WindowExtractor"):
        PPO("MlpPolicy", "CartPole-v1", policy_kwargs={"features_extractor_class": RecurrentExtractor})


@pytest.mark.parametrize("method", ["", "learn", "predict"])
def test_argument_order_matches_recurrent_ppo(method):
    reference, ours = (
        list(inspect.signature(getattr(algorithm, method, algorithm)).parameters)
        for algorithm in (RecurrentPPO, MemoryPPO)
    )
    assert ours[: len(reference)] == reference


def test_lstm_policy_defaults_and_network_match_recurrent_ppo():
    ours, reference = (algorithm("MlpLstmPolicy", "CartPole-v1") for algorithm in (MemoryPPO, RecurrentPPO))
    for name in ("learning_rate", "n_steps", "batch_size", "n_epochs", "gamma", "gae_lambda", "ent_coef", "n_envs"):
        assert getattr(ours, name) == getattr(reference, name)
    counts = [sum(parameter.numel() for parameter in model.policy.parameters()) for model in (ours, reference)]
    assert counts[0] == counts[1] - 2 * 4 * 256  # torch's LSTM has a second, redundant bias


class DoublingExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space, features_dim):
        super().__init__(observation_space, features_dim)
        self.linear = torch.nn.Linear(3, features_dim)

    def forward(self, observations):
        return self.linear(2 * observations)


@pytest.mark.parametrize(
    "policy_kwargs",
    [
        {"shared_lstm": True, "enable_critic_lstm": False, "net_arch": []},
        {"enable_critic_lstm": False, "n_lstm_layers": 2, "net_arch": {"pi": [8], "vf": [4, 4]}, "ortho_init": False},
        {
            "optimizer_class": torch.optim.RMSprop,
            "optimizer_kwargs": {"weight_decay": 0.1},
            "activation_fn": torch.nn.ELU,
        },
        {
            "features_extractor_class": DoublingExtractor,
            "features_extractor_kwargs": {"features_dim": 5},
            "share_features_extractor": False,
        },
    ],
)
def test_recurrent_ppo_script_runs_and_logs_same_keys(policy_kwargs, tmp_path):
    keys = []
    for algorithm in (RecurrentPPO, MemoryPPO):
        options = {
            "clip_range_vf": 0.3,
            "use_sde": True,
            "target_kl": 1,
            "policy_kwargs": {"lstm_hidden_size": 8, **policy_kwargs},
        }
        model = algorithm(
            "MlpLstmPolicy",
            Sampled(action_space=spaces.Box(-1, 1)),
            lambda progress_remaining: 1e-3 * progress_remaining,
            **SMALL_SETTINGS,
            **options,
        )
        model.set_logger(configure(str(tmp_path), ["csv"]))
        model.learn(48)
        keys.append(set((tmp_path / "progress.csv").read_text().splitlines()[0].split(",")))
    assert keys[1] == keys[0] | {"train/gradient_horizon", "train/threads"}
    model.save(tmp_path / "ours")
    loaded = MemoryPPO.load(tmp_path / "ours", classes=[DoublingExtractor])
    assert torch.equal(get_weights(loaded), get_weights(model)) and loaded.lr_schedule(0.25) == pytest.approx(2.5e-4)


def test_target_kl_stops_epochs_early():
    assert make_small_ppo(Sampled(), n_epochs=50, learning_rate=0.01, target_kl=1e-5).learn(16)._n_updates < 5


def test_supports_tensorboard_progress_bar_callbacks_and_subprocesses(tmp_path):
    env = make_vec_env("CartPole-v1", 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    make_small_ppo(env, tensorboard_log=str(tmp_path)).learn(
        64, CheckpointCallback(16, str(tmp_path)), progress_bar=True
    )
    env.close()
    assert list(tmp_path.glob("MemoryPPO_1/events*"))
    assert MemoryPPO.load(tmp_path / "rl_model_32_steps").num_timesteps == 32


@pytest.mark.parametrize("algorithm", [MemoryPPO, RecurrentPPO])
def test_squashed_gsde_uses_one_action_range_in_training_and_predict(algorithm):
    env_actions = []
    env = gym.wrappers.TransformAction(
        gym.make("Pendulum-v1"), lambda action: env_actions.append(action[0]) or action, None
    )
    model = algorithm(
        MemoryPolicy, env, 0, use_sde=True, policy_kwargs={"squash_output": True, "log_std_init": -9}, **SMALL_SETTINGS
    )
    model.policy.network.head.linear.weight.data.zero_()
    model.policy.network.head.linear.bias.data.fill_(1.5)
    model.learn(24)
    predicted = model.predict(env.reset()[0], deterministic=True)[0]
    np.testing.assert_allclose([*env_actions, *predicted], 2 * np.tanh(1.5), atol=0.01)


def test_predict_rejects_state_with_wrong_batch_size():
    model = make_small_ppo(Sampled())
    _, state = model.predict(np.zeros(3))
    with pytest.raises(ValueError, match="4 observation"):
        model.predict(np.zeros((4, 3)), state)


def test_actor_matches_predict_with_explicit_state():
    model = make_small_ppo(Sampled(action_space=spaces.Box(-9, 9)), policy_kwargs={"ortho_init": False})
    actor, state, observations = Actor(model, deterministic=True), None, np.random.default_rng(0).normal(size=(9, 2, 3))
    for t, observation in enumerate(observations):
        starts = np.array([t == 4, t == 6])
        actor.reset(starts)
        expected, state = model.predict(observation, state, starts, deterministic=True)
        np.testing.assert_array_equal(actor.act(observation), expected)
    actor.reset()
    np.testing.assert_array_equal(
        actor.act(observations[0, 0]), model.predict(observations[0, 0], deterministic=True)[0]
    )


def test_predict_requires_reward_if_policy_reads_it():
    with pytest.raises(ValueError, match="reads the previous reward"):
        evaluate_policy(make_small_ppo(Sampled(), policy_kwargs={"previous_reward": True}), make_vec_env(Sampled), 3)


@pytest.mark.parametrize("library", ["sb3", "gymnasium"])
def test_reports_dead_worker_process(library):
    if library == "sb3":
        env = SubprocVecEnv([lambda: Faulty("die", after=3)], "fork")
    else:
        env = gym.vector.AsyncVectorEnv([lambda: Faulty("die", after=3)], context="fork")
    with pytest.raises(RuntimeError, match="worker process of the environment died"):
        make_small_ppo(env).learn(16)
    env.closed = True


def test_flat_state_lists_slots_then_actor_then_critic():
    env, options = Sampled(action_space=spaces.Discrete(9)), {"core": "lstm", "critic_memory": "separate"}
    model = make_small_ppo(env, policy_kwargs=options)
    state = map_state(torch.randn_like, model.policy.network.initial_state(2))
    expected = [state.action_slots]
    for memory in (state.actor, state.critic):
        expected += [*memory.core, memory.previous_numbers, memory.previous_action]
    torch.testing.assert_close(flatten_state(state), expected, rtol=0, atol=0)
    assert unflatten_state(state, range(9)) == (0, ((1, 2), 3, 4), ((5, 6), 7, 8))
    assert map_state(torch.sub, state.actor, state.actor).previous_action.count_nonzero() == 0
    assert [part.shape for part in model.predict(np.zeros((2, 3)))[1]] == [part.shape for part in expected[:5]]
    with pytest.raises(ValueError, match="8 parts; expected 9"):
        unflatten_state(state, range(8))


def test_predict_uses_replaced_network():
    env = Sampled(action_space=spaces.Box(-9, 9))
    model, other = make_small_ppo(env), make_small_ppo(env, policy_kwargs={"core": "gru"}, seed=1)
    model.predict(np.ones(3))
    model.policy.network = other.policy.network
    action, state = other.predict(np.ones(3), deterministic=True)
    np.testing.assert_equal(model.predict(np.ones(3), deterministic=True), (action, state))
    np.testing.assert_equal(*(agent.predict(np.ones(3), state, deterministic=True) for agent in (model, other)))


def test_predict_results_are_not_overwritten_by_later_calls():
    model = make_small_ppo(Sampled(action_space=spaces.Box(-9, 9)))
    results, snapshots = [], []
    for step in range(6):
        results.append(model.predict(np.full(3, step), results[-1][1] if results else None))
        snapshots.append(copy.deepcopy(results[-1]))
    np.testing.assert_equal(results, snapshots)
