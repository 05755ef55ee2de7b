"""Evaluation on each stream: of a trained agent under each condition, and of reference policies."""

import dataclasses
import io
import itertools
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecEnv

from recallrl.agents import Actor
from recallrl.agents.evaluation import fill_missing_masks
from recallrl.agents.networks.probe import attach_probe
from recallrl.common.checks import import_reference
from recallrl.envs.adapters.conversion import get_action_masks, has_attribute
from recallrl.envs.tasks.bandit_references import BayesFilter, SlidingWindowUCB
from recallrl.envs.tasks.switching import SwitchingBandit
from recallrl.experiments import builders
from recallrl.experiments.adaptation.streams import N_ENVS, ONLINE, STATE_KEPT, RandomPolicy, Stream, StreamLog
from recallrl.experiments.baselines.user_policy import PolicyOverride
from recallrl.experiments.config import TrainConfig
from recallrl.experiments.runs import RunDirectory, adapt_to_hardware
from recallrl.experiments.saved_runs import load_model

# Short rollouts in four minibatches, the initial learning rate, and no novelty bonus.
ONLINE_SIZES: dict[str, Any] = {"n_steps": 32, "batch_size": 32 * N_ENVS // 4}
ONLINE_SETTINGS = {"anneal": False, "novelty_bonus": 0.0}
ORACLE, RANDOM = "oracle", "random play"


def _run_frozen(model: Any, env: VecEnv, steps: int, condition: str, deterministic: bool) -> StreamLog:
    actor, log, requires_masks = Actor(model, deterministic), StreamLog(), model.policy.requires_masks
    observation, rewards = env.reset(), np.zeros(N_ENVS)
    for _ in range(steps):
        masks = get_action_masks(env) if requires_masks and has_attribute(env, "action_masks") else None
        with attach_probe(model) if log.is_probe_due() else nullcontext() as probe:
            actions = actor.act(observation, rewards, fill_missing_masks(model, masks, N_ENVS))
        if probe:
            log.add_probe(probe)
        observation, rewards, dones, infos = env.step(actions)
        log.add(rewards, dones, infos)
        actor.reset(log.select_resets(condition))
    return log


def _run_online(model: Any, env: VecEnv, steps: int) -> StreamLog:
    """Continue training on `env`, whose environments all update the same weights, and return the log."""
    log = StreamLog()

    def on_step(variables: dict[str, Any], _: Any) -> bool:
        if log.is_probe_due():
            log.add_probe(probe)
        log.add(variables["rewards"], variables["dones"], variables["infos"])
        return len(log.steps) < steps

    model.set_env(env)
    with attach_probe(model) as probe:
        model.learn(steps * N_ENVS, on_step)
    return log


def evaluate_agent(saved_model: bytes, config: TrainConfig, streams: list[Stream], output_directory: Path) -> None:
    device = adapt_to_hardware(vars(config))["device"]  # a worker may lack the saved device
    algorithm, names = builders.get_algorithm(config), builders.get_setting_names(config)
    online_settings = {name: size for name, size in ONLINE_SIZES.items() if name in algorithm.rollout_settings}
    online_settings |= {name: value for name, value in ONLINE_SETTINGS.items() if name in names}
    rows = []
    for stream in streams:
        for condition in stream.conditions:
            settings = online_settings if condition == ONLINE else {}
            model = load_model(io.BytesIO(saved_model), config.core, device=device, seed=config.seed, **settings)
            torch.manual_seed(config.seed)
            with closing(stream.make_env(config.seed, builders.get_frame_wrappers(config))) as env:
                if condition == ONLINE:
                    log = _run_online(model, env, stream.steps)
                else:
                    log = _run_frozen(model, env, stream.steps, condition, bool(config.deterministic))
            rows.append({"stream": stream.name, "condition": condition, **log.compute_metrics(stream.window)})
    RunDirectory(output_directory).finish({"rows": rows})


def _run_reference(stream: Stream, seed: int, policy: Any) -> StreamLog:
    """Return the log of `policy`: `ORACLE`, `RANDOM`, or a bandit algorithm with `act` and `update`."""
    log = StreamLog()
    env: Any
    wrappers = []
    if policy == ORACLE and stream.oracle:  # a wrapper replaces each action with the oracle's
        oracle = import_reference("oracle", stream.oracle)
        wrappers.append(partial(PolicyOverride, policy=oracle, pass_env=True))
        policy = RANDOM
    with closing(stream.make_env(seed, wrappers)) as env:
        env.reset()
        actor = RandomPolicy(env, seed) if policy == RANDOM else policy
        for _ in range(stream.steps):
            actions = env.task.oracle() if policy == ORACLE else actor.act()
            _, rewards, dones, infos = env.step(actions)
            log.add(rewards, dones, infos)
            if policy not in (ORACLE, RANDOM):
                policy.update(actions, rewards)
    return log


def _tune_ucb(stream: Stream, arms: int) -> tuple[int, float]:
    """Return the best (window, exploration weight) of a grid search on `stream`, with a seed that no run uses."""
    short_stream = dataclasses.replace(stream, steps=min(stream.steps, 1024))
    grid = itertools.product((8, 12, 16, 24, 32, 48, 64, 128), (0.1, 0.2, 0.35, 0.5, 0.8))
    logs = ((pair, _run_reference(short_stream, -1, SlidingWindowUCB(N_ENVS, arms, *pair))) for pair in grid)
    return max(logs, key=lambda entry: entry[1].build_trace().rewards.mean())[0]


def evaluate_references(streams: list[Stream], seeds: list[int], output_directory: Path) -> None:
    rows = []
    for stream in streams:
        with closing(stream.make_env(0)) as env:
            task = getattr(env, "task", None)
        ucb_parameters = _tune_ucb(stream, task.regimes) if isinstance(task, SwitchingBandit) else None
        for seed in seeds:
            policies: dict[str, Any] = {ORACLE: ORACLE} if stream.oracle or hasattr(task, "oracle") else {}
            if isinstance(task, SwitchingBandit) and ucb_parameters:
                period, times = task.schedule.period, task.schedule.times or ()
                hazard = 1 / period if period else task.schedule.hazard or len(times) / stream.steps
                policies["Bayes filter"] = BayesFilter(N_ENVS, task.regimes, task.good, task.bad, hazard)
                policies["sliding-window UCB"] = SlidingWindowUCB(N_ENVS, task.regimes, *ucb_parameters)
            policies[RANDOM] = RANDOM
            for name, policy in policies.items():
                labels = {"agent": name, "seed": seed, "stream": stream.name, "condition": STATE_KEPT}
                rows.append(labels | _run_reference(stream, seed, policy).compute_metrics(stream.window))
    RunDirectory(output_directory).finish({"rows": rows})
