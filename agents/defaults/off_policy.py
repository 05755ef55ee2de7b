"""The settings, batch shape and schedules that the off-policy algorithms choose."""

from typing import Any

import numpy as np
from gymnasium import spaces

from recallrl.agents.defaults.network import choose_critic, choose_network
from recallrl.agents.defaults.task import TaskSpec
from recallrl.agents.off_policy.replay import count_slot_bytes, describe_columns
from recallrl.agents.off_policy.sequences import BatchShape
from recallrl.agents.off_policy.settings import STEPS_PER_UPDATE, DQNSettings, OffPolicySettings
from recallrl.agents.off_policy.state import OffPolicyState
from recallrl.common.spaces import get_action_choices

MAX_REPLAY_BYTES = 2**30
MIN_SEQUENCE_LENGTH, MAX_SEQUENCE_LENGTH = 16, 2048
WARMUP_DIVISOR = 8
DQN_WEIGHT_DECAY = 2.0  # memorised episodes are forgotten within about 1,000 updates
MAX_FINAL_EPSILON = 0.05
EXPLORATION_FRACTION, MIN_EXPLORATION_STEPS = 0.2, 8000


def choose_sac_settings(task: TaskSpec, explicit: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(task.action_space, spaces.Box):
        raise ValueError(f"MemorySAC needs continuous actions, got {task.action_space}; use MemoryDQN or MemoryPPO")
    return _choose_settings(task, explicit, choose_critic(explicit["policy_kwargs"]))


def choose_dqn_settings(task: TaskSpec, explicit: dict[str, Any]) -> dict[str, Any]:
    if isinstance(task.action_space, spaces.Box):
        raise ValueError(f"MemoryDQN needs discrete actions, got {task.action_space}; use MemorySAC or MemoryPPO")
    return _choose_settings(task, explicit, {"weight_decay": DQN_WEIGHT_DECAY})


def _choose_settings(task: TaskSpec, explicit: dict[str, Any], policy_kwargs: dict[str, Any]) -> dict[str, Any]:
    action, mask_size = np.zeros(task.action_space.shape or 1, np.int64), sum(get_action_choices(task.action_space))
    slot_bytes = count_slot_bytes(describe_columns(task.observation_space, action, mask_size))
    chosen: dict[str, Any] = {"buffer_size": min(OffPolicySettings.buffer_size, MAX_REPLAY_BYTES // slot_bytes)}
    if explicit.get("n_steps") is not None:
        chosen["trace_lambda"] = 1.0  # `n_steps` means SB3's n-step return
    return chosen | {"policy_kwargs": choose_network(task, explicit["policy_kwargs"]) | policy_kwargs}


def choose_batch_shape(settings: OffPolicySettings, longest_episode: int, horizon: int) -> BatchShape:
    length = settings.sequence_length
    if length is None:
        length = round_up_length(min(longest_episode, settings.buffer_size // (2 * settings.n_envs)))
        length = max(length, 2 * (settings.burn_in or 0))
    burn_in = min(horizon, length // 4) if settings.burn_in is None else settings.burn_in
    return BatchShape(length, max(1, round(settings.batch_size / length)), burn_in)


def round_up_length(length: int) -> int:
    """Round up by at most an eighth, so that batches seldom change shape as episodes grow."""
    unit = 2 ** max(0, length.bit_length() - 4)
    return min(max(-(-length // unit) * unit, MIN_SEQUENCE_LENGTH), MAX_SEQUENCE_LENGTH)


def choose_warmup_size(settings: OffPolicySettings, state: OffPolicyState) -> int:
    """Return the number of steps that the replay buffer must hold before an update."""
    size = settings.learning_starts
    if size is None:
        size = min(state.last_step // WARMUP_DIVISOR, settings.max_warmup_size)
    if state.update_count:  # a trained model whose buffer was not saved refills it within a part of this call
        size = min(size, (state.last_step - state.first_step) // WARMUP_DIVISOR)
    return max(1, min(size, settings.buffer_size))


def compute_continuation_factor(state: OffPolicyState) -> float:
    """Return min(1, 4 · this call's steps / all steps), a factor of the learning rate.

    A short call to `learn` anneals too quickly to average out the noise of full-size steps. With this factor, the rate
    of the k-th of many equal calls decays as 4 / k.
    """
    # `learn` may have reset the step count, and a loaded buffer may hold steps that were never learned from.
    total_steps = max(1, state.last_step, min(len(state.replay), STEPS_PER_UPDATE * state.update_count))
    return min(1.0, 4 * (state.last_step - state.schedule_start) / total_steps)


def choose_update_count(settings: OffPolicySettings, collected_steps: int) -> int:
    if settings.gradient_steps is None:
        return max(1, round(collected_steps / STEPS_PER_UPDATE))
    return collected_steps if settings.gradient_steps < 0 else settings.gradient_steps


def choose_exploration_steps(settings: DQNSettings, state: OffPolicyState) -> float:
    """Return the length of ε's decay. The minimum keeps a series of short calls to `learn` exploring."""
    step_count = state.last_step - state.schedule_start
    if settings.exploration_fraction is None:
        return max(EXPLORATION_FRACTION * step_count, MIN_EXPLORATION_STEPS)
    return settings.exploration_fraction * step_count


def choose_epsilon(settings: DQNSettings, exploration_progress: float, longest_episode: int) -> float:
    """Return the fraction of random actions. The default final one leaves about a third of episodes without any."""
    final = settings.exploration_final_eps
    if final is None:
        final = min(MAX_FINAL_EPSILON, 1 / (longest_episode or 1))
    return settings.exploration_initial_eps + exploration_progress * (final - settings.exploration_initial_eps)
