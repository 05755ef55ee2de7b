"""The interface between a benchmark and the training loop."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from recallrl.memory_cores import State
from recallrl.sequence_bench.model import LossAndState, SequenceModel

LOWER_IS_BETTER = ("perplexity", "bits per character", "root mean squared error")
Curve = dict[str, Any]  # x_label, y_label, x, y


def make_curve(x_label: str, y_label: str, points: dict[int, float]) -> Curve:
    return {"x_label": x_label, "y_label": y_label, "x": list(points), "y": list(points.values())}


def generator_for(*numbers: int) -> torch.Generator:
    """Return a generator seeded by `numbers`, such as the seed and the update, so that resuming repeats the data."""
    return torch.Generator().manual_seed(hash(numbers) % 2**63)


def get_batch_indices(example_count: int, seed: int, update: int, batch_size: int) -> Tensor:
    """Return the example indices of one update. Each epoch uses a new permutation."""
    epoch, batch_index = divmod(update, max(1, example_count // batch_size))
    permutation = torch.randperm(example_count, generator=generator_for(seed, epoch, 0))
    return permutation[batch_index * batch_size : (batch_index + 1) * batch_size]


class Benchmark(ABC):
    """The constructor takes the task's options, and receives `data_dir` if it has a parameter of that name."""

    label: str
    """The dataset's name in all outputs."""
    length: int
    """The number of steps in one training sequence."""
    metric = "accuracy"
    evaluation_rows = 32
    """The maximum batch size of `score` and `diagnose`. The memory estimate relies on it."""

    @property
    def lower_is_better(self) -> bool:
        """The direction in which the best weights are selected. Set it to True or False for a custom metric."""
        if self.metric not in ("accuracy", *LOWER_IS_BETTER):
            raise ValueError(f"{type(self).__name__} must set lower_is_better for its metric {self.metric!r}")
        return self.metric in LOWER_IS_BETTER

    @abstractmethod
    def ends(self, width: int) -> tuple[nn.Module, nn.Module]:
        """Return the input layer, which outputs `width` features, and the head, which maps them to predictions."""

    @abstractmethod
    def loss(self, model: SequenceModel, seed: int, update: int, batch_size: int, state: State | None) -> LossAndState:
        """Return the loss of one training batch, and the state to carry into the next batch or None."""

    @abstractmethod
    def score(self, model: SequenceModel, split: str) -> float:
        """Return the metric on the split "valid" or "test"."""

    def diagnose(self, model: SequenceModel) -> tuple[dict[str, float], dict[str, Curve]]:
        """Return additional scalars and curves, computed on validation data."""
        return {}, {}

    def fingerprint(self) -> str | None:
        """Return a hash of the data, if it can be edited. A run resumes only if the hash is unchanged."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """Return the values derived from the training data that the model depends on, such as a vocabulary."""
        return {}

    def load_state_dict(self, saved: dict[str, Any]) -> None:  # noqa: B027
        """Restore a saved model's `state_dict`, which overrides the values derived from the current data."""
