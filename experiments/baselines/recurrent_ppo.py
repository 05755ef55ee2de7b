"""sb3-contrib's `RecurrentPPO`, with the budget, preprocessing and reward shaping of recallrl's agents."""

import math
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn
from torch import Tensor, nn

from recallrl.agents.checkpoint.migration import migrate_novelty, migrate_task_statistics
from recallrl.agents.defaults.schedules import choose_novelty_bonus, should_reward_novelty
from recallrl.agents.networks.encoders import get_code_range
from recallrl.agents.networks.standardiser import Standardiser
from recallrl.agents.novelty import EpisodicNovelty, hash_observations
from recallrl.agents.task_statistics import TaskStatistics
from recallrl.common import archive
from recallrl.common.devices import resolve_device
from recallrl.common.schedules import compute_annealing_factor
from recallrl.common.spaces import get_action_choices, get_named_arrays, get_named_spaces
from recallrl.envs.vector.batched import BatchedEnv
from recallrl.experiments.baselines.frame_stack import is_cnn_image
from recallrl.experiments.config import TrainConfig

Arrays = dict[str, np.ndarray]
SHARED_SETTINGS = (
    *("n_steps", "batch_size", "n_epochs", "gamma", "gae_lambda", "clip_range", "clip_range_vf", "normalize_advantage"),
    *("ent_coef", "vf_coef", "max_grad_norm", "use_sde", "sde_sample_freq", "target_kl", "seed"),
)


def process_sequence_fused(features: Tensor, state: tuple[Tensor, Tensor], starts: Tensor, lstm: nn.LSTM) -> Any:
    """Run `lstm` in one call. RecurrentPPO's buffer splits sequences at episode starts, so one mask suffices."""
    batch = state[0].shape[1]
    mask = 1 - starts.view(batch, -1)[:, :1]
    output, state = lstm(features.view(batch, -1, lstm.input_size).transpose(0, 1), (state[0] * mask, state[1] * mask))
    return output.transpose(0, 1).flatten(0, 1), state


