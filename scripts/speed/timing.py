"""Times one agent on one workload. Each measurement needs its own process, so that peak memory is its own."""

import math
import statistics
import sys
import time
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import psutil
import torch
from gymnasium.wrappers import FlattenObservation
from minigrid.wrappers import ImgObsWrapper
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import FakeImageEnv

from recallrl.agents import Actor, MemoryPPO
from recallrl.envs import make_env
from recallrl.experiments.baselines.recurrent_ppo import process_sequence_fused
from recallrl.memory_cores import CORES

IMAGE_ENV = "84 x 84 images"
PHASES = ("environment", "acting", "update")
PEERS = ("stock", "patched")
MIN_SAMPLE_SECONDS = 0.7
DEFAULTS_SUFFIX = ", whole recipe"
STANDARD_PPO = {"optimizer": "adam", "previous_action": False, "predict_reward": False, "action_memory": False}
STANDARD_PPO |= {"observation_changes": False, "episode_value": False}


@dataclass(frozen=True)
class Workload:
    env: str
    n_envs: int
    n_steps: int
    batch_size: int
    n_epochs: int = 4
    width: int | None = 64
    """None is RecurrentPPO's default network: an LSTM of 256 each for actor and critic."""


@dataclass(frozen=True)
class AgentSpec:
    agent: str
    """One of `PEERS`, "lstm policy" for the peer's exact network under MemoryPPO, or a core under MemoryPolicy.

    A core trains with standard PPO and Adam, as the peers do, unless its name ends in `DEFAULTS_SUFFIX`.
    """
    threads: int | None = None
    options: dict[str, Any] = field(default_factory=dict)


def _make_env(workload: Workload, is_peer: bool) -> Any:
    if workload.env == IMAGE_ENV:
        return make_vec_env(lambda: FakeImageEnv(n_channels=4, channel_first=True), workload.n_envs)
    if not workload.env.startswith(("MiniGrid", "recallrl/")):
        return make_vec_env(workload.env, workload.n_envs)
    if is_peer:
        return make_vec_env(lambda: FlattenObservation(ImgObsWrapper(gym.make(workload.env))), workload.n_envs)
    return make_env(workload.env, workload.n_envs)


def build_model(workload: Workload, spec: AgentSpec, device: str) -> Any:
    is_peer = spec.agent in PEERS
    policy, network = "CnnLstmPolicy" if workload.env == IMAGE_ENV else "MlpLstmPolicy", {}
    if width := workload.width:
        network = {"lstm_hidden_size": width, "net_arch": [width], "shared_lstm": True, "enable_critic_lstm": False}
    settings = {name: getattr(workload, name) for name in ("n_steps", "batch_size", "n_epochs")} | spec.options
    if spec.agent.endswith(DEFAULTS_SUFFIX):
        policy, network = "MemoryPolicy", {"core": spec.agent.removesuffix(DEFAULTS_SUFFIX)}
        del settings["n_epochs"]
    elif not is_peer and spec.agent != "lstm policy":
        policy, network = "MemoryPolicy", {"core": spec.agent, "critic_memory": "shared"} | STANDARD_PPO
        network |= {"hidden_size": width} if width else {}
        settings |= {"barrier_coef": 0, "novelty_bonus": 0, "advantage_window": 0}
    algorithm: Any = RecurrentPPO if is_peer else MemoryPPO
    model = algorithm(policy, _make_env(workload, is_peer), policy_kwargs=network, seed=0, device=device, **settings)
    if spec.agent == "patched":
        model.policy._process_sequence = process_sequence_fused
    return model


def _get_peak_bytes(device: str) -> int:
    if device != "cpu":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource  # Unix only

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def time_training(workload: Workload, spec: AgentSpec, repeats: int, device: str) -> dict[str, Any]:
    torch.set_num_threads(spec.threads or torch.get_num_threads())
    # A minimal run first, so that loading code adds to neither the time nor the peak memory.
    warmup_model = build_model(Workload(workload.env, 2, 4, 8, 1, workload.width), spec, device)
    with closing(warmup_model.env):
        warmup_model.learn(8)
    del warmup_model
    peak_before = _get_peak_bytes(device)
    model = build_model(workload, spec, device)
    with closing(model.env):
        measurements = time_iterations(model, workload.n_envs * workload.n_steps, repeats, device)
    return measurements | {"peak_mb": (_get_peak_bytes(device) - peak_before) / 2**20}


def time_iterations(model: Any, steps: int, repeats: int, device: str) -> dict[str, float]:
    """Return the median speed of an iteration of `steps`, after two of warm-up, and the time fraction by phase."""
    totals: dict[str, float] = defaultdict(float)

    def add_timer(owner: Any, name: str, phase: str) -> None:
        method = getattr(owner, name)

        def call_timed(*args: Any, **kwargs: Any) -> Any:
            start_time = time.perf_counter()
            result = method(*args, **kwargs)
            if device != "cpu" and phase != "environment":
                torch.cuda.synchronize(device)
            totals[phase] += time.perf_counter() - start_time
            return result

        setattr(owner, name, call_timed)

    # The timers precede the warm-up, since the model may keep references to these methods.
    add_timer(model.env, "step_arrays" if hasattr(model.env, "step_arrays") else "step", "environment")
    add_timer(model, "collect_rollouts", "acting")
    add_timer(model, "train", "update")
    model.learn(2 * steps)
    totals.clear()
    seconds: list[float] = []
    while len(seconds) < repeats:
        # Short iterations are timed several at a time, to amortise the start-up of `learn`.
        iterations = math.ceil(MIN_SAMPLE_SECONDS / seconds[-1]) if seconds else 1
        start_time = time.perf_counter()
        model.learn(iterations * steps, reset_num_timesteps=False)
        seconds.append((time.perf_counter() - start_time) / iterations)
    totals["acting"] -= totals["environment"]
    fractions = {phase: totals[phase] / sum(totals.values()) for phase in PHASES}
    return {"steps_per_second": steps / statistics.median(seconds), **fractions}


def time_predict(workload: Workload, spec: AgentSpec, repeats: int, device: str) -> dict[str, Any]:
    """Time `Actor.act`, which is `predict` with the state carried between calls. Cores have their default options."""
    torch.set_num_threads(spec.threads or torch.get_num_threads())
    model = build_model(workload, AgentSpec(spec.agent + DEFAULTS_SUFFIX) if spec.agent in CORES else spec, device)
    model.env.close()
    observation, actor, seconds = model.observation_space.sample(), Actor(model), []
    for _ in range(100 + 1000 * repeats):
        start_time = time.perf_counter()
        actor.act(observation)
        seconds.append(time.perf_counter() - start_time)
    return {"steps_per_second": 1 / statistics.median(seconds[100:])}
