"""Adversarial training on the embedded inputs (Miyato, Dai and Goodfellow, 2017)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from recallrl.sequence_bench.model import LossAndState


def compute_adversarial_loss(embed: nn.Module, epsilon: float, loss_fn: Callable[[], LossAndState]) -> LossAndState:
    """Return `loss_fn()` with each output [T, B, width] of `embed` perturbed along that loss's gradient."""
    embedded: list[Tensor] = []
    with embed.register_forward_hook(lambda _module, _inputs, output: embedded.append(output)):
        loss, _ = loss_fn()
    if not embedded:
        raise ValueError("adversarial training needs a benchmark whose loss calls the model's embed layer")
    gradients = torch.autograd.grad(loss, embedded, materialize_grads=True)
    perturbations = map(_compute_perturbation, embedded, gradients)
    with embed.register_forward_hook(lambda _module, _inputs, output: output + epsilon * next(perturbations)):
        return loss_fn()


def _compute_perturbation(x: Tensor, gradient: Tensor) -> Tensor:
    """Return `gradient` scaled to each sequence's norm about its time mean, so that larger embeddings gain nothing."""
    radius = torch.linalg.vector_norm((x - x.mean(0)).detach(), dim=(0, 2), keepdim=True)
    # A confident prediction's gradient is too small to square in float32.
    direction = gradient / gradient.abs().amax(dim=(0, 2), keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)
    return radius * direction / torch.linalg.vector_norm(direction, dim=(0, 2), keepdim=True).clamp(min=1)
