"""Double, dueling Q-learning for agents with memory."""

from typing import Any, ClassVar

import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor

from recallrl.agents.defaults.off_policy import choose_dqn_settings, choose_epsilon, choose_exploration_steps
from recallrl.agents.defaults.task import TaskSpec
from recallrl.agents.networks.heads import MASKED_LOGIT, CategoricalHead
from recallrl.agents.off_policy import iteration
from recallrl.agents.off_policy.algorithm import OffPolicyAgent
from recallrl.agents.off_policy.losses import compute_q_values
from recallrl.agents.off_policy.policies import DQNPolicy
from recallrl.agents.off_policy.sequences import Batch
from recallrl.agents.off_policy.settings import DQNSettings
from recallrl.agents.off_policy.state import DQNState
from recallrl.agents.ppo.losses import compute_weighted_mean, standardise_rewards

RANDOM_SCORE_SCALE = -MASKED_LOGIT / 2  # outweighs every advantage, but cannot lift a masked action


def get_epsilon(state: DQNState, settings: DQNSettings) -> float:
    """Return the fraction of random actions, which is 1 until the first update."""
    return choose_epsilon(settings, state.exploration_progress, state.longest_episode) if state.update_count else 1.0


class QLearning(iteration.Method):
    loss_settings = (*iteration.Method.loss_settings, "tau", "target_update_interval", "action_gap", "reward_coef")

    @staticmethod
    def compute_loss(policy: DQNPolicy, batch: Batch, settings: dict[str, Any], max_value: Tensor) -> iteration.Loss:
        network, head, weights = policy.network, policy.network.head, batch.weights.flatten()
        assert isinstance(head, CategoricalHead)
        arguments = (batch.inputs, network.initial_actor_state(batch.inputs.shape[1]), batch.actions, batch.masks)
        encoded = network.memory.encode(batch.inputs)
        output = network(*arguments, encoded)
        with torch.no_grad():
            # A target network that is replaced after every update equals the online network.
            is_online = settings["tau"] == 1 and settings["target_update_interval"] is None
            target = output if is_online else policy.target(*arguments)
            choices, greedy = head.get_choice_indices(batch.actions), output.parameters.argmax(dim=-1)
            values = compute_q_values(target.values, target.parameters, greedy)
            # Watkins's Q(λ) cuts the trace at an action that is not greedy. SB3's n-step return does not.
            is_on_policy = (choices == greedy).all(dim=-1) if settings["n_steps"] is None else None
            # The value after a time limit is never trained, so without a bound it can grow and raise all others.
            targets = iteration.compute_targets(batch, values.clamp(-max_value, max_value), settings, is_on_policy)
            if settings["action_gap"]:
                gaps = compute_q_values(target.values, target.parameters, choices) - values
                targets += settings["action_gap"] * gaps
        q_values = compute_q_values(output.values, output.parameters, choices)

        logs = {"td_loss": compute_weighted_mean((q_values - targets).square(), weights)}
        loss = logs["td_loss"]
        if settings["prediction_coef"]:
            logs["prediction_loss"] = iteration.compute_prediction_loss(policy, batch, encoded, output.memory_features)
            loss = loss + settings["prediction_coef"] * logs["prediction_loss"]
        if settings["reward_coef"] and head.rewards is not None:
            errors = head.predict_reward(output.features, batch.actions) - standardise_rewards(batch.rewards.flatten())
            logs["reward_loss"] = compute_weighted_mean(errors.square(), weights)
            loss = loss + settings["reward_coef"] * logs["reward_loss"]
        logs["value"] = compute_weighted_mean(values, weights)
        return loss, logs, output

    def make_loss_inputs(self, batch: Batch, state: DQNState, settings: DQNSettings) -> tuple[np.ndarray, ...]:
        """Return the value of receiving the largest reward at every step."""
        max_reward = state.reward_scaler.max_reward / iteration.get_reward_scale(state, settings)
        return (np.array(max_reward / (1 - settings.gamma) if settings.gamma < 1 else np.inf, np.float32),)

    def sample_noise(self, t: int, previous: np.ndarray | None, state: DQNState, settings: DQNSettings) -> np.ndarray:
        """The head takes the argmax of its scores minus this."""
        scores = state.rng.random((settings.n_envs, *state.policy.network.head.noise_shape), np.float32)
        is_random = state.rng.random((settings.n_envs, 1, 1)) < get_epsilon(state, settings)
        return scores * is_random * np.float32(-RANDOM_SCORE_SCALE)

    def finish_step(self, state: DQNState, settings: DQNSettings) -> None:
        increment = settings.n_envs / max(1, choose_exploration_steps(settings, state))
        state.exploration_progress = min(1.0, state.exploration_progress + increment)
        if (interval := settings.target_update_interval) and state.step_count % interval < settings.n_envs:
            state.policy.update_target(settings.tau)

    def should_update_target(self, state: DQNState, settings: DQNSettings) -> bool:
        return settings.target_update_interval is None

    def finish_iteration(self, logs: dict[str, float], state: DQNState, settings: DQNSettings) -> dict[str, float]:
        return logs | {"rollout/exploration_rate": get_epsilon(state, settings)}


class MemoryDQN(OffPolicyAgent):
    """For discrete actions, with masks. Takes `DQN`'s arguments, and the other fields of `DQNSettings`."""

    algorithm_name = "MemoryDQN"
    sb3_counterpart = DQN
    method = QLearning()
    state_class = DQNState
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"MemoryPolicy": DQNPolicy}
    loss_names = ("td_loss", "prediction_loss", "reward_loss", "value")

    @property
    def exploration_rate(self) -> float:
        return get_epsilon(self.train_state, self.settings)

    def configure(self, **settings: Any) -> None:
        """A new initial ε or decay period starts the decay again."""
        super().configure(**settings)
        if settings.keys() & {"exploration_initial_eps", "exploration_fraction"}:
            self.train_state.exploration_progress = 0.0

    @classmethod
    def _choose_settings(cls, task: TaskSpec, explicit: dict[str, Any], policy_name: str) -> dict[str, Any]:
        return choose_dqn_settings(task, explicit)
