"""Conversion between an `nn.Module` and a description of its classes, attributes and tensors, without code."""

from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves

INTERNAL_ATTRIBUTES = vars(nn.Module()).keys() - {"training"}


def describe_module(module: nn.Module) -> dict[str, Any] | None:
    """Return a description, or None if it would be lossy. Indices preserve shared layers and parameters."""
    layers = {layer: index for index, layer in enumerate(module.modules())}
    parameters = {parameter: index for index, parameter in enumerate(module.parameters())}
    if any(map(is_lazy, parameters)):
        return None
    entries = []
    for layer in layers:
        if any(vars(layer)[name] for name in INTERNAL_ATTRIBUTES if name.endswith("hooks")):
            return None
        attributes = {name: value for name, value in vars(layer).items() if name not in INTERNAL_ATTRIBUTES}
        if isinstance(layer, nn.RNNBase):  # it caches its weights, and `rebuild_module` recreates the cache
            del attributes["_flat_weights"], attributes["_flat_weight_refs"]
        if any(isinstance(leaf, nn.Module | nn.Parameter) for leaf in tree_leaves(attributes)):
            return None
        entry = {
            "class": type(layer),
            "attributes": attributes,
            "children": {name: layers.get(child) for name, child in layer._modules.items()},  # type: ignore[arg-type]
            "parameters": {name: parameters.get(value) for name, value in layer._parameters.items()},  # type: ignore[arg-type]
            "buffers": dict(layer._buffers),
            "unsaved_buffers": sorted(layer._non_persistent_buffers_set),
        }
        entries.append(entry)
    return {"layers": entries, "parameters": [[value.detach(), value.requires_grad] for value in parameters]}


def rebuild_module(description: dict[str, Any]) -> nn.Module:
    """Invert `describe_module`. No constructor runs, so no weight is reinitialised."""
    parameters = [nn.Parameter(values, requires_grad) for values, requires_grad in description["parameters"]]
    layers = [nn.Module.__new__(entry["class"]) for entry in description["layers"]]
    for layer, entry in zip(layers, description["layers"], strict=True):
        if not isinstance(layer, nn.Module) or INTERNAL_ATTRIBUTES & entry["attributes"].keys():
            raise ValueError(f"{entry['class']} is not described as a module")
        nn.Module.__init__(layer)
        vars(layer).update(entry["attributes"])
        for name, index in entry["children"].items():
            layer._modules[name] = None if index is None else layers[index]
        for name, index in entry["parameters"].items():
            layer._parameters[name] = None if index is None else parameters[index]
        layer._buffers.update(entry["buffers"])
        layer._non_persistent_buffers_set.update(entry["unsaved_buffers"])
        if isinstance(layer, nn.RNNBase):
            layer._init_flat_weights()
    return layers[0]
