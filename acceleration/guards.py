"""Guards on the constants of a captured function: everything in them that a trace may have specialised on.

The values of weights and buffers need no guard, because a replay reads them in place.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import is_dataclass
from enum import Enum
from operator import attrgetter, getitem
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

KNOWN_MODULES = ("recallrl.", "torch.nn.modules.", "stable_baselines3.common.torch_layers")
HOOK_NAMES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
SCALAR_TYPES = (type(None), bool, int, float, str)
_IMMUTABLE_TYPES = (*SCALAR_TYPES, complex, bytes, slice, range, Enum, np.number, np.bool_, np.dtype)
_TORCH_VALUE_TYPES = (torch.dtype, torch.device, torch.memory_format)
_MAPPING_TYPES = (dict, OrderedDict, defaultdict, MappingProxyType)
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_get_hooks = attrgetter("_backward_hooks")


class UncapturableError(Exception):
    """An expected reason to run eagerly: the function does something that a replay would not reproduce."""


class GuardSet:
    """A snapshot of `constants`. `rejection` is the reason why they cannot be captured, or None.

    A class outside `KNOWN_MODULES` may read anything, unless it declares `recordable = True`. All of its instance and
    class attributes are then guarded recursively (`is_strict`), and one that cannot be guarded is rejected. Known
    classes do not compute with the state of opaque objects, such as an optimiser, so those are only compared.
    """

    def __init__(self, constants: tuple[Any, ...]) -> None:
        self.rejection: str | None = None
        self._visited: dict[tuple[int, bool], Any] = {}
        self._layers: list[nn.Module] = []
        self._containers: list[Any] = []
        self._snapshots: list[Any] = []
        self._empty_containers: list[Any] = []
        self._ordered_mappings: list[Any] = []  # dict equality ignores the order of keys
        self._arrays: list[np.ndarray] = []
        self._tensor_containers: list[Any] = []
        self._tensor_keys: list[Any] = []

        self._add_hooks([getattr(torch_module, f"_global{name}") for name in HOOK_NAMES])
        if _is_valid_constant(constants):
            self._add_value(constants, is_strict=False)
        else:
            self.rejection = "a constant is not a module, a parameter, a scalar or a tuple of these"
        self.tensors: list[Tensor] = list(map(getitem, self._tensor_containers, self._tensor_keys))
        self._state, self._layouts = self._get_state(self.tensors), _get_layouts(self.tensors)
        self._check_layouts = _compile_layout_check(self.tensors)

    def is_valid(self) -> bool:
        try:
            tensors: list[Any] = list(map(getitem, self._tensor_containers, self._tensor_keys))
            return (
                self._containers == self._snapshots
                and not any(self._empty_containers)
                and self._get_state(tensors) == self._state
                and (self._check_layouts(*tensors) or _get_layouts(tensors) == self._layouts)
            )
        except Exception:  # a key is gone, or `==` is not boolean for a replaced tensor or array
            return False

    def _get_state(self, tensors: list[Tensor]) -> tuple[Any, ...]:
        return (
            list(map(Tensor.data_ptr, tensors)),
            any(map(_get_hooks, tensors)),
            list(map(type, self._layers)),
            list(map(list, self._ordered_mappings)),
            [(array.shape, array.dtype, array.tobytes()) for array in self._arrays],
        )

    def _add_value(self, value: Any, is_strict: bool) -> None:
        kind = type(value)
        if isinstance(value, _IMMUTABLE_TYPES + _TORCH_VALUE_TYPES) or (id(value), is_strict) in self._visited:
            return
        self._visited[id(value), is_strict] = value
        if isinstance(value, nn.Module):
            self._add_layer(value)
        elif isinstance(value, tuple) or kind in (list, set, frozenset, *_MAPPING_TYPES):
            self._add_container(value, is_strict)
        elif kind is np.ndarray and not value.dtype.hasobject:
            self._arrays.append(value)
        elif not is_strict or (isinstance(value, type) and _is_known(value)):
            return
        elif kind.__module__.startswith("gymnasium.spaces"):
            self._add_container(vars(value), is_strict, ignored={"_np_random"})
        elif kind is SimpleNamespace or is_dataclass(kind):
            self._add_class(kind)
            self._add_container(getattr(value, "__dict__", {}), is_strict)
        else:
            self.rejection = f"changes to an attribute of type {kind.__name__} cannot be detected"

    def _add_container(self, container: Any, is_strict: bool, ignored: Any = ()) -> None:
        """Guard the items of `container`, and recursively those whose keys are not in `ignored`."""
        is_mapping = isinstance(container, _MAPPING_TYPES)
        if not container:
            self._empty_containers.append(container)
        elif not isinstance(container, tuple | frozenset):
            self._containers.append(container)
            self._snapshots.append(dict(container) if is_mapping else container.copy())
            if is_mapping and is_strict:
                self._ordered_mappings.append(container)
        for key, item in container.items() if is_mapping else enumerate(container):
            if key in ignored:
                continue
            if not isinstance(item, Tensor):
                self._add_value(item, is_strict)
            elif type(item) not in (Tensor, nn.Parameter) or item.layout != torch.strided or item.is_meta:
                self.rejection = f"{key} is not a dense tensor"
            elif isinstance(container, set | frozenset):
                self.rejection = "a set contains tensors"
            else:
                self._tensor_containers.append(container)
                self._tensor_keys.append(key)
                if item._backward_hooks:
                    self.rejection = f"{key} has gradient hooks"

    def _add_layer(self, layer: nn.Module) -> None:
        kind, attributes = type(layer), vars(layer)
        self._layers.append(layer)
        if is_strict := not _is_known(kind):
            self._add_class(kind)
            if not vars(kind).get("recordable", False):
                self.rejection = f"{kind.__name__} does not declare recordable = True"
                return
        self._add_hooks([attributes[name] for name in HOOK_NAMES])
        self._add_container(attributes, is_strict, ignored=_MODULE_INTERNALS)
        for registry in (layer._modules, layer._parameters, layer._buffers):
            self._add_container(registry, is_strict or isinstance(layer, nn.ModuleDict))
        for name, value in attributes.items():
            if name == "forward" or (callable(value) and not isinstance(value, type) and not _is_known(type(value))):
                self.rejection = f"{kind.__name__}.{name} is a function, which may read anything"

    def _add_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base in (nn.Module, object) or (id(base), True) in self._visited:
                continue
            self._visited[id(base), True] = base
            attributes = vars(base)
            if attributes.get("__slots__"):
                self.rejection = f"changes to the slots of {base.__name__} cannot be detected"
            ignored = {name for name, value in attributes.items() if hasattr(type(value), "__get__")}
            ignored |= {name for name in attributes if name.startswith(("__", "_abc_"))}
            self._add_container(attributes, not _is_known(base), ignored)

    def _add_hooks(self, registries: list[dict[int, Any]]) -> None:
        for hooks in registries:
            self._add_container(hooks, is_strict=False, ignored=hooks)
        if any(registries):
            self.rejection = "a module has hooks"


def _get_layouts(tensors: list[Tensor]) -> list[tuple[Any, ...]]:
    return [(tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad) for tensor in tensors]


def _compile_layout_check(tensors: list[Tensor]) -> Callable[..., bool]:
    """Return a native check, several times faster than `_get_layouts`. True means unchanged; False is inconclusive."""
    try:
        guards: Any = torch._C._dynamo.guards
        return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except Exception:  # it is private to torch
        return lambda *_: False


def _is_known(kind: type) -> bool:
    return kind.__module__.startswith(KNOWN_MODULES)


def _is_valid_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_valid_constant, value))
    return isinstance(value, (*SCALAR_TYPES, nn.Module, nn.Parameter))
