"""The settings of the off-policy algorithms. Those that SB3's `SAC` and `DQN` have mean what they do there."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from recallrl.agents.settings import FRACTION, NON_NEGATIVE, AgentSettings, Schedule
from recallrl.common.checks import check_choice, check_counts, check_range
from recallrl.common.settings import check_count, check_positive, define_setting, require_integer, require_range

STEPS_PER_UPDATE = 8


def parse_train_freq(train_freq: int | tuple[int, str]) -> tuple[int, str]:
    match train_freq:
        case [count, unit]:
            return count, unit
    return train_freq, "step"


def parse_initial_temperature(ent_coef: str) -> float | None:
    """Return the number in "auto_0.1", or None for "auto"."""
    prefix, _, number = ent_coef.partition("_")
    try:
        if prefix == "auto":
            return float(number) if number else None
    except ValueError:
        pass
    raise ValueError(f'ent_coef must be a number, "auto" or like "auto_0.1", got {ent_coef!r}')


def _check_train_freq(name: str, value: Any) -> None:
    count, unit = parse_train_freq(value)
    check_counts(**{name: count})
    check_choice(f"unit of {name}", unit, ("step", "episode"))


def _check_temperature(name: str, value: Any) -> None:
    if not isinstance(value, str):
        check_range(0, 1e30, **{name: value})
    elif (initial := parse_initial_temperature(value)) is not None:
        check_positive(name, initial)


def _check_number_or_auto(name: str, value: Any) -> None:
    if value != "auto":
        require_range()(name, value)


@dataclass(frozen=True, eq=False, kw_only=True)
class OffPolicySettings(AgentSettings):
    max_warmup_size: ClassVar[int] = 1000

    buffer_size: int = define_setting(1_000_000, "Steps in the replay buffer; by default up to 1 GiB.", check_count)
    learning_starts: int | None = define_setting(
        None, "Steps before any update; by default 1/8 of training, up to 1,000 (DQN: 10,000).", require_integer(0)
    )
    batch_size: int = define_setting(512, "Steps in a batch, rounded to whole sequences.", check_count)
    sequence_length: int | None = define_setting(
        None, "Steps in a sampled sequence; by default enough for the longest episode, up to 2,048.", check_count
    )
    burn_in: int | None = define_setting(
        None, "Steps that only rebuild the state of a mid-episode sequence; by default horizon.", require_integer(0)
    )
    train_freq: int | tuple[int, str] = define_setting(
        STEPS_PER_UPDATE, "Steps per environment between rounds of updates.", _check_train_freq, flag=int
    )
    gradient_steps: int | None = define_setting(
        None, "Updates in a round; by default one per 8 steps collected, and with -1 one per step.", require_integer(-1)
    )
    trace_lambda: float = define_setting(0.3, "Near 1, targets rely on stored rewards; near 0, on values.", FRACTION)
    n_steps: int | None = define_setting(
        None, "The maximum number of rewards in a target; by default trace_lambda decays them.", check_count
    )
    tau: float = define_setting(0.1, "The coefficient of the target network's Polyak update.", FRACTION)
    target_update_interval: int | None = define_setting(
        None, "Between updates of the target network: gradient steps in SAC, environment steps in DQN.", check_count
    )
    max_grad_norm: float = define_setting(10.0, "The gradient's norm is clipped to this.", check_positive)
    prediction_coef: float = define_setting(0.1, "The weight of predicting the observation's change.", NON_NEGATIVE)

    @property
    def minibatch_size(self) -> int:
        return max(self.batch_size, self.sequence_length or 0)

    def validate(self) -> None:
        super().validate()
        if self.sequence_length is not None and self.sequence_length < (self.burn_in or 0) + 2:
            raise ValueError(f"sequence_length must be at least 2 more than burn_in, got {self.sequence_length}")
        if self.buffer_size < 4 * self.n_envs:
            raise ValueError(f"buffer_size must be at least 4 for each environment, got {self.buffer_size}")


def _override_default(name: str, default: Any) -> Any:
    return field(default=default, metadata=OffPolicySettings.__dataclass_fields__[name].metadata)


@dataclass(frozen=True, eq=False, kw_only=True)
class SACSettings(OffPolicySettings):
    ent_coef: float | str = define_setting("auto", "The entropy bonus's weight; auto learns it.", _check_temperature)
    target_entropy: float | str = define_setting(
        "auto", "The entropy that a learned weight aims at; auto is -1 per action dimension.", _check_number_or_auto
    )
    use_sde: bool = define_setting(False, "State-dependent noise (gSDE) for continuous actions.")
    sde_sample_freq: int = define_setting(-1, "Steps per gSDE sample; -1 is one per train_freq.", require_range(-1))


@dataclass(frozen=True, eq=False, kw_only=True)
class DQNSettings(OffPolicySettings):
    max_warmup_size = 10_000  # a recurrent network memorises a few episodes, and then learns no rule from them

    learning_rate: float | Schedule = _override_default("learning_rate", 5e-4)  # noqa: RUF009
    trace_lambda: float = _override_default("trace_lambda", 0.8)
    tau: float = _override_default("tau", 1.0)
    action_gap: float = define_setting(
        0.7,
        "Advantage learning: an action's target is lowered by this fraction of its gap to the best action.",
        require_range(0, 0.99),
    )
    exploration_fraction: float | None = define_setting(
        None, "The fraction of training over which ε decays; by default 0.2, and at least 8,000 steps.", FRACTION
    )
    exploration_initial_eps: float = define_setting(1.0, "The initial fraction ε of random actions.", FRACTION)
    exploration_final_eps: float | None = define_setting(
        None, "The final ε; by default 1 / the longest episode's length, and at most 0.05.", FRACTION
    )
    reward_coef: float = define_setting(1.0, "The weight of the loss of predict_reward.", NON_NEGATIVE)
