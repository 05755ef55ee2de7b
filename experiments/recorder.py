"""A run's evaluations, and the callback that writes metrics and checkpoints and stops once the task is solved."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback

from recallrl.agents import evaluate
from recallrl.agents.evaluation import MIN_STEP_LIMIT
from recallrl.common.devices import use_cpu_threads
from recallrl.envs.adapters.vec_env import list_episodes
from recallrl.experiments import builders
from recallrl.experiments.builders import MAX_EVAL_ENVS, compute_eval_episodes
from recallrl.experiments.config import TrainConfig
from recallrl.experiments.report.tables import Rows
from recallrl.experiments.tracker import RunTracker

STOP_WINDOW_EPISODES = 1000
VALIDATION_SEED_OFFSET = 2**24  # added to the run's seed, so that model selection uses other episodes
VALIDATION_FRACTION = 0.2  # of the final evaluation's episodes


def evaluate_run(
    model: Any, config: TrainConfig, seed: int, episodes: int, batched: bool = False, step_limit: int | None = None
) -> dict[str, Any]:
    """Evaluate `model` on the `gym.make` environment, or its batched version. Preserves torch's RNG state."""
    n_envs = min(episodes, config.eval_envs or MAX_EVAL_ENVS)
    env = builders.make_envs(config, n_envs, builders.compute_eval_seed(seed), batched)
    gpus = [model.device] if model.device.type == "cuda" else []
    with closing(env), use_cpu_threads(1), torch.random.fork_rng(gpus):
        torch.manual_seed(seed)
        model_env = model.env.wrap_for_evaluation(env) if config.is_baseline else env
        return evaluate(model, model_env, episodes, bool(config.deterministic), step_limit).summary()


def plan_evaluation(config: TrainConfig, rows: Rows) -> tuple[int, int | None]:
    """Return the episode count, and a step limit if the default limit exceeds the training budget."""
    if config.eval_episodes is not None:
        return config.eval_episodes, None
    lengths = [row["length"] for row in rows if row.get("length")][-5:]
    episodes = compute_eval_episodes(config.steps, sum(lengths) / len(lengths) if lengths else config.steps)
    return episodes, config.steps if config.steps < MIN_STEP_LIMIT else None


class TaskSolved(Exception):
    """Raised to end `learn` between a rollout and its update, which a callback's return value cannot do."""


class Recorder(BaseCallback):
    """After each update, writes a metrics row for the episodes since the previous row, and a checkpoint if due.

    Its state is derived from the rows, so a resumed run stops at the same step as an uninterrupted one.
    """

    is_passive = True

    def __init__(self, tracker: RunTracker, config: TrainConfig) -> None:
        super().__init__()
        self.tracker, self.config = tracker, config
        self.needs_infos = bool(config.info_keys)
        self.info_values: dict[str, list[float]] = defaultdict(list)
        self.reports_success = any(row["success"] is not None for row in tracker.rows)
        self.episodes: list[dict[str, Any]] = []
        self.successes = 0

    def _on_step(self) -> bool:
        infos, dones = self.locals["infos"], self.locals["dones"]
        for key in self.config.info_keys:
            self._add_info_values(key, infos, dones)
        # The RecurrentPPO baseline provides only `infos`.
        for summary, is_success in self.locals["finished_episodes"] if infos is None else list_episodes(dones, infos):
            if summary is not None:
                self.episodes.append(summary)
                # Many environments set `is_success` only when it is true.
                self.successes += bool(is_success)
                self.reports_success |= is_success is not None
        return True

    def _add_info_values(self, key: str, infos: Sequence[dict[str, Any]], dones: np.ndarray) -> None:
        """Collect `key` from the steps that have it, and separately from the final steps of episodes."""
        for info, done in zip(infos, dones, strict=True):
            if info.get(key) is not None:
                try:
                    value = float(np.asarray(info[key]).item())
                except (TypeError, ValueError):
                    raise ValueError(f"info_keys must be numeric, but info[{key!r}] is {info[key]!r}") from None
                self.info_values[f"info/{key}"].append(value)
                if done:
                    self.info_values[f"final/{key}"].append(value)

    def _on_rollout_start(self) -> None:
        self._write_row()
        model: Any = self.model
        self.tracker.save_checkpoint_if_due(lambda path: model.save(path, resumable=True))

    def _on_rollout_end(self) -> None:
        # Stop before the update, to save the weights that achieved the score: one update can degrade them.
        if self._is_solved():
            self._write_row(is_last=True)
            raise TaskSolved

    def _on_training_end(self) -> None:
        self._write_row(is_last=True)

    def _is_solved(self) -> bool:
        """Test `stop_success` on the latest rollout, and on the latest rollouts that total `STOP_WINDOW_EPISODES`."""
        if self.config.stop_success is None or not self.reports_success:
            return False
        episodes, successes = len(self.episodes), self.successes
        if successes < self.config.stop_success * max(episodes, 1):  # only this rollout used the current weights
            return False
        for row in reversed(self.tracker.rows):
            if episodes >= STOP_WINDOW_EPISODES:
                break
            episodes += row.get("episodes", 0)  # rows of format 1 have no counts
            successes += row.get("successes", 0)
        return successes >= self.config.stop_success * max(episodes, STOP_WINDOW_EPISODES)

    def _write_row(self, is_last: bool = False) -> None:
        step, previous_step = self.model.num_timesteps, self.tracker.last_row["step"]
        if step <= previous_step:
            return
        episode_count, interval = len(self.episodes), self.config.eval_every
        info_names = [f"{prefix}/{key}" for key in self.config.info_keys for prefix in ("info", "final")]
        values = {
            "return": _compute_mean([float(episode["r"]) for episode in self.episodes]),
            "length": _compute_mean([int(episode["l"]) for episode in self.episodes]),
            "success": self.successes / episode_count if episode_count and self.reports_success else None,
            "episodes": episode_count,
            "successes": self.successes,
            **{name: _compute_mean(self.info_values.pop(name, [])) for name in info_names},
        }
        if interval is not None and (is_last or step // interval > previous_step // interval):
            with self.tracker.pause_timer():
                values |= self._validate_model([*self.tracker.rows, values])
            self.tracker.checkpoint_requested = True  # keeps best.zip consistent with the rows of a resumed run
        for name, value in self.logger.name_to_value.items():
            values[name.removeprefix("train/")] = np.asarray(value).item()
        self.logger.name_to_value.clear()
        self.episodes, self.successes = [], 0
        self.tracker.record(step, values)

    def _validate_model(self, rows: Rows) -> dict[str, Any]:
        """Return the metrics for the next row. Save best.zip if no earlier model ranks higher by (success, return)."""
        episodes, step_limit = plan_evaluation(self.config, rows)
        episodes, seed = max(1, round(VALIDATION_FRACTION * episodes)), self.config.seed + VALIDATION_SEED_OFFSET
        result = evaluate_run(self.model, self.config, seed, episodes, True, step_limit)
        values = {"eval_return": result["return"], "eval_success": result["success"]}
        evaluated = [row for row in rows if row.get("eval_return") is not None] + [values]
        ranks = [(row.get("eval_success") or 0.0, row["eval_return"]) for row in evaluated]
        if not self.config.is_baseline and all(ranks[-1] >= rank for rank in ranks[:-1]):
            self.model.save(self.tracker.directory.best)
        return values


def _compute_mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None
