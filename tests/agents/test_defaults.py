"""The rules that choose PPO's settings, and their interaction with explicit settings."""

import io

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from recallrl.agents import MemoryPPO
from recallrl.agents.networks.options import PolicyOptions
from recallrl.agents.networks.state import flatten_state
from recallrl.agents.ppo.iteration import sample_action_noise
from recallrl.agents.ppo.settings import PPOSettings
from recallrl.common.settings import get_defaults
from recallrl.envs import make_env
from recallrl.envs.task import TaskEnv
from recallrl.envs.tasks.recall import CueRecall
from support.toys import Sampled, get_weights, make_small_ppo

SMALL_NETWORK = {"core": "gated-anchor", "hidden_size": 8}


def test_environment_id_does_not_affect_training():
    gym.register("RenamedCueRecall-v0", lambda: TaskEnv(CueRecall(delay=3)))
    envs = [make_env("recallrl/CueRecall-v0", 2, batched=False, delay=3), make_env("RenamedCueRecall-v0", 2)]
    original, renamed = (MemoryPPO("MemoryPolicy", env, n_steps=16, seed=0).learn(64) for env in envs)
    assert torch.equal(get_weights(original), get_weights(renamed))


def test_chosen_settings_are_printed_and_saved(capsys, tmp_path):
    model = MemoryPPO("MemoryPolicy", Sampled(action_space=spaces.MultiDiscrete([3, 4])), verbose=1).learn(0)
    assert "hybrid" in (printed := capsys.readouterr().out) and "joint_actions=True" in printed
    model.save(tmp_path / "model")
    assert MemoryPPO.load(tmp_path / "model").policy.options.action_memory


def test_explicit_settings_override_chosen_settings():
    env = Sampled(action_space=spaces.MultiDiscrete([3, 4]))
    options = {"joint_actions": False, "predict_reward": False, "optimizer": "adam"}
    model = MemoryPPO("MemoryPolicy", env, n_steps=24, ent_coef=0.3, policy_kwargs=options).learn(48)
    assert (model.n_steps, model.ent_coef) == (24, 0.3) and model.anneal_exploration
    assert not model.policy.options.action_memory
    assert type(model.policy.optimizer) is torch.optim.Adam and "train/reward_loss" not in model.logger.name_to_value


@pytest.mark.parametrize("use_load", [False, True], ids=["constructor", "load"])
@pytest.mark.parametrize("env_id", ["recallrl/RuleFlip-v0", "recallrl/PendulumNoVelocity-v0"])
def test_passing_a_default_explicitly_changes_no_weight(env_id, use_load, defer_capture):
    """Four rollouts, so that the last one is annealed. `n_steps` is fixed, since it disables `follow_episodes`."""
    fixed, file = {"n_steps": 4, "seed": 0, "device": "cpu"}, io.BytesIO()

    def train_model(policy_kwargs=(), **settings):
        env = make_env(env_id, 4)
        if use_load:
            return MemoryPPO.load(file, env, "cpu", policy_kwargs=dict(policy_kwargs), **settings).learn(64)
        return MemoryPPO("MemoryPolicy", env, policy_kwargs=dict(policy_kwargs), **fixed | settings).learn(64)

    default = MemoryPPO("MemoryPolicy", make_env(env_id, 4), **fixed)
    settings = {name: getattr(default, name) for name in get_defaults(PPOSettings)}
    options = {name: getattr(default.policy.options, name) for name in get_defaults(PolicyOptions)}
    assert settings["learning_rate"] == 2e-3 and settings["ent_coef"] in (0.01, 0.003)
    default.learn(16).save(file)
    cases = [{name: settings[name]} for name in ("learning_rate", "ent_coef", "barrier_coef")]
    cases += [{"policy_kwargs": {"optimizer_kwargs": {"eps": 1e-8}}}]
    cases += [settings, {"policy_kwargs": options}, {**settings, "policy_kwargs": options}]
    expected = get_weights(train_model())
    assert [case for case in cases if not torch.equal(get_weights(train_model(**case)), expected)] == []
    assert not torch.equal(get_weights(train_model(anneal_exploration=False)), expected)


@pytest.mark.parametrize(
    ("env", "core", "expected"),
    [("recallrl/RuleFlip-v0", "gru", True), ("recallrl/RuleFlip-v0", "none", False), ("CartPole-v1", "gru", False)],
)
@pytest.mark.parametrize("batched", [True, False])
def test_previous_reward_is_enabled_only_if_environment_declares_it_observed(env, core, expected, batched):
    model = MemoryPPO("MemoryPolicy", make_env(env, batched=batched), policy_kwargs={"core": core})
    assert model.policy.options.previous_reward == expected


@pytest.mark.parametrize(("previous_reward", "horizon"), [(False, 256), (True, 125)])
def test_horizon_is_shorter_than_time_limit_with_previous_reward(previous_reward, horizon):
    model = MemoryPPO("MemoryPolicy", "CartPole-v1", policy_kwargs={"previous_reward": previous_reward})
    assert model.policy.options.horizon == horizon


def test_control_core_has_stateless_actor_and_recurrent_critic():
    model = make_small_ppo(Sampled(action_space=spaces.Discrete(9)), policy_kwargs={"core": "none"}).learn(16)
    assert model.predict(np.zeros(3))[1] == () and flatten_state(model.train_state.memory)


@pytest.mark.parametrize(("delay", "n_envs"), [(48, 16), (400, 16), (148, 8)])
def test_chunks_align_with_whole_episodes_unless_n_steps_is_explicit(delay, n_envs):
    env = make_env("recallrl/CueRecall-v0", n_envs, delay=delay)
    model = MemoryPPO("MemoryPolicy", env, n_epochs=1, policy_kwargs=SMALL_NETWORK, seed=0).learn(33_000)
    buffer = model.learn(1, reset_num_timesteps=False).rollout_buffer
    assert buffer.chunk_length % (delay + 2) == 0 and buffer.state_resets[buffer.chunk_starts].all()

    model.n_steps = 40
    assert model.learn(1, reset_num_timesteps=False).n_steps == model.rollout_buffer.n_steps == 40


@pytest.mark.parametrize(("env", "expected"), [("MountainCarNoVelocity", 0.9), ("PendulumNoVelocity", 0)])
def test_action_noise_is_correlated_only_while_rewards_are_action_costs(env, expected):
    model = make_small_ppo(f"recallrl/{env}-v0", n_envs=16, n_steps=64, batch_size=None).learn(2048)
    noise = torch.stack(sample_action_noise(model.train_state, model.settings, 500, model.device)).flatten(1)
    assert (noise[1:] * noise[:-1]).mean().item() == pytest.approx(expected, abs=0.1)
    assert noise.std().item() == pytest.approx(1, abs=0.1)
