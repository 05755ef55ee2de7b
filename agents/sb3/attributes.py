"""SB3's constructor signature and attributes, as views of a model's settings and training state."""

from inspect import Parameter, Signature, signature
from operator import attrgetter
from typing import Any

from recallrl.common.settings import get_defaults


def make_setting_property(name: str) -> Any:
    """Return a property for a field of `model.settings`. Assigning it counts as an explicit setting."""
    return property(attrgetter(f"settings.{name}"), lambda model, value: model.configure(**{name: value}))


def make_state_property(name: str) -> Any:
    """Return a property for a field of `model.train_state`, to expose it under SB3's name."""
    return property(attrgetter(f"train_state.{name}"), lambda model, value: setattr(model.train_state, name, value))


def make_signature(counterpart: type, settings_class: type) -> Signature:
    """Return the arguments of SB3's `counterpart` that we support, in its order, and then ours as keywords."""
    defaults = get_defaults(settings_class) | {"policy_kwargs": None, "device": "auto", "_init_setup_model": True}
    parameters = []
    kind: Any = Parameter.POSITIONAL_OR_KEYWORD
    for name in signature(counterpart).parameters:
        if name in ("policy", "env") or name in defaults:
            parameters.append(Parameter(name, kind, default=defaults.pop(name, Parameter.empty)))
        else:
            kind = Parameter.KEYWORD_ONLY  # the later positions would not match SB3's
    keywords = [Parameter(name, Parameter.KEYWORD_ONLY, default=value) for name, value in defaults.items()]
    return Signature(parameters + keywords)
