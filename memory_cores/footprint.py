"""Estimates of the device memory that training needs."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor


class Footprint(NamedTuple):
    """Sizes in bytes. `state` is per row, and `activations`, saved for the backward pass, are per step and row."""

    weights: int
    state: int
    activations: int

    @staticmethod
    def sum(footprints: Iterable["Footprint"]) -> "Footprint":
        return Footprint(*map(sum, zip(*footprints, strict=True)))

    def estimate_bytes(self, states: int, steps: int, weight_copy_count: int = 4) -> dict[str, int]:
        """Return bytes by purpose for `check_fits`, for `states` rows of state and `steps` (length x rows) per batch.

        The default `weight_copy_count` counts the weights, their gradients and Adam's two moments.
        """
        return {
            "the weights (lower hidden_size, width or n_layers)": weight_copy_count * self.weights,
            "the state (lower the window, the horizon or the number of rows)": states * self.state,
            "one batch (lower its length, batch_size or the window)": steps * self.activations,
        }


def count_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
