"""Flattening of nested inputs. torch's pytree functions take longer than a whole replay."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from recallrl.acceleration.guards import SCALAR_TYPES, UncapturableError

Leaves = tuple[list[Tensor], list[np.ndarray]]
FlatFunction = Callable[[list[Tensor]], Any]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Rebuild the tuples, NamedTuples, lists and dicts of `value` with `function` applied to everything else."""
    kind = type(value)
    if kind is dict:
        return {key: map_leaves(function, item) for key, item in value.items()}
    if kind is list or isinstance(value, tuple):
        items = [map_leaves(function, item) for item in value]
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    return function(value)


def list_tensors(results: Any) -> list[Tensor]:
    leaves: list[Any] = []
    map_leaves(leaves.append, results)
    for leaf in leaves:
        if not isinstance(leaf, (Tensor, *SCALAR_TYPES)):
            raise UncapturableError(f"it returns a {type(leaf).__name__}")
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def compile_matcher(example: tuple[Any, ...]) -> Callable[[tuple[Any, ...]], Leaves | None]:
    """Return a function that gives the leaves of inputs with the signature of `example`, and None for other inputs.

    It is generated as straight-line code, which is several times faster than a traversal. Raises UncapturableError
    if `example` has an unsupported value.
    """
    lines, namespace = ["def match(x):"], {}
    names: dict[type, list[str]] = {Tensor: [], np.ndarray: []}

    def require_equal(expression: str, expected: Any) -> None:
        namespace[f"expected_{len(lines)}"] = expected
        lines.append(f"if {expression} != expected_{len(lines)}: return None")

    def visit(name: str, value: Any) -> None:
        kind = type(value)
        require_equal(f"type({name})", kind)
        if kind in SCALAR_TYPES and value == value:  # NaN would match nothing
            require_equal(name, value)
        elif kind is np.ndarray or (kind is Tensor and not value.requires_grad):
            names[kind].append(name)
            require_equal(f"{name}.shape", tuple(value.shape))
            require_equal(f"{name}.dtype", value.dtype)
            if kind is Tensor and value.is_cpu:
                lines.append(f"if {name}.requires_grad or not {name}.is_cpu: return None")
            elif kind is Tensor:
                require_equal(f"({name}.requires_grad, {name}.device)", (False, value.device))
        elif (is_dict := kind is dict) or kind is list or isinstance(value, tuple):
            require_equal(f"list({name})" if is_dict else f"len({name})", list(value) if is_dict else len(value))
            children = [f"{name}_{index}" for index in range(len(value))]
            lines.append(f"[{', '.join(children)}] = {name}{'.values()' if is_dict else ''}")
            for child, item in zip(children, value.values() if is_dict else value, strict=True):
                visit(child, item)
        else:
            raise UncapturableError(f"an input is an unsupported {kind.__name__}")

    visit("x", example)
    lines.append(f"return [{', '.join(names[Tensor])}], [{', '.join(names[np.ndarray])}]")
    exec("\n    ".join(lines), namespace)
    return namespace["match"]
