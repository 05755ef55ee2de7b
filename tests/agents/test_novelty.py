"""Observation hashes, and their two uses: the novelty bonus and the barrier's weights."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from recallrl.agents import MemoryPPO, evaluate
from recallrl.agents.novelty import EpisodicNovelty, find_duplicates, hash_observations, mask_clocks
from support.toys import Sampled, collect_one_rollout, make_small_ppo

DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]


def assert_hashes_identify_observations(arrays):
    """Two hashes are equal if and only if the bytes of their observations are."""
    hashes = hash_observations({name: torch.tensor(array) for name, array in arrays.items()})
    assert hashes.dtype == torch.int64 and hashes.shape == next(iter(arrays.values())).shape[:2]
    keys = [tuple(array[index].tobytes() for array in arrays.values()) for index in np.ndindex(*hashes.shape)]
    values = hashes.flatten().tolist()
    assert 1 < len(set(keys)) == len(set(values)) == len(set(zip(keys, values, strict=True))) < len(keys)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (1,), (3,), (8,), (3, 3), (17,)], ids=str)
def test_hashes_are_equal_only_for_equal_observations(dtype, shape):
    rng = np.random.default_rng(0)
    pool = rng.integers(-1, 2, (150, *shape)).astype(dtype)
    assert_hashes_identify_observations({"": pool[rng.integers(150, size=(40, 7))]})


def test_hash_depends_on_every_bit():
    one_bit_rows = np.packbits(np.eye(8 * 21, dtype=bool), axis=1)
    two_bit_rows = (one_bit_rows[:, None] ^ one_bit_rows[None]).reshape(-1, 1, 21)
    assert_hashes_identify_observations({"": np.concatenate([one_bit_rows[:, None], two_bit_rows])})


def test_hash_depends_on_every_dict_entry_and_their_order():
    rng = np.random.default_rng(0)
    arrays = {name: rng.integers(3, size=(60, 5)) for name in ("first", "second")}
    assert_hashes_identify_observations(arrays | {"flags": rng.random((60, 5, 3)) < 0.5})


def test_hash_does_not_depend_on_block_size_or_strides(monkeypatch):
    observations = torch.randn(9, 4, 6)
    expected = hash_observations({"": observations})
    assert torch.equal(hash_observations({"": observations.transpose(0, 1)}), expected.T)
    monkeypatch.setattr("recallrl.agents.novelty.CPU_BLOCK_BYTES", 130)
    assert torch.equal(hash_observations({"": observations}), expected)


@pytest.mark.parametrize(("size", "unique_count"), [(1, 1), (50, 1), (500, 20), (500, 5000)])
def test_find_duplicates_matches_numpy(size, unique_count):
    rng = np.random.default_rng(0)
    keys = rng.choice(rng.integers(-(2**63), 2**63, unique_count), size)
    _, first_indices, inverse, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    actual = [tensor.numpy() for tensor in find_duplicates(torch.tensor(keys))]
    np.testing.assert_equal(actual, [first_indices[inverse], counts[inverse]])


@pytest.mark.parametrize("start_probability", [0, 0.05, 0.5])
@pytest.mark.parametrize("n_steps", [1, 10, 60])
def test_novelty_matches_one_set_per_episode(n_steps, start_probability):
    rng = np.random.default_rng(0)
    observations, starts = rng.integers(3, size=(61, 4, 2)), torch.tensor(rng.random((61, 4)) < start_probability)
    hashes, novelty = hash_observations({"": torch.tensor(observations)}), EpisodicNovelty(torch.arange(4))
    rollouts = [slice(t, t + n_steps + 1) for t in range(0, 60, n_steps)]
    is_novel = torch.cat([novelty.update(hashes[steps], starts[steps]) for steps in rollouts])
    stored_count = 0
    for row in range(4):
        seen = {tuple(observations[0, row])}
        for t in range(1, 61):
            key = tuple(observations[t, row])
            assert is_novel[t - 1, row] == (key not in seen and not starts[t, row])
            seen = {key} if starts[t, row] else seen | {key}
        stored_count += len(seen)
    assert novelty.seen.shape == (2, stored_count)  # the keys of finished episodes are freed


@pytest.mark.parametrize("direction", [1, -1])
def test_masks_only_features_that_are_monotone_within_episodes(direction):
    ages = (torch.arange(21)[:, None] + torch.arange(3)) % 6
    features = torch.stack([direction * ages, ages % 2, ages // 2], dim=2)
    masked = mask_clocks({"vector": features, "scalar": ages}, starts=ages == 0)
    assert torch.equal(masked["vector"], features * torch.tensor([0, 1, 1])) and not masked["scalar"].any()
    assert mask_clocks({"": features[..., 1:]}, starts=ages == 0) is None


def test_bonus_changes_targets_but_not_logged_returns():
    without_bonus, with_bonus = (
        collect_one_rollout(make_small_ppo(Sampled(), novelty_bonus=bonus, scale_rewards=False)) for bonus in (0, 1)
    )
    assert with_bonus.targets.returns.sum() > without_bonus.targets.returns.sum() + 5
    logged_returns = [[episode["r"] for episode in model.ep_info_buffer] for model in (with_bonus, without_bonus)]
    assert logged_returns[0] == logged_returns[1] != []


def test_dense_rewards_disable_bonus():
    class Endless(Sampled):
        def step(self, action):
            return *super().step(action)[:2], False, False, {}

    model = make_small_ppo(Endless(spaces.Discrete(50)), scale_rewards=False, gamma=0).learn(64)
    np.testing.assert_allclose(model.targets.returns, model.rollout_buffer.rewards.ravel(), atol=1e-6)


class Chain(gym.Env):
    """Gives `reward` after action 0 is taken 12 times in a row. Any other action returns to position 0."""

    observation_space, action_space = spaces.Discrete(13), spaces.Discrete(3)

    def __init__(self, reward):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        self.position = self.step_count = 0
        return 0, {}

    def step(self, action):
        self.position, self.step_count = (self.position + 1) * int(action == 0), self.step_count + 1
        is_success = self.position == 12
        return self.position, self.reward * is_success, is_success, self.step_count == 30, {"is_success": is_success}


@pytest.mark.parametrize(("bonus", "low", "high"), [(None, 0.75, 1), (0, 0, 0.1)])
def test_finds_sparse_reward_only_with_default_bonus(bonus, low, high):
    env, options = make_vec_env(lambda: Chain(reward=500), 16), {"core": "gated-anchor", "hidden_size": 32}
    model = MemoryPPO("MemoryPolicy", env, n_steps=30, novelty_bonus=bonus, policy_kwargs=options, seed=0)
    assert low <= evaluate(model.learn(10_000), env, 32).summary()["success"] <= high


def test_barrier_weights_each_unique_observation_equally():
    model = make_small_ppo(make_vec_env(lambda: Chain(reward=1), 4)).learn(1)
    positions, weights = model.rollout_buffer.flat_observations[""], model.targets.inverse_frequencies
    fractions = [weights[positions == position].sum().item() / len(positions) for position in positions.unique()]
    assert len(fractions) > 2 and fractions == pytest.approx([1 / len(fractions)] * len(fractions))
