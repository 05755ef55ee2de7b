"""Memory tasks, switch tasks and adapters. Importing this registers the `recallrl/` ids with Gymnasium."""

from recallrl.envs.adapters.gymnasium import FlatObservations, GymnasiumVecEnv
from recallrl.envs.registry import make_env, make_single_env
from recallrl.envs.switch_wrappers import JoinEpisodes, Schedule, Switching

__all__ = [
    "FlatObservations",
    "GymnasiumVecEnv",
    "JoinEpisodes",
    "Schedule",
    "Switching",
    "make_env",
    "make_single_env",
]
