"""What the initial defaults may depend on."""

import math
from typing import NamedTuple

from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from recallrl.agents.sb3.normalisation import get_observation_space
from recallrl.envs.adapters.conversion import get_attribute, get_time_limit


class TaskSpec(NamedTuple):
    observation_space: spaces.Space
    action_space: spaces.Space
    time_limit: int | None = None
    reward_is_observed: bool = False
    """The environment's `metadata` has this key if its reward is part of what the agent observes."""
    budget: float = math.inf
    """The number of training steps, where that is known."""

    @classmethod
    def from_env(cls, env: VecEnv) -> "TaskSpec":
        is_observed = bool((get_attribute(env, "metadata") or {}).get("reward_is_observed"))
        return cls(get_observation_space(env), env.action_space, get_time_limit(env), is_observed)
