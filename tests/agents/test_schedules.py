"""The schedules of PPO's learning rate, exploration terms and novelty bonus."""

import numpy as np
import pytest
from stable_baselines3.common.callbacks import BaseCallback

from recallrl.agents import MemoryPPO
from support.toys import Sampled, make_small_ppo

ANNEALING_FACTORS = np.array([1, 1, 1, 0.5])  # of four rollouts


class UpdateRecorder(BaseCallback):
    """Records the optimiser's learning rate and the logs after each update."""

    def __init__(self):
        super().__init__()
        self.rates, self.logs = [], []

    def _on_step(self):
        return True

    def _on_rollout_start(self):
        if self.model.num_timesteps > self.model._num_timesteps_at_start:
            self._on_training_end()

    def _on_training_end(self):
        self.rates.append(self.model.policy.optimizer.param_groups[0]["lr"])
        self.logs.append({name.removeprefix("train/"): value for name, value in self.logger.name_to_value.items()})


def record_updates(model, steps, **options):
    recorder = UpdateRecorder()
    model.learn(steps, recorder, **options)
    return recorder


def test_each_learn_call_restarts_rate_and_bonus_schedules():
    model = make_small_ppo(Sampled(), novelty_bonus=5, scale_rewards=False, gamma=0)
    for _ in range(4):
        rates = record_updates(model, 64, reset_num_timesteps=False).rates
        assert rates == pytest.approx(model.learning_rate * ANNEALING_FACTORS)
        bonuses = model.targets.returns - model.rollout_buffer.rewards.flatten()
        assert bonuses.max().item() == pytest.approx(5 / 4, abs=1e-4)  # in the last of four rollouts


def test_schedule_start_continues_interrupted_schedule():
    model = make_small_ppo(Sampled()).learn(96)
    rates = record_updates(model, 32, reset_num_timesteps=False, schedule_start=0).rates
    assert rates == pytest.approx(model.learning_rate * np.array([0.5, 0.25]))


@pytest.mark.parametrize(
    ("overrides", "factors"),
    [
        ({"learning_rate": 1e-5}, ANNEALING_FACTORS),
        ({"custom_objects": {"learning_rate": 1e-5}}, ANNEALING_FACTORS),
        ({"learning_rate": 1e-5, "anneal": False}, np.ones(4)),
        ({"learning_rate": lambda _: 1e-5}, np.ones(4)),
    ],
)
def test_learning_rate_passed_to_load_replaces_saved_rate(overrides, factors, tmp_path):
    make_small_ppo(Sampled()).learn(16).save(tmp_path / "model")
    model = MemoryPPO.load(tmp_path / "model", Sampled(), **overrides)
    assert record_updates(model, 64).rates == (1e-5 * factors).tolist()


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("learning_rate", 1e-4, [1e-4, 1e-4, 5e-5]),
        ("learning_rate", lambda progress_remaining: progress_remaining / 100, [5e-3, 2.5e-3, 0]),
        ("lr_schedule", lambda progress_remaining: progress_remaining / 100, [5e-3, 2.5e-3, 0]),
    ],
)
def test_learning_rate_assigned_in_callback_applies_to_next_update(name, value, expected):
    class RateSetter(UpdateRecorder):
        def _on_step(self):
            if self.num_timesteps == 20:
                setattr(self.model, name, value)
            return True

    callback = RateSetter()
    make_small_ppo(Sampled()).learn(64, callback)
    assert callback.rates == pytest.approx([2e-3, *expected])


@pytest.mark.parametrize(
    ("settings", "is_annealed"),
    [
        ({}, True),
        ({"ent_coef": 0.3}, True),
        ({"ent_coef": 0}, True),
        ({"barrier_coef": 0.2}, True),
        ({"learning_rate": lambda _: 1e-3}, True),
        ({"anneal_exploration": False}, False),
        ({"anneal": False}, False),
    ],
)
def test_only_anneal_settings_change_exploration_schedule(settings, is_annealed):
    model = make_small_ppo(Sampled(), vf_coef=0, episode_vf_coef=0, reward_coef=0, advantage_window=1, **settings)
    factors = [1, 1, 1, 1, 1, 0.5, 0, 0] if is_annealed else [1] * 8
    for logs, factor in zip(record_updates(model, 128).logs, factors, strict=True):
        exploration_loss = model.ent_coef * logs["entropy_loss"] + model.barrier_coef * logs["barrier_loss"]
        assert logs["loss"] - logs["policy_gradient_loss"] == pytest.approx(factor * exploration_loss, abs=1e-6)


@pytest.mark.parametrize(
    ("logit", "epoch_count", "factor"), [(0, 10**4, 1), (20, 0, 1), (20, 1024, 0.5), (20, 10**4, 0.25)]
)
def test_learning_rate_decays_with_low_entropy_and_many_updates(logit, epoch_count, factor):
    model = MemoryPPO(
        "MemoryPolicy",
        Sampled(),
        n_steps=16,
        advantage_window=0,
        policy_kwargs={"core": "gated-anchor", "hidden_size": 8},
    )
    model.policy.network.head.linear.bias.data[0], model._n_updates = logit, epoch_count
    assert model.learn(16).logger.name_to_value["train/learning_rate"] == pytest.approx(factor * 2e-3)
