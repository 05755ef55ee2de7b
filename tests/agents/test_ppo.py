"""PPO's rollout, targets and update."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv

from recallrl.agents import MemoryPPO, evaluate
from recallrl.agents.networks.memory import NetworkInput
from recallrl.agents.ppo.losses import Targets, compute_advantages, compute_ppo_loss, compute_state_distance
from recallrl.envs import make_env
from recallrl.memory_cores import CORES
from support.toys import (
    Faulty,
    Leaky,
    Sampled,
    collect_one_rollout,
    get_weights,
    make_sampler,
    make_small_ppo,
    sample_minibatch,
)

FEEDBACK = {"previous_action": True, "previous_reward": True}


def assert_replay_matches_acting(model):
    network = model.policy.network
    with torch.no_grad():
        for parameter in network.head.parameters():
            parameter.normal_(std=0.3)  # the initial policy is nearly uniform for any state
    for batch in make_sampler(collect_one_rollout(model)).sample_epoch(model.batch_size, None):
        output = network(batch.inputs, batch.state, batch.actions, batch.masks)
        ratios = (network.head.score(output.parameters, batch.actions)[0] - batch.targets.log_probs).exp()
        torch.testing.assert_close(ratios, torch.ones_like(ratios), rtol=0, atol=1e-4)
        torch.testing.assert_close(output.values, batch.targets.values, rtol=0, atol=1e-4)


@pytest.mark.parametrize("core", [*CORES, Leaky])
@pytest.mark.parametrize("options", [{}, {**FEEDBACK, "critic_memory": "separate", "n_layers": 2, "width": 24}])
def test_probability_ratio_is_one_before_first_update(core, options):
    env = make_env("MiniGrid-MemoryS7-v0", 12, max_steps=9)
    assert_replay_matches_acting(
        make_small_ppo(env, policy_kwargs={"core": core, **options}, n_steps=41, batch_size=84, sequence_length=14)
    )


@pytest.mark.parametrize("options", [{}, {"squash_output": True, "use_expln": True, "full_std": False}])
@pytest.mark.parametrize("use_sde", [False, True])
def test_probability_ratio_is_one_with_continuous_actions(use_sde, options):
    env = make_vec_env(lambda: Sampled(action_space=spaces.Box(-2, 3, (2,))), 3)
    assert_replay_matches_acting(
        make_small_ppo(env, policy_kwargs={**FEEDBACK, **options}, use_sde=use_sde, sde_sample_freq=4)
    )


def test_gae_matches_sb3():
    rewards, values, dones = torch.randn(30, 4), torch.randn(31, 4), torch.rand(30, 4) < 0.15
    buffer = RolloutBuffer(30, spaces.Discrete(2), spaces.Discrete(2), "cpu", gae_lambda=0.8, gamma=0.9, n_envs=4)
    buffer.rewards, buffer.values, buffer.episode_starts[1:] = rewards.numpy(), values[:-1].numpy(), dones[:-1].numpy()
    buffer.compute_returns_and_advantage(values[-1], dones[-1].numpy())
    np.testing.assert_allclose(compute_advantages(rewards, values, dones, 0.9, 0.8), buffer.advantages, atol=1e-5)


class StepCounter(gym.Env):
    """Observes `offset` plus the step count. Step `length` is truncated, and with `terminates` also terminal."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)

    def __init__(self, terminates, length=4, offset=0.0):
        self.terminates, self.length, self.offset = terminates, length, offset

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return np.full(1, self.offset, np.float32), {}

    def step(self, action):
        self.step_count += 1
        is_last = self.step_count == self.length
        return np.full(1, self.offset + self.step_count, np.float32), 1.0, self.terminates and is_last, is_last, {}


@pytest.mark.parametrize(("terminates", "bootstraps"), [(False, True), (True, True), (False, False)])
def test_truncation_bootstraps_from_final_observation_and_state(terminates, bootstraps):
    settings = {"gamma": 0.9, "scale_rewards": False, "bootstrap_time_limits": bootstraps}
    model = collect_one_rollout(
        make_small_ppo(StepCounter(terminates), policy_kwargs={"previous_action": False}, **settings)
    )
    network = model.policy.network
    final_value = (
        network(NetworkInput(torch.arange(5.0)[:, None], (5, 1), None), network.initial_state(1)).values[-1].item()
    )
    assert abs(final_value) > 0.001
    expected = 1 + 0.9 * final_value if bootstraps and not terminates else 1.0
    torch.testing.assert_close(model.targets.returns[3::4], torch.full((4,), expected))


