"""How PPO's learning rate, its exploration and its use of time limits follow the task's statistics."""

from recallrl.agents.task_statistics import MAX_SEARCH_REWARDS, TaskStatistics
from recallrl.common.schedules import compute_annealing_factor

CONVERGED_ENTROPY, EARLY_EPOCHS, MIN_RATE_FACTOR = 0.2, 512, 0.25
SEARCH_CORRELATION = 0.9
MAX_GAINS_WITH_BONUS = 8  # per episode
FULL_REPEAT_FRACTION, MIN_STEPS_WITHOUT_REPEATS = 0.1, 4096


def compute_exploration_factor(annealing_factor: float) -> float:
    """Reach 0 while half the learning rate is left, so that there is time to unlearn the exploratory actions."""
    return max(0.0, 2 * annealing_factor - 1)


def compute_convergence_factor(entropy: float, epoch_count: int) -> float:
    """Return a factor of the learning rate that falls once a discrete policy has low entropy and many updates.

    Where each minibatch's advantages are standardised, noise gives full-size steps, which undo a solved policy.
    """
    return min(1.0, max(entropy / CONVERGED_ENTROPY, EARLY_EPOCHS / max(1, epoch_count), MIN_RATE_FACTOR))


def choose_noise_correlation(task: TaskStatistics, explicit: float | None) -> float:
    """Return the AR(1) coefficient of the action noise, which falls from 0.9 to 0 as rewards are found.

    Independent noise averages out and explores little of the state space.
    """
    if explicit is not None:
        return explicit
    found_fraction = min(1.0, task.informative_reward_count / MAX_SEARCH_REWARDS)
    return SEARCH_CORRELATION * (1 - found_fraction**4) if task.step_count else 0.0


def choose_bootstrap_weight(task: TaskStatistics, explicit: bool | None) -> float:
    """Return the weight of the value after a truncation.

    A limit imposed from outside falls on an ordinary step. One that is a rule of the task shows in its rewards.
    """
    excess = task.truncated_square_sum / (task.square_sum or 1) - task.truncation_count / max(1, task.step_count)
    return 1 - max(0.0, excess) ** 2 if explicit is None else float(explicit)


def compute_sparsity(task: TaskStatistics) -> float:
    """Return 1 for up to one gain in an episode, falling to 0 where the bonus would be small beside the return."""
    return min(1.0, max(0.0, (MAX_GAINS_WITH_BONUS - task.gains_per_episode) / (MAX_GAINS_WITH_BONUS - 1)))


def should_reward_novelty(task: TaskStatistics, explicit_bonus: float | None) -> bool:
    """Return False where the bonus would be 0, so that observations need not be compared."""
    if explicit_bonus is not None:
        return explicit_bonus > 0
    return compute_sparsity(task) > 0 and (
        task.recent_repeats > 0 or task.step_count <= MIN_STEPS_WITHOUT_REPEATS or not task.recent_steps
    )


def choose_novelty_bonus(
    task: TaskStatistics, explicit_bonus: float | None, episode_fraction: float, remaining_fraction: float
) -> float:
    """Return a bonus that adds up over an episode to `episode_fraction` of a gain, or before any of an episode's cost.

    It falls to 0 where observations hardly ever repeat, since it would reward survival alone.
    """
    if explicit_bonus is not None:
        return explicit_bonus * remaining_fraction
    unit = task.recent_reward_size / task.recent_episodes or 1.0
    if task.gain_sum:
        unit = task.gain_square_sum / task.gain_sum
    bonus = episode_fraction * unit / max(1.0, task.recent_novel_steps / task.recent_episodes)
    repeat_factor = min(1.0, task.recent_repeats / task.recent_steps / FULL_REPEAT_FRACTION)
    return bonus * repeat_factor * compute_sparsity(task) * compute_annealing_factor(remaining_fraction)