def encode_one_hot(codes: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return the concatenated one-hot encodings: [batch, entries] -> [batch, sum(high - low + 1)]."""
    counts = high.astype(int) - low + 1
    columns = codes.clip(low, high) - low + counts.cumsum() - counts
    vectors = np.zeros((len(codes), counts.sum()), np.float32)
    np.put_along_axis(vectors, columns, 1, axis=1)
    return vectors


class NoveltyBonus:
    """A reward for each observation's first occurrence in an episode. Scaled as in `MemoryPPO`, one rollout later."""

    def __init__(self, n_envs: int, explicit_scale: float | None, fraction: float, decay_steps: int) -> None:
        self.explicit_scale, self.fraction, self.decay_steps = explicit_scale, fraction, decay_steps
        self.scale = explicit_scale or 0.0
        self.novelty, self.statistics = EpisodicNovelty(torch.arange(n_envs)), TaskStatistics()
        self.statistics.start_episodes(n_envs, torch.device("cpu"))
        self.last_hashes = torch.zeros(1, n_envs, dtype=torch.long)
        self.rollout: list[tuple[Tensor, ...]] = []

    def detect_novelty(self, arrays: Arrays, dones: np.ndarray) -> Tensor:
        hashes = hash_observations({name: torch.tensor(array[None]) for name, array in arrays.items()})
        starts = torch.from_numpy(np.stack([np.zeros_like(dones), dones]))
        is_novel = self.novelty.update(torch.cat([self.last_hashes, hashes]), starts)[0]
        self.last_hashes = hashes
        return is_novel

    def __call__(self, arrays: Arrays, rewards: np.ndarray, dones: np.ndarray) -> np.ndarray:
        """Return `rewards` plus the bonus."""
        is_novel = self.detect_novelty(arrays, dones)
        self.rollout.append((torch.tensor(rewards), torch.tensor(dones), is_novel))
        return rewards + np.float32(self.scale) * is_novel.numpy()

    def update_scale(self, step: int) -> None:
        rewards, dones, is_novel = map(torch.stack, zip(*self.rollout, strict=True))
        self.rollout = []
        self.statistics.update(rewards, dones, truncated=torch.zeros_like(dones))
        self.statistics.update_novelty(is_novel, dones, rewards)
        remaining = max(0, 1 - step / self.decay_steps)
        scale = choose_novelty_bonus(self.statistics, self.explicit_scale, self.fraction, remaining)
        self.scale = scale if should_reward_novelty(self.statistics, self.explicit_scale) else 0.0


class BaselineEnv(VecEnvWrapper):
    """Applies the observation encoding and action scaling of recallrl's agents, and in training the novelty bonus.

    The observation is one vector: one-hot categories (SB3 would treat MiniGrid's codes as magnitudes), the previous
    action, and standardised numeric inputs, with the previous reward last. Images stay separate, for the CNN.
    """

    def __init__(self, venv: VecEnv, config: TrainConfig, bonus: NoveltyBonus | None = None) -> None:
        super().__init__(venv)
        self.config, self.bonus = config, bonus
        leaves = get_named_spaces(venv.observation_space)
        self.images = {name: leaf for name, leaf in leaves.items() if is_cnn_image(leaf)}
        self.ranges = {name: bounds for name, leaf in leaves.items() if (bounds := get_code_range(leaf)) is not None}
        self.numeric_names = [name for name in leaves if name not in self.images and name not in self.ranges]
        numeric_size = sum(math.prod(leaves[name].shape) for name in self.numeric_names)
        self.standardiser = Standardiser(numeric_size + bool(config.previous_reward), torch.float64)
        self.pending_inputs: list[np.ndarray] | None = None  # since the last update; None freezes the statistics

        if isinstance(venv.action_space, spaces.Box):
            self.action_space = spaces.Box(-1, 1, venv.action_space.shape, np.float32)
        self.actions = np.array([self.action_space.sample()] * self.num_envs)
        sample = get_named_arrays(venv.observation_space.sample(), self.venv.observation_space)
        size = self._encode_vectors(sample, [0], np.zeros(1), np.ones(1, bool)).shape[1]
        self.observation_space = self._add_images(spaces.Box(-np.inf, np.inf, (size,), np.float32), leaves)
        if self.images:
            self.observation_space = spaces.Dict(self.observation_space)
        self.pending_inputs = []

    def wrap_for_evaluation(self, venv: VecEnv) -> "BaselineEnv":
        env = BaselineEnv(venv, self.config)
        env.standardiser, env.pending_inputs = self.standardiser, None
        return env

    def update_statistics(self) -> None:
        """Update the standardiser. Called between rollouts, as in recallrl's agents."""
        if self.pending_inputs and self.pending_inputs[0].size:
            self.standardiser.update(torch.from_numpy(np.concatenate(self.pending_inputs)))
        self.pending_inputs = []

    def _add_images(self, vector: Any, by_name: dict[str, Any]) -> Any:
        images = {f"picture_{index}": by_name[name] for index, name in enumerate(self.images)}
        return images | {"vector": vector} if images else vector

    def _encode_vectors(self, arrays: Arrays, env_indices: Any, rewards: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Encode the environments `env_indices`. The previous action and reward are zero at an episode start."""
        flat = {name: array.reshape(len(env_indices), -1) for name, array in arrays.items()}
        not_start = ~starts[:, None]
        pieces = [np.zeros((len(env_indices), 1))]  # so that the vector is never empty
        pieces += [encode_one_hot(flat[name], *bounds) for name, bounds in self.ranges.items()]
        if self.config.previous_action:
            space, actions = self.action_space, self.actions[env_indices].reshape(len(env_indices), -1)
            if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
                first = np.ravel(space.start)
                actions = encode_one_hot(actions, first, first + get_action_choices(space) - 1)
            pieces.append(actions * not_start)
        parts = [flat[name] for name in self.numeric_names]
        if self.config.previous_reward:
            parts.append(rewards[:, None] * not_start)
        numeric = np.concatenate([np.zeros((len(env_indices), 0)), *parts], axis=1)
        if self.pending_inputs is not None:
            self.pending_inputs.append(numeric)
        pieces.append(self.standardiser(torch.from_numpy(numeric)).numpy())
        return np.concatenate(pieces, axis=1, dtype=np.float32)

    def _encode_observation(self, observation: Any, rewards: np.ndarray, starts: np.ndarray) -> Any:
        arrays = get_named_arrays(observation, self.venv.observation_space)
        return self._add_images(self._encode_vectors(arrays, range(self.num_envs), rewards, starts), arrays)

    def reset(self) -> Any:
        observation, starts = self.venv.reset(), np.ones(self.num_envs, bool)
        if self.bonus:
            self.bonus.detect_novelty(get_named_arrays(observation, self.venv.observation_space), starts)
        return self._encode_observation(observation, np.zeros(self.num_envs), starts)

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = np.asarray(actions)
        if isinstance(space := self.venv.action_space, spaces.Box):
            rescaled = space.low + (self.actions + 1) / 2 * (space.high - space.low)
            actions = rescaled.clip(space.low, space.high).astype(space.dtype)
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        observation, rewards, dones, infos = self.venv.step_wait()
        for index in dones.nonzero()[0]:
            arrays = get_named_arrays(infos[index]["terminal_observation"], self.venv.observation_space)
            (vector,) = self._encode_vectors(arrays, [index], rewards[[index]], np.zeros(1, bool))
            infos[index]["terminal_observation"] = self._add_images(vector, arrays)
        encoded = self._encode_observation(observation, rewards, dones)
        if self.bonus:
            rewards = self.bonus(get_named_arrays(observation, self.venv.observation_space), rewards, dones)
        return encoded, rewards, dones, infos


class Baseline(RecurrentPPO):
    """`RecurrentPPO` with resumable checkpoints that contain no pickle."""

    env: Any
    _last_lstm_states: Any

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> bool:
        # Capture the RNG states here, because gSDE samples its noise before the callback that saves.
        numpy_state: Any = np.random.get_state()
        name, keys, *rest = numpy_state
        self.generators = {"torch": torch.get_rng_state(), "numpy": (name, keys.astype(np.int64), *rest)}
        return super().collect_rollouts(*args, **kwargs)

    def train(self) -> None:
        super().train()
        self.env.update_statistics()
        if self.env.bonus:
            self.env.bonus.update_scale(self.num_timesteps)

    def save(self, path: Any, resumable: bool = True) -> None:  # type: ignore[override]
        scaler, bonus, env = self.get_vec_normalize_env(), self.env.bonus, self.env.unwrapped
        contents = {
            "parameters": self.get_parameters(),
            "counters": {"num_timesteps": self.num_timesteps, "_n_updates": self._n_updates},
            "generators": self.generators,
            "reward_scale": scaler and vars(scaler.ret_rms),
            "standardiser": self.env.standardiser.state_dict(),
            "bonus": bonus and (bonus.scale, vars(bonus.statistics)),
        }
        if isinstance(env, BatchedEnv):  # other environments begin new episodes
            contents["episodes"] = {
                "env": env.state_dict(),
                "observation": self._last_obs,
                "starts": self._last_episode_starts,
                "states": [list(state) for state in self._last_lstm_states],
                "returns": scaler and scaler.returns,
                "novelty": bonus and (vars(bonus.novelty), bonus.last_hashes),
            }
        archive.write(path, contents)

    def restore(self, path: Path) -> Self:
        saved, scaler, bonus = archive.read(path, []), self.get_vec_normalize_env(), self.env.bonus
        self.set_parameters(saved["parameters"])
        vars(self).update(saved["counters"])
        torch.set_rng_state(saved["generators"]["torch"])
        np.random.set_state(saved["generators"]["numpy"])
        self.env.standardiser.load_state_dict(saved["standardiser"])
        if scaler:
            vars(scaler.ret_rms).update(saved["reward_scale"])
        if bonus:
            bonus.scale, statistics = saved["bonus"]
            bonus.statistics = TaskStatistics(**migrate_task_statistics(statistics))
        if episodes := saved.get("episodes"):
            self.env.unwrapped.load_state_dict(episodes["env"])
            self._last_obs, self._last_episode_starts = episodes["observation"], episodes["starts"]
            states = [tuple(part.to(self.device) for part in state) for state in episodes["states"]]
            self._last_lstm_states = RNNStates(*states)
            if scaler:
                scaler.returns = episodes["returns"]
            if bonus:
                novelty, last_hashes = episodes["novelty"]
                bonus.novelty = EpisodicNovelty(**migrate_novelty(novelty))
                bonus.last_hashes = torch.as_tensor(last_hashes).long()
        return self


def build_model(config: TrainConfig, env: VecEnv) -> Baseline:
    """Build the baseline with its default of separate actor and critic LSTMs: a shared one gets no value gradient.

    `process_sequence_fused` makes it faster without changing what it learns.
    """
    device, rate = resolve_device(config.device), config.learning_rate or 0.0
    width = config.width or config.hidden_size
    network = {"lstm_hidden_size": width, "net_arch": list(config.net_arch or [width]), "activation_fn": nn.ReLU}
    network["log_std_init"] = config.log_std_init
    if isinstance(env.action_space, spaces.Box) and not env.action_space.is_bounded():
        raise ValueError(f"a continuous action space needs finite bounds, got {env.action_space}")
    bonus = None
    if config.novelty_bonus != 0:
        decay_steps = config.novelty_steps or config.steps or 1
        bonus = NoveltyBonus(env.num_envs, config.novelty_bonus, config.novelty_fraction or 0.0, decay_steps)
    env = BaselineEnv(env, config, bonus)
    policy = "MultiInputLstmPolicy" if env.images else "MlpLstmPolicy"
    if config.scale_rewards:
        env = VecNormalize(env, norm_obs=False, gamma=config.gamma or 0.0)
    settings = {name: getattr(config, name) for name in SHARED_SETTINGS}
    schedule = (lambda remaining: rate * compute_annealing_factor(remaining)) if config.anneal else rate
    model = Baseline(policy, env, schedule, policy_kwargs=network, device=device, **settings)
    model.policy._process_sequence = process_sequence_fused  # type: ignore[assignment]
    return model
