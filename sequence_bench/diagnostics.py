"""Diagnostics of a trained model: what its state retains, and how its gradients decay with lag."""

from collections import defaultdict
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from recallrl.memory_cores.anchor import Anchor, compute_cost_bound, scale_to_lengths
from recallrl.optimizers.gradient_step import compute_flat_gradient
from recallrl.sequence_bench.contract import Benchmark, Curve, generator_for, make_curve
from recallrl.sequence_bench.model import SequenceModel

MAX_PROBE_FEATURES, VARIANCE_BATCHES = 256, 4


def make_log_grid(maximum: int) -> list[int]:
    """Return 0, the powers of 4 up to `maximum`, and `maximum`."""
    return sorted({0, maximum, *(2**power for power in range(0, maximum.bit_length(), 2))})


def compute_probe_accuracy(features: Tensor, labels: Tensor) -> float:
    """Return the accuracy of ridge regression on one-hot labels, fitted on half of the rows and scored on the rest."""
    half = len(labels) // 2
    features = features.double().cpu()
    centred = features - features[:half].mean(dim=0)
    features = F.pad(centred / centred[:half].square().mean(dim=0).sqrt().clamp(min=1e-6), (0, 1), value=1)
    inputs, targets = features[:half], F.one_hot(labels).double()[:half]
    weights = torch.linalg.solve(inputs.T @ inputs + torch.eye(inputs.shape[1]), inputs.T @ targets)
    return ((features[half:] @ weights).argmax(-1) == labels[half:]).float().mean().item()


def measure_retention(
    model: SequenceModel, evidence: Tensor, noise: Tensor, labels: Tensor, batch_size: int
) -> dict[str, Curve]:
    """Return a linear probe's accuracy on the first core's state, and its norm, by the number of `noise` steps."""
    sketches, norms = defaultdict(list), defaultdict(list)
    block = model.backbone.blocks[0]
    for evidence_batch, noise_batch in zip(evidence.split(batch_size, 1), noise.split(batch_size, 1), strict=True):
        _, state = model(evidence_batch, last_only=True)
        for previous_count, count in pairwise([0, *make_log_grid(len(noise))]):
            if count > previous_count:
                _, state = model(noise_batch[previous_count:count], state, last_only=True)
            memory = block.core.flatten_contents(state[: block.state_parts], noise_batch.shape[1])  # [B, units]
            sketches[count].append(_compute_sketch(memory))
            norms[count].append(memory.norm(dim=1))
    accuracies = {count: compute_probe_accuracy(torch.cat(parts), labels) for count, parts in sketches.items()}
    mean_norms = {count: torch.cat(parts).mean().item() for count, parts in norms.items()}
    return {
        "probe": make_curve("distractors", "linear probe accuracy", accuracies),
        "state norm": make_curve("distractors", "state norm", mean_norms),
    }


def _compute_sketch(memory: Tensor) -> Tensor:
    """Return a count sketch of `memory`, since an attention cache has more features than the probe has examples."""
    batch_size, unit_count = memory.shape
    if unit_count <= MAX_PROBE_FEATURES:
        return memory
    generator = generator_for(0)
    buckets = torch.randint(MAX_PROBE_FEATURES, (unit_count,), generator=generator).to(memory.device)
    signs = (2 * torch.randint(2, (unit_count,), generator=generator) - 1).to(memory)
    return memory.new_zeros(batch_size, MAX_PROBE_FEATURES).index_add_(1, buckets, memory * signs)


def measure_gradient_by_lag(model: SequenceModel, inputs: Tensor, labels: Tensor) -> Curve:
    embedded = model.embed(inputs.to(model.device)).detach().requires_grad_()
    with torch.enable_grad(), model.embed.register_forward_hook(lambda *_: embedded):
        loss = F.cross_entropy(model.head(model(inputs, last_only=True)[0][-1]), labels.to(model.device))
        norms = torch.autograd.grad(loss, embedded)[0].double().flatten(1).norm(dim=1).flip(0)
    log_norms = (norms / norms.max().clamp(min=1e-300)).clamp(min=1e-30).log10()
    by_lag = {lag: log_norms[lag].item() for lag in make_log_grid(len(norms) - 1)}
    return make_curve("lag", "log10 of the relative gradient norm", by_lag)


def estimate_gradient_variance(benchmark: Benchmark, model: SequenceModel, seed: int, batch_size: int) -> float:
    """Return the variance of the cores' gradient between training batches, summed over their parameters."""
    parameters = [parameter for core in model.backbone.cores for parameter in core.parameters()]
    with torch.enable_grad():
        losses = (benchmark.loss(model, seed, update, batch_size, None)[0] for update in range(VARIANCE_BATCHES))
        gradients = [compute_flat_gradient(loss, parameters)[0] for loss in losses]
    return torch.stack(gradients).var(dim=0).sum().item()


def measure_anchor_geometry(model: SequenceModel, inputs: Tensor) -> dict[str, float]:
    """Return the first core's embedding radius and attachment cost ‖p_t - x_{t-1}‖², if it is an `Anchor`."""
    core, layer_inputs = model.backbone.cores[0], []
    if not isinstance(core, Anchor):
        return {}
    with (
        core.register_forward_pre_hook(lambda _, arguments: layer_inputs.append(arguments[0])),
        core.read.register_forward_pre_hook(lambda _, arguments: layer_inputs.append(arguments[1])),
    ):
        model(inputs)
    x, anchors = layer_inputs[-2], layer_inputs[-1] / core.unit_variance
    points = scale_to_lengths(core.project(x), x.new_ones(*x.shape[:2], core.heads))
    costs = (points - anchors)[1:].unflatten(-1, (core.heads, -1)).square().sum(-1).flatten()
    return {
        "embedding radius": points.unflatten(-1, (core.heads, -1)).norm(dim=-1).max().item(),
        "mean cost": costs.mean().item(),
        "worst-decile cost": costs.topk(max(1, len(costs) // 10)).values.mean().item(),
        "cost bound": compute_cost_bound(core.gamma),
    }
