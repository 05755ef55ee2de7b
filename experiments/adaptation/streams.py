"""Streams: long continuing episodes with regime switches, and the log that is kept while one runs."""

import dataclasses
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector.utils import batch_space
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from recallrl.agents.networks.probe import Probe
from recallrl.common.checks import check_counts, check_range, import_reference
from recallrl.common.spaces import get_action_choices
from recallrl.envs import make_env
from recallrl.envs.adapters.conversion import get_attribute, get_time_limit
from recallrl.envs.tasks.switching import SwitchingTask
from recallrl.experiments import builders, user_code
from recallrl.experiments.adaptation.recovery import Trace, compute_metrics
from recallrl.experiments.config import TrainConfig

STATE_KEPT, ONLINE = "memory kept", "learning online"
RESET_AT_SWITCH, RESET_EVERY_STEP = "wiped at the switch", "wiped every step"
LONG = "long"
N_ENVS, PROBE_INTERVAL, DEFAULT_WINDOW = 32, 7, 10
SCHEDULE_KEYS = {"times", "period", "hazard"}
MAX_EPISODE_LENGTH, FALLBACK_EPISODE_LENGTH = 10_000, 500


@dataclass(frozen=True)
class Protocol:
    streams: dict[str, dict[str, Any]] | None = None
    """Environment arguments by stream name; by default those that the task declares. All conditions use the first."""
    steps: int | None = None
    """The length of a stream; by default 4 training episodes."""
    long: int = 100
    """The length of the long stream, in training episodes; 0 disables it."""
    window: int | None = None
    env: Any = None
    """An environment with the training environment's spaces, to use instead. It inherits none of its arguments."""
    wrappers: Sequence[Any] | None = None
    """By default the wrappers used in training."""
    oracle: Any = None
    """A function, or its module:name, from an observation and its environment to the best action."""


class HideEpisodeEnds(VecEnvWrapper):
    """Hides the ends of episodes, so that the agent's state persists through the stream."""

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        observation, rewards, dones, infos = self.venv.step_wait()
        for index in dones.nonzero()[0]:
            if "regime" in self.venv.reset_infos[index]:  # the regime of the next step
                infos[index]["regime"] = self.venv.reset_infos[index]["regime"]
            for key in ("episode", "terminal_observation", "TimeLimit.truncated"):
                infos[index].pop(key, None)
        return observation, rewards, np.zeros_like(dones), infos


@dataclass(frozen=True)
class Stream:
    name: str
    env: str
    env_kwargs: dict[str, Any]
    steps: int
    window: int
    conditions: tuple[str, ...]
    wrappers: tuple[str, ...] = ()
    oracle: str | None = None

    def make_env(self, seed: int, outer_wrappers: Sequence[Any] = ()) -> VecEnv:
        wrappers, seed = [*self.wrappers, *outer_wrappers], builders.compute_eval_seed(seed)
        env = make_env(self.env, N_ENVS, seed, wrappers=wrappers, workers=1, **self.env_kwargs)
        return env if is_switching_task(env) else HideEpisodeEnds(env)


class RandomPolicy:
    """Samples uniformly from the actions that each environment of `env` allows."""

    def __init__(self, env: VecEnv, seed: int) -> None:
        self.env = env
        self.space = batch_space(env.action_space, env.num_envs)
        self.space.seed(seed)
        self.choices = get_action_choices(env.action_space) if is_masking_supported(env) else []

    def act(self) -> np.ndarray:
        actions = self.space.sample()
        if not self.choices:
            return actions
        masks = get_action_masks(self.env).reshape(self.env.num_envs, -1)
        entries = np.split(self.space.np_random.random(masks.shape) + masks, np.cumsum(self.choices)[:-1], axis=1)
        indices = np.stack([scores.argmax(axis=1) for scores in entries], axis=1).reshape(actions.shape)
        return (indices + getattr(self.env.action_space, "start", 0)).astype(actions.dtype)


