"""PPO's settings and rollout shape: at first from a task's spaces and time limit, and later from its episodes."""

import math
from typing import Any, NamedTuple

from gymnasium import spaces

from recallrl.agents.defaults.network import choose_critic, choose_network, is_control
from recallrl.agents.defaults.task import TaskSpec
from recallrl.agents.networks.action_scale import has_wide_bounds
from recallrl.agents.networks.options import PolicyOptions
from recallrl.agents.ppo.settings import PPOSettings
from recallrl.agents.task_statistics import TaskStatistics
from recallrl.common.checks import check_counts

DEFAULT_ROLLOUT_SIZE, DEFAULT_BATCH_SIZE = 2048, PPOSettings.batch_size or 0
MIN_N_STEPS, DEFAULT_CHUNK_LENGTH, MAX_CHUNK_LENGTH = 8, PPOSettings.n_steps, 4096
MAX_CHEAP_CHUNK_LENGTH = 320  # up to here a rollout of whole episodes costs little, whether or not the task needs it
MAX_CHEAP_ROLLOUT_SIZE = MAX_CHEAP_CHUNK_LENGTH * PPOSettings.n_envs
MIN_ITERATIONS, TARGET_ITERATIONS, TARGET_MINIBATCHES = 16, 128, 2048  # in the budget
MIN_ALIGNED_ITERATIONS = 4
EARLY_STEPS, LATE_STEPS = 2**17, 2**20
MAX_ROLLOUT_BYTES = 2**30
LIFELONG_FRACTION = 0.25
CONTINUOUS_SETTINGS = {"n_epochs": 5, "ent_coef": 0.003, "kl_coef": 0.5, "gae_lambda": 0.95, "barrier_coef": 0.0}


class RolloutShape(NamedTuple):
    n_steps: int
    batch_size: int
    chunk_length: int


def choose_ppo_settings(task: TaskSpec, explicit: dict[str, Any]) -> dict[str, Any]:
    n_envs, options = explicit.get("n_envs", PPOSettings.n_envs), explicit["policy_kwargs"]
    check_counts(n_envs=n_envs, n_steps=explicit.get("n_steps", 1))
    shape = choose_default_shape(n_envs, DEFAULT_ROLLOUT_SIZE, task.budget, explicit.get("n_steps"))
    network = choose_network(task, options) | choose_critic(options) | {"episode_value": True}
    settings = {
        "n_steps": shape.n_steps,
        "batch_size": shape.batch_size,
        "follow_episodes": "n_steps" not in explicit,
        "lifelong_share": LIFELONG_FRACTION if options["previous_reward"] else 0.0,
    }
    if isinstance(task.action_space, spaces.Box):
        width = options.get("width") or options.get("hidden_size", PolicyOptions.hidden_size)
        # With `net_arch`, the critic has its own hidden layer, and its updates do not shift the action's mean.
        network |= {"net_arch": [width], "log_std_init": -0.5, "fit_action_scale": has_wide_bounds(task.action_space)}
        settings |= CONTINUOUS_SETTINGS
    return settings | {"policy_kwargs": network}


def choose_rollout_size(step_count: int) -> int:
    """Early progress is limited by the number of updates, and late progress by their noise."""
    if step_count < EARLY_STEPS:
        return DEFAULT_ROLLOUT_SIZE // 2
    return DEFAULT_ROLLOUT_SIZE if step_count < LATE_STEPS else 2 * DEFAULT_ROLLOUT_SIZE


def round_geometrically(value: float) -> int:
    """Round to a multiple of 2^(1/4) in the exponent. Each shape is captured separately, so there must be few."""
    return round(2 ** (round(4 * math.log2(value)) / 4))


