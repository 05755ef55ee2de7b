"""The settings that every algorithm has. Like all declarations of settings, this module does not import torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from recallrl.common.settings import check_count, check_settings, define_setting, require_range

FRACTION, NON_NEGATIVE = require_range(0, 1), require_range(0)
Schedule = Callable[[float], float]
"""As in SB3: a function of the fraction of the run that remains, from 1 to 0."""


@dataclass(frozen=True, eq=False, kw_only=True)
class AgentSettings:
    """An algorithm's configuration. The model exposes each field as an attribute, as in SB3."""

    n_envs: int = define_setting(1, "The number of environments to create.", check_count)
    learning_rate: float | Schedule = define_setting(
        2e-3, "The optimiser's step size, before annealing.", require_range(0, 10), flag=float
    )
    anneal: bool = define_setting(True, "Decay a constant learning rate to zero over the second half of training.")
    gamma: float = define_setting(0.99, "The discount factor.", FRACTION)
    scale_rewards: bool = define_setting(True, "Divide rewards by the running standard deviation of returns.")
    seed: int | None = define_setting(None, "Seeds the weights, the actions and the environment.", flag=None)
    verbose: int = define_setting(0, "1 prints the chosen settings and the training statistics.", flag=None)
    stats_window_size: int = define_setting(100, "Episodes in the logged mean return.", check_count, flag=None)
    tensorboard_log: str | None = define_setting(None, "A directory for TensorBoard's files.", flag=None)
    extra_losses: dict[str, Any] | None = define_setting(None, "Your own loss terms, by name.", flag=None)
    threads: int | None = define_setting(None, "CPU threads for training; by default torch's count.", check_count)
    bf16: bool = define_setting(False, "Compute the matrix products of updates in bfloat16. States stay in float32.")
    cuda_graphs: bool = define_setting(False, "On a GPU, replay acting and updates as CUDA graphs where possible.")
    triton: bool = define_setting(False, "On a GPU, run the cores' recurrences as Triton kernels where possible.")

    def validate(self) -> None:
        check_settings(type(self), vars(self))
