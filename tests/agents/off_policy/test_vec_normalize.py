"""What the replay buffer stores, and what the updates read, under `VecNormalize` and reward-shaping callbacks."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch.utils._pytree import tree_map_only

from recallrl.agents import MemoryDQN
from recallrl.common import archive
from support.off_policy import ACTIONS, Numbered, make_small_agent, parametrize_algorithms
from support.toys import Sampled

pytestmark = pytest.mark.usefixtures("defer_capture")


class BatchRecorder:
    """A loss term of zero that keeps each batch, with the observation statistics at that time."""

    def __init__(self, env):
        self.env, self.batches, self.statistics = env, [], []

    def __call__(self, context):
        self.batches.append(tree_map_only(torch.Tensor, torch.clone, context.batch))
        if isinstance(self.env, VecNormalize) and self.env.norm_obs:
            self.statistics.append(self.env.obs_rms.copy())
        return torch.zeros(())


@pytest.fixture(autouse=True)
def restart_episode_numbers(monkeypatch):
    monkeypatch.setattr(Numbered, "episodes", iter(range(10**6)))


def make_numbered_env(algorithm):
    def make_env():
        env = Numbered([4])
        env.action_space = ACTIONS[algorithm]
        return env

    return make_vec_env(make_env, 2)


def train_with_recorder(algorithm, env, callback=None):
    model, recorder = (
        make_small_agent(algorithm, env, {"previous_reward": True}, scale_rewards=False),
        BatchRecorder(env),
    )
    model.extra_losses = {"recorder": recorder}
    model.learn(48, callback)
    assert len(recorder.batches) == 5
    return model, recorder


@parametrize_algorithms
def test_the_replay_holds_raw_observations_including_final_ones(algorithm):
    model, _ = train_with_recorder(algorithm, VecNormalize(make_numbered_env(algorithm)))
    stored = model.replay_buffer.observations[""][: len(model.replay_buffer)]
    expected = [[episode, time] for episode in range(12) for time in range(4 + episode % 2)]
    np.testing.assert_allclose(sorted(stored.tolist(), key=lambda row: np.round(row).tolist()), expected, atol=1e-4)


def test_clip_obs_does_not_clip_the_stored_observations_that_were_acted_on():
    model, _ = train_with_recorder(MemoryDQN, VecNormalize(make_numbered_env(MemoryDQN), clip_obs=0.5))
    arrays = model.replay_buffer.state_dict()["arrays"]
    stored = arrays["observation "][arrays["age"] < 4]
    assert sorted(stored.tolist()) == [[episode, time] for episode in range(12) for time in range(4)]


@parametrize_algorithms
def test_batches_are_normalised_with_the_current_statistics(algorithm):
    _, recorder = train_with_recorder(algorithm, VecNormalize(make_numbered_env(algorithm)))
    assert recorder.statistics[-1].mean[0] > recorder.statistics[0].mean[0] + 1
    for batch, statistics in zip(recorder.batches, recorder.statistics, strict=True):
        has_weight = batch.weights.flatten() > 0
        raw = np.stack(np.divmod(batch.rewards.flatten()[has_weight].numpy(), 100), axis=1)  # episode and step
        expected = (raw - statistics.mean) / np.sqrt(statistics.var + 1e-8)
        np.testing.assert_allclose(batch.inputs.observations[""][has_weight], expected, atol=1e-5)


def test_acting_reads_normalised_observations_and_excluded_keys_stay_raw():
    space = spaces.Dict(code=spaces.Discrete(4), vector=spaces.Box(100, 200, (2,)))
    env = VecNormalize(make_vec_env(lambda: Sampled(space), 2), norm_obs_keys=["vector"])
    model, actual, expected = make_small_agent(MemoryDQN, env), [], []
    network, act = model.policy.network, model.policy.network.act
    network.act = lambda inputs, *rest: actual.append(inputs.observations) or act(inputs, *rest)
    model.learn(24, lambda *_: expected.append(model._last_obs) or True)
    assert len(actual) == 12
    for observations, reference in zip(actual, expected, strict=True):
        np.testing.assert_allclose(observations["vector"], reference["vector"], atol=1e-5)
        np.testing.assert_array_equal(observations["code"].flatten(), reference["code"])


def test_a_format_2_replay_is_migrated_to_raw_observations(tmp_path):
    env = VecNormalize(make_numbered_env(MemoryDQN))
    model = make_small_agent(MemoryDQN, env).learn(48)
    expected, saved = model.replay_buffer.state_dict()["arrays"], model.replay_buffer.state_dict()
    del saved["arrays"]["observed_reward"]
    saved["arrays"]["observation "] = env.normalize_obs(saved["arrays"]["observation "])
    archive.write(tmp_path / "replay.zip", {"replay": saved})
    model.replay_buffer = None
    model.load_replay_buffer(tmp_path / "replay.zip")
    torch.testing.assert_close(model.replay_buffer.state_dict()["arrays"], expected, rtol=0, atol=1e-4)


@parametrize_algorithms
@pytest.mark.parametrize("options", [None, {"norm_reward": False}, {"norm_reward": True}], ids=str)
def test_shaped_rewards_are_learned_from_while_the_memory_reads_the_original_ones(algorithm, options):
    env = make_numbered_env(algorithm)
    env, bonuses = env if options is None else VecNormalize(env, norm_obs=False, **options), {}

    def add_bonus(variables, _):
        variables["rewards"] += 0.5
        # The callback sees normalised rewards, so its bonus is in their units.
        scale = np.sqrt(env.ret_rms.var + 1e-8) if options and options["norm_reward"] else 1
        bonuses.update(dict.fromkeys(map(tuple, variables["self"]._last_obs.tolist()), 0.5 * scale))
        return True

    for batch in train_with_recorder(algorithm, env, add_bonus)[1].batches:
        observations, has_weight = batch.inputs.observations[""], batch.weights.flatten() > 0
        rewards = 100 * observations[:, 0] + observations[:, 1]
        expected = rewards[has_weight] + torch.tensor(
            [bonuses[tuple(row)] for row in observations[has_weight].tolist()]
        )
        torch.testing.assert_close(batch.rewards.flatten()[has_weight], expected.float(), rtol=1e-5, atol=1e-3)
        assert torch.equal(batch.inputs.rewards.flatten(), (rewards - 1) * ~batch.inputs.starts.flatten())
