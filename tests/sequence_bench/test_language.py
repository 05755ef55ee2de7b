import collections
import copy
import itertools
import random
import unicodedata

import pytest
import torch

from recallrl.memory_cores import CORES
from recallrl.memory_cores.layers import Dropout
from recallrl.memory_cores.precision import round_products
from recallrl.sequence_bench import SequenceConfig, SequenceModel, builders, diagnostics
from recallrl.sequence_bench.language import Enwik8, OwnText, Text, compute_stream_losses, generate, split_into_streams
from recallrl.sequence_bench.training import Learner

CORE_CONFIGS = [
    *[(core, {}) for core in CORES],
    ("anchor", {"shared_memory": True}),
    ("anchor", {"read": "key-value", "window": 3}),
]


class RandomText(Text):
    label = "random"

    def read_splits(self):
        return {name: torch.randint(len(self.counts), (400,)) for name in ("train", "valid", "test")}


def make_text(size, as_words=True):
    """Return a benchmark whose tokens are already indices, so that the vocabulary can be larger than the text."""
    text = RandomText("byte", context=8)
    text.counts = torch.zeros(size)
    text.counts = text.splits["train"].bincount(minlength=size)
    text.metric = "perplexity" if as_words else text.metric
    return text


def make_model(benchmark, core="gated-anchor", **options):
    return SequenceModel(*benchmark.ends(16), core, 16, 2, hidden_size=24, horizon=8, **options).requires_grad_(False)


@pytest.mark.parametrize(("core", "options"), CORE_CONFIGS, ids=str)
def test_losses_are_causal_and_independent_of_chunk_length(core, options):
    model, tokens = make_model(make_text(30), core, **options), torch.randint(30, (21, 3))
    expected = compute_stream_losses(model, tokens, 20)
    for chunk_length in (1, 7):
        torch.testing.assert_close(compute_stream_losses(model, tokens, chunk_length), expected, rtol=1e-4, atol=1e-4)
    changed = compute_stream_losses(model, torch.cat([tokens[:12], tokens[12:].flip(0)]), 20)
    torch.testing.assert_close(changed[:11], expected[:11])
    assert not torch.allclose(changed[11:], expected[11:])


@pytest.mark.parametrize(("core", "options"), CORE_CONFIGS, ids=str)
def test_captured_steps_match_full_sequence_after_weight_updates(core, options):
    model, tokens = make_model(make_text(30), core, **options).eval(), torch.randint(30, (13, 3))
    with torch.no_grad():
        for _ in range(2):
            expected = compute_stream_losses(model, tokens, 12)
            torch.testing.assert_close(compute_stream_losses(model, tokens, 1), expected, rtol=1e-4, atol=1e-4)
            for weight in model.parameters():
                weight.mul_(0.9)
    assert model.captured_step.is_captured


def test_streamed_results_are_not_overwritten_by_later_steps():
    model, tokens = make_model(make_text(30)).eval(), torch.randint(30, (6, 1, 3))
    results, snapshots, state = [], [], model.initial_state(3)
    with torch.no_grad():
        for token in tokens:
            features, state = model(token, state)
            results.append((features, state))
            snapshots.append(copy.deepcopy(results[-1]))
    assert model.captured_step.is_captured
    torch.testing.assert_close(results, snapshots, rtol=0, atol=0)


def test_deep_copy_streams_with_its_own_weights():
    model, token = make_model(make_text(30)).eval(), torch.tensor([[3]])
    with torch.no_grad():
        model(token, model.initial_state(1))
        clone = copy.deepcopy(model)
        clone.norm.bias.add_(1)
        torch.testing.assert_close(clone(token, clone.initial_state(1))[0], model(token)[0] + 1, rtol=1e-4, atol=1e-4)


def test_single_step_supports_gradients_and_dropout():
    model, token = make_model(make_text(30), dropout=0.5).requires_grad_(), torch.tensor([[3]])
    state = model.initial_state(1)
    assert model.eval()(token, state)[0].requires_grad
    with torch.no_grad():
        assert not torch.equal(model.train()(token, state)[0], model(token, state)[0])


@pytest.mark.parametrize(
    ("benchmark", "expected"), [(make_text(37), 37), (make_text(9000), 9000), (make_text(256, as_words=False), 8)]
)
def test_uniform_predictions_score_the_vocabulary_size(benchmark, expected):
    benchmark.counts.zero_()
    model = make_model(benchmark)
    model.head.weight.zero_()
    assert benchmark.score(model, "test") == pytest.approx(expected, rel=1e-5)


def test_untrained_head_predicts_smoothed_frequencies():
    text = make_text(5000)
    counts = collections.Counter(text.splits["train"].tolist())
    expected = torch.tensor([(counts[token] + 1) / 5400 for token in range(5000)])
    torch.testing.assert_close(make_model(text).head.compute_log_probabilities(torch.zeros(16)), expected.log())


def test_adaptive_softmax_is_normalised_and_matches_its_loss():
    head, features, targets = (
        make_model(make_text(21_000)).head,
        torch.randn(4, 16),
        torch.tensor([0, 511, 512, 20_999]),
    )
    for parameter in head.parameters():
        parameter.normal_()
    log_probabilities = head.compute_log_probabilities(features)
    torch.testing.assert_close(log_probabilities.exp().sum(-1), torch.ones(4), atol=1e-4, rtol=0)
    torch.testing.assert_close(head(features, targets), -log_probabilities[range(4), targets])


