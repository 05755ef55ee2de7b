"""The loss terms beyond PPO's own three. Each maps a `LossContext` to a scalar, as a user's own term does."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from recallrl.agents.networks.heads import CategoricalHead
from recallrl.agents.networks.network import ActorCritic, NetworkOutput
from recallrl.agents.ppo.losses import compute_episode_values, compute_state_distance, compute_weighted_mean
from recallrl.agents.ppo.minibatches import Minibatch


class LossContext(NamedTuple):
    network: ActorCritic
    batch: Minibatch
    output: NetworkOutput
    """The network's output for `batch`, with its current weights."""


def compute_reward_loss(context: LossContext) -> Tensor:
    """(predicted reward of the action taken - its reward)². It teaches the memory what rewards depend on."""
    network, batch, output = context
    assert isinstance(network.head, CategoricalHead)
    errors = network.head.predict_reward(output.features, batch.actions) - batch.targets.rewards
    return compute_weighted_mean(errors.square(), batch.targets.weights)


def compute_episode_value_loss(context: LossContext) -> Tensor:
    """The error is relative to the time that remains, so that long episodes do not dominate the shared layers."""
    targets, terms = context.batch.targets, context.output.episode_terms
    assert terms is not None
    errors = compute_episode_values(terms, targets.remaining_times) - targets.episode_returns
    return compute_weighted_mean((errors / (1 + targets.remaining_times)).square(), targets.weights)


def has_episode_value(network: ActorCritic) -> bool:
    return network.episode_value is not None


def has_reward_head(network: ActorCritic) -> bool:
    return isinstance(network.head, CategoricalHead) and network.head.rewards is not None


def compute_barrier_loss(context: LossContext) -> Tensor:
    """Weight each unique observation equally, or a rare one would inherit the policy of the common ones."""
    network, batch, output = context
    assert isinstance(network.head, CategoricalHead)
    return network.head.compute_barrier(output.parameters, batch.targets.inverse_frequencies)


def compute_reset_loss(context: LossContext) -> Tensor:
    return compute_state_distance(context.network.get_core_state(context.output.state))


def compute_consistency_loss(context: LossContext) -> Tensor:
    network, batch, output = context
    assert batch.final_state is not None
    return compute_state_distance(network.get_core_state(output.state), network.get_core_state(batch.final_state))


class Term(NamedTuple):
    weight_setting: str
    """At a weight of zero, the term is not computed."""
    function: Callable[[LossContext], Tensor]
    is_applicable: Callable[[ActorCritic], bool] = lambda _: True
    is_exploration: bool = False
    """Whether `anneal_exploration` decays its weight."""


TERMS = {
    "episode_value_loss": Term("episode_vf_coef", compute_episode_value_loss, has_episode_value),
    "reward_loss": Term("reward_coef", compute_reward_loss, has_reward_head),
    "barrier_loss": Term("barrier_coef", compute_barrier_loss, is_exploration=True),
    "reset_loss": Term("reset_penalty", compute_reset_loss),
    "consistency_loss": Term("consistency_penalty", compute_consistency_loss),
}
