"""PPO's settings. Those that `RecurrentPPO` has mean what they do there."""

from dataclasses import dataclass
from typing import Any

from recallrl.agents.settings import FRACTION, NON_NEGATIVE, AgentSettings
from recallrl.common.settings import check_count, check_positive, define_setting, require_integer, require_range


@dataclass(frozen=True, eq=False, kw_only=True)
class PPOSettings(AgentSettings):
    n_envs: int = define_setting(16, "The number of environments to create.", check_count)
    n_steps: int = define_setting(128, "Steps per environment in a rollout; more with few environments.", check_count)
    batch_size: int | None = define_setting(
        512, "Transitions in a minibatch; by default it follows the rollout.", check_count
    )
    follow_episodes: bool = define_setting(
        True, "Fit the rollout to the measured episode lengths; off if you give n_steps.", formerly=False
    )
    sequence_length: int | None = define_setting(
        None, "The limit of backpropagation through time; at most n_steps and batch_size.", check_count
    )
    lifelong_share: float = define_setting(
        0.0, "The fraction of environments that keep their state at a time limit; 0.25 with previous_reward.", FRACTION
    )
    n_epochs: int = define_setting(2, "Passes over each rollout; 5 for continuous actions.", check_count)
    bootstrap_time_limits: bool | None = define_setting(
        None, "Bootstrap a truncated episode's value; by default unless the rewards depend on the limit.", formerly=True
    )
    gae_lambda: float = define_setting(
        0.9, "GAE's λ: near 1 advantages rely on rewards, near 0 on values; 0.95 for continuous actions.", FRACTION
    )
    clip_range: Any = define_setting(0.2, "The clipping range of the probability ratio.", check_positive, flag=float)
    clip_range_vf: Any | None = define_setting(None, "The clipping range of the values.", check_positive, flag=float)
    episode_advantage_coef: float = define_setting(0.5, "The weight of the episodic advantage.", NON_NEGATIVE)
    episode_vf_coef: float = define_setting(0.25, "The weight of the episodic critic's loss.", NON_NEGATIVE)
    normalize_advantage: bool = define_setting(True, "Standardise the advantages.")
    advantage_window: int = define_setting(
        30, "Rollouts over which their variance is averaged; 0 uses each minibatch's.", require_integer(0), formerly=0
    )
    kl_coef: float = define_setting(
        0.0, "The weight of the KL divergence from the rollout's policy; 0.5 for continuous actions.", NON_NEGATIVE
    )
    ent_coef: float = define_setting(
        0.01, "The weight of the entropy bonus; 0.003 for continuous actions.", require_range()
    )
    vf_coef: float = define_setting(0.5, "The weight of the value loss.", NON_NEGATIVE)
    reward_coef: float = define_setting(1.0, "The weight of the loss of predict_reward.", NON_NEGATIVE)
    max_grad_norm: float = define_setting(0.5, "The gradient's norm is clipped to this.", check_positive)
    target_kl: float | None = define_setting(
        None, "Stop an update early once the KL divergence exceeds 1.5 times this.", check_positive
    )
    anneal_exploration: bool = define_setting(
        True, "With anneal, decay the entropy bonus and the barrier too.", formerly=False
    )
    noise_correlation: float | None = define_setting(
        None,
        "The AR(1) coefficient of continuous action noise; by default 0.9 until sparse rewards are found.",
        require_range(0, 0.999),
        formerly=0.0,
    )
    use_sde: bool = define_setting(False, "State-dependent noise (gSDE) for continuous actions.")
    sde_sample_freq: int = define_setting(
        -1, "Steps between samples of that noise; -1 is once a rollout.", require_range(-1)
    )
    novelty_bonus: float | None = define_setting(
        None,
        "A training reward for each observation that is new in its episode; by default scaled to sparse rewards.",
        NON_NEGATIVE,
    )
    novelty_fraction: float = define_setting(
        0.25, "The default bonus of an episode, as a fraction of a reward.", NON_NEGATIVE, formerly=0.5
    )
    novelty_steps: int | None = define_setting(
        None, "The bonus decays to zero over this many steps; by default over the training.", check_count
    )
    barrier_coef: float = define_setting(
        1e-3, "The weight of the mean of -log π, which keeps unlikely discrete actions explored.", NON_NEGATIVE
    )
    reset_penalty: float = define_setting(0.0, "The weight of ‖state‖² at the end of each chunk.", NON_NEGATIVE)
    consistency_penalty: float = define_setting(
        0.0, "The weight of ‖recomputed state - the rollout's state‖².", NON_NEGATIVE
    )

    @property
    def minibatch_size(self) -> int:
        rollout_size = self.n_steps * self.n_envs
        return min(self.batch_size or rollout_size, rollout_size)
