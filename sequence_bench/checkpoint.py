"""Reads a sequence model's archives, and migrates those in format 1."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from recallrl.common import archive


@contextmanager
def read_archive(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the archive's contents, with the weights under their current names."""
    saved = archive.read(path, classes=[])
    with archive.wrap_format_errors(path, "this run's sequence model"):
        for entry in filter(None, [saved, saved.get("best")]):
            for name in [name for name in entry["weights"] if name.startswith("blocks.")]:  # format 1 has no prefix
                entry["weights"][f"backbone.{name}"] = entry["weights"].pop(name)
        yield saved


def extract_optimizer_state(model: nn.Module, saved: dict[str, Any]) -> dict[str, Any]:
    """Return the state by parameter name. Format 1 used indices, ordered by groups that depend on the name's suffix."""
    if "moments" in saved:
        return saved["moments"]

    def get_group_key(name: str) -> tuple[bool, int]:
        skips_weight_decay = name.endswith(("bias", "log_rate", "frequency", "reset_state"))
        is_embedding = name == "embed.weight" and isinstance(model.embed, nn.Embedding)
        return skips_weight_decay, 1 if is_embedding else -1 if name.endswith("frequency") else 0

    ordered_names = sorted(dict(model.named_parameters()), key=get_group_key)
    return {ordered_names[index]: state for index, state in saved["optimizer"]["state"].items()}
