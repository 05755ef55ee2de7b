"""The captured functions and the gradient step of a training run. They hold no state that a checkpoint needs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recallrl.acceleration.capture import CapturedFunction
from recallrl.optimizers.gradient_step import GradientStep, compute_flat_gradient


class Gradient(NamedTuple):
    vector: Tensor
    by_parameter: tuple[Tensor, ...]  # views of `vector`, so that a capture's self-check compares each by itself
    log_names: tuple[str, ...]
    log_values: Tensor


def compute_gradient(
    loss: Tensor, logs: dict[str, Tensor], parameters: Sequence[Tensor], weight: Tensor | None = None
) -> Gradient:
    """Differentiate `loss`. `weight` multiplies both the gradient and the logs."""
    values = [value.detach().reshape(()) for value in logs.values()]
    # A constant term may be on the CPU. Adding it needs no transfer, which a CUDA graph would refuse.
    log_values = torch.stack([value if value.device == loss.device else loss.new_zeros(()) + value for value in values])
    if weight is not None:
        loss, log_values = weight * loss, weight * log_values
    return Gradient(*compute_flat_gradient(loss, parameters), tuple(logs), log_values)


class Runtime:
    """Builds each on demand, and again whenever a user has replaced what it was built from."""

    def __init__(self) -> None:
        self.functions: dict[tuple[Callable[..., Any], int], CapturedFunction] = {}
        self.gradient_step: GradientStep | None = None

    def __reduce__(self) -> Any:
        return Runtime, ()  # a copy of the model has other weights

    def capture(
        self, function: Callable[..., Any], *constants: Any, use_cuda_graphs: bool, shard_index: int = 0
    ) -> CapturedFunction:
        """Return `function` with its leading arguments fixed to `constants`."""
        captured = self.functions.get((function, shard_index))
        if captured is None or list(map(id, captured.constants)) != list(map(id, constants)):
            captured = self.functions[function, shard_index] = CapturedFunction(function, *constants)
        captured.use_cuda_graphs = use_cuda_graphs
        return captured

    def prepare_gradient_step(
        self, optimizer: torch.optim.Optimizer, learning_rate: float, use_cuda_graphs: bool
    ) -> GradientStep:
        """Return the step for the parameters of `optimizer` that are trainable now."""
        if self.gradient_step is None or not self.gradient_step.matches(optimizer, use_cuda_graphs):
            self.gradient_step = GradientStep(optimizer, use_cuda_graphs)
        self.gradient_step.prepare(learning_rate)
        return self.gradient_step

    def check_gradient(self) -> None:
        """Raise `DivergedError` if the last gradient, which no loss reflects yet, was not finite."""
        assert self.gradient_step is not None
        self.gradient_step.check_finite()
