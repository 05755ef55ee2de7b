"""The replay buffer, and the batches that are sampled from it."""

import io
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from recallrl.agents import MemoryDQN
from recallrl.agents.off_policy.sequences import BatchShape
from recallrl.common import archive
from recallrl.memory_cores import CORES
from support.off_policy import ACTIONS, Numbered, make_small_agent, parametrize_algorithms, sample_batch
from support.toys import Leaky, Sampled


def fill_replay(env, steps, **settings):
    return make_small_agent(MemoryDQN, env, {"core": "none"}, gradient_steps=0, **settings).learn(steps)


def count_learned_steps(model, lengths, shape=None, batch_count=20):
    """Check each batch against the rules of `Numbered`, and count how often each (episode, step) has weight."""
    counts = Counter()
    for _ in range(batch_count):
        batch = sample_batch(model, shape)
        episodes, times = batch.inputs.observations[""].view(*batch.inputs.shape, 2).long().unbind(-1)
        starts, has_weight = batch.inputs.starts, batch.weights > 0
        is_successor = (episodes[1:] == episodes[:-1]) & (times[1:] == times[:-1] + 1)
        assert starts[0].all() and is_successor[~starts[1:]].all()
        assert torch.equal(batch.continues[:-1], ~starts[1:]) and not batch.continues[-1].any()
        is_last = times + 1 == torch.tensor(lengths)[episodes % len(lengths)]
        assert torch.equal(batch.terminated[has_weight], (is_last & (episodes % 2 == 0))[has_weight])
        assert torch.equal(batch.rewards[has_weight].long(), (100 * episodes + times)[has_weight])
        assert torch.equal(batch.inputs.rewards.long(), (100 * episodes + times - 1) * ~starts)
        counts.update(zip(episodes[has_weight].tolist(), times[has_weight].tolist(), strict=True))
    return counts


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("sequence_length", [None, 5])
def test_no_sequence_crosses_a_reset_or_the_write_index(n_envs, sequence_length):
    model = fill_replay(
        make_vec_env(Numbered, n_envs), 1, buffer_size=41, sequence_length=sequence_length, train_freq=1
    )
    for call in range(30):  # the write index moves through the episodes, and some are abandoned
        model.learn(7, reset_num_timesteps=call % 10 == 9)
        assert count_learned_steps(model, (3, 5, 8), batch_count=3)
    assert model.replay_buffer.written_count > 4 * len(model.replay_buffer)


def test_each_observation_is_stored_once_including_the_final_one_of_a_truncated_episode():
    model = fill_replay(Numbered([4]), 40)
    stored = model.replay_buffer.observations[""][: len(model.replay_buffer)]
    assert len(stored) == len(np.unique(stored, axis=0)) == 40 + 5
    assert (stored[stored[:, 1] == 4, 0] % 2).tolist() == [1] * 5
    assert len(count_learned_steps(model, [4])) == 40


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_gymnasium_vector_environment_stores_no_autoreset_steps(mode):
    model = fill_replay(gym.vector.SyncVectorEnv([lambda: Numbered([4])] * 2, autoreset_mode=mode), 80)
    assert {time for _, time in count_learned_steps(model, [4])} == {0, 1, 2, 3}


def test_a_long_episode_is_sampled_uniformly_and_only_after_its_burn_in():
    model = fill_replay(Numbered([1000]), 52)
    shape = BatchShape(length=10, rows=50, burn_in=3)
    counts = count_learned_steps(model, [1000], shape, batch_count=40)
    assert sorted(time for _, time in counts) == list(range(51))  # the newest step has no next observation yet
    assert max(counts.values()) < 1.4 * min(counts.values())
    batch = sample_batch(model, shape)
    starts_episode = batch.inputs.observations[""][:50, 1] == 0
    assert 0 < starts_episode.sum() < 50
    assert torch.equal(batch.weights[:3] > 0, starts_episode.expand(3, 50)) and batch.weights[3:9].all()


def test_an_endless_episode_is_replayed_after_its_start_is_overwritten():
    model = fill_replay(Numbered([10**6]), 300, buffer_size=64)
    times = [time for _, time in count_learned_steps(model, [10**6])]
    assert min(times) >= 300 - 64 and max(times) == 298


def test_a_stopped_call_loses_no_step_of_the_episode():
    model = fill_replay(Numbered([1000]), 4)
    model.learn(100, lambda *_: False, reset_num_timesteps=False).learn(4, reset_num_timesteps=False)
    assert sorted(time for _, time in count_learned_steps(model, [1000])) == list(range(8))


@parametrize_algorithms
@pytest.mark.parametrize("core", [*CORES, Leaky])
def test_replay_from_an_episodes_start_equals_acting(algorithm, core):
    space = spaces.Dict(code=spaces.Discrete(4), vector=spaces.Box(-9, 9, (2,)))
    options = {"core": core, "previous_action": True, "previous_reward": True, "ortho_init": False}
    model = make_small_agent(algorithm, make_vec_env(lambda: Sampled(space, ACTIONS[algorithm]), 2), options).learn(16)
    model.policy.update_statistics = lambda *_: None  # the statistics must stay constant, like the weights
    model.replay_buffer, model.gradient_steps, acting_parameters = None, 0, {}
    network, act = model.policy.network, model.policy.network.act

    def record_act(inputs, *rest):
        actions, output = act(inputs, *rest)
        acting_parameters.update(
            zip(map(tuple, inputs.observations["vector"].tolist()), output.parameters, strict=True)
        )
        return actions, output

    network.act = record_act
    batch = sample_batch(model.learn(40))
    replayed = network.run_actor(
        batch.inputs, network.initial_actor_state(batch.inputs.shape[1]), batch.actions
    ).parameters
    has_weight = batch.weights.flatten() > 0
    expected = [acting_parameters[tuple(key)] for key in batch.inputs.observations["vector"][has_weight].tolist()]
    assert len(expected) > 16
    torch.testing.assert_close(replayed[has_weight], torch.stack(expected), rtol=1e-3, atol=1e-4)


def test_the_size_is_checked_before_allocation_and_images_get_a_smaller_default():
    with pytest.raises(ValueError, match="lower buffer_size"):
        make_small_agent(MemoryDQN, Sampled(), buffer_size=10**13)
    model = MemoryDQN("MemoryPolicy", Sampled(spaces.Box(0, 255, (84, 84, 3), np.uint8)), device="cpu")
    assert 0.99 * 2**30 < sum(array.nbytes for array in model.replay_buffer.arrays.values()) <= 2**30


def test_a_saved_replay_loads_into_a_smaller_one_and_an_invalid_one_is_rejected(tmp_path):
    model = fill_replay(make_vec_env(Numbered, 2), 200, buffer_size=90)
    model.save_replay_buffer(tmp_path / "replay.pkl")
    smaller = make_small_agent(MemoryDQN, Numbered(), buffer_size=30)
    smaller.load_replay_buffer(tmp_path / "replay.pkl")
    newest = model.replay_buffer.state_dict(30)["arrays"]["observation "]
    assert np.array_equal(smaller.replay_buffer.observations[""], newest)
    assert count_learned_steps(smaller.learn(16), (3, 5, 8)) and smaller._n_updates

    with pytest.raises(ValueError, match="other observations"):
        make_small_agent(MemoryDQN, Sampled()).load_replay_buffer(tmp_path / "replay.pkl")
    damaged, file = model.replay_buffer.state_dict(), io.BytesIO()
    damaged["arrays"]["link"][-1] = 1
    archive.write(file, {"replay": damaged})
    with pytest.raises(ValueError, match="damaged"):
        model.load_replay_buffer(file)
