"""Outlier-robust standardisation to a mean near 0 and a standard deviation near 1."""

import math

import torch
from torch import Tensor, nn

LINEAR_RANGE = 4.0  # the output is logarithmic beyond this many standard deviations
OUTLIER_THRESHOLD = 10.0  # in multiples of the median nonzero distance from the median
MAX_SCALE_ERROR = 30.0  # a scale that is wrong by more than this factor is halved or doubled at each update
SAMPLE_ROWS = 256


class Standardiser(nn.Module):
    """clip((x - centre) · scale) for each feature on the last axis. The statistics change only in `update`.

    No single value or batch can corrupt them: outliers are winsorised, and the standard deviation is a geometric
    mean over batches. With `dtype` float64, the centre is subtracted before the result is rounded to float32.
    """

    # SB3 copies the buffers named running_* to a target network.
    running_centre: Tensor
    running_scale: Tensor
    batches: Tensor
    varied_batches: Tensor

    def __init__(self, size: int, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.register_buffer("running_centre", torch.zeros(size, dtype=dtype))
        self.register_buffer("running_scale", torch.ones(size, dtype=dtype))
        self.register_buffer("batches", torch.zeros(()))
        self.register_buffer("varied_batches", torch.zeros(size))

    def forward(self, x: Tensor) -> Tensor:
        centre = self.running_centre
        return self.clip(((x.to(centre.dtype) - centre) * self.running_scale).float())

    def clip(self, z_scores: Tensor) -> Tensor:
        """Compress values beyond ±LINEAR_RANGE, preserving their order."""
        clamped = z_scores.clamp(-LINEAR_RANGE, LINEAR_RANGE)
        return clamped + (z_scores - clamped).clamp(-1e6, 1e6).asinh()

    def needs_float64(self) -> bool:
        """Return whether rounding an input to float32 would change it by over 1e-3 standard deviations."""
        return bool((self.running_centre * self.running_scale).abs().max() * 2**-24 > 1e-3)

    @torch.no_grad()
    def update(self, x: Tensor) -> None:
        """Update the statistics from a batch [N, size]."""
        x = x.to(self.running_centre.dtype)
        median, offsets, is_dense = _compute_median_offsets(x)

        # A sparse feature is centred on its median, since its rare values are not representative.
        batch_centre = median + offsets.mean(dim=0) * is_dense
        max_shift = torch.where(self.varied_batches > 0, MAX_SCALE_ERROR / self.running_scale, math.inf)
        self.batches += 1
        self.running_centre += (batch_centre - self.running_centre).clamp(-max_shift, max_shift) / self.batches

        deviations = offsets + (median - self.running_centre)
        std = torch.linalg.vector_norm(deviations, dim=0, dtype=torch.float64) / math.sqrt(len(x))
        varies = std > torch.finfo(torch.float32).tiny  # a constant feature keeps its scale
        self.varied_batches += varies
        error = torch.where(varies, (std * self.running_scale).log(), 0)
        excess = error - error.clamp(-math.log(MAX_SCALE_ERROR), math.log(MAX_SCALE_ERROR))
        correction = excess.clamp(-math.log(2), math.log(2)) * (self.varied_batches > 1)
        self.running_scale *= (-error / self.varied_batches.clamp(min=1) - correction).exp()


def _compute_median_offsets(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each feature's median, the winsorised offsets from it, and whether over 1/16 of them are nonzero."""
    sample = x[:: len(x) // SAMPLE_ROWS | 1]  # an odd stride, so that the sample covers every environment
    median = sample.median(dim=0).values
    distances = (sample - median).abs()
    is_nonzero = distances > 0
    typical_distance = distances.where(is_nonzero, math.nan).nanmedian(dim=0).values
    limit = OUTLIER_THRESHOLD * typical_distance.nan_to_num(math.inf)
    return median, (x - median).clamp(-limit, limit), is_nonzero.float().mean(dim=0) > 1 / 16
