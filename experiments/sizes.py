"""Parameter and state sizes of agents, and size matching of cores."""

import dataclasses
from collections.abc import Callable
from functools import cache
from typing import Any

from recallrl.agents.networks.memory import make_backbone
from recallrl.agents.networks.options import PolicyOptions
from recallrl.agents.policy import Policy
from recallrl.common.devices import count_parameters
from recallrl.experiments.builders import get_policy_kwargs
from recallrl.experiments.config import TrainConfig

TOLERANCE = 0.05


def compute_policy_sizes(policy: Any) -> dict[str, int]:
    sizes = {"parameters": count_parameters(policy)}
    if isinstance(policy, Policy):
        return sizes | policy.network.memory.backbone.core_sizes()
    lstm = policy.lstm_actor
    state_bytes = 2 * 4 * lstm.num_layers * lstm.hidden_size  # h and c, in float32
    return sizes | {"core_parameters": count_parameters(lstm), "state_bytes": state_bytes}


def compute_core_sizes(config: TrainConfig) -> dict[str, int]:
    """Return the sizes of a resolved configuration's core, including its projection if its width differs."""
    options = PolicyOptions(**get_policy_kwargs(config))
    return make_backbone(options, options.layer_width).core_sizes()


def match_core_size(config: Any, compute_sizes: Callable[[Any], dict[str, int]], measure: str, target: int) -> Any:
    """Return `config` with the `hidden_size` that brings `measure` nearest to `target`. `width` stays fixed."""
    config = dataclasses.replace(config, width=config.width or config.hidden_size)

    @cache
    def compute_size(hidden_size: int) -> int | None:
        try:
            return compute_sizes(dataclasses.replace(config, hidden_size=hidden_size))[measure]
        except ValueError:  # not a multiple of this core's heads or cells
            return None

    initial, errors = config.hidden_size or 1, {}
    if compute_size(initial) == compute_size(2 * initial):  # the size is independent of hidden_size, as in a control
        return config
    for hidden_size in range(1, 16 * initial):
        if (size := compute_size(hidden_size)) is not None:
            errors[hidden_size] = abs(size / target - 1)
            if size > (1 + TOLERANCE) * target and hidden_size > initial:
                break
    # Within the tolerance, prefer multiples of the SIMD width, on which the kernels are fastest.
    best = min(errors, key=lambda n: (max(errors[n], TOLERANCE), -min(n & -n, 16), errors[n]))
    return dataclasses.replace(config, hidden_size=best)
