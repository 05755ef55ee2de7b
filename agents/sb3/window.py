"""Memory for SB3's feed-forward algorithms."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor

from recallrl.agents.networks.encoders import ObservationEncoder
from recallrl.memory_cores import Backbone, MemoryCore


class WindowExtractor(BaseFeaturesExtractor):
    """Runs any core from an empty state over stacked frames, as memory for PPO, A2C, DQN and SAC.

    With Gymnasium's `FrameStackObservation` the frames lie along the first axis. With SB3's `VecFrameStack`
    they are concatenated along the last axis (for images, the channels): pass their number as `n_stack`.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        core: str | type[MemoryCore] = "gated-anchor",
        hidden_size: int = 64,
        n_stack: int | None = None,
        core_kwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(observation_space, hidden_size)
        if not isinstance(observation_space, spaces.Box):
            raise ValueError(f"WindowExtractor needs stacked frames in a Box; flatten {observation_space} first")
        shape = observation_space.shape
        if n_stack is None and len(shape) < 2:
            raise ValueError(f"observations of shape {shape} have no frame axis; after VecFrameStack, give n_stack")
        self.frame_count = shape[0] if n_stack is None else n_stack
        self.is_image = observation_space.dtype == np.uint8 and len(shape) >= 3 and observation_space.high.min() == 255
        self.axis = 1 if n_stack is None or self.is_image else len(shape)
        self.is_concatenated = n_stack is not None
        if shape[self.axis - 1] % self.frame_count:
            raise ValueError(f"observations of shape {shape} do not divide into n_stack={n_stack} frames")
        # SB3 divides by 255 only where it recognises an image, which requires three axes.
        self.byte_scale = 255 if self.is_image and len(shape) == 3 else 1
        bounds = torch.tensor(np.stack([observation_space.low, observation_space.high]))
        low, high = self._split_frames(bounds)[0].numpy()
        self.encoder = ObservationEncoder(spaces.Box(low, high, dtype=low.dtype.type), hidden_size)
        options = {"hidden_size": hidden_size, "horizon": self.frame_count, **(core_kwargs or {})}
        self.backbone = Backbone(core, hidden_size, core_kwargs=options)

    def _split_frames(self, stacked: Tensor) -> Tensor:
        """[B, ...] -> [frames, B, ...]."""
        frames = stacked.unflatten(self.axis, (self.frame_count, -1)) if self.is_concatenated else stacked
        return frames.movedim(self.axis, 0)

    def forward(self, observations: Tensor) -> Tensor:
        frames = self._split_frames((observations * self.byte_scale).round() if self.is_image else observations)
        if self.training and torch.is_grad_enabled():
            # As in batch normalisation, the statistics follow the training batches. Older frames may be padding.
            self.encoder.update_statistics(frames[-1])
        encoded = self.encoder(frames.flatten(0, 1)).view(self.frame_count, len(observations), -1)
        return self.backbone(encoded, self.backbone.initial_state(len(observations)))[0][-1]