@pytest.mark.parametrize("n_envs", [17, 70])
def test_bootstrapping_matches_stepwise_reference_if_only_some_environments_are_truncated(n_envs):
    """With 70 environments, the steps truncate from 0 to more than 32 rows, so every padded size occurs."""
    envs = [StepCounter(index % 5 == 3, length=(2, 3, 4, 7)[index % 4], offset=index / 40) for index in range(n_envs)]
    settings = {"n_steps": 13, "gamma": 0.9, "gae_lambda": 0, "scale_rewards": False, "novelty_bonus": 0}
    model = make_small_ppo(DummyVecEnv([lambda env=env: env for env in envs]), **settings)
    collect_one_rollout(model)
    network, expected = model.policy.network, torch.ones(13, n_envs)

    @torch.no_grad()
    def run_step(observation, state=None):
        inputs = NetworkInput(torch.tensor(observation)[None], (1, 1), torch.tensor([[state is None]]))
        return network(inputs, state or network.initial_state(1))

    for index, env in enumerate(envs):
        output = run_step(env.reset()[0])
        for t, action in enumerate(model.rollout_buffer.actions[:, index]):
            observation, _, terminated, truncated, _ = env.step(action)
            output = run_step(observation, network.store_actions(output.state, action[None]))
            expected[t, index] += 0 if terminated else 0.9 * output.values.item()
            if truncated:
                output = run_step(env.reset()[0])
    torch.testing.assert_close(model.targets.returns.view(13, n_envs), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("terminates", "previous_reward", "lifelong_count"), [(False, True, 2), (True, True, 0), (False, False, 0)]
)
def test_lifelong_environments_keep_state_after_truncation(terminates, previous_reward, lifelong_count):
    options = {"previous_action": False, "previous_reward": previous_reward}
    model = make_small_ppo(make_vec_env(lambda: StepCounter(terminates), 8), policy_kwargs=options, scale_rewards=False)
    targets = collect_one_rollout(model).targets
    first, second = targets.values.view(16, 8)[[0, 4]]  # the episodes are identical, with 4 steps each
    assert ((first - second).abs() > 1e-5).tolist() == [True] * lifelong_count + [False] * (8 - lifelong_count)
    last_returns = targets.returns.view(16, 8)[3]
    torch.testing.assert_close(last_returns, last_returns[-1].expand(8))  # no return includes the next episode
    assert_replay_matches_acting(model)


def test_seed_determines_weights():
    first, repeated, other = (
        get_weights(make_small_ppo("MiniGrid-MemoryS7-v0", n_envs=4, seed=seed).learn(256)) for seed in (1, 1, 2)
    )
    assert torch.equal(first, repeated) and not torch.equal(first, other)


@pytest.mark.parametrize(("core", "low", "high"), [("hybrid", 0.95, 1), ("gated-anchor", 0.95, 1), ("none", 0.4, 0.6)])
def test_learns_cue_recall_only_with_memory(core, low, high):
    env = make_env("recallrl/CueRecall-v0", 16, delay=4, symbols=2)
    model = MemoryPPO("MemoryPolicy", env, policy_kwargs={"core": core}, seed=0, device="cpu").learn(20_000)
    assert low <= evaluate(model, env, 500).summary()["success"] <= high


def test_learns_cartpole_with_defaults():
    model = MemoryPPO("MemoryPolicy", "CartPole-v1", seed=0, device="cpu").learn(50_000)
    assert evaluate(model, make_env("CartPole-v1", 10, seed=0), 10).summary()["return"] > 120


