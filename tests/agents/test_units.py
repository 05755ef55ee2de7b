"""Observations, actions and rewards in raw units, with outliers."""

from itertools import islice

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.spaces import Box
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor

from recallrl.agents import MemoryPolicy, MemoryPPO, WindowExtractor
from recallrl.agents.networks.encoders import ObservationEncoder
from recallrl.agents.networks.standardiser import Standardiser
from recallrl.agents.rewards import RewardScaler
from support.toys import Masked, Sampled, get_weights, make_small_ppo

NUMBER = Box(-np.inf, np.inf, (1,))
FAST_SETTINGS = {"n_steps": 16, "batch_size": 64, "n_epochs": 4, "learning_rate": 3e-3, "gamma": 0.5, "seed": 0}


class BitClassification(gym.Env):
    """The correct action is a random bit, which `make_observation(bit, step)` encodes."""

    action_space = spaces.Discrete(2)

    def __init__(self, observation_space, make_observation, compute_reward=lambda correct, step: correct):
        self.observation_space, self.is_correct = observation_space, []
        self.make_observation, self.compute_reward = make_observation, compute_reward

    def sample_observation(self):
        self.bit, space = int(self.np_random.integers(2)), self.observation_space
        return np.full(space.shape, self.make_observation(self.bit, len(self.is_correct)), space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.sample_observation(), {}

    def step(self, action):
        self.is_correct.append(action == self.bit)
        steps = len(self.is_correct)
        return (
            self.sample_observation(),
            float(self.compute_reward(self.is_correct[-1], steps)),
            steps % 8 == 0,
            False,
            {},
        )


def measure_accuracy(*task, algorithm=MemoryPPO, policy="MemoryPolicy", **settings):
    env = make_vec_env(lambda: BitClassification(*task), 16, seed=0)
    algorithm(policy, env, device="cpu", **FAST_SETTINGS | settings).learn(6400)
    return np.mean([is_correct[-32:] for is_correct in env.get_attr("is_correct")])


TASKS = {
    "outlier observation": (NUMBER, lambda bit, t: 1e6 if t == 130 else bit),
    "outlier first observation": (NUMBER, lambda bit, t: 1e30 if t == 0 else bit),
    "frequent outlier observations": (NUMBER, lambda bit, t: 9999 if t % 6 == 0 and t < 220 else bit),
    "outlier reward": (NUMBER, lambda bit, t: bit, lambda correct, t: -1e6 if t == 130 else correct),
    "outlier first reward": (NUMBER, lambda bit, t: bit, lambda correct, t: -1e6 if t == 3 else correct),
    "tiny rewards": (NUMBER, lambda bit, t: bit, lambda correct, t: 1e-12 * correct),
    "tiny observations": (NUMBER, lambda bit, t: 1e-7 * bit),
    "large offset": (Box(0, np.inf, (1,), np.float64), lambda bit, t: 1.7e9 + bit),
    "large integer": (Box(0, 2**40, (1,), np.int64), lambda bit, t: 2**35 + bit),
    "codes above ten": (Box(0, 20, (5, 5, 3), np.uint8), lambda bit, t: 12 + 6 * bit),
    "colours": (Box(0, 255, (5, 5, 3), np.uint8), lambda bit, t: 200 + 16 * bit),
}


@pytest.mark.parametrize("task", TASKS)
def test_learns_despite_scale_and_outliers(task):
    """Two of three seeds must succeed, so the third runs only if one of the first two fails."""
    has_learned = (measure_accuracy(*TASKS[task], seed=seed) > 0.95 for seed in range(3))
    assert len(list(islice(filter(None, has_learned), 2))) == 2


@pytest.mark.parametrize("low", [pytest.param(20, marks=pytest.mark.slow), 1e5])
def test_stock_algorithms_learn_from_raw_units(low):
    def make_observation(bit, t):
        return low + 60 * bit

    window = {"algorithm": PPO, "policy": "MlpPolicy", "policy_kwargs": {"features_extractor_class": WindowExtractor}}
    assert measure_accuracy(Box(0, np.inf, (2, 1)), make_observation, **window) > 0.95
    assert measure_accuracy(NUMBER, make_observation, algorithm=RecurrentPPO, policy=MemoryPolicy, ent_coef=0.01) > 0.95


@pytest.mark.parametrize("policy", ["MemoryPolicy", "MlpLstmPolicy"])
def test_heads_receive_current_observation_with_custom_extractor(policy):
    options = {"core": "last", "hidden_size": 16, "features_extractor_class": FlattenExtractor}
    assert measure_accuracy(NUMBER, lambda bit, t: bit, policy=policy, policy_kwargs=options) > 0.95


class TargetReaching(gym.Env):
    """Rewards an action whose position within its bounds, from 0 to 1, equals the observation."""

    observation_space = Box(0, 1, (2,))

    def __init__(self, low, high):
        self.action_space = Box(np.array(low), np.array(high), dtype=np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.random(2, np.float32)
        return self.goal, {}

    def step(self, action):
        space = self.action_space
        assert space.contains(action)
        return self.goal, -np.abs((action - space.low) / (space.high - space.low) - self.goal).mean(), True, False, {}


@pytest.mark.parametrize("bounds", [([-1, -1], [1, 1]), ([0, 1e-6], [100, 3e-6]), ([1e9, -5e4], [1e9 + 1, 0])], ids=str)
def test_learns_continuous_actions_with_any_bounds(bounds):
    env = make_vec_env(lambda: TargetReaching(*bounds), 16)
    model = MemoryPPO("MemoryPolicy", env, device="cpu", **FAST_SETTINGS).learn(5000)
    goals, (low, high) = np.random.default_rng(0).random((100, 2)), np.array(bounds)
    fractions = (model.predict(goals, deterministic=True)[0] - low) / (high - low)
    assert np.abs(fractions - goals).mean() < 0.1  # 0.25 for the best constant


def test_standardiser_matches_mean_and_std_of_gaussian_data():
    standardiser, data = Standardiser(2), torch.randn(20, 2000, 2) * torch.tensor([4, 1e-9]) + torch.tensor([7, 0])
    for batch in data:
        standardiser.update(batch)
    std, mean = torch.std_mean(standardiser(data).flatten(0, 1), dim=0)
    torch.testing.assert_close((std, mean), (torch.ones(2), torch.zeros(2)), rtol=0, atol=0.02)


def test_standardiser_recovers_from_initial_outlier():
    standardiser, outlier_batch = Standardiser(1), torch.zeros(1000, 1)
    outlier_batch[5] = 1e6
    for batch in [torch.zeros(1000, 1), outlier_batch, *torch.randn(15, 1000, 1)]:
        standardiser.update(batch)
    assert 0.4 < standardiser(torch.randn(1000, 1)).std() < 1.1


def test_standardiser_keeps_unit_scale_for_constant_feature():
    standardiser = Standardiser(1)
    standardiser.update(torch.full((100, 1), 0.3))
    torch.testing.assert_close(standardiser(torch.tensor([[0.4], [0.9]])), torch.tensor([[0.1], [0.6]]))


def test_codes_are_centred_on_their_frequencies():
    encoder, codes = ObservationEncoder(spaces.Discrete(3)), torch.randint(3, (3, 100))
    for batch in codes:
        encoder.update_statistics(batch)
    torch.testing.assert_close(encoder.running_code_mean, codes.flatten().bincount() / 300)


def test_recurring_large_reward_is_not_clipped():
    scaler = RewardScaler()
    scaler.reset_returns(torch.zeros(1))

    def scale_rewards(rewards):
        scaler.update(torch.tensor(rewards), torch.zeros(100, 1, dtype=torch.bool), 0.9)
        return scaler.scale(torch.tensor(rewards)).numpy()

    typical = np.random.default_rng(0).random((100, 1), np.float32)
    with_outlier = typical.copy()
    with_outlier[50] = 1e4
    before, first, after, second = map(scale_rewards, (typical, with_outlier, typical, with_outlier))
    assert first[50] == 10 and after == pytest.approx(before, rel=0.2)
    assert second[50] / second[0] == pytest.approx(1e4 / typical[0], rel=1e-4)


@pytest.mark.parametrize(
    ("policy", "space", "options"),
    [
        ("MultiInputLstmPolicy", spaces.Dict(depth=Box(0, 1, (1, 40, 40))), {"normalize_images": False}),
        ("CnnLstmPolicy", Box(0, 1, (2, 40, 40)), {"normalize_images": False}),
        ("MemoryPolicy", Box(0, 1, (40, 40)), {"normalize_images": False}),
        ("MemoryPolicy", Box(0, 5000, (40, 40, 1)), {}),
        ("MemoryPolicy", Box(0, 255, (40, 40), np.uint8), {}),
    ],
)
def test_float_and_two_dimensional_images_use_cnn(policy, space, options):
    model = make_small_ppo(Sampled(space), policy, options).learn(16)
    convolutions = 2 if policy == "MemoryPolicy" else 3  # SmallCNN, or NatureCNN
    assert sum(isinstance(module, torch.nn.Conv2d) for module in model.policy.modules()) == convolutions
    assert get_weights(model).isfinite().all()


class ConstantObservation(Sampled):
    def __init__(self, space, value):
        super().__init__(space)
        self.value = value

    def step(self, action):
        return self.value, *super().step(action)[1:]


@pytest.mark.parametrize(
    ("space", "value"),
    [
        (spaces.Discrete(3), 3),
        (spaces.Discrete(3, start=1), 0),
        (spaces.Discrete(3), 1.5),
        (spaces.MultiDiscrete([2, 9]), np.array([2, 0])),
        (Box(0, 20, (2, 2, 3), np.uint8), np.full((2, 2, 3), 21, np.uint8)),
        (Box(0, 255, (4,), np.uint8), np.full(4, 300)),
        (Box(0, 255, (36, 36, 1), np.uint8), np.full((36, 36, 1), 0.5)),
    ],
    ids=range(7),
)
def test_rejects_observation_outside_space_in_learn_and_predict(space, value):
    model = make_small_ppo(ConstantObservation(space, value))
    for call in (lambda: model.learn(16), lambda: model.predict(value)):
        with pytest.raises(ValueError, match="outside its space"):
            call()


def test_rejects_masks_that_allow_no_action():
    env = Masked()
    model = make_small_ppo(env)
    with pytest.raises(ValueError, match="allows no action"):
        model.predict(0, action_masks=np.zeros(5))
    env.action_masks = lambda: np.zeros(5, bool)
    with pytest.raises(ValueError, match="allows no action"):
        model.learn(16)
    with pytest.raises(ValueError, match="entry 1"):
        make_small_ppo(Sampled(action_space=spaces.MultiDiscrete([2, 2]))).predict(
            np.zeros(3), action_masks=[1, 0, 0, 0]
        )
