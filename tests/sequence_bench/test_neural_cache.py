import itertools
import math

import numpy as np
import pytest
import torch

from recallrl.experiments import load_sequence_model, train_sequence
from recallrl.sequence_bench import SequenceConfig, SequenceModel
from recallrl.sequence_bench.language import OwnText, compute_stream_losses, generate
from recallrl.sequence_bench.neural_cache import INVERSE_TEMPERATURES, MIXTURE_WEIGHTS
from recallrl.sequence_bench.vocabulary import TokenTable, Vocabulary


def make_untrained_model(vocabulary_size):
    table = TokenTable(vocabulary_size, 16)
    model = SequenceModel(
        table, Vocabulary(table, torch.zeros(vocabulary_size)), "gru", 16, 1, hidden_size=16, horizon=4
    )
    return model.requires_grad_(False)


def compute_reference_predictions(model, tokens, size):
    """Return the distribution after each of `tokens`, computed one step and one predictor at a time."""
    features = model(torch.tensor(tokens)[:, None])[0][:, 0]
    model_probs = model.head.compute_log_probabilities(features).exp().double().numpy()
    unit_features = (features / features.norm(dim=1, keepdim=True)).double().numpy()
    predictors = list(itertools.product(MIXTURE_WEIGHTS, INVERSE_TEMPERATURES))
    posterior, predictions = np.ones(len(predictors)), []
    for step in range(len(tokens)):
        mixtures = []
        for mixture_weight, inverse_temperature in predictors:
            cache_probs = np.zeros_like(model_probs[step]) if step else model_probs[step]
            for earlier in range(max(0, step - size), step):
                cache_probs[tokens[earlier + 1]] += math.exp(
                    inverse_temperature * unit_features[earlier] @ unit_features[step]
                )
            mixtures.append((1 - mixture_weight) * model_probs[step] + mixture_weight * cache_probs / cache_probs.sum())
        predictions.append(np.average(mixtures, axis=0, weights=posterior))
        if step + 1 < len(tokens):
            posterior *= np.array(mixtures)[:, tokens[step + 1]]
    return np.array(predictions)


@pytest.mark.parametrize(("size", "chunk_length"), [(1, 1), (5, 3), (5, 40), (100, 7)])
def test_losses_match_reference_mixture(size, chunk_length):
    model, tokens = make_untrained_model(12), torch.randint(4, (31, 2))
    losses = compute_stream_losses(model, tokens, chunk_length, size)
    for stream, actual in zip(tokens.T.tolist(), losses.T, strict=True):
        expected = -np.log(compute_reference_predictions(model, stream, size)[range(30), stream[1:]])
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("prompt", [[1], [1, 2, 3, 1, 2]])
def test_generation_samples_from_reference_mixture(prompt):
    model, tokens = make_untrained_model(12), list(prompt)
    generated = generate(model, torch.tensor(prompt), torch.Generator().manual_seed(0), cache=6)
    generator = torch.Generator().manual_seed(0)
    for _ in range(30):
        probabilities = torch.tensor(compute_reference_predictions(model, tokens, 6)[-1:], dtype=torch.float32)
        tokens.append(int(probabilities.multinomial(1, generator=generator)))
    assert list(itertools.islice(generated, 30)) == tokens[len(prompt) :]


def test_regret_without_repeated_tokens_equals_the_bound():
    model, tokens = make_untrained_model(400), torch.randperm(400)[:, None]
    regret = (compute_stream_losses(model, tokens, 64, 50) - compute_stream_losses(model, tokens, 64)).sum()
    assert regret == pytest.approx(math.log(len(MIXTURE_WEIGHTS)), abs=0.01)


def test_cache_improves_repetitive_text_and_is_restored_on_load(tmp_path):
    lines = np.random.default_rng(0).integers(200, size=(200, 3))
    (tmp_path / "text").write_text("".join(f"w{a} w{b} w{c} " * 30 + "\n" for a, b, c in lines))
    options = {"file": str(tmp_path / "text"), "context": 16, "cache": 32}
    config = SequenceConfig("text", "gru", task_kwargs=options, hidden_size=16, steps=10, evaluations=1)
    result = train_sequence(config, tmp_path / "run")
    assert result["validation"] < result["figures"]["validation without the cache"] / 2
    model, text = load_sequence_model(tmp_path / "run")
    assert text.score(model, "test") == pytest.approx(result["perplexity"])


@pytest.mark.parametrize("cache", [-1, 0.5, True, "all", 10**9])
def test_rejects_invalid_cache_size(cache):
    with pytest.raises(ValueError, match="cache must be"):
        OwnText("text", cache=cache)
