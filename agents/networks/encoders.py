"""The default observation encoder, whose layers follow from the observation space."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from recallrl.agents.networks.images import ImageEncoder
from recallrl.agents.networks.standardiser import Standardiser
from recallrl.common.devices import check_fits
from recallrl.common.spaces import get_category_range, get_named_spaces, get_storage_dtype, is_small_image
from recallrl.memory_cores.linear import Linear
from recallrl.memory_cores.ops.code_sums import get_table_rows, sum_code_embeddings

MIN_CNN_SIDE, MAX_CHANNELS = 36, 16
MAX_BYTE_CODES, CODE_MODULUS = 64, 16
MIN_CODE_VARIANCE = 0.003

CodeRange = tuple[np.ndarray, np.ndarray]
LeafPartition = tuple[dict[str, CodeRange], list[str], list[str]]


def to_named_tensors(observation: PyTorchObs) -> dict[str, Tensor]:
    return observation if isinstance(observation, dict) else {"": observation}


def has_too_many_codes(space: Any) -> bool:
    """Return whether `space` is a small image whose bytes are more likely colours than categories."""
    return is_small_image(space) and space.high.max() >= MAX_BYTE_CODES


def get_code_range(space: Any) -> CodeRange | None:
    """Return the minimum and maximum code of each entry, or None if the entries are not one-hot encoded."""
    if has_too_many_codes(space):
        size = math.prod(space.shape)
        return np.zeros(size, int), np.full(size, CODE_MODULUS - 1)
    bounds = get_category_range(space)
    return None if bounds is None else (np.ravel(bounds[0]), np.ravel(bounds[1]))


class ObservationEncoder(BaseFeaturesExtractor):
    """Linear, ReLU, Linear, LayerNorm, on standardised one-hot codes, standardised numbers and CNN features.

    A small image whose bounds allow colours may still hold codes, so it is encoded twice: as numbers, and one-hot
    modulo 16. The statistics change only in `update_statistics`, between updates, so replay equals acting.

    :param float_frames: treat a large two-dimensional array as an image even if its dtype is not uint8.
    """

    image_encoder_class = ImageEncoder
    is_numeric_too: Any = staticmethod(has_too_many_codes)  # whether a one-hot leaf is also input as numbers
    code_ranges: Tensor
    running_code_mean: Tensor
    running_code_scale: Tensor
    batches: Tensor

    def __init__(self, observation_space: spaces.Space, features_dim: int = 64, float_frames: bool = False) -> None:
        super().__init__(observation_space, features_dim)
        leaves = get_named_spaces(observation_space)
        ranges, self.modulo_names, self.image_names = self._partition_leaves(leaves, float_frames)
        self.code_names = list(ranges)
        self.number_scales = {
            name: 1 / 255 if is_image_space(leaf) else 1.0
            for name, leaf in leaves.items()
            if name not in self.image_names and (name not in ranges or self.is_numeric_too(leaf))
        }

        number_count = sum(math.prod(leaves[name].shape) for name in self.number_scales)
        code_count = sum(int((high.astype(int) - low + 1).sum()) for low, high in ranges.values())
        weight_count = (number_count + code_count + features_dim) * features_dim
        check_fits({"the encoder (lower hidden_size or width)": 16 * weight_count}, torch.device("cpu"))

        self.cnns: Any = nn.ModuleList(self.image_encoder_class(leaves[key], features_dim) for key in self.image_names)
        if self.number_scales:
            self.standardiser = self._make_standardiser(number_count, [leaves[name] for name in self.number_scales])
            self.numbers = Linear(number_count, features_dim)
        if ranges:
            self._add_code_table(list(ranges.values()), features_dim)
        self.linear = Linear(features_dim, features_dim)
        self.norm = nn.LayerNorm(features_dim)

    def _partition_leaves(self, leaves: dict[str, Any], float_frames: bool) -> LeafPartition:
        """Return the code range of each one-hot leaf, the names of those reduced modulo 16, and the CNN inputs."""
        ranges = {name: bounds for name, leaf in leaves.items() if (bounds := get_code_range(leaf)) is not None}
        modulo_names = [name for name in ranges if has_too_many_codes(leaves[name])]
        return ranges, modulo_names, [name for name, leaf in leaves.items() if _needs_cnn(leaf, float_frames)]

    def _make_standardiser(self, size: int, leaves: list[Any]) -> Standardiser:
        has_float64 = any(get_storage_dtype(leaf) is np.float64 for leaf in leaves)
        return Standardiser(size, torch.float64 if has_float64 else torch.float32)

    def _add_code_table(self, ranges: list[CodeRange], features_dim: int) -> None:
        min_codes = torch.tensor(np.concatenate([low for low, _ in ranges]).astype(np.int32))
        max_codes = torch.tensor(np.concatenate([high for _, high in ranges]).astype(np.int32))
        counts = max_codes - min_codes + 1
        offsets = (counts.cumsum(0) - counts - min_codes).int()
        self.register_buffer("code_ranges", torch.stack([min_codes, max_codes, offsets]), persistent=False)
        self.register_buffer("running_code_mean", (1 / counts).repeat_interleave(counts))
        self.register_buffer("batches", torch.zeros(()))
        self.register_buffer("running_code_scale", self._compute_code_scale())
        row_count = len(self.running_code_mean)
        self.bias = nn.Parameter(torch.zeros(features_dim))
        self.table = nn.Parameter(torch.empty(row_count, features_dim).uniform_(-(row_count**-0.5), row_count**-0.5))

    def forward(self, observations: PyTorchObs) -> Tensor:
        tensors, terms = to_named_tensors(observations), []
        if self.code_names:
            table, codes = self.table * self.running_code_scale, self._gather_codes(tensors)
            terms.append(sum_code_embeddings(table, self.running_code_mean, codes, self.code_ranges) + self.bias)
        if self.number_scales:
            terms.append(self.numbers(self.standardise_numbers(tensors)))
        for index, name in enumerate(self.image_names):
            terms.append(self.cnns[index](tensors[name]))
        return self.norm(self.linear(sum(terms[1:], terms[0]).relu()))

    def standardise_numbers(self, observations: PyTorchObs) -> Tensor:
        return self.standardiser(self._gather_numbers(to_named_tensors(observations)))

    def _compute_code_scale(self) -> Tensor:
        """Return 0.5 / std of each one-hot feature. Unscaled, a rare code would be learned far more slowly."""
        mean = self.running_code_mean.unsqueeze(1)
        return 0.5 * (mean * (1 - mean) + MIN_CODE_VARIANCE).rsqrt()

    @torch.no_grad()
    def update_statistics(self, observations: PyTorchObs) -> None:
        """Update the running statistics from a batch of observations."""
        tensors = to_named_tensors(observations)
        if self.code_names:
            stride = len(tensors[self.code_names[0]]) // 512 | 1  # odd, so that the sample covers every environment
            codes = self._gather_codes({name: tensors[name][::stride] for name in self.code_names})
            rows, mean = get_table_rows(codes, self.code_ranges), self.running_code_mean
            counts = torch.zeros_like(mean).index_add_(0, rows.flatten(), mean.new_ones(rows.numel()))
            self.batches += 1
            mean.lerp_(counts / len(rows), 1 / self.batches)
            self.running_code_scale.copy_(self._compute_code_scale())
        if self.number_scales:
            self.standardiser.update(self._gather_numbers(tensors))
        for name, cnn in zip(self.image_names, self.cnns, strict=True):
            cnn.update_statistics(tensors[name])

    def _gather_codes(self, tensors: dict[str, Tensor]) -> Tensor:
        codes = {name: tensors[name].int() for name in self.code_names}
        for name in self.modulo_names:
            codes[name] = codes[name] % CODE_MODULUS
        return _concatenate_features(list(codes.values()))

    def _gather_numbers(self, tensors: dict[str, Tensor]) -> Tensor:
        scaled = [tensors[name] if scale == 1 else tensors[name] * scale for name, scale in self.number_scales.items()]
        return _concatenate_features([tensor.to(self.standardiser.running_centre.dtype) for tensor in scaled])


def _concatenate_features(tensors: list[Tensor]) -> Tensor:
    flat = [tensor if tensor.dim() == 2 else tensor.reshape(tensor.shape[0], -1) for tensor in tensors]
    return flat[0] if len(flat) == 1 else torch.cat(flat, dim=1)


def _needs_cnn(space: Any, float_frames: bool) -> bool:
    if not isinstance(space, spaces.Box):
        return False
    sizes = sorted(space.shape)
    if len(sizes) == 2:
        return sizes[0] >= MIN_CNN_SIDE and (space.dtype == np.uint8 or float_frames)
    return len(sizes) == 3 and sizes[1] >= MIN_CNN_SIDE and (sizes[0] <= MAX_CHANNELS or is_image_space(space))
