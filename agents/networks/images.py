"""Image encoders."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import Tensor, nn

from recallrl.agents.networks.standardiser import Standardiser
from recallrl.memory_cores.precision import MixedPrecisionModule

MIN_PIXEL_STD = 16.0  # out of 255; bounds the gain in a nearly static scene


def scale_bytes(images: Tensor) -> Tensor:
    """Scale bytes to [0, 1], in the memory format in which convolutions are fastest."""
    return images.to(torch.float32, memory_format=torch.channels_last) * (1 / 255)


class SmallCNN(nn.Module):
    """The two convolutions of A3C (Mnih et al., 2016), which take under a third of `NatureCNN`'s arithmetic."""

    def __init__(self, space: spaces.Box, features_dim: int) -> None:
        super().__init__()
        channels, *sides = space.shape
        self.cnn = nn.Sequential(
            nn.Conv2d(channels, 16, kernel_size=8, stride=4),
            nn.ReLU(),
            nn.Conv2d(16, 32, kernel_size=4, stride=2),
            nn.ReLU(),
        )
        rows, columns = ((side - 12) // 8 for side in sides)
        self.linear = nn.Linear(32 * rows * columns, features_dim)

    def forward(self, images: Tensor) -> Tensor:
        return self.linear(self.cnn(images).permute(0, 2, 3, 1).flatten(1)).relu()  # channels last need no copy


class Background(nn.Module):
    """Subtracts the mean image from byte images and rescales the residual, which emphasises small objects."""

    running_mean: Tensor
    running_spread: Tensor
    batches: Tensor

    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        channels, *sides = shape
        self.register_buffer("running_mean", torch.full((*sides, channels), 128.0))
        self.register_buffer("running_spread", torch.tensor(128.0))
        self.register_buffer("batches", torch.zeros(()))

    def forward(self, images: Tensor) -> Tensor:
        """Normalise `images` [N, height, width, channels]."""
        scale = 1 / self.running_spread.clamp(min=MIN_PIXEL_STD)
        pixels = images.to(torch.float32, memory_format=torch.contiguous_format)
        return torch.addcmul(-scale * self.running_mean, pixels, scale.expand_as(self.running_mean).contiguous())

    @torch.no_grad()
    def update_statistics(self, images: Tensor) -> None:
        pixels = images.float()
        self.batches += 1
        self.running_mean.lerp_(pixels.mean(dim=0), 1 / self.batches)
        self.running_spread.lerp_((pixels - self.running_mean).square().mean().sqrt(), 1 / self.batches)


class ImageEncoder(MixedPrecisionModule):
    """A CNN for channels first, last or absent. Images other than full-range bytes are standardised per channel."""

    cnn_class: Any = SmallCNN

    def __init__(self, space: Any, features_dim: int) -> None:
        super().__init__()
        self.is_channels_last = len(space.shape) == 3 and np.argmin(space.shape) != 0
        shape = self._to_channels_first(torch.empty(1, *space.shape, device="meta")).shape[1:]
        self.standardiser = None if is_image_space(space) else Standardiser(shape[0])
        self.background = Background(shape) if is_image_space(space) else None
        self.cnn = self.cnn_class(spaces.Box(0, 255, tuple(shape), np.uint8), features_dim)

    def _to_channels_first(self, images: Tensor) -> Tensor:
        if images.dim() == 3:
            return images.unsqueeze(1)
        return images.permute(0, 3, 1, 2) if self.is_channels_last else images

    def _normalise_images(self, images: Tensor) -> Tensor:
        normaliser: Any = self.standardiser or self.background
        return normaliser(images.movedim(1, -1)).movedim(-1, 1)

    def forward(self, images: Tensor) -> Tensor:
        return self.run_rounded(self.cnn, self._normalise_images(self._to_channels_first(images)))

    def update_statistics(self, images: Tensor) -> None:
        sample = self._to_channels_first(images[:: len(images) // 32 | 1]).movedim(1, -1)
        if self.standardiser is not None:
            self.standardiser.update(sample.flatten(0, 2))
        if self.background is not None:
            self.background.update_statistics(sample)