@pytest.mark.parametrize(("core", "options"), CORE_CONFIGS, ids=str)
def test_last_only_gives_the_same_features_and_gradients(core, options, monkeypatch):
    monkeypatch.setattr("recallrl.memory_cores.contract.CACHED_ROWS", 1)
    model, tokens = make_model(make_text(30), core, **options).requires_grad_(), torch.randint(30, (40, 3))
    features = [model(tokens, last_only=last_only)[0][-1] for last_only in (True, False)]
    torch.testing.assert_close(*features, rtol=1e-4, atol=1e-4)
    gradients = (torch.autograd.grad(output[:, 0].sum(), model.embed.weight) for output in features)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("core", "options"), CORE_CONFIGS, ids=str)
def test_bfloat16_matmuls_are_close_to_float32_and_apply_only_in_training(core, options):
    model, tokens = make_model(make_text(600), core, **options), torch.randint(600, (81, 3))
    exact = compute_stream_losses(model, tokens, 80)
    round_products(model, torch.bfloat16)
    assert 0 < (compute_stream_losses(model, tokens, 80) - exact).abs().mean() < 0.01
    assert all(part.dtype == torch.float32 for part in model(tokens)[1])
    assert torch.equal(compute_stream_losses(model.eval(), tokens, 80), exact)


@pytest.mark.parametrize("probability", [0.05, 0.3, 0.9])
def test_dropout_rate_is_uniform_over_positions_and_preserves_the_mean(probability):
    dropped = Dropout(probability)(torch.ones(50_001, 4))
    torch.testing.assert_close((dropped == 0).float().mean(0), torch.full((4,), probability), atol=0.01, rtol=0)
    assert dropped.mean().item() == pytest.approx(1, abs=0.03)


def test_streams_make_every_token_a_target_once():
    assert split_into_streams(torch.arange(13), 3)[1:].T.flatten().tolist() == list(range(1, 13))


def test_generation_samples_from_the_full_prefix_distribution():
    model, tokens = make_model(make_text(30)), [1, 2, 3]
    generated = list(itertools.islice(generate(model, torch.tensor(tokens), torch.Generator().manual_seed(0)), 10))
    generator = torch.Generator().manual_seed(0)
    for _ in range(10):
        probabilities = model.head.compute_log_probabilities(model(torch.tensor(tokens)[:, None])[0][-1]).exp()
        tokens.append(int(probabilities.multinomial(1, generator=generator)))
    assert generated == tokens[3:]


def test_attachment_cost_of_alternating_tokens_matches_closed_form():
    """Two points at distance d, alternating, cost (d / (1 + γ))² in the limit."""
    model = make_model(make_text(2), "anchor", gamma=0.5)
    points = torch.nn.functional.normalize(
        model.backbone.cores[0].project(model.backbone.blocks[0].norm(model.embed(torch.arange(2)))), dim=-1
    )
    geometry = diagnostics.measure_anchor_geometry(model, (torch.arange(999) % 2)[:, None])
    assert geometry["mean cost"] == pytest.approx(
        geometry["cost bound"] * (points[0] - points[1]).square().sum().item() / 4, rel=0.01
    )
    assert geometry["embedding radius"] == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        str.rstrip,
        lambda text: text.replace("\n", "\n \n") + "\n",
        lambda text: unicodedata.normalize("NFD", text),
    ],
)
def test_tokens_ignore_line_endings_bom_blank_lines_and_unicode_form(transform, tmp_path):
    words = random.Random(0).choices(["déjà", "vu", "and", "again\n"], k=600)
    text = " ".join(words).replace("\n ", "\n") + "end\n"
    for name, contents in [("clean", text), ("other", transform(text))]:
        (tmp_path / name).write_bytes(contents.encode())
    clean, other = (OwnText(str(tmp_path / name)) for name in ("clean", "other"))
    assert other.words == clean.words
    torch.testing.assert_close(other.splits, clean.splits)
    assert clean.words[clean.splits["test"][-2]] == "<unk>"  # the vocabulary comes from training text alone


def test_truncated_enwik8_is_labelled_with_its_size(tmp_path):
    (tmp_path / "part").write_bytes(b"<mediawiki " * 100)
    assert Enwik8(None, file=str(tmp_path / "part")).label == "enwik8, only its first 1,100 bytes"


def test_step_dropout_zeroes_whole_steps_only_in_training():
    model, backbone_inputs = make_model(make_text(50), step_dropout=0.25), []
    model.backbone.register_forward_pre_hook(lambda _, arguments: backbone_inputs.append(arguments[0]))
    tokens = torch.randint(50, (100, 20))
    model.train()(tokens)
    model.eval()(tokens)
    training, evaluation = backbone_inputs
    is_zeroed = (training == 0).all(dim=-1)
    assert is_zeroed.float().mean() == pytest.approx(0.25, abs=0.04)
    torch.testing.assert_close(0.75 * training[~is_zeroed], evaluation[~is_zeroed])
    torch.testing.assert_close(evaluation, model.embed(tokens))


def test_output_dropout_applies_to_features_only_in_training():
    model, tokens = make_model(make_text(50), output_dropout=0.5), torch.randint(50, (100, 20))
    training, evaluation = model.train()(tokens)[0], model.eval()(tokens)[0]
    is_kept = training != 0
    assert is_kept.float().mean() == pytest.approx(0.5, abs=0.02)
    torch.testing.assert_close(training[is_kept], 2 * evaluation[is_kept])


def test_trains_untied_embedding_of_a_large_vocabulary():
    text = make_text(600)
    config = SequenceConfig("text", "gru", hidden_size=16, input_width=4, device="cpu")
    learner = Learner(builders.resolve_config(config, text), text)
    initial_weight = learner.model.embed.weight.clone()
    assert learner.update().isfinite() and not torch.equal(learner.model.embed.weight, initial_weight)
