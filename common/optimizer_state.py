"""Optimiser state keyed by parameter name, which, unlike torch's indices, does not depend on the parameter groups."""

from typing import Any

from torch import nn
from torch.optim import Optimizer


def get_optimizer_state(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    return {name: optimizer.state[value] for name, value in model.named_parameters() if value in optimizer.state}


def load_optimizer_state(model: nn.Module, optimizer: Optimizer, named_state: dict[str, Any]) -> None:
    names = {value: name for name, value in model.named_parameters()}
    ordered_names = [names[value] for group in optimizer.param_groups for value in group["params"]]
    state = {index: named_state[name] for index, name in enumerate(ordered_names) if name in named_state}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
