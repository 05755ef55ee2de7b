"""Cores by name."""

import inspect
from collections.abc import Callable
from typing import Any

from recallrl.common.checks import check_arguments, check_choice, check_counts, import_reference
from recallrl.memory_cores.anchor import Anchor
from recallrl.memory_cores.attention import Attention
from recallrl.memory_cores.contract import MemoryCore
from recallrl.memory_cores.controls import LastInput, NoMemory, RunningMean
from recallrl.memory_cores.delta import Delta
from recallrl.memory_cores.gated_anchor import GatedAnchor
from recallrl.memory_cores.gru import GRU
from recallrl.memory_cores.hybrid import Hybrid
from recallrl.memory_cores.lstm import LSTM
from recallrl.memory_cores.ssm import SSM
from recallrl.memory_cores.workspace import Workspace

CORES: dict[str, type[MemoryCore]] = {
    "hybrid": Hybrid,
    "anchor": Anchor,
    "gated-anchor": GatedAnchor,
    "workspace": Workspace,
    "lstm": LSTM,
    "gru": GRU,
    "attention": Attention,
    "ssm": SSM,
    "delta": Delta,
    "last": LastInput,
    "mean": RunningMean,
    "none": NoMemory,
}


def core_class(core: str | type[MemoryCore]) -> type[MemoryCore]:
    if isinstance(core, str):
        check_choice("core", core, CORES)
        return CORES[core]
    if not (isinstance(core, type) and issubclass(core, MemoryCore)):
        raise ValueError(f"core must be a name or a subclass of MemoryCore, got {core!r}")
    return core


def find_core(name: str) -> type[MemoryCore]:
    return core_class(import_reference("core", name) if ":" in name else name)


def make_core(
    core: str | type[MemoryCore], input_dim: int, hidden_size: int = 64, horizon: int = 256, **options: Any
) -> MemoryCore:
    """Build a core. `horizon`, the longest dependency in steps, is passed to constructors that accept it."""
    build: Callable[..., MemoryCore] = core_class(core)
    check_counts(input_dim=input_dim, hidden_size=hidden_size, horizon=horizon)
    check_arguments(f"{build.__name__} option", options, build)
    if "horizon" in inspect.signature(build).parameters:
        options["horizon"] = horizon
    return build(input_dim, hidden_size, **options)
