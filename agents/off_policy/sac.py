"""Soft actor-critic for agents with memory."""

import math
from typing import Any, ClassVar

import numpy as np
from stable_baselines3 import SAC
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor

from recallrl.agents.defaults.off_policy import choose_sac_settings
from recallrl.agents.defaults.task import TaskSpec
from recallrl.agents.networks.network import NetworkOutput
from recallrl.agents.networks.state import AgentState
from recallrl.agents.off_policy import iteration
from recallrl.agents.off_policy.algorithm import OffPolicyAgent
from recallrl.agents.off_policy.iteration import Loss, LossSettings, Metrics
from recallrl.agents.off_policy.losses import sample_squashed_gaussian
from recallrl.agents.off_policy.policies import SACPolicy
from recallrl.agents.off_policy.sequences import Batch
from recallrl.agents.off_policy.settings import SACSettings, parse_initial_temperature
from recallrl.agents.off_policy.state import OffPolicyState
from recallrl.agents.ppo.losses import compute_weighted_mean


class SoftActorCritic(iteration.Method):
    loss_settings = (*iteration.Method.loss_settings, "ent_coef", "target_entropy")

    @staticmethod
    def compute_loss(
        policy: SACPolicy, batch: Batch, settings: LossSettings, noise: Tensor, reward_scale: Tensor
    ) -> Loss:
        """One sum serves one optimiser: each term reaches only the weights that it should train."""
        network, inputs, weights = policy.network, batch.inputs, batch.weights.flatten()
        memory, rows = policy.get_memories()[-1], inputs.shape[1]
        encoded, stored_actions = memory.encode(inputs), batch.actions.view(*inputs.shape, -1)
        memory_features, state = memory(inputs, memory.initial_state(rows), stored_actions, encoded)

        # The actor's loss must not train the critics' memory or encoder.
        if policy.critic_memory is None:
            features, agent_state = network.trunk(memory_features.detach().flatten(0, 1)), AgentState(None, state, None)
            output = NetworkOutput(network.head(features), features, agent_state, None, memory_features)
        else:
            shared = encoded.detach() if memory.encoder is network.memory.encoder else None
            output = network.run_actor(inputs, network.initial_actor_state(rows), batch.actions, None, shared)

        # The target critics evaluate the actor too, so one pass gives its loss and the values in their targets.
        is_learned, flat_features = isinstance(settings["ent_coef"], str), memory_features.flatten(0, 1)
        # As in SB3, a fixed or logged temperature is in the units of the environment's reward.
        temperature = policy.log_temperature.detach().exp() if is_learned else settings["ent_coef"] / reward_scale
        actions, log_probs = sample_squashed_gaussian(output.parameters, noise)
        soft_values = policy.target(flat_features.detach(), actions).amin(dim=0) - temperature * log_probs
        errors = policy.critics(flat_features, batch.actions) - iteration.compute_targets(batch, soft_values, settings)
        entropy = compute_weighted_mean(-log_probs.detach(), weights)

        logs = {"critic_loss": compute_weighted_mean(errors.square().mean(dim=0), weights)}
        logs["actor_loss"] = compute_weighted_mean(-soft_values, weights)
        loss = logs["critic_loss"] + logs["actor_loss"]
        if is_learned:
            target = -actions.shape[1] if settings["target_entropy"] == "auto" else float(settings["target_entropy"])
            logs["ent_coef_loss"] = policy.log_temperature * (entropy - target)
            loss = loss + logs["ent_coef_loss"]
        if settings["prediction_coef"]:
            logs["prediction_loss"] = iteration.compute_prediction_loss(policy, batch, encoded, memory_features)
            loss = loss + settings["prediction_coef"] * logs["prediction_loss"]
        if settings["extra_losses"] and policy.critic_memory is None:  # a user's term should reach the memory
            features = network.trunk(flat_features)
            output = output._replace(parameters=network.head(features), features=features)
        logs |= {"ent_coef": temperature * reward_scale, "entropy": entropy}
        return loss, logs, output

    def make_loss_inputs(self, batch: Batch, state: OffPolicyState, settings: SACSettings) -> tuple[np.ndarray, ...]:
        reward_scale = np.array(iteration.get_reward_scale(state, settings), np.float32)
        return state.rng.standard_normal(batch.actions.shape, np.float32), reward_scale

    def sample_noise(
        self, t: int, previous: np.ndarray | None, state: OffPolicyState, settings: SACSettings
    ) -> np.ndarray:
        """As in SB3, gSDE holds a sample for `sde_sample_freq` steps, and at most for a round."""
        is_due = not settings.use_sde or (settings.sde_sample_freq > 0 and t % settings.sde_sample_freq == 0)
        if previous is None or is_due:
            return state.rng.standard_normal((settings.n_envs, *state.policy.network.head.noise_shape), np.float32)
        return previous

    def should_update_target(self, state: OffPolicyState, settings: SACSettings) -> bool:
        return state.update_count % (settings.target_update_interval or 1) == 0

    def finish_iteration(self, logs: Metrics, state: OffPolicyState, settings: SACSettings) -> Metrics:
        """Convert the initial temperature from the environment's units to scaled ones."""
        initial = parse_initial_temperature(settings.ent_coef) if isinstance(settings.ent_coef, str) else None
        if initial is not None and not state.update_count:
            state.policy.log_temperature.data.fill_(math.log(initial / iteration.get_reward_scale(state, settings)))
        return logs


class MemorySAC(OffPolicyAgent):
    """For continuous actions. Takes `SAC`'s arguments, and the other fields of `SACSettings`."""

    algorithm_name = "MemorySAC"
    sb3_counterpart = SAC
    method = SoftActorCritic()
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"MemoryPolicy": SACPolicy}
    loss_names = ("critic_loss", "actor_loss", "ent_coef_loss", "prediction_loss", "ent_coef", "entropy")

    @classmethod
    def _choose_settings(cls, task: TaskSpec, explicit: dict[str, Any], policy_name: str) -> dict[str, Any]:
        return choose_sac_settings(task, explicit)
