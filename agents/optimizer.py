"""The optimiser that a policy's options describe."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from recallrl.agents.networks.options import PolicyOptions
from recallrl.common.checks import check_arguments
from recallrl.memory_cores import parameter_groups
from recallrl.optimizers.muon import Muon

FUSABLE_OPTIMIZERS = (torch.optim.Adam, torch.optim.AdamW)


def get_optimizer_class(options: dict[str, Any]) -> Any:
    return options.get("optimizer_class") or (Muon if options.get("optimizer") == "muon" else torch.optim.Adam)


def make_optimizer(module: nn.Module, options: PolicyOptions, learning_rate: float) -> torch.optim.Optimizer:
    optimizer_class = get_optimizer_class(vars(options))
    is_muon = optimizer_class is Muon
    if is_muon:
        try:
            check_arguments("argument of Muon", options.optimizer_kwargs or {}, Muon)
        except ValueError as error:
            raise ValueError(f'{error}. For Adam\'s optimizer_kwargs, add optimizer="adam" to policy_kwargs') from None
    kwargs = {"eps": 1e-5} if optimizer_class is torch.optim.Adam else {}
    if options.weight_decay and options.optimizer_class is None:
        kwargs |= {"weight_decay": options.weight_decay} | ({} if is_muon else {"decoupled_weight_decay": True})
    kwargs |= options.optimizer_kwargs or {}
    if optimizer_class in FUSABLE_OPTIMIZERS and not {"foreach", "differentiable"} & kwargs.keys():
        kwargs.setdefault("fused", True)
    groups = parameter_groups(module)
    if not optimizer_class(module.parameters(), lr=learning_rate, **kwargs).defaults.get("weight_decay"):
        groups = _merge_groups(groups, is_muon)  # each group costs a call at every step
    return optimizer_class(groups, lr=learning_rate, **kwargs)


def _merge_groups(groups: Iterable[dict[str, Any]], is_muon: bool) -> list[dict[str, Any]]:
    """Join the groups that differ only in their weight decay."""
    members: dict[tuple[float, bool], list[Tensor]] = defaultdict(list)
    for group in groups:
        members[group["rate_share"], group["muon"] and is_muon] += group["params"]
    return [{"params": params, "rate_share": factor, "muon": muon} for (factor, muon), params in members.items()]


def describe_optimizer(module: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Return the class and the groups, with parameters by name and without the rates, which each update sets."""
    names = {parameter: name for name, parameter in module.named_parameters()}
    groups = [
        group | {"lr": None, "params": [names[parameter] for parameter in group["params"] if parameter in names]}
        for group in optimizer.param_groups
    ]
    return {"class": type(optimizer), "groups": groups}


def rebuild_optimizer(module: nn.Module, description: dict[str, Any]) -> torch.optim.Optimizer:
    """Invert `describe_optimizer`."""
    parameters = dict(module.named_parameters())
    groups = [
        {key: value for key, value in group.items() if key != "lr"}
        | {"params": [parameters[name] for name in group["params"] if name in parameters]}
        for group in description["groups"]
    ]
    return description["class"](groups, lr=1e-3)