def choose_default_shape(n_envs: int, rollout_size: int, budget: float, n_steps: int | None = None) -> RolloutShape:
    """Return the shape for short episodes. Rollouts shrink if `budget` would otherwise allow too few updates."""
    max_size = min(budget / MIN_ITERATIONS, max(MAX_CHEAP_ROLLOUT_SIZE, budget / TARGET_ITERATIONS))
    length = max(rollout_size / n_envs, min(rollout_size / PPOSettings.n_envs, DEFAULT_CHUNK_LENGTH))
    length = round_geometrically(max(min(length, max_size / n_envs), MIN_N_STEPS))
    chunk_length = min(length, DEFAULT_CHUNK_LENGTH)
    n_steps = n_steps or chunk_length * round(length / chunk_length)
    size = n_steps * n_envs
    large_batch = round_geometrically(max(1, min(size / 8, budget / TARGET_MINIBATCHES)))
    batch_size = max(min(DEFAULT_BATCH_SIZE, size // 4), large_batch, min(n_steps, DEFAULT_CHUNK_LENGTH))
    return RolloutShape(n_steps, batch_size, chunk_length)


def trim_last_rollout(shape: RolloutShape, budget: int, remaining_steps_per_env: int) -> RolloutShape:
    """End a small budget exactly, since its steps may be expensive. A large one keeps its captured shapes."""
    is_trimmed = budget < MIN_ITERATIONS * choose_rollout_size(0) and 0 < remaining_steps_per_env < shape.n_steps
    return shape._replace(n_steps=remaining_steps_per_env) if is_trimmed else shape


def choose_episode_shape(
    statistics: TaskStatistics, n_envs: int, budget: int, observation_bytes: int, core: Any
) -> RolloutShape:
    """Return a shape whose chunks hold whole episodes, so that a gradient reaches from a reward back to its cue.

    The more of the reward comes at the end, the longer a chunk is worth its cost.
    """
    rollout_size = choose_rollout_size(statistics.step_count)
    default, terminal = choose_default_shape(n_envs, rollout_size, budget), statistics.terminal_fraction
    if not statistics.recent_lengths:
        return default
    short, long = statistics.length_deciles
    short = min(short, round(1.25 * statistics.short_length) or short)  # longer ones may only mean a stalled policy
    # Episodes of one length stay synchronised with the rollouts. Others must fit wherever they start.
    span = short if short == long else short * (1 + terminal) * (short / long) ** (1 - terminal)

    # A control has no memory for a gradient to train, so a longer rollout would only cost it updates.
    cheap_length = default.chunk_length if is_control(core) else MAX_CHEAP_CHUNK_LENGTH
    affordable_size = max(MAX_CHEAP_ROLLOUT_SIZE, budget / TARGET_ITERATIONS)
    limit = min(cheap_length, affordable_size / n_envs) * (MAX_CHUNK_LENGTH / MAX_CHEAP_CHUNK_LENGTH) ** terminal
    iterations = MIN_ALIGNED_ITERATIONS if short == long else 2 * MIN_ITERATIONS
    limit = min(
        limit, MAX_ROLLOUT_BYTES / (n_envs * observation_bytes), max(default.n_steps, budget / (iterations * n_envs))
    )
    if short == long <= limit:
        chunk_length = span * max(1, round(default.chunk_length / span))
        offset = int(statistics.episode_ages.median()) % span
    else:
        chunk_length = round_geometrically(min(span, limit) * min(1, limit / span) ** (1.5 * (1 - terminal)))
        offset = 0
        if chunk_length <= default.chunk_length:
            return default

    min_chunk_count = round(2 + 2 * terminal)  # a chunk that holds one reward carries little signal
    chunk_count = max(round(default.n_steps * n_envs / chunk_length), 4 * min_chunk_count)
    chunk_count = min(chunk_count, budget // (MIN_ITERATIONS * chunk_length))
    n_steps = chunk_length * max(1, round(chunk_count / n_envs))
    batch_size = chunk_length * max(min_chunk_count, round(default.batch_size / chunk_length))
    if offset:  # one rollout of another length, after which rollouts and episodes start together
        n_steps += -offset if 2 * offset < n_steps else span - offset
    return RolloutShape(n_steps, batch_size, chunk_length)
