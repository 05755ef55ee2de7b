from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from minigrid import wrappers as minigrid

from recallrl.agents import evaluate
from recallrl.envs import GymnasiumVecEnv, make_env, make_single_env
from support.toys import Sampled, make_small_ppo

MINIGRID_ID = "MiniGrid-Empty-8x8-v0"


@pytest.mark.parametrize("env", [Sampled, lambda **options: Sampled(**options), "support.toys:Sampled"])
def test_accepts_factory_in_place_of_id(env):
    space = gym.spaces.Box(0, 1, (2,))
    observations = make_env(env, 3, seed=5, observation_space=space).reset()
    assert np.array_equal(observations[2], Sampled(space).reset(seed=7)[0])
    model = make_small_ppo(env, n_envs=2).learn(32)
    assert model.n_envs == 2 and len(evaluate(model, env, episodes=3).returns) == 3


def test_applies_wrappers_in_order_before_flattening():
    def assert_has_mission(env):
        assert "mission" in env.observation_space.spaces
        return env

    wrappers = [
        assert_has_mission,
        partial(minigrid.ViewSizeWrapper, agent_view_size=3),
        "minigrid.wrappers:ImgObsWrapper",
    ]
    assert make_env("MiniGrid-MemoryS7-v0", 2, wrappers=wrappers).reset().shape == (2, 3, 3, 3)
    assert make_single_env("MiniGrid-MemoryS7-v0", wrappers=wrappers).reset()[0].shape == (3, 3, 3)


@pytest.mark.parametrize("tile_size", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("wrapper", [minigrid.RGBImgPartialObsWrapper, minigrid.RGBImgObsWrapper])
def test_minigrid_rgb_images_keep_pixel_range_at_any_tile_size(wrapper, tile_size):
    wrapper = partial(wrapper, tile_size=tile_size)
    vector = GymnasiumVecEnv(gym.make_vec(MINIGRID_ID, 2, "sync", wrappers=[wrapper]))
    for env in (make_env(MINIGRID_ID, 2, wrappers=[wrapper]), vector):
        assert env.observation_space["image"].high.min() == 255 and env.reset()["image"].max() > 64
    make_small_ppo(vector).predict(vector.reset())


@pytest.mark.parametrize(
    "wrappers", [[], [minigrid.FullyObsWrapper], [partial(minigrid.ViewSizeWrapper, agent_view_size=5)]]
)
def test_minigrid_symbolic_grids_get_categorical_range(wrappers):
    assert make_env(MINIGRID_ID, wrappers=wrappers).observation_space["image"].high.max() < 64


SINGLETON_ENV = Sampled()


@pytest.mark.parametrize(
    ("env", "arguments", "message"),
    [
        (lambda: SINGLETON_ENV, {"n_envs": 2}, "same environment twice"),
        (lambda: None, {}, "must return one Gymnasium environment"),
        (SINGLETON_ENV, {}, "function or class that builds"),
        (Sampled, {"colour": 1}, "Sampled does not take the options"),
        (Sampled, {"wrappers": ["gymnasium.wrappers:TimeLimt"]}, "cannot find the wrapper"),
        (Sampled, {"wrappers": "gymnasium.wrappers:TimeLimit"}, "must be a list"),
        (Sampled, {"wrappers": [lambda env: None]}, "must return one Gymnasium environment"),
        (Sampled, {"workers": 0}, "workers must be an integer"),
    ],
)
def test_rejects_invalid_factories_and_wrappers(env, arguments, message):
    with pytest.raises(ValueError, match=message):
        make_env(env, **arguments)
