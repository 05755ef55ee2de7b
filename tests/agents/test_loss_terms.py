import pytest
import torch

from recallrl.agents import MemoryPPO
from support.toys import Sampled, make_small_ppo


def compute_first_action_loss(context):
    return -10 * context.output.parameters.log_softmax(dim=-1)[:, 0, 0].mean()


class ReconstructionLoss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(16, 3)

    def forward(self, context):
        return (self.linear(context.output.features) - context.batch.inputs.observations[""]).square().mean()


def test_logged_loss_is_weighted_sum_of_logged_terms():
    weights = {"ent_coef": 0.3, "vf_coef": 0.7, "barrier_coef": 0.2, "reset_penalty": 0.1, "consistency_penalty": 2}
    model = make_small_ppo(
        Sampled(),
        n_epochs=3,
        reward_coef=0.4,
        kl_coef=0.6,
        extra_losses={"custom": compute_first_action_loss},
        **weights,
    ).learn(16)
    logged = {name.removeprefix("train/"): value for name, value in model.logger.name_to_value.items()}
    terms = {"policy_gradient_loss": 1, "entropy_loss": 0.3, "value_loss": 0.7, "barrier_loss": 0.2}
    terms |= {"reset_loss": 0.1, "consistency_loss": 2, "custom": 1, "reward_loss": 0.4}
    terms |= {"episode_value_loss": 0.25, "approx_kl": 0.6}
    assert all(logged[name] for name in terms)
    assert logged["loss"] == pytest.approx(sum(weight * logged[name] for name, weight in terms.items()), rel=1e-5)


def test_custom_term_affects_training_and_must_be_passed_to_load(tmp_path):
    terms = {"custom": compute_first_action_loss}
    model = make_small_ppo(Sampled(), n_epochs=20, extra_losses=terms).learn(64)
    model.save(tmp_path / "model")
    loaded = MemoryPPO.load(tmp_path / "model", Sampled())
    assert (loaded.predict(torch.rand(200, 3).numpy())[0] == 0).mean() > 0.9
    with pytest.raises(ValueError, match="loss term 'custom'"):
        loaded.learn(16)
    assert (
        "train/custom"
        in MemoryPPO.load(tmp_path / "model", Sampled(), extra_losses=terms).learn(16).logger.name_to_value
    )


def test_parameters_of_custom_term_are_trained_and_saved(tmp_path):
    term = ReconstructionLoss()
    model = make_small_ppo(Sampled(), n_epochs=20, extra_losses={"custom": term}).learn(192)
    assert model.logger.name_to_value["train/custom"] < 0.15  # 1/3 without training
    model.save(tmp_path / "model")
    new_term = ReconstructionLoss()
    MemoryPPO.load(tmp_path / "model", Sampled(), "cpu", extra_losses={"custom": new_term}).learn(0)
    assert torch.equal(new_term.linear.weight, term.linear.weight)
    assert MemoryPPO.load(tmp_path / "model").predict(torch.rand(3).numpy())[0] in range(3)


def test_rejects_custom_term_with_builtin_name():
    with pytest.raises(ValueError, match="one of MemoryPPO's own"):
        make_small_ppo(Sampled(), extra_losses={"value_loss": compute_first_action_loss})
