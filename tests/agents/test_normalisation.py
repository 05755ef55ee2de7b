"""Under `VecNormalize`, `predict` takes normalised observations, whether or not the wrapper still exists."""

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from recallrl.agents import MemoryPPO, evaluate
from support.toys import Sampled, make_small_ppo


def make_raw_env():
    return make_vec_env("Pendulum-v1", seed=5, env_kwargs={"max_episode_steps": 30})


def compute_mean_return(model, env):
    return evaluate_policy(model, env, 2)[0]


def test_best_model_score_is_independent_of_loading_method(tmp_path):
    env = VecNormalize(make_vec_env("Pendulum-v1", 2))
    callback = EvalCallback(
        VecNormalize(make_raw_env(), training=False),
        n_eval_episodes=2,
        eval_freq=32,
        best_model_save_path=str(tmp_path),
    )
    make_small_ppo(env, policy_kwargs={"ortho_init": False}).learn(64, callback)
    best, expected = tmp_path / "best_model.zip", pytest.approx(callback.best_mean_reward, rel=1e-5)
    model_without_env = MemoryPPO.load(best)
    assert np.mean(evaluate(model_without_env, make_raw_env(), 2, deterministic=True).returns) == expected
    assert compute_mean_return(model_without_env, make_raw_env()) != expected

    env.save(tmp_path / "statistics.pkl")
    restored_env = VecNormalize.load(tmp_path / "statistics.pkl", make_raw_env())
    restored_env.training = False
    assert compute_mean_return(model_without_env, restored_env) == expected
    for eval_env in (make_raw_env(), VecNormalize(make_raw_env())):
        model_with_env = MemoryPPO.load(best, eval_env)
        model_with_env.env.training = False
        assert compute_mean_return(model_with_env, model_with_env.env) == expected
    model_without_env.save(tmp_path / "again")
    assert (
        np.mean(evaluate(MemoryPPO.load(tmp_path / "again"), make_raw_env(), 2, deterministic=True).returns) == expected
    )


def test_predict_does_not_depend_on_latest_observation_of_wrapper(tmp_path):
    env = VecNormalize(make_vec_env(lambda: Sampled(spaces.Box(50, 90, (3,)), spaces.Box(-9, 9))))
    trained = make_small_ppo(env, policy_kwargs={"ortho_init": False}).learn(32)
    trained.save(tmp_path / "model")
    model, env.training = MemoryPPO.load(tmp_path / "model", device="cpu"), False
    observation, original = env.reset(), env.get_original_obs()
    expected = trained.predict(observation, deterministic=True)[0]
    env.reset()
    np.testing.assert_array_equal(model.predict(observation, deterministic=True)[0], expected)
    np.testing.assert_allclose(model.predict(model.normalize(original), deterministic=True)[0], expected, atol=1e-5)
    with pytest.raises(ValueError, match=r"model\.normalize"):
        model.predict(original)


def test_supports_frame_stack_around_vec_normalize(tmp_path):
    def make_stacked_env():
        return VecFrameStack(VecNormalize(make_raw_env()), 3)

    model = make_small_ppo(make_stacked_env(), policy_kwargs={"ortho_init": False}).learn(32)
    model.save(tmp_path / "model")
    loaded = MemoryPPO.load(tmp_path / "model", make_stacked_env(), "cpu")
    np.testing.assert_array_equal(loaded.get_vec_normalize_env().obs_rms.mean, model.env.obs_rms.mean)
    observation = loaded.env.reset()
    assert loaded.predict(observation, deterministic=True)[0] == model.predict(observation, deterministic=True)[0]
    with pytest.raises(ValueError, match="same wrappers"):
        MemoryPPO.load(tmp_path / "model", VecFrameStack(make_raw_env(), 3))


def test_normalised_bytes_are_stored_as_floats(tmp_path):
    def make_byte_env():
        return make_vec_env(lambda: Sampled(spaces.Box(0, 255, (6,), np.uint8)), 2)

    model = make_small_ppo(VecNormalize(make_byte_env())).learn(64)
    stored = model.rollout_buffer.transitions.observations[""]
    assert stored.min() < 0 and (stored % 1).any()
    model.save(tmp_path / "model")
    assert MemoryPPO.load(tmp_path / "model", make_byte_env()).learn(32).num_timesteps == 32
