"""`MemoryPPO`: SB3's interface around the iteration in `iteration.py`."""

import dataclasses
import math
from typing import Any, ClassVar, Self

from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import VecEnv

from recallrl.agents.base import Agent
from recallrl.agents.defaults.lstm_policies import LSTM_POLICIES, choose_lstm_policy_settings, get_lstm_policy_name
from recallrl.agents.defaults.ppo import choose_episode_shape, choose_ppo_settings, trim_last_rollout
from recallrl.agents.defaults.task import TaskSpec
from recallrl.agents.networks.action_scale import fit_action_scale
from recallrl.agents.networks.heads import GaussianHead
from recallrl.agents.ppo import iteration
from recallrl.agents.ppo.buffer import RolloutBuffer, RolloutLayout, count_observation_bytes, estimate_rollout_bytes
from recallrl.agents.ppo.losses import Statistics, Targets
from recallrl.agents.ppo.state import PPOState
from recallrl.agents.ppo.terms import TERMS
from recallrl.agents.sb3 import conversion
from recallrl.agents.sb3.callbacks import CallbackMonitor, make_ppo_locals
from recallrl.agents.sb3.policy import MemoryPolicy
from recallrl.common.devices import check_fits
from recallrl.memory_cores.footprint import Footprint


class MemoryPPO(Agent, OnPolicyAlgorithm):
    """PPO for agents with memory. Takes `RecurrentPPO`'s arguments, and the other fields of `PPOSettings`."""

    algorithm_name = "MemoryPPO"
    sb3_counterpart = RecurrentPPO
    state_class = PPOState
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = dict.fromkeys(
        ["MemoryPolicy", *LSTM_POLICIES], MemoryPolicy
    )
    loss_names = (*Statistics._fields, *TERMS)
    rollout_settings = ("n_steps", "batch_size")

    rollout_buffer: Any = None
    rollout_layout: RolloutLayout | None = None
    targets: Targets | None = None  # of the last rollout

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str = "MemoryPPO",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        use_masking: bool = True,
        schedule_start: int | None = None,
    ) -> Self:
        """Run SB3's loop: `collect_rollouts`, log, `train`.

        :param use_masking: obey the environment's `action_masks()`, if it has that method.
        :param schedule_start: the step at which annealing and the bonus began, to continue an interrupted call.
        """
        arguments = (callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)
        with self._start_learning(reset_num_timesteps, use_masking, schedule_start):
            return OnPolicyAlgorithm.learn(self, total_timesteps, *arguments)

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        """SB3 passes the model's own `env`, `rollout_buffer` and `n_steps`, which the callback may still change."""
        callback.on_rollout_start()
        state, monitor = self.train_state, CallbackMonitor(self.train_state, callback, make_ppo_locals)
        tensor_env, transition = self._make_tensor_env(monitor)
        layout, head = self._prepare_storage(), self.policy.network.head
        if self.rollout_buffer is None or self.rollout_buffer.layout != layout:
            self.rollout_buffer = RolloutBuffer(layout, transition, head.make_zero_actions(self.n_envs))
        buffer = self.rollout_buffer
        callback.update_locals({"self": self, "env": env, "rollout_buffer": buffer, "n_rollout_steps": buffer.n_steps})

        state.memory = iteration.collect_rollout(
            tensor_env, transition, buffer, state, self.settings, self.runtime, monitor
        )
        if monitor.should_stop:
            state.task_statistics.advance_ages(buffer.dones[: monitor.acting_step[0] + 1])
            return False
        if isinstance(head, GaussianHead) and head.needs_scale_limit:  # this rollout only measures the actions' effect
            state.task_statistics.advance_ages(buffer.dones)
            actions = head.to_env_actions(buffer.actions) - head.centre
            head.set_scale_limit(fit_action_scale(buffer.transitions, actions, head.scale.max().item()))
            callback.on_rollout_end()
            return self.collect_rollouts(env, callback, buffer, n_rollout_steps)
        self.targets, logs = iteration.compute_targets(buffer, state, self.settings)
        self._record_logs(logs)
        callback.on_rollout_end()
        return True

    def train(self) -> None:
        assert self.targets is not None
        self._record_logs(
            iteration.update_policy(self.rollout_buffer, self.targets, self.train_state, self.settings, self.runtime)
        )
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self._prepare_storage()

    def _record_logs(self, logs: dict[str, float]) -> None:
        for name, value in logs.items():
            self.logger.record(f"train/{name}", value)

    def _prepare_storage(self) -> RolloutLayout:  # type: ignore[override]
        """With `follow_episodes`, fit the rollout to the episodes so far. Return the next rollout's layout."""
        settings, state, max_chunk_length = self.settings, self.train_state, self.settings.sequence_length
        remaining_steps = state.last_step - state.step_count
        if settings.follow_episodes and "n_steps" not in self.explicit_settings and remaining_steps > 0:
            budget = state.task_statistics.step_count + remaining_steps  # over all calls of `learn`
            observation_bytes = count_observation_bytes(self.observation_space)
            core = self.policy.options.core
            shape = choose_episode_shape(state.task_statistics, settings.n_envs, budget, observation_bytes, core)
            if state.step_count > state.schedule_start:
                shape = trim_last_rollout(shape, budget, math.ceil(remaining_steps / settings.n_envs))
            names = [name for name in self.rollout_settings if name not in self.explicit_settings]
            self.settings = settings = dataclasses.replace(settings, **{name: getattr(shape, name) for name in names})
            max_chunk_length = max_chunk_length or shape.chunk_length
        max_chunk_length = min(settings.n_steps, settings.minibatch_size, max_chunk_length or settings.n_steps)
        layout = RolloutLayout(settings.n_steps, settings.n_envs, max_chunk_length, self.uses_masks)
        if layout != self.rollout_layout:
            footprint = Footprint.sum(memory.backbone.footprint() for memory in self.policy.network.get_memories())
            state_count = layout.n_envs * (2 * math.ceil(layout.n_steps / max_chunk_length) + 4)
            rollout_bytes = estimate_rollout_bytes(self.observation_space, layout, settings.minibatch_size)
            check_fits(rollout_bytes | footprint.estimate_bytes(state_count, settings.minibatch_size), self.device)
            self.rollout_layout = layout
        return layout

    @classmethod
    def from_recurrent_ppo(cls, model: RecurrentPPO, env: Any = None, device: Any = None) -> Self:
        """Return a model with the weights and settings of `model`, and by default its environment and device."""
        return conversion.convert_recurrent_ppo(cls, model, env, device)

    @classmethod
    def _choose_settings(cls, task: TaskSpec, explicit: dict[str, Any], policy_name: str) -> dict[str, Any]:
        if policy_name in LSTM_POLICIES:
            return choose_lstm_policy_settings(policy_name, task.observation_space, explicit["policy_kwargs"])
        return choose_ppo_settings(task, explicit)

    def _resolve_policy(self, policy: Any) -> tuple[str, Any]:
        return super()._resolve_policy(get_lstm_policy_name(policy) or policy)

    def _setup_model(self) -> None:
        settings, is_continuous = self.settings, isinstance(self.action_space, spaces.Box)
        if settings.barrier_coef and is_continuous:
            raise ValueError("barrier_coef needs discrete actions")
        if settings.use_sde and not is_continuous:
            raise ValueError("use_sde needs continuous actions")
        # As in SB3, these attributes are schedules.
        clip_range_vf = None if settings.clip_range_vf is None else FloatSchedule(settings.clip_range_vf)
        self.settings = dataclasses.replace(
            settings, clip_range=FloatSchedule(settings.clip_range), clip_range_vf=clip_range_vf
        )
        super()._setup_model()

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the rollout, whose rows are views that a pickle would not keep."""
        return super().__getstate__() | {"rollout_buffer": None, "targets": None}
