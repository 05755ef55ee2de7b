"""Migrates the submodule names that older checkpoints use."""

from typing import Any, TypeVar

from torch import nn

Value = TypeVar("Value")


class LegacyNamesModule(nn.Module):
    """A module whose `load_state_dict` also accepts the former names of its children."""

    legacy_names: tuple[tuple[str, str], ...] = ()
    """Pairs of (former name, current name)."""

    def rename_keys(self, by_name: dict[str, Any], prefix: str) -> None:
        """Rename in place the keys of `by_name` that belong to this module, whose keys start with `prefix`."""
        for old_name, new_name in self.legacy_names:
            if not hasattr(self, old_name):  # a subclass may reuse the name
                old_prefix = f"{prefix}{old_name}."
                for key in [key for key in by_name if key.startswith(old_prefix)]:
                    by_name[f"{prefix}{new_name}.{key.removeprefix(old_prefix)}"] = by_name.pop(key)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        self.rename_keys(state_dict, prefix)  # `load_state_dict` passes a copy, from which the children load next
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def rename_legacy_keys(model: nn.Module, by_name: dict[str, Value]) -> dict[str, Value]:
    """Return a copy of `by_name`, which is keyed by parameter names of `model`, with the current names."""
    renamed = dict(by_name)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, LegacyNamesModule):
            module.rename_keys(renamed, f"{name}." if name else "")
    return renamed
