"""The `policy_kwargs` that every algorithm chooses. `options` holds those that are already decided."""

import math
from typing import Any

from gymnasium import spaces

from recallrl.agents.defaults.task import TaskSpec
from recallrl.agents.networks.options import PolicyOptions
from recallrl.common.spaces import get_action_choices, get_named_spaces
from recallrl.memory_cores import core_class
from recallrl.memory_cores.controls import Control, NoMemory

MIN_HORIZON, MAX_HORIZON = 32, 256
MAX_JOINT_ACTIONS = 256
ACTION_COUNTS_WITH_SLOTS = range(8, 513)  # the core can track fewer actions by itself


def is_control(core: Any) -> bool:
    return issubclass(core_class(core), Control)


def choose_feedback(task: TaskSpec, options: dict[str, Any]) -> dict[str, Any]:
    """Feed back the previous action and reward, unless the agent must have no memory, even of one step."""
    has_memory = core_class(options.get("core", PolicyOptions.core)) is not NoMemory
    return {"previous_action": has_memory, "previous_reward": has_memory and task.reward_is_observed}


def choose_network(task: TaskSpec, options: dict[str, Any]) -> dict[str, Any]:
    choices = get_action_choices(task.action_space)
    is_small_grid = isinstance(task.action_space, spaces.MultiDiscrete) and math.prod(choices) <= MAX_JOINT_ACTIONS
    joint_actions = options.get("joint_actions", is_small_grid and len(choices) > 1)
    has_slots = (len(choices) == 1 or joint_actions) and math.prod(choices) in ACTION_COUNTS_WITH_SLOTS
    chosen: dict[str, Any] = {
        "joint_actions": joint_actions,
        "action_memory": has_slots and options["previous_action"],
        "observation_changes": _should_read_changes(task.observation_space, options),
        "predict_reward": bool(choices),
        "optimizer": "muon",
    }
    if task.time_limit is not None:
        # An agent that reads rewards tracks a changing task, often for longer than a training episode. A state that
        # has not settled within one episode would then drift out of the training distribution.
        horizon = task.time_limit // 4 if options["previous_reward"] else 2 * task.time_limit
        chosen["horizon"] = min(max(horizon, MIN_HORIZON), MAX_HORIZON)
    return chosen


def _should_read_changes(space: spaces.Space, options: dict[str, Any]) -> bool:
    """Changes are a memory of one step, which a control must not have."""
    has_vector = any(isinstance(leaf, spaces.Box) and len(leaf.shape) < 2 for leaf in get_named_spaces(space).values())
    has_own_encoder = options.get("features_extractor_class") is None
    return has_vector and has_own_encoder and not is_control(options.get("core", PolicyOptions.core))


def choose_critic(options: dict[str, Any]) -> dict[str, Any]:
    """Give a control a recurrent critic. One without memory would attribute hidden state to the actor's actions."""
    if not is_control(options.get("core", PolicyOptions.core)):
        return {}
    return {
        "critic_memory": "separate",
        "critic_core": "gated-anchor",
        # With an encoder that such a critic trains, the actor often stalls at a poor policy.
        "share_features_extractor": options.get("critic_memory") == "shared",
    }
