"""References to user code as module:name. A reference stored in a run directory is never imported implicitly."""

import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any


def get_reference(code: Any) -> str:
    """Return the module:name reference of a class or function, for config.json. A string is returned unchanged."""
    if isinstance(code, str):
        return code
    with suppress(AttributeError, KeyError):
        if getattr(sys.modules[code.__module__], code.__qualname__) is code:
            return f"{code.__module__}:{code.__qualname__}"
    raise ValueError(f"config.json cannot reference {code!r}; define it at the top level of a module")


def replace_with_references(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the run options `values` with classes and functions replaced by their references."""
    keys = [key for key in ("env", "core", "policy") if callable(values.get(key))]
    references: dict[str, Any] = {key: get_reference(values[key]) for key in keys}
    if isinstance(values.get("wrappers"), list | tuple):
        references["wrappers"] = tuple(map(get_reference, values["wrappers"]))
    return {**values, **references}


def list_imports(values: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the references in the configuration `values` that require an import, by option."""
    imports = {key: [values[key]] for key in ("core", "env", "benchmark") if ":" in values.get(key, "")}
    return imports | ({"wrappers": list(values["wrappers"])} if values.get("wrappers") else {})


def check_imports_allowed(values: Mapping[str, Any], explicit_options: Collection[str]) -> None:
    """Raise unless each option in the stored `values` that requires an import is in `explicit_options`."""
    imports = list_imports(values).items()
    if missing := [f"--{key} {' '.join(names)}" for key, names in imports if key not in explicit_options]:
        raise ValueError(f"this run imports your own code; to allow that, add {' '.join(missing)}")
