"""Algorithms by name. Checkpoints and commands find them here, and nowhere else."""

import pkgutil
from typing import Any, NamedTuple

from recallrl.agents.off_policy.settings import DQNSettings, SACSettings
from recallrl.agents.ppo.settings import PPOSettings
from recallrl.common.checks import check_choice


class Algorithm(NamedTuple):
    settings: type
    import_path: str
    """module:Class. It is imported only when needed, since that imports torch."""


ALGORITHMS = {
    "MemoryPPO": Algorithm(PPOSettings, "recallrl.agents.ppo.algorithm:MemoryPPO"),
    "MemorySAC": Algorithm(SACSettings, "recallrl.agents.off_policy.sac:MemorySAC"),
    "MemoryDQN": Algorithm(DQNSettings, "recallrl.agents.off_policy.dqn:MemoryDQN"),
}


def get_algorithm_class(name: str) -> Any:
    check_choice("algorithm", name, ALGORITHMS)
    return pkgutil.resolve_name(ALGORITHMS[name].import_path)
