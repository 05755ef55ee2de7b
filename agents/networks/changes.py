"""The first difference of each numeric observation feature, as an additional input (our extension)."""

import torch
from torch import Tensor, nn

from recallrl.memory_cores.linear import Linear

GAIN = 32.0  # differences are linear up to about 1 / GAIN standard deviations, and logarithmic beyond
FADE_START, FADE_END = 0.25, 0.5  # a feature's weight falls from 1 to 0 as its median difference crosses this range


class Changes(nn.Module):
    """Amplifies the difference between consecutive observations. The state is the previous step's features.

    A velocity is a small difference between two large positions, which a core takes many updates to learn to amplify.
    A feature with large typical differences is excluded: the core resolves those anyway, and they may be noise.
    """

    running_change: Tensor  # the median absolute difference of each feature, averaged over batches
    batches: Tensor

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.linear = Linear(size, width, bias=False)
        self.register_buffer("running_change", torch.zeros(size))
        self.register_buffer("batches", torch.zeros(()))

    def initial_state(self, batch_size: int) -> Tensor:
        return self.linear.weight.new_zeros(batch_size, self.linear.in_features)

    def forward(self, numbers: Tensor, previous_numbers: Tensor, starts: Tensor | None) -> Tensor:
        """Map standardised `numbers` [T, B, size] to [T, B, width]. The difference is zero at an episode start."""
        differences = numbers - torch.cat([previous_numbers[None], numbers[:-1]])
        if starts is not None:
            differences = differences.masked_fill(starts.unsqueeze(-1), 0)
        weights = ((FADE_END - self.running_change) / (FADE_END - FADE_START)).clamp(0, 1)
        return self.linear((GAIN * differences).asinh() * (weights / 2))

    @torch.no_grad()
    def update_statistics(self, numbers: Tensor, next_numbers: Tensor) -> None:
        """Update from consecutive steps, [N, size] each. The median is robust to pairs that span a reset."""
        self.batches += 1
        self.running_change.lerp_((next_numbers - numbers).abs().median(dim=0).values, 1 / self.batches)
