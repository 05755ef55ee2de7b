"""Checkpoints of older formats, converted to the current one as they are read."""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recallrl.agents.rewards import HISTORY_LENGTH, MAX_SCALED_REWARD
from recallrl.agents.sb3.normalisation import Normalisation
from recallrl.agents.task_statistics import LENGTH_HISTORY
from recallrl.memory_cores.legacy_names import rename_legacy_keys

FORMAT_1_WEIGHT_NAMES = [
    (r"^network\.actor\.", "network.memory."),
    (r"^network\.critic\.", "network.critic_memory."),
    (r"^(network\.\w+)\.stack\.cores\.(\d+)\.", r"\1.backbone.blocks.\2.core."),
    (r"^(network\.\w+)\.stack\.projections\.(\d+)\.", r"\1.backbone.blocks.\2.project."),
    (r"^(network\.\w+\.encoder\.cnns\.\d+)\.", r"\1.cnn."),
    (r"^(network\.\w+\.encoder)\.code_mean$", r"\1.running_code_mean"),
    (r"^(network\.\w+\.encoder)\.mean$", r"\1.standardiser.running_centre"),
    (r"^(network\.\w+\.encoder)\.scale$", r"\1.standardiser.running_scale"),
]
FORMAT_1_UNDECAYED_SUFFIXES = ("bias", "log_rate", "frequency", "reset_state")
FORMAT_2_KEYS = {"given": "explicit_settings", "moments": "optimizer_states", "experience": "replay"}
FORMAT_2_EPISODE_KEYS = {"state": "memory", "starts": "dones", "episodes": "recent_episodes"}
FORMAT_2_EPISODE_KEYS |= {"successes": "recent_successes"}
FORMAT_2_TASK_KEYS = {
    "steps": "step_count",
    "episodes": "episode_count",
    "shortest": "short_length",
    "longest": "max_episode_length",
    "informative_rewards": "informative_reward_count",
    "squares": "square_sum",
    "final_squares": "terminal_square_sum",
    **{name: name for name in ("recent_steps", "recent_novel_steps", "recent_episodes")},
}


def migrate_checkpoint(contents: dict[str, Any]) -> dict[str, Any]:
    if "algorithm" not in contents:
        contents = _migrate_format_1(contents)
    return _migrate_format_2(contents) if "given" in contents else contents


