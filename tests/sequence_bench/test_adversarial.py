import pytest
import torch
from torch import nn

from recallrl.experiments import load_sequence_model, train_sequence
from recallrl.sequence_bench import SequenceConfig
from recallrl.sequence_bench.adversarial import compute_adversarial_loss


@pytest.mark.parametrize("scale", [1.0, 1e-30])
def test_linear_loss_increases_by_the_maximum_for_the_perturbation_norm(scale):
    embed, x, weights = nn.Linear(3, 4), torch.randn(7, 2, 3), torch.randn(7, 2, 4)
    unperturbed = embed(x)
    radii = torch.stack([(row - row.mean(0)).norm() for row in unperturbed.unbind(1)])
    max_increase = sum(0.2 * radius * row.norm() for radius, row in zip(radii, weights.unbind(1), strict=True))
    loss, _ = compute_adversarial_loss(embed, 0.2, lambda: (scale * (embed(x) * weights).sum(), None))
    torch.testing.assert_close(loss / scale, (unperturbed * weights).sum() + max_increase)
    assert torch.equal(embed(x), unperturbed)


def test_sequence_with_zero_gradient_is_not_perturbed():
    embed, x, embeddings = nn.Linear(3, 4), torch.randn(7, 2, 3), []

    def compute_first_sequence_loss():
        embeddings.append(embed(x))
        return embeddings[-1][:, 0].sum(), None

    compute_adversarial_loss(embed, 0.2, compute_first_sequence_loss)
    unperturbed, perturbed = embeddings
    assert torch.equal(unperturbed[:, 1], perturbed[:, 1]) and not torch.equal(unperturbed[:, 0], perturbed[:, 0])


def test_rejects_loss_that_bypasses_the_embedding():
    with pytest.raises(ValueError, match="calls the model's embed layer"):
        compute_adversarial_loss(nn.Linear(1, 1), 0.2, lambda: (torch.ones(()), None))


def test_trains_and_reloads_text_model_with_small_input_width(tmp_path):
    file = tmp_path / "text.txt"
    file.write_text("the cat sat on the mat\n" * 200)
    options = {"file": str(file), "context": 8}
    config = SequenceConfig(
        "text", "ssm", task_kwargs=options, hidden_size=16, input_width=4, adversarial=0.1, steps=60
    )
    result = train_sequence(config, tmp_path / "run")
    model, text = load_sequence_model(tmp_path / "run")
    assert model.embed.weight.shape[1] == 4 and result["perplexity"] < 1.5
    assert text.generate(model, "the cat", tokens=4, temperature=0).split() == ["sat", "on", "the", "mat"]
