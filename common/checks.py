"""Validation of user-supplied names and numbers. Errors suggest the closest valid value."""

import inspect
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import fields
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any, TypeGuard


def check_choice(kind: str, name: object, choices: Iterable[str]) -> None:
    valid = list(choices)
    if name not in valid:
        nearest = get_close_matches(str(name), valid, n=1, cutoff=0)
        hint = f"; did you mean {nearest[0]!r}?" if nearest else "; there are no valid choices"
        listing = f" Choices: {', '.join(valid)}" if 1 < len(valid) <= 12 else ""
        raise ValueError(f"unknown {kind} {name!r}{hint}{listing}")


def check_arguments(kind: str, names: Iterable[str], function: Callable[..., object]) -> None:
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in names:
            check_choice(kind, name, parameters)


def import_reference(kind: str, name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot find the {kind} {name!r} ({error}); name it as module:name") from error


def validate_dataclass(dataclass_type: Any, values: dict[str, Any]) -> Any:
    """Build an instance from a file's or a caller's `values`, whose types, unlike those of flags, are unchecked."""
    from pydantic import TypeAdapter, ValidationError  # slow to import, and not needed for --help

    for name in values:
        check_choice("setting", name, [field.name for field in fields(dataclass_type)])
    try:
        return TypeAdapter(dataclass_type).validate_python(values)
    except ValidationError as error:
        detail = error.errors()[0]
        raise ValueError(f"{detail['loc'][0]} cannot be {detail['input']!r}: {detail['msg']}") from None


def _is_integer(value: object) -> TypeGuard[int]:
    return isinstance(value, Integral) and not isinstance(value, bool)


def check_at_least(minimum: int, **counts: object) -> None:
    for name, count in counts.items():
        if not _is_integer(count) or count < minimum:
            raise ValueError(f"{name} must be an integer of at least {minimum}, got {count!r}")


def check_up_to(maximum: int, **counts: object) -> None:
    for name, count in counts.items():
        if not _is_integer(count) or not 0 <= count <= maximum:
            raise ValueError(f"{name} must be an integer from 0 to {maximum}, got {count!r}")


def check_counts(**counts: object) -> None:
    check_at_least(1, **counts)


def check_range(low: float, high: float, **values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, Real) or not low <= float(value) <= high:
            raise ValueError(f"{name} must be a number from {low} to {high}, got {value!r}")


def check_dropouts(**probabilities: object) -> None:
    check_range(0, 1, **probabilities)
    for name, probability in probabilities.items():
        if probability == 1:
            raise ValueError(f"{name} must be less than 1, got {probability!r}")


def check_multiple(name: str, size: int, factor: int, reason: str) -> None:
    if size % factor:
        nearest = max(factor, round(size / factor) * factor)
        raise ValueError(f"{name} must be a multiple of {factor} ({reason}), got {size}; try {nearest}")