def _rename_keys(values: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {names.get(key, key): value for key, value in values.items()}


# Format 2 to 3


def _migrate_format_2(saved: dict[str, Any]) -> dict[str, Any]:
    contents: dict[str, Any] = {"excluded": [], "attributes": {}, "replay": None}
    contents |= _rename_keys(saved, FORMAT_2_KEYS)
    learner, progress = contents.pop("learner"), contents.pop("progress")
    statistics = {"reward_history": learner["reward_history"], "reward_std": learner.get("reward_spread", 1.0)}
    if "measures" in learner:
        statistics |= {"task": migrate_task_statistics(learner["measures"]), "advantages": []}
    if "explored" in learner:
        statistics["exploration_progress"] = learner["explored"]
    return contents | {
        "statistics": statistics,
        "episodes": progress and _migrate_episodes(progress),
        "optimizer": None,
        "requires_masks": bool(saved["uses_masks"] and saved["counters"].get("num_timesteps")),
    }


def complete_weights(contents: dict[str, Any], policy: nn.Module) -> dict[str, Tensor]:
    """Add the weights that a default policy has gained since format 2, with values that leave its outputs as saved."""
    weights = dict(contents["weights"])
    for name, value in {} if "episode_value" in contents["policy_kwargs"] else policy.state_dict().items():
        if name.startswith("network.episode_value."):
            weights[name] = torch.zeros_like(value)
        elif name == "network.head.scale_limit":
            weights[name] = torch.full_like(value, torch.inf)
        elif (shared_name := name.replace(".critic_trunk.", ".trunk.")) in weights:
            weights.setdefault(name, weights[shared_name])
    return weights


def migrate_task_statistics(saved: dict[str, Any]) -> dict[str, Any]:
    """Format 2 kept the extreme episode lengths, the largest rewards, and whether rewards had ever been dense."""
    if "ages" not in saved:
        return saved
    statistics = {name: saved[key] for key, name in FORMAT_2_TASK_KEYS.items() if key in saved}
    if saved.get("episodes"):
        statistics["recent_lengths"] = [saved["shortest"], saved["longest"]] * (LENGTH_HISTORY // 2)
    if saved.get("largest_rewards"):
        gain = float(np.median(saved["largest_rewards"]))
        count = saved["steps"] if saved["has_paid_often"] else saved["informative_rewards"]
        statistics |= {"gain_sum": count * gain, "gain_square_sum": count * gain**2}
    repeats = saved.get("recent_steps", 0.0) - saved.get("recent_novel_steps", 0.0)
    return statistics | {"episode_ages": torch.as_tensor(saved["ages"]), "recent_repeats": repeats}


def _migrate_episodes(progress: dict[str, Any]) -> dict[str, Any]:
    episodes = _rename_keys(progress, FORMAT_2_EPISODE_KEYS)
    algorithm = episodes.pop("algorithm")
    env_indices = np.arange(len(episodes["dones"]))
    # Only the truncations of lifelong environments were stored, and only those matter.
    episodes["truncated"] = np.isin(env_indices, algorithm.get("continuing", []))
    episodes["returns"] = torch.as_tensor(algorithm["returns"])
    if "novelty" in algorithm:
        episodes["novelty"] = migrate_novelty(algorithm["novelty"])
    return episodes


def migrate_novelty(saved: dict[str, Any]) -> dict[str, Tensor]:
    """Format 2's keys come from another hash function, so the episodes in progress start without any."""
    return {"episode_ids": torch.from_numpy(saved["episodes"].astype(np.int64))} if "episodes" in saved else saved


def migrate_replay(saved: dict[str, Any], normalisation: Normalisation | None) -> dict[str, Any]:
    """Format 2 stored one reward for a step, and observations as `VecNormalize` had returned them."""
    if "observed_reward" in saved["arrays"]:
        return saved
    arrays = saved["arrays"] | {"observed_reward": saved["arrays"]["reward"]}
    for name, (mean, variance, _) in normalisation.moments.items() if normalisation else ():
        observations = arrays[f"observation {name}"]
        std = np.sqrt(variance + normalisation.options["epsilon"])  # type: ignore[union-attr]
        arrays[f"observation {name}"] = (observations * std + mean).astype(observations.dtype)
    return saved | {"arrays": arrays}


# Format 1, which had only PPO, to 2


def _migrate_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    settings = saved["settings"] | {name: saved[name] for name in ("n_envs", "seed", "stats_window_size")}
    options, variance = _complete_options(saved["policy_kwargs"]), float(saved["reward_scale"][1])
    history_length = HISTORY_LENGTH // 2 if saved["counters"]["_n_updates"] else 0
    history = np.tile([MAX_SCALED_REWARD * variance**0.5, 0, variance], (history_length, 1))
    unchanged = ("policy_class", "observation_space", "action_space", "counters", "normalisation", "uses_masks")
    return {name: saved[name] for name in unchanged} | {
        "algorithm": "MemoryPPO",
        "policy_name": "MemoryPolicy",
        "policy_kwargs": options,
        "settings": settings,
        "given": [],
        "weights": _migrate_weights(saved["parameters"]["policy"]),
        "format_1_parameters": saved["parameters"],
        "learner": {"reward_history": history, "measures": {"ages": np.zeros(saved["n_envs"], np.int64)}},
        "progress": saved["progress"] and _migrate_progress(saved["progress"], options),
    }


def _complete_options(saved: dict[str, Any]) -> dict[str, Any]:
    """Format 1 stored only what differed from its defaults."""
    options: dict[str, Any] = {"core": "gated-anchor", "hidden_size": 64, "horizon": 128}
    options |= {"optimizer_class": torch.optim.Adam} | saved
    extractor = options.get("features_extractor_class")
    options["residual"] = extractor is None
    if getattr(extractor, "__name__", None) == "CombinedExtractor":  # it was never told that images may be floats
        arguments = options.get("features_extractor_kwargs") or {}
        options["features_extractor_kwargs"] = {"normalized_image": False} | arguments
    return options


def _rename_weight(name: str) -> str:
    for pattern, replacement in FORMAT_1_WEIGHT_NAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _migrate_weights(saved: dict[str, Tensor]) -> dict[str, Tensor]:
    weights = {_rename_weight(name): tensor for name, tensor in saved.items()}
    for encoder in ("network.memory.encoder.", "network.critic_memory.encoder."):
        batch_count, variance = weights.pop(encoder + "count", None), weights.pop(encoder + "variance", None)
        if batch_count is not None and encoder + "table" in weights:
            weights[encoder + "batches"] = batch_count
        if batch_count is not None and variance is not None:
            weights[encoder + "standardiser.batches"] = batch_count
            weights[encoder + "standardiser.varied_batches"] = batch_count * (variance > 1e-12)
    return weights


def name_optimizer_states(contents: dict[str, Any], policy: nn.Module) -> dict[str, Any]:
    """Return the optimiser's state by name. Format 1 numbered the parameters, and only `policy` can name them."""
    saved, parameters = contents["format_1_parameters"], dict(policy.named_parameters())  # a shared one is listed once
    weights = rename_legacy_keys(policy, dict.fromkeys(map(_rename_weight, saved["policy"])))
    names, optimizer = [name for name in weights if name in parameters], saved["policy.optimizer"]
    if len(optimizer["param_groups"]) == 2:
        names.sort(key=lambda name: name.endswith(FORMAT_1_UNDECAYED_SUFFIXES))
    return {"policy.optimizer": {names[index]: state for index, state in optimizer["state"].items()}}


def _migrate_progress(saved: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    trainer = saved["trainer"]
    state = list(trainer["state"])
    if options.get("previous_action") and options.get("critic_memory", "shared") != "shared":
        # Since format 2, each memory has its own copy of the previous action.
        actor_length = len(state) // 2 if options["critic_memory"] == "separate" else len(state) - 1
        state.insert(actor_length, state[-1])
    return {name: saved[name] for name in ("env", "observation", "starts", "episodes", "successes")} | {
        "state": state,
        "rewards": trainer["earned"],
        "rng": trainer["rng"],
        "episode_count": len(saved["episodes"]),
        "algorithm": {"returns": trainer["returns"], "novelty": trainer["novelty"]},
    }
