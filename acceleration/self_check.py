"""Comparison of a replay with eager mode, output by output."""

import torch
from torch import Tensor

from recallrl.acceleration.signature import FlatFunction

RTOL = 0.05  # relative to the largest magnitude in the same output
ATOL = 5e-7  # float32 rounding error of values near 1
PERTURBATION, SENSITIVITY_FACTOR = 1e-5, 10


def check_outputs(outputs: list[Tensor], expected: list[Tensor], inputs: list[Tensor], function: FlatFunction) -> None:
    """Raise a RuntimeError if one of `outputs` differs from `expected` by more than rounding explains.

    Rounding dominates an output that cancels to zero, and can move a value across the threshold of a ReLU or a clip.
    So before an output fails, its tolerance is widened by its sensitivity: how far it moves in `function` when
    `inputs` are perturbed slightly in either direction.
    """
    if [(tensor.shape, tensor.dtype) for tensor in outputs] != [(tensor.shape, tensor.dtype) for tensor in expected]:
        raise RuntimeError("the shapes or dtypes of the outputs differ from eager mode")
    perturbed: list[list[Tensor]] = []
    for index, (output, reference) in enumerate(zip(outputs, expected, strict=True)):
        if not output.numel():
            continue
        error, atol = _compute_max_error(output, reference), 0.0
        if reference.is_floating_point():
            atol = ATOL + RTOL * reference.nan_to_num(0, 0, 0).abs().max().item()
        if error <= atol:
            continue
        perturbed = perturbed or [function(_perturb(inputs, sign * PERTURBATION)) for sign in (1, -1)]
        atol += SENSITIVITY_FACTOR * max(_compute_max_error(results[index], reference) for results in perturbed)
        if error > atol:
            raise RuntimeError(f"output {index} differs from eager mode: max_abs_error={error:.2g}, atol={atol:.2g}")


def _compute_max_error(actual: Tensor, expected: Tensor) -> float:
    """Return the largest absolute difference. Non-finite values must match exactly, or it is infinite."""
    is_equal = (actual == expected) | (actual.isnan() & expected.isnan())
    error = (actual.double() - expected.double()).abs().nan_to_num(torch.inf, torch.inf)
    return error.masked_fill(is_equal, 0).max().item()


def _perturb(inputs: list[Tensor], scale: float) -> list[Tensor]:
    """Return `inputs` with a fixed pattern of relative errors. Whole numbers are kept, since they may be indices."""
    results = []
    for tensor in inputs:
        if tensor.is_floating_point():
            pattern = torch.arange(tensor.numel(), device=tensor.device).cos().view(tensor.shape).to(tensor.dtype)
            tensor = tensor.where(tensor == tensor.round(), tensor * (1 + scale * pattern))
        results.append(tensor)
    return results
