"""Memory cores: the interface, its implementations, and the layers around them."""

from recallrl.memory_cores.backbone import Backbone
from recallrl.memory_cores.contract import MemoryCore, State, forget, use_triton
from recallrl.memory_cores.groups import parameter_groups, set_group
from recallrl.memory_cores.ops.scan import linear_scan
from recallrl.memory_cores.registry import CORES, core_class, make_core

__all__ = [
    "CORES",
    "Backbone",
    "MemoryCore",
    "State",
    "core_class",
    "forget",
    "linear_scan",
    "make_core",
    "parameter_groups",
    "set_group",
    "use_triton",
]
