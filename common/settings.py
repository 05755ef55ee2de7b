"""A setting is declared once, as a dataclass field. Constructors, flags, TOML and checkpoints derive from it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import Field, field, fields
from typing import Any, Literal, get_args, get_origin

from recallrl.common.checks import check_at_least, check_choice, check_range

Check = Callable[[str, Any], None]
UNSET: Any = object()


def define_setting(
    default: Any, help: str, check: Check | None = None, *, formerly: Any = UNSET, flag: Any = UNSET
) -> Any:
    """Declare a setting. If its type is a `Literal`, optionally with None, its value must be one of those choices.

    :param check: raises ValueError for an invalid value. Not called on a schedule, or on a None that the type allows.
    :param formerly: the value for files that were written before this setting existed, if not the default.
    :param flag: the command-line type, if it differs from the field's type; None for a Python-only setting.
    """
    legacy_value = default if formerly is UNSET else formerly
    return field(default=default, metadata={"help": help, "check": check, "formerly": legacy_value, "flag": flag})


def get_flag_type(declaration: Field) -> Any:
    """Return the setting's type on the command line and in TOML, or None for a Python-only setting."""
    flag_type = declaration.metadata["flag"]
    return declaration.type if flag_type is UNSET else flag_type


def get_defaults(settings_class: type) -> dict[str, Any]:
    return {setting.name: setting.default for setting in fields(settings_class)}


def get_legacy_values(settings_class: type) -> dict[str, Any]:
    """Return the values that preserve the behaviour of files written before each setting existed."""
    return {setting.name: setting.metadata["formerly"] for setting in fields(settings_class)}


def merge_settings(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `layers`, with later ones taking precedence. Nested dictionaries such as `core_kwargs` merge by key."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            if isinstance(value, dict) and isinstance(merged.get(name), dict):
                value = merge_settings(merged[name], value)
            merged[name] = value
    return merged


def check_settings(settings_class: type, values: Mapping[str, Any]) -> None:
    for setting in fields(settings_class):
        value, check = values[setting.name], setting.metadata["check"]
        if (value is None and type(None) in get_args(setting.type)) or callable(value):
            continue
        for member in (setting.type, *get_args(setting.type)):
            if get_origin(member) is Literal and check is None:
                check_choice(setting.name, value, get_args(member))
        if check is not None:
            check(setting.name, value)


def require_integer(minimum: int) -> Check:
    return lambda name, value: check_at_least(minimum, **{name: value})


check_count = require_integer(1)


def require_range(low: float = -math.inf, high: float = math.inf) -> Check:
    return lambda name, value: check_range(low, high, **{name: value})


def check_positive(name: str, value: Any) -> None:
    check_range(-math.inf, math.inf, **{name: value})
    if value <= 0:
        raise ValueError(f"{name} must be positive, got {value!r}")
