"""The token embedding, and the output softmax that is tied to it."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recallrl.memory_cores.groups import set_group
from recallrl.memory_cores.precision import MixedPrecisionModule

CUTOFFS = (512, 2048, 4096, 8192, 16_384, 24_576)


class TokenTable(nn.Embedding):
    """Its rows are initialised small for the tied softmax, and scaled up on lookup to match the residual branches."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__(size, width, sparse=size > CUTOFFS[0])  # added to the softmax's dense gradient
        nn.init.normal_(self.weight, std=0.5 * width**-0.5)
        set_group(self, "weight", weight_decay=True, rate_share=4)  # most tokens occur in few batches

    def forward(self, input: Tensor) -> Tensor:
        return 4 * super().forward(input)


class Vocabulary(MixedPrecisionModule):
    """A softmax tied to the embedding's weights, for tokens indexed by decreasing frequency.

    Above the first cutoff it predicts a frequency band and then a token in that band, so that most steps read a
    small part of the table. torch's adaptive softmax does the same, but cannot tie its weights.
    The biases are initialised from `counts` [tokens], since learning the frequencies would take hundreds of updates.
    """

    def __init__(self, embedding: nn.Embedding, counts: Tensor) -> None:
        super().__init__()
        size, width = embedding.weight.shape
        self.band_starts = [0, *(cutoff for cutoff in CUTOFFS if cutoff + CUTOFFS[0] < size)]
        self.band_sizes = [end - start for start, end in pairwise([*self.band_starts, size])]
        smoothed = counts.to(embedding.weight) + 1
        self.weight, self.bias = embedding.weight, nn.Parameter((smoothed / smoothed.mean()).log())
        self.band_weight = nn.Parameter(torch.zeros(len(self.band_sizes) - 1, width))
        totals = torch.stack([band.sum() for band in smoothed.split(self.band_sizes)])
        self.band_bias = nn.Parameter((totals[1:] / smoothed.mean()).log())

    def _split_layers(self) -> list[tuple[Tensor, Tensor]]:
        """Return the weight and bias for the frequent tokens and the bands, then those within each band."""
        if len(self.band_sizes) == 1:
            return [(self.weight, self.bias)]
        (weight, bias), *bands = zip(self.weight.split(self.band_sizes), self.bias.split(self.band_sizes), strict=True)
        return [(torch.cat([weight, self.band_weight]), torch.cat([bias, self.band_bias])), *bands]

    def forward(self, features: Tensor, targets: Tensor) -> Tensor:
        """Return the negative log-probability of each target."""
        flat_features, flat_targets = features.flatten(0, -2), targets.flatten().to(features.device).contiguous()
        root, *bands = self._split_layers()
        root_logits = self.linear(flat_features, *root)
        if not bands:
            return F.cross_entropy(root_logits, flat_targets, reduction="none").view(targets.shape)
        band_indices = torch.bucketize(flat_targets, flat_targets.new_tensor(self.band_starts[1:]), right=True)
        root_targets = torch.where(band_indices == 0, flat_targets, self.band_sizes[0] + band_indices - 1)
        losses = F.cross_entropy(root_logits, root_targets, reduction="none")
        for band, layer in enumerate(bands, start=1):
            rows = (band_indices == band).nonzero()[:, 0]
            if not len(rows):
                continue
            logits = self.linear(flat_features.index_select(0, rows), *layer)
            band_losses = F.cross_entropy(logits, flat_targets[rows] - self.band_starts[band], reduction="none")
            losses = losses.index_add(0, rows, band_losses)
        return losses.view(targets.shape)

    def compute_log_probabilities(self, features: Tensor) -> Tensor:
        root, *bands = (self.linear(features, *layer).log_softmax(-1) for layer in self._split_layers())
        frequent, *band_priors = root.split([self.band_sizes[0], *[1] * len(bands)], dim=-1)
        return torch.cat([frequent, *(prior + band for prior, band in zip(band_priors, bands, strict=True))], dim=-1)