class StreamLog:
    def __init__(self) -> None:
        self.steps: list[tuple[np.ndarray, ...]] = []
        self.regimes: list[Any] = [None] * N_ENVS
        self.has_scores = False
        self.norms: list[float] = []
        self.gates: list[float] = []

    def add(self, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]) -> np.ndarray:
        """Log a step, and return a mask of the environments whose regime switched."""
        if "regime" not in infos[0]:
            raise ValueError("this environment has no switches: its info lacks 'regime'; see recallrl.envs.Switching")
        regimes = [None if done else info["regime"] for done, info in zip(dones.tolist(), infos, strict=True)]
        pairs = zip(self.regimes, regimes, strict=True)
        switched = np.array([old is not None and new is not None and old != new for old, new in pairs])
        self.regimes = regimes
        self.has_scores = self.has_scores or any("score" in info for info in infos)
        scores = np.array([info.get("score") for info in infos], dtype=float)  # NaN where no trial ended
        self.steps.append((rewards.copy(), scores, switched, dones))
        return switched

    def select_resets(self, condition: str) -> np.ndarray:
        """Return a mask of the environments whose state `condition` resets after the last step."""
        _, _, switched, dones = self.steps[-1]
        return dones | {STATE_KEPT: False, RESET_AT_SWITCH: switched, RESET_EVERY_STEP: True}[condition]

    def is_probe_due(self) -> bool:
        """Return whether to probe the next step. Probing is periodic, since it slows a core several times."""
        return (len(self.steps) + 1) % PROBE_INTERVAL == 0

    def add_probe(self, probe: Probe) -> None:
        self.norms.append(probe.memory().norm(dim=1).max().item())
        if (gates := probe.gates()) is not None:
            self.gates.append(gates.mean().item())

    def build_trace(self) -> Trace:
        rewards, scores, switches, ends = map(np.stack, zip(*self.steps, strict=True))
        return Trace(rewards, scores if self.has_scores else rewards.astype(float), switches, ends)

    def compute_metrics(self, window: int) -> dict[str, Any]:
        decile_size = max(1, len(self.norms) // 10)
        return compute_metrics(self.build_trace(), window) | {
            "state_norm": max(self.norms, default=None),
            "state_norm_first": max(self.norms[:decile_size], default=None),
            "state_norm_last": max(self.norms[-decile_size:], default=None),
            "gate": float(np.mean(self.gates)) if self.gates else None,
        }


def is_switching_task(env: VecEnv) -> bool:
    """Return whether `env` is a built-in switching task, whose `length` argument sets the episode length."""
    return isinstance(getattr(env, "task", None), SwitchingTask)


def _measure_episode_length(env: VecEnv) -> int:
    """Return the length of the longest random episode, with one episode in each environment."""
    env.reset()
    policy, ended = RandomPolicy(env, 0), np.zeros(env.num_envs, dtype=bool)
    for step in range(1, MAX_EPISODE_LENGTH + 1):
        _, _, dones, _ = env.step(policy.act())
        ended |= dones
        if ended.all():
            return step
    return FALLBACK_EPISODE_LENGTH


def _check_stream(trained: TrainConfig, stream: Stream) -> None:
    """Raise unless `stream` has the spaces of training, and switches under random actions."""
    unstacked = dataclasses.replace(trained, frame_stack=None)
    with closing(builders.make_envs(unstacked)) as training_env, closing(stream.make_env(0)) as env:
        for name in ("observation_space", "action_space"):
            if (expected := getattr(training_env, name)) != (actual := getattr(env, name)):
                raise ValueError(f"the agents' {name} is {expected}, but the stream {stream.name} has {actual}")
        env.reset()
        policy, log = RandomPolicy(env, 0), StreamLog()
        if not any(log.add(*env.step(policy.act())[1:]).any() for _ in range(stream.steps)):
            raise ValueError(f"no switch happens in {stream.steps:,} steps of {stream.env} with {stream.env_kwargs}")


def build_streams(trained: TrainConfig, protocol: Protocol) -> list[Stream]:
    """Return the streams. Each is run with random actions, so that one without a switch fails before training."""
    check_range(0, 10**6, long=protocol.long)
    overrides: dict[str, Any] = {"frame_stack": None, "env_workers": 1}
    overrides |= {} if protocol.env is None else {"env": protocol.env, "env_kwargs": {}}
    overrides |= {} if protocol.wrappers is None else {"wrappers": protocol.wrappers}
    config = dataclasses.replace(trained, **user_code.replace_with_references(overrides))
    oracle = protocol.oracle and user_code.get_reference(protocol.oracle)
    if oracle:
        import_reference("oracle", oracle)
    with closing(builders.make_envs(config, n_envs=8, seed=0)) as env:
        declared, declared_window = get_attribute(env, "adaptation_streams"), get_attribute(env, "adaptation_window")
        takes_length = is_switching_task(env)
        length = get_time_limit(env) or _measure_episode_length(env)
    default_streams: dict[str, Any] = {"trained" if protocol.env is None else config.env: {}} | (declared or {})
    steps = 4 * length if protocol.steps is None else protocol.steps
    window = (declared_window or DEFAULT_WINDOW) if protocol.window is None else protocol.window
    check_counts(steps=steps, window=window)

    def build_stream(name: str, overrides: dict[str, Any], steps: int, *conditions: str) -> Stream:
        replaced = SCHEDULE_KEYS if overrides.keys() & SCHEDULE_KEYS else ()
        options = {key: value for key, value in config.env_kwargs.items() if key not in replaced} | overrides
        if takes_length:
            options["length"] = steps
        return Stream(name, config.env, options, steps, window, conditions, config.wrappers, oracle)

    (first_name, first_overrides), *others = (protocol.streams or default_streams).items()
    streams = [build_stream(first_name, first_overrides, steps, STATE_KEPT, RESET_AT_SWITCH, RESET_EVERY_STEP, ONLINE)]
    streams += [build_stream(name, overrides, steps, STATE_KEPT) for name, overrides in others]
    for stream in streams:
        _check_stream(trained, stream)
    if protocol.long:
        streams.append(build_stream(LONG, first_overrides, protocol.long * length, STATE_KEPT))
    return streams
