"""Per-parameter optimiser options, which a module declares where it creates the parameter."""

from collections import defaultdict
from typing import Any

from torch import Tensor, nn


def set_group(
    module: nn.Module,
    name: str,
    *,
    weight_decay: bool,
    rate_share: float = 1.0,
    per_step: bool = False,
    muon: bool = True,
) -> None:
    """Declare how `module`'s own parameter `name` is trained. By default, only matrices have weight decay.

    :param rate_share: multiplies the learning rate.
    :param per_step: the parameter's effect accumulates over time, so its learning rate is divided by the length.
    :param muon: False excludes a matrix from Muon, which is appropriate if its rows are independent outputs.
    """
    module.get_parameter(name)  # raises for an unknown name
    # Stored on the module, since copying a parameter or moving it to another device drops its attributes.
    vars(module).setdefault("_parameter_groups", {})[name] = weight_decay, rate_share, per_step, muon


def parameter_groups(model: nn.Module, sequence_length: int = 1) -> list[dict[str, Any]]:
    """Return a torch optimiser's groups. The trainer must multiply each group's learning rate by its `rate_share`."""
    declared = {
        module.get_parameter(name): group
        for module in model.modules()
        for name, group in vars(module).get("_parameter_groups", {}).items()
    }
    members: dict[tuple[bool, float, bool], list[Tensor]] = defaultdict(list)
    for parameter in model.parameters():
        has_decay, rate_share, per_step, muon = declared.get(parameter, (parameter.dim() > 1, 1.0, False, True))
        rate_multiplier = rate_share / (sequence_length if per_step else 1)
        members[has_decay, rate_multiplier, muon].append(parameter)
    return [
        {"params": parameters, "rate_share": rate_multiplier, "muon": muon}
        | ({} if has_decay else {"weight_decay": 0.0})
        for (has_decay, rate_multiplier, muon), parameters in members.items()
    ]
