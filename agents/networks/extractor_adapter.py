"""An SB3 features extractor as an agent's encoder."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.vec_env import VecTransposeImage
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from recallrl.agents.networks.encoders import to_named_tensors
from recallrl.agents.networks.images import scale_bytes
from recallrl.agents.networks.options import PolicyOptions
from recallrl.common.spaces import get_category_range, get_named_spaces
from recallrl.memory_cores.linear import Linear
from recallrl.memory_cores.precision import MixedPrecisionModule

SB3_EXTRACTORS = (NatureCNN, CombinedExtractor)


def to_channels_first(space: Any) -> spaces.Space:
    if not is_image_space(space) or np.argmin(space.shape) == 0:
        return space
    return spaces.Box(0, 255, VecTransposeImage.transpose_image(space.low).shape, np.uint8)


def _encode_one_hot(codes: Tensor, space: Any) -> Tensor:
    """`F.one_hot` validates the codes on the host, which would prevent capture of the network."""
    low, high = (np.ravel(bound).tolist() for bound in get_category_range(space) or ())
    entries = zip(codes.reshape(codes.shape[0], -1).split(1, dim=1), low, high, strict=True)
    matches = [column == torch.arange(first, last + 1, device=codes.device) for column, first, last in entries]
    return torch.cat(matches, dim=1).float()


class ExtractorAdapter(MixedPrecisionModule, BaseFeaturesExtractor):
    """Applies SB3's preprocessing before the extractor: one-hot categories and channel-first images."""

    def __init__(self, observation_space: spaces.Space, options: PolicyOptions) -> None:
        extractor_class, arguments = options.features_extractor_class, options.features_extractor_kwargs or {}
        is_sb3_extractor = isinstance(extractor_class, type) and issubclass(extractor_class, SB3_EXTRACTORS)
        if is_sb3_extractor and not options.normalize_images:
            arguments = {"normalized_image": True} | arguments
        env_leaves = get_named_spaces(observation_space)
        leaves = {name: to_channels_first(leaf) for name, leaf in env_leaves.items()}
        extractor = extractor_class(leaves[""] if "" in leaves else spaces.Dict(list(leaves.items())), **arguments)

        super().__init__(observation_space, options.layer_width if options.residual else extractor.features_dim)
        self.extractor, self.leaves, self.normalize_images = extractor, leaves, options.normalize_images
        argument_modules = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, nn.Module)]
        self.pretrained_layers = [layer for module in argument_modules for layer in module.modules()]
        self.transposed_names = {name for name, leaf in env_leaves.items() if leaf is not leaves[name]}
        # A user's extractor may require contiguous tensors.
        self.accepts_channels_last = extractor_class in SB3_EXTRACTORS and options.normalize_images
        self.image_names = {name for name, leaf in leaves.items() if is_image_space(leaf)}
        self.to_width = None
        if options.residual:  # the residual connection needs normalised features of the core's width
            width = options.layer_width
            self.to_width = nn.Sequential(Linear(extractor.features_dim, width), nn.LayerNorm(width))

    def forward(self, observations: PyTorchObs) -> Tensor:
        preprocessed: Any = {}
        for name, tensor in to_named_tensors(observations).items():
            leaf = self.leaves[name]
            if name in self.transposed_names:
                tensor = tensor.permute(0, 3, 1, 2)
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
                preprocessed[name] = _encode_one_hot(tensor, leaf)
            elif self.accepts_channels_last and name in self.image_names:
                preprocessed[name] = scale_bytes(tensor)
            else:
                preprocessed[name] = preprocess_obs(tensor, leaf, self.normalize_images)
        features = self.run_rounded(self.extractor, preprocessed.get("", preprocessed))
        return features if self.to_width is None else self.to_width(features)

    def update_statistics(self, observations: PyTorchObs) -> None:
        """Do nothing: an extractor maintains its own statistics, if it has any."""