def test_loss_matches_hand_computed_values():
    # The ratio 1.5 is clipped to 1.2. For 0.5, the unclipped term is the minimum. The third step is padding.
    targets = Targets(
        *torch.tensor([[0, 0, 0], [0, 0, 0], [2, 1, 9], [1, 3, 9], [1, 1, 0.0], [0, 0, 0], *[[1, 1, 1]] * 3])
    )
    arguments = (torch.tensor([1.5, 0.5, 7]).log(), torch.tensor([1.0, 3, 9]), torch.tensor([2.0, 0.5, 0]), targets)
    loss, statistics = compute_ppo_loss(*arguments, torch.tensor([0.2, 1, 0.1, 0.5, 2]))
    assert torch.stack(statistics)[[0, 1, 2, 4]].tolist() == pytest.approx([-(2.4 + 0.5) / 2, (0 + 2.5**2) / 2, -2, 1])
    divergence = (0.5 - np.log(1.5) - 0.5 - np.log(0.5)) / 2
    assert loss.item() == pytest.approx(-1.45 + 0.5 * 3.125 - 0.2 + 2 * divergence, abs=1e-6)


@pytest.mark.parametrize("penalty", ["reset_penalty", "consistency_penalty"])
def test_state_penalty_reduces_its_distance(penalty):
    def measure_distance(weight):
        options = {"core": "workspace", "observation_changes": False}
        model = make_small_ppo(Sampled(), policy_kwargs=options, n_epochs=30, **{penalty: weight})
        collect_one_rollout(model).policy.network.update_statistics = lambda *_: None
        model.train()
        model.consistency_penalty = 1  # so that the minibatch has a final_state
        batch, network = sample_minibatch(model, 16), model.policy.network
        state = network.get_core_state(network(batch.inputs, batch.state, batch.actions).state)
        target = None if penalty == "reset_penalty" else network.get_core_state(batch.final_state)
        return compute_state_distance(state, target)

    assert 0 < measure_distance(100) < measure_distance(0) / 2


@pytest.mark.parametrize(("n_steps", "batch_size", "horizon"), [(17, 16, 9), (16, None, 16), (5, 2, 2), (1, 64, 1)])
def test_odd_batch_sizes_cover_every_step_and_stay_finite(n_steps, batch_size, horizon):
    model = make_small_ppo(Sampled(), n_steps=n_steps, batch_size=batch_size).learn(3 * n_steps)
    assert get_weights(model).isfinite().all()
    assert make_sampler(model).step_indices.unique().tolist() == list(range(n_steps))
    assert model.logger.name_to_value["train/gradient_horizon"] == horizon


@pytest.mark.parametrize("fault", ["observation", "reward"])
def test_non_finite_input_raises_before_weights_change(fault):
    model = make_small_ppo(Faulty(fault))
    with pytest.raises(ValueError, match=f"{fault} is not finite"):
        model.learn(100)
    assert get_weights(model).isfinite().all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": "CartPol-v1"}, "did you mean 'CartPole-v1'"),
        ({"policy": "MemoryPolcy"}, "did you mean 'MemoryPolicy'"),
        ({"learning_rat": 1}, "did you mean 'learning_rate'"),
        ({"policy_kwargs": {"hiden_size": 1}}, "did you mean 'hidden_size'"),
        ({"policy_kwargs": {"optimizer_kwargs": {"amsgrad": True}}}, 'amsgrad.*optimizer="adam"'),
        ({"n_steps": 0}, "n_steps must be"),
        ({"gamma": 2}, "gamma must be"),
        ({"device": "cuda:99"}, "no such CUDA device"),
        ({"env": Sampled(spaces.Sequence(spaces.Discrete(2)))}, "unsupported observation space Sequence"),
        ({"env": Sampled(action_space=spaces.Tuple([spaces.Discrete(2)]))}, "unsupported action space"),
        ({"policy_kwargs": {"core": "attention", "horizon": 10**9}}, "needs about .* GiB"),
        ({"policy_kwargs": {"core": "lstm", "hidden_size": 10**6}}, "needs about .* GiB"),
        ({"n_steps": 10**12}, "needs about .* GiB"),
    ],
)
def test_error_names_invalid_argument(arguments, message):
    with pytest.raises(ValueError, match=message):
        make_small_ppo(**{"env": "CartPole-v1", **arguments})


def test_non_finite_gradient_raises_on_last_step():
    model = make_small_ppo(Sampled())
    next(model.policy.parameters()).register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(FloatingPointError, match="gradient is not finite"):
        model.learn(16)
