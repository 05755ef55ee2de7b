"""Loading, copying, evaluating and closing a model."""

import copy
import gc
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from recallrl.agents import MemoryPPO, evaluate
from recallrl.envs import make_env
from support.toys import get_weights, make_small_ppo

TASK = "recallrl/CartPoleNoVelocity-v0"


def test_load_with_other_environment_count_resizes_default_rollout(tmp_path):
    MemoryPPO("MemoryPolicy", TASK).save(tmp_path / "default")
    loaded, new = MemoryPPO.load(tmp_path / "default", gym.make(TASK)), MemoryPPO("MemoryPolicy", gym.make(TASK))
    assert loaded.n_steps == new.n_steps == 2048 and loaded.batch_size == new.batch_size
    assert loaded.learn(300).num_timesteps == 300
    MemoryPPO("MemoryPolicy", TASK, n_steps=128).save(tmp_path / "explicit")
    assert MemoryPPO.load(tmp_path / "explicit", gym.make(TASK)).n_steps == 128


def test_loaded_model_trains_reproducibly_without_seeding_global_generator(tmp_path):
    make_small_ppo(gym.make(TASK), seed=3).learn(32).save(tmp_path / "model")
    before = np.random.get_state()[1].copy()
    first, repeated = (get_weights(MemoryPPO.load(tmp_path / "model", gym.make(TASK)).learn(64)) for _ in range(2))
    assert torch.equal(first, repeated) and (np.random.get_state()[1] == before).all()
    reseeded = get_weights(MemoryPPO.load(tmp_path / "model", gym.make(TASK), seed=4).learn(64))
    assert not torch.equal(first, reseeded)


@pytest.mark.parametrize("copy_model", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("steps_before", [0, 64])
def test_copy_trains_identically_to_original(copy_model, steps_before):
    model = make_small_ppo(TASK, n_envs=2, verbose=1).learn(steps_before)
    copied = copy_model(model).learn(64, reset_num_timesteps=False)
    assert not torch.equal(get_weights(copied), get_weights(model))
    assert torch.equal(get_weights(copied), get_weights(model.learn(64, reset_num_timesteps=False)))


class PeriodicSuccess(gym.Env):
    """Every tenth episode succeeds. The other episodes do not report `is_success`."""

    observation_space, action_space, episode_count = spaces.Discrete(1), spaces.Discrete(2), 0

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.episode_count += 1
        is_success = self.episode_count % 10 == 0
        return 0, float(is_success), True, False, {"is_success": True} if is_success else {}


def test_episode_without_is_success_counts_as_failure():
    model = make_small_ppo(PeriodicSuccess(), n_steps=20).learn(40)
    assert list(model.ep_success_buffer) == ([False] * 9 + [True]) * 4
    assert evaluate(model, PeriodicSuccess(), 50).summary()["success"] == 0.1
    assert evaluate(model, PeriodicSuccess(), 5).summary()["success"] is None


class Endless(PeriodicSuccess):
    close_count = 0

    def step(self, action):
        return 0, 1.0, False, False, {}

    def close(self):
        Endless.close_count += 1


gym.register("Endless-v0", Endless)


def test_evaluate_truncates_endless_episode_with_warning(monkeypatch):
    monkeypatch.setattr("recallrl.agents.evaluation.MIN_STEP_LIMIT", 50)
    model = make_small_ppo(Endless())
    with pytest.warns(UserWarning, match="2 of 2 episodes were stopped after 50 steps"):
        assert evaluate(model, make_vec_env(Endless, 2)).returns == [50, 50]
    assert evaluate(model, Endless(), 3, max_episode_steps=7).summary()["unfinished"] == 3
    assert evaluate(model, gym.wrappers.TimeLimit(Endless(), 80), 2).lengths == [80, 80]


def test_environments_created_from_id_are_closed_once(monkeypatch):
    gc.collect()
    monkeypatch.setattr(Endless, "close_count", 0)
    model = make_small_ppo("Endless-v0", n_envs=3)
    evaluate(model, "Endless-v0", 1, max_episode_steps=2)
    assert Endless.close_count == 2  # the evaluation environment, and the one created to read the spaces
    model.close()
    assert Endless.close_count == 5
    make_env("Endless-v0", 2)
    del model
    gc.collect()
    assert Endless.close_count == 7
