"""A neural cache (Grave, Joulin and Usunier, 2017): it predicts the tokens that followed similar features before."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

INVERSE_TEMPERATURES = (7.0, 14.0, 28.0)  # multiply the cosine similarity of two features
MIXTURE_WEIGHTS = (0.0, 0.03, 0.1, 0.2, 0.4)  # the fraction of the probability mass that comes from the cache


class NeuralCache:
    """The last `size` features of each stream, each with the token that followed it. It has no trained parameters.

    Each pair of an inverse temperature and a mixture weight is one predictor, weighted by its likelihood of the stream
    so far. Nothing needs tuning, and since one mixture weight is 0, a stream's total loss exceeds the model's own by
    at most log(len(MIXTURE_WEIGHTS)) nats.
    """

    def __init__(self, size: int, batch_size: int, width: int, device: torch.device) -> None:
        self.size = size
        self.keys = torch.zeros(batch_size, 0, width, device=device)
        self.tokens = torch.zeros(batch_size, 0, dtype=torch.long, device=device)
        self.mixture_weights = torch.tensor(MIXTURE_WEIGHTS, dtype=torch.float64, device=device).view(-1, 1, 1, 1)
        shape = (len(MIXTURE_WEIGHTS), len(INVERSE_TEMPERATURES), batch_size, 1)
        self.log_likelihoods = self.mixture_weights.new_zeros(shape)  # of the stream so far, for each predictor

    def update(self, features: Tensor, targets: Tensor, losses: Tensor) -> Tensor:
        """Append a chunk, and return the model's `losses` [T, B] after mixing with the cache."""
        queries, targets = F.normalize(features, dim=-1).transpose(0, 1), targets.T.to(features.device)
        keys, tokens = torch.cat([self.keys, queries], dim=1), torch.cat([self.tokens, targets], dim=1)
        positions = torch.arange(keys.shape[1], device=keys.device)
        ages = positions[self.keys.shape[1] :, None] - positions
        is_stored = (ages > 0) & (ages <= self.size)
        cosines = (queries @ keys.mT).masked_fill_(~is_stored, -math.inf)
        is_target = tokens[:, None] == targets[..., None]
        cache_probs = torch.stack([(weights * is_target).sum(-1) for weights in _compute_attention(cosines)])
        self.keys, self.tokens = keys[:, -self.size :], tokens[:, -self.size :]

        model_log_probs = -losses.T.double()
        cache_log_probs = torch.where(is_stored.any(-1), cache_probs.log(), model_log_probs)
        mixtures = self._compute_mixtures(model_log_probs, cache_log_probs)
        log_likelihoods = torch.cat([self.log_likelihoods, mixtures], dim=-1).cumsum(-1)
        self.log_likelihoods = log_likelihoods[..., -1:]
        return -log_likelihoods.logsumexp((0, 1)).diff().T.to(losses.dtype)

    def predict(self, features: Tensor, model_log_probs: Tensor) -> Tensor:
        """Return the model's log-probabilities [B, tokens] at `features` [B, width], mixed with the cache's."""
        if not self.keys.shape[1]:
            return model_log_probs
        cosines = (self.keys @ F.normalize(features, dim=-1)[..., None])[..., 0]
        zeros = torch.zeros_like(model_log_probs)
        cache_probs = [zeros.scatter_add(1, self.tokens, weights) for weights in _compute_attention(cosines)]
        joint = self.log_likelihoods + self._compute_mixtures(model_log_probs, torch.stack(cache_probs).log())
        return joint.logsumexp((0, 1)).log_softmax(-1).to(model_log_probs.dtype)

    def _compute_mixtures(self, model_log_probs: Tensor, cache_log_probs: Tensor) -> Tensor:
        """Return each predictor's log-probabilities, as [mixture weights, inverse temperatures, B, ...]."""
        weights = self.mixture_weights
        return torch.logaddexp((1 - weights).log() + model_log_probs, weights.log() + cache_log_probs)


def _compute_attention(cosines: Tensor) -> list[Tensor]:
    return [(inverse_temperature * cosines).softmax(-1) for inverse_temperature in INVERSE_TEMPERATURES]
