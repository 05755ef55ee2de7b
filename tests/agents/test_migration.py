"""Format 1 checkpoints. played.npz holds the inputs and outputs of each model in the release that saved it."""

from pathlib import Path

import numpy as np
import pytest
import torch

from recallrl.agents import MemoryPPO
from support.toys import Sampled, get_weights

MODELS = Path(__file__).parent.parent / "fixtures" / "models-format-1"
EXPECTED = dict(np.load(MODELS / "played.npz"))
every_model = pytest.mark.parametrize("path", sorted(MODELS.glob("*.zip")), ids=lambda path: path.stem)


def assert_predictions_match(model, name):
    expected = {key.removeprefix(f"{name}/"): value for key, value in EXPECTED.items() if key.startswith(f"{name}/")}
    observations = {key.removeprefix("observation "): value for key, value in expected.items() if "observation" in key}
    state = None
    for t, reward in enumerate(expected["reward"]):
        observation = {key: values[t] for key, values in observations.items()}
        observation = model.normalize(observation.get("", observation))
        torch.manual_seed(t)
        action, state = model.predict(observation, state, t == 7, deterministic=t % 2 == 0, reward=reward)
        np.testing.assert_allclose(action, expected["action"][t], rtol=1e-5, atol=1e-5)
        flat_state = np.concatenate([[0], *(part.ravel() for part in state)])
        np.testing.assert_allclose(flat_state, expected["state"][t], rtol=1e-5, atol=1e-5)


@every_model
def test_predictions_match_after_loading_and_resaving(path, tmp_path):
    model = MemoryPPO.load(path, device="cpu")
    assert_predictions_match(model, path.stem)
    model.save(tmp_path / "resaved")
    assert_predictions_match(MemoryPPO.load(tmp_path / "resaved", device="cpu"), path.stem)


@every_model
def test_optimizer_state_is_restored_and_training_continues(path):
    model = MemoryPPO.load(path, device="cpu")
    state = model.policy.optimizer.state
    sums = sorted((weight.sum().item(), state[weight]["exp_avg"].sum().item()) for weight in model.policy.parameters())
    np.testing.assert_allclose(sums, EXPECTED[f"{path.stem}/moments"], rtol=1e-4, atol=1e-7)

    before = get_weights(model)
    model.set_env(Sampled(model.observation_space, model.action_space))
    model.n_steps, model.batch_size = 16, 16
    after = get_weights(model.learn(16, reset_num_timesteps=False))
    assert model.num_timesteps == 112 and after.isfinite().all() and not torch.equal(before, after)


def test_set_parameters_rejects_other_encoder_version():
    old = MemoryPPO.load(MODELS / "gru.zip")
    env, sizes = Sampled(old.observation_space, old.action_space), {"core": "gru", "hidden_size": 8}
    with pytest.raises(ValueError, match="encoder_version=1"):
        MemoryPPO("MemoryPolicy", env, policy_kwargs=sizes).set_parameters(MODELS / "gru.zip")
    compatible = MemoryPPO("MemoryPolicy", env, policy_kwargs=old.policy_kwargs, device="cpu")
    compatible.set_parameters(MODELS / "gru.zip")
    assert_predictions_match(compatible, "gru")
