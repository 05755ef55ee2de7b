"""An SB3 `VecEnv` as a `TensorEnv`. Everything that the environment returns is validated here."""

from collections.abc import Callable
from itertools import starmap, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from torch import Tensor

from recallrl.envs.adapters.conversion import get_action_masks
from recallrl.envs.adapters.validation import InputChecker, check_finite, to_tensor
from recallrl.envs.tensor_env import Observations, TensorEnv, Transition
from recallrl.envs.vector.batched import BatchedEnv


class Episode(NamedTuple):
    """A finished episode. A field is None if the environment does not report it."""

    summary: dict[str, Any] | None  # `Monitor`'s info["episode"]
    is_success: Any


def list_episodes(dones: np.ndarray, infos: Any) -> list[Episode]:
    """Return the episodes that a `VecEnv`'s step finished."""
    final_infos = [infos[row] for row in dones.nonzero()[0].tolist()]
    return [Episode(info.get("episode"), info.get("is_success")) for info in final_infos if not info.get("filler")]


class VecStep(NamedTuple):
    """One step as the `VecEnv` returned it."""

    actions: np.ndarray
    observation: Any
    rewards: np.ndarray
    dones: np.ndarray
    infos: Any  # None unless `needs_infos`
    observed_rewards: np.ndarray
    truncated: np.ndarray
    is_padding: np.ndarray
    final_observation: Any  # a whole batch, or None if no row is truncated
    episodes: list[Episode]


class VecEnvAdapter(TensorEnv):
    """
    :param on_step: called after each step, before its conversion. It may change the arrays in place.
    :param needs_infos: if false, `on_step` neither reads `infos` nor changes arrays, which speeds up our batched tasks.
    :param use_masks: query the environment's `action_masks()` after each step.
    :param unnormalise: undo a `VecNormalize`, for a replay buffer that outlives its present statistics.
    """

    def __init__(
        self,
        venv: VecEnv,
        checker: InputChecker,
        device: torch.device,
        on_step: Callable[[VecStep], None] = lambda _: None,
        needs_infos: bool = True,
        use_masks: bool = False,
        unnormalise: bool = False,
    ) -> None:
        self.venv, self.checker, self.device, self.on_step = venv, checker, device, on_step
        self.num_envs, self.action_space = venv.num_envs, venv.action_space
        self.observation_space = checker.observation_space
        self.use_masks, self.normaliser = use_masks, unwrap_vec_normalize(venv)
        self.undone_normaliser = self.normaliser if unnormalise else None
        self.skips_infos = type(venv) is BatchedEnv and not needs_infos
        self.dtypes = [(name, leaf.dtype) for name, leaf in checker.leaves.items()]
        self.no_rows = np.zeros(self.num_envs, bool)
        self.no_rows_tensor = torch.zeros(self.num_envs, dtype=torch.bool, device=device)

    def step(self, actions: Tensor) -> Transition:
        array = self.checker.to_action_array(actions)
        if self.skips_infos:
            return self._step_batched(array)
        step = self._step_with_infos(array)
        check_finite("the environment's reward", step.rewards)
        original_rewards = step.rewards.copy() if self.undone_normaliser else None
        self.on_step(step)

        rewards, final = step.rewards, step.final_observation
        if normaliser := self.undone_normaliser:
            rewards = step.observed_rewards + normaliser.unnormalize_reward(rewards - original_rewards)
            final = None if final is None else normaliser.unnormalize_obs(final)
        return Transition(
            self._convert_observation(step.observation),
            to_tensor(rewards.astype(np.float32), self.device),
            to_tensor(step.observed_rewards, self.device),
            self._convert_flags(step.dones),
            self._convert_flags(step.truncated),
            self._convert_flags(step.is_padding),
            self._get_masks(),
            None if final is None else self._to_tensors(final),
        )

    def make_transition(
        self, observation: Any, rewards: np.ndarray, dones: np.ndarray, truncated: np.ndarray
    ) -> Transition:
        """Return the transition to continue from, given what the environment last returned."""
        reward_tensor = to_tensor(rewards.astype(np.float32), self.device)
        flags = map(self._convert_flags, (dones, truncated, self.no_rows))
        observations = self._convert_observation(observation)
        return Transition(observations, reward_tensor, reward_tensor, *flags, self._get_masks())  # type: ignore[call-arg, arg-type]

    def _step_batched(self, actions: np.ndarray) -> Transition:
        """Our own tasks return new and valid arrays, so this only wraps them."""
        observation, rewards, terminated, truncated, final, summaries, successes = self.venv.step_arrays(actions)  # type: ignore[attr-defined]
        dones, episodes, no_rows = self.no_rows, [], self.no_rows
        if summaries:
            dones, episodes = terminated | truncated, list(starmap(Episode, zip_longest(summaries, successes or ())))
        if not (summaries and truncated.any()):
            truncated, final = no_rows, None
        self.on_step(VecStep(actions, observation, rewards, dones, None, rewards, truncated, no_rows, final, episodes))
        reward_tensor = to_tensor(rewards, self.device)
        flags = self._convert_flags(dones), self._convert_flags(truncated), self.no_rows_tensor
        final = None if final is None else self._wrap_arrays(final)
        return Transition(self._wrap_arrays(observation), reward_tensor, reward_tensor, *flags, None, final)

    def _wrap_arrays(self, observation: Any) -> Observations:
        arrays = observation if isinstance(observation, dict) else {"": observation}
        return {name: to_tensor(arrays[name].astype(dtype, copy=False), self.device) for name, dtype in self.dtypes}

    def _step_with_infos(self, actions: np.ndarray) -> VecStep:
        observation, rewards, dones, infos = self.venv.step(actions)
        rewards, dones = np.asarray(rewards), np.asarray(dones, bool)
        observed = np.array(rewards if self.normaliser is None else self.normaliser.get_original_reward(), np.float32)
        truncated = is_padding = self.no_rows
        final: Any = None
        for row in (ended_rows := dones.nonzero()[0].tolist()):
            info = infos[row]
            if info.get("filler"):
                is_padding = is_padding | (np.arange(self.num_envs) == row)
            elif info.get("TimeLimit.truncated") and info.get("terminal_observation") is not None:
                if final is None:
                    truncated, final = self.no_rows.copy(), self.checker.check_observations(observation)[0]
                truncated[row] = True
                for name, array in self.checker.check_observations(info["terminal_observation"])[0].items():
                    final[name][row] = array[0]
        final, episodes = final and final.get("", final), list_episodes(dones, infos) if ended_rows else []
        return VecStep(actions, observation, rewards, dones, infos, observed, truncated, is_padding, final, episodes)

    def _convert_observation(self, observation: Any) -> Observations:
        return self._to_tensors(self.undone_normaliser.get_original_obs() if self.undone_normaliser else observation)

    def _to_tensors(self, observation: Any) -> Observations:
        arrays, _ = self.checker.check_observations(observation)
        return {name: to_tensor(array, self.device) for name, array in arrays.items()}

    def _convert_flags(self, flags: np.ndarray) -> Tensor:
        return self.no_rows_tensor if flags is self.no_rows else to_tensor(np.array(flags, bool), self.device)

    def _get_masks(self) -> Tensor | None:
        if not self.use_masks:
            return None
        masks = get_action_masks(self.venv)
        if masks is None:
            masks = np.ones((self.num_envs, sum(self.checker.action_choices)), bool)
        return to_tensor(self.checker.check_masks(masks, self.num_envs), self.device)
