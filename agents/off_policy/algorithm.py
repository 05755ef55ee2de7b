"""What `MemorySAC` and `MemoryDQN` share: SB3's interface around the iteration in `iteration.py`."""

from typing import Any, ClassVar, Self

import torch
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback

from recallrl.agents.base import Agent
from recallrl.agents.checkpoint.loading import Checkpoint
from recallrl.agents.checkpoint.migration import migrate_replay
from recallrl.agents.checkpoint.saving import get_zip_path
from recallrl.agents.defaults.off_policy import MAX_SEQUENCE_LENGTH, choose_batch_shape
from recallrl.agents.off_policy.iteration import ITERATION_STEPS, LoopContext, Method, run_iteration
from recallrl.agents.off_policy.replay import SequenceReplay, count_slot_bytes, describe_columns
from recallrl.agents.off_policy.state import OffPolicyState
from recallrl.agents.rewards import HISTORY_LENGTH, RewardScaler
from recallrl.agents.sb3.attributes import make_state_property
from recallrl.agents.sb3.callbacks import CallbackMonitor, make_off_policy_locals
from recallrl.agents.sb3.normalisation import normalise_values
from recallrl.agents.sb3.policy import MemoryPolicy
from recallrl.common import archive
from recallrl.common.devices import check_fits
from recallrl.envs.tensor_env import Observations
from recallrl.memory_cores.footprint import Footprint


class OffPolicyAgent(Agent):
    """A subclass gives the policy, the defaults and the `Method`."""

    method: ClassVar[Method]
    state_class: ClassVar[type[OffPolicyState]] = OffPolicyState
    dump_logs: Any = OnPolicyAlgorithm.dump_logs
    replay_buffer: Any = make_state_property("replay")

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        use_masking: bool = True,
        schedule_start: int | None = None,
    ) -> Self:
        """As `MemoryPPO.learn`. The replay buffer is kept from one call to the next.

        :param log_interval: iterations between logs. An iteration is about 500 steps, with their updates.
        """
        with self._start_learning(reset_num_timesteps, use_masking, schedule_start):
            arguments = (callback, reset_num_timesteps, tb_log_name or self.algorithm_name, progress_bar)
            total_timesteps, callback = self._setup_learn(total_timesteps, *arguments)
            callback.on_training_start(locals(), globals())
            state = self.train_state
            monitor, iteration = CallbackMonitor(state, callback, make_off_policy_locals), 0
            while self.num_timesteps < total_timesteps:
                callback.on_rollout_start()
                callback.update_locals({"replay_buffer": self.replay_buffer, "env": self.env})
                env, transition = self._make_tensor_env(monitor, unnormalise=True)
                context = LoopContext(self.method, state, env, self._normalise_tensors, self.runtime, monitor)
                logs = run_iteration(context, transition, lambda: self.settings)
                if logs is None:
                    break
                callback.on_rollout_end()
                iteration += 1
                if log_interval is not None and iteration % log_interval == 0:
                    self.dump_logs(iteration)
                for name, value in logs.items():  # after the dump, so that callbacks find them, as in PPO
                    self.logger.record(name, value)
            callback.on_training_end()
        return self

    def _normalise_tensors(self, observations: Observations) -> Observations:
        """Apply the current statistics of the environment's `VecNormalize`, if it has one."""
        if self._vec_normalize_env is None or (normalisation := self.normalisation) is None:
            return observations
        normalised = dict(observations)
        for name, moments in normalisation.moments.items():
            tensor = observations[name]
            mean, variance = (torch.tensor(moment, device=tensor.device) for moment in moments[:2])
            normalised[name] = normalise_values(tensor, mean, variance, normalisation.options).to(tensor.dtype)
        return normalised

    def _resolve_policy(self, policy: Any) -> tuple[str, Any]:
        return super()._resolve_policy("MemoryPolicy" if policy is MemoryPolicy else policy)

    def _setup_model(self) -> None:
        self.train_state.reward_scaler = RewardScaler(max(HISTORY_LENGTH, self.settings.buffer_size // ITERATION_STEPS))
        super()._setup_model()

    def _prepare_storage(self) -> None:
        """Allocate a replay buffer for the settings, and move into it what the current one holds."""
        if self._vec_normalize_env is not None and not self.normalisation.is_outermost():  # type: ignore[union-attr]
            raise ValueError(
                f"{self.algorithm_name} stores observations before normalisation, so VecNormalize must be outside "
                "the wrappers that change their shape: VecNormalize(VecFrameStack(env, n_stack))"
            )
        settings, policy, previous = self.settings, self.policy, self.replay_buffer
        mask_size = sum(policy.input_checker.action_choices) if self.uses_masks else 0
        zero_action = policy.network.head.make_zero_actions(1)[0].numpy(force=True)
        columns = describe_columns(self.observation_space, zero_action, mask_size)
        if previous is not None and (previous.columns, previous.capacity) == (columns, settings.buffer_size):
            return
        slot_bytes = count_slot_bytes(columns)
        check_fits({"the replay (lower buffer_size)": slot_bytes * settings.buffer_size}, torch.device("cpu"))
        longest_episode = min(self.longest_episode + 1, MAX_SEQUENCE_LENGTH)
        length, rows, _ = choose_batch_shape(settings, longest_episode, policy.options.horizon)
        footprint = Footprint.sum(memory.backbone.footprint() for memory in policy.get_memories())
        batch_bytes = {"a batch's observations (lower batch_size)": 4 * slot_bytes * length * rows}
        check_fits(footprint.estimate_bytes(4 * (rows + settings.n_envs), length * rows, 5) | batch_bytes, self.device)
        self.replay_buffer = SequenceReplay(columns, settings.buffer_size)
        if previous is not None:
            self.replay_buffer.load_state_dict(previous.state_dict())

    def resume(self, saved: Checkpoint, env: Any, force_reset: bool) -> None:
        super().resume(saved, env, force_reset)
        if saved.contents["replay"] and not force_reset:
            with archive.wrap_format_errors(saved.path, "a replay"):
                self._load_replay(saved.contents["replay"])

    def _load_replay(self, saved: dict[str, Any]) -> None:
        self._prepare_storage()
        self.replay_buffer.load_state_dict(migrate_replay(saved, self.normalisation))

    def save_replay_buffer(self, path: Any) -> None:
        """As in SB3, but the file is an archive like a checkpoint, and not a pickle."""
        self._prepare_storage()
        archive.write(get_zip_path(path), {"replay": self.replay_buffer.state_dict()})

    def load_replay_buffer(self, path: Any) -> None:
        """Replace the replay buffer by a saved one, or by as many of its newest steps as `buffer_size` allows."""
        saved = archive.read(get_zip_path(path), classes=())
        with archive.wrap_format_errors(path, "a replay"):
            self._load_replay(saved["replay"])
        self.replay_buffer.end_episodes()
