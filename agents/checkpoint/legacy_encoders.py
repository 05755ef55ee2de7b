"""The encoders of `encoder_version=1`, which models of checkpoint format 1 use."""

from typing import Any

import numpy as np
import torch
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import NatureCNN
from torch import Tensor, nn

from recallrl.agents.networks.encoders import CodeRange, LeafPartition, ObservationEncoder
from recallrl.agents.networks.images import ImageEncoder, scale_bytes
from recallrl.agents.networks.standardiser import Standardiser
from recallrl.common.spaces import is_small_image

MAX_CODE, MAX_Z_SCORE = 10, 10


class LegacyStandardiser(Standardiser):
    def clip(self, z_scores: Tensor) -> Tensor:
        return z_scores.clamp(-MAX_Z_SCORE, MAX_Z_SCORE)


class LegacyRewardStandardiser(nn.Identity):
    """asinh(reward), without running statistics. Like its base class, it ignores its constructor's arguments."""

    def forward(self, rewards: Tensor) -> Tensor:
        return rewards.asinh()

    def update(self, rewards: Tensor) -> None:
        pass


class LegacyImageEncoder(ImageEncoder):
    """`NatureCNN` on byte images, without background subtraction."""

    cnn_class = NatureCNN

    def __init__(self, space: Any, features_dim: int) -> None:
        super().__init__(space, features_dim)
        self.background = None

    def _normalise_images(self, images: Tensor) -> Tensor:
        return scale_bytes(images)


class LegacyObservationEncoder(ObservationEncoder):
    """Clips the codes of small images at `MAX_CODE`, does not scale one-hot features, and keeps float32 statistics."""

    image_encoder_class = LegacyImageEncoder
    is_numeric_too = staticmethod(is_image_space)

    def _partition_leaves(self, leaves: dict[str, Any], float_frames: bool) -> LeafPartition:
        ranges, _, image_names = super()._partition_leaves(leaves, float_frames)
        for name, leaf in leaves.items():
            if is_small_image(leaf):
                ranges[name] = leaf.low.ravel(), np.minimum(leaf.high, MAX_CODE).ravel()
        return ranges, [], [name for name in image_names if is_image_space(leaves[name])]

    def _make_standardiser(self, size: int, leaves: list[Any]) -> Standardiser:
        return LegacyStandardiser(size)

    def _add_code_table(self, ranges: list[CodeRange], features_dim: int) -> None:
        super()._add_code_table(ranges, features_dim)
        self.register_buffer("running_code_scale", self.running_code_scale, persistent=False)

    def _compute_code_scale(self) -> Tensor:
        return torch.ones_like(self.running_code_mean).unsqueeze(1)
