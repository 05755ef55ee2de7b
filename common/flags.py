"""A command-line flag type that takes NAME=VALUE pairs."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

import tyro


def parse_pairs(pairs: Sequence[str]) -> dict[str, Any]:
    """['delay=100', 'read=key-value'] -> {'delay': 100, 'read': 'key-value'}."""
    parsed = {}
    for pair in pairs:
        name, separator, text = pair.partition("=")
        if not separator:
            raise ValueError(f"expected NAME=VALUE, got {pair!r}")
        try:
            parsed[name] = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except json.JSONDecodeError:
            parsed[name] = text
    return parsed


Pairs = Annotated[
    dict[str, Any],
    tyro.constructors.PrimitiveConstructorSpec(
        nargs="*",
        metavar="NAME=VALUE ...",
        instance_from_str=parse_pairs,
        is_instance=lambda value: isinstance(value, dict),
        str_from_instance=lambda value: [f"{name}={json.dumps(item)}" for name, item in value.items()],
    ),
]
