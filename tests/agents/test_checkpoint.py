import io
import json
import zipfile

import numpy as np
import pytest
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.utils import ConstantSchedule

from recallrl.agents import MemoryPPO
from recallrl.common import archive
from recallrl.common.archive import CheckpointError
from recallrl.envs import make_env
from support.toys import Leaky, Sampled, get_weights, make_small_ppo

pytestmark = pytest.mark.usefixtures("defer_capture")

OS_SYSTEM_CLASS = {"$": "class", "name": "os.system", "library": True}


@pytest.fixture
def checkpoint_path(tmp_path):
    make_small_ppo(Sampled()).learn(16).save(tmp_path / "model")
    return tmp_path / "model.zip"


def edit_document(path, change):
    with zipfile.ZipFile(path) as original:
        document, tensors = json.loads(original.read("model.json")), original.read("tensors.safetensors")
    change(document)
    with zipfile.ZipFile(path, "w") as changed:
        changed.writestr("model.json", json.dumps(document))
        changed.writestr("tensors.safetensors", tensors)


def test_load_restores_weights_optimizer_and_settings():
    model, file = make_small_ppo(Sampled(), gamma=0.5).learn(32), io.BytesIO()
    model.save(file)
    loaded = MemoryPPO.load(file, Sampled(), "cpu", ent_coef=0.3)
    assert torch.equal(get_weights(loaded), get_weights(model)) and (loaded.gamma, loaded.ent_coef) == (0.5, 0.3)
    torch.testing.assert_close(
        loaded.policy.optimizer.state_dict()["state"], model.policy.optimizer.state_dict()["state"]
    )
    assert loaded.learn(16, reset_num_timesteps=False).num_timesteps == 48


def test_custom_class_must_be_passed_to_load(tmp_path):
    model = make_small_ppo(Sampled(), policy_kwargs={"core": Leaky})
    model.save(tmp_path / "model")
    with pytest.raises(CheckpointError, match=r"classes=\[Leaky\]"):
        MemoryPPO.load(tmp_path / "model")
    assert torch.equal(get_weights(MemoryPPO.load(tmp_path / "model", classes=[Leaky])), get_weights(model))


def test_rejects_misspelt_argument(checkpoint_path):
    with pytest.raises(ValueError, match="did you mean 'learning_rate'"):
        MemoryPPO.load(checkpoint_path, learning_rat=0.1)
    with pytest.raises(ValueError, match="did you mean 'device'"):
        MemoryPPO.load(checkpoint_path, devcie="cpu")


def test_rejects_environment_with_other_spaces(checkpoint_path):
    with pytest.raises(ValueError, match="built for the space"):
        MemoryPPO.load(checkpoint_path, "CartPole-v1")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda document: document.update(version=4), "newer"),
        (lambda document: document["contents"].pop("settings"), "whole model"),
        (lambda document: document["contents"]["policy_kwargs"].update(hidden_size=2**20), "needs about"),
        (lambda document: document["contents"]["policy_kwargs"].update(net_arch=[2**27]), "larger than the weights"),
        (lambda document: document["contents"].update(policy_class=OS_SYSTEM_CLASS), "os.system"),
        (lambda document: document["contents"].update(algorithm="os:system"), "holds a os:system"),
        (lambda document: document["contents"]["settings"].update(unknown_setting=1), "upgrade recallrl"),
    ],
)
def test_rejects_invalid_document(checkpoint_path, change, message):
    edit_document(checkpoint_path, change)
    with pytest.raises(ValueError, match=message):
        MemoryPPO.load(checkpoint_path)


def test_rejects_sb3_checkpoint_and_oversized_file(checkpoint_path, tmp_path, monkeypatch):
    RecurrentPPO("MlpLstmPolicy", Sampled()).save(tmp_path / "sb3")
    with pytest.raises(CheckpointError, match="not a recallrl checkpoint"):
        MemoryPPO.load(tmp_path / "sb3")
    monkeypatch.setitem(archive.MAX_MEMBER_BYTES, "tensors.safetensors", 100)
    with pytest.raises(CheckpointError, match="larger than the limit"):
        MemoryPPO.load(checkpoint_path)


def test_corrupt_file_is_rejected_or_loads_unchanged(checkpoint_path):
    original, expected, rng = (
        checkpoint_path.read_bytes(),
        get_weights(MemoryPPO.load(checkpoint_path)),
        np.random.default_rng(0),
    )
    for position in rng.integers(len(original), size=60):
        with pytest.raises(CheckpointError):
            MemoryPPO.load(io.BytesIO(original[:position]))
        flipped = bytearray(original)
        flipped[position] ^= 1 << rng.integers(8)
        try:
            assert torch.equal(get_weights(MemoryPPO.load(io.BytesIO(flipped))), expected)
        except CheckpointError as error:
            assert "\n" not in str(error)


def walk_document(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list) and key not in ("weights", "optimizer_states"):
            yield from walk_document(child)


def test_fuzzed_document_loads_or_raises_one_line_error(checkpoint_path):
    original, rng, error_count = checkpoint_path.read_bytes(), np.random.default_rng(0), 0

    def corrupt_value(document):
        entries = list(walk_document(document))
        node, key = entries[rng.integers(len(entries))]
        node[key] = [None, "text", -1, 10**12, [], {}][rng.integers(6)]

    for _ in range(250):
        checkpoint_path.write_bytes(original)
        edit_document(checkpoint_path, corrupt_value)
        try:
            MemoryPPO.load(checkpoint_path)
        except ValueError as error:
            error_count += 1
            assert "\n" not in str(error)
    assert error_count > 100


def test_failed_write_keeps_previous_checkpoint(checkpoint_path, monkeypatch):
    def write_to_full_disk(zip_file, name, member):
        zip_file.fp.write(b"half")
        raise OSError(28, "No space left on device")

    before = checkpoint_path.read_bytes()
    monkeypatch.setattr(zipfile.ZipFile, "writestr", write_to_full_disk)
    with pytest.raises(OSError, match="No space"):
        make_small_ppo(Sampled()).save(checkpoint_path)
    assert checkpoint_path.read_bytes() == before and list(checkpoint_path.parent.iterdir()) == [checkpoint_path]


def test_missing_setting_takes_its_legacy_value(checkpoint_path):
    def remove_settings(document):
        del (
            document["contents"]["settings"]["anneal_exploration"],
            document["contents"]["policy_kwargs"]["rescale_actions"],
        )

    edit_document(checkpoint_path, remove_settings)
    loaded = MemoryPPO.load(checkpoint_path)
    assert not loaded.anneal_exploration and not loaded.policy.options.rescale_actions


def test_function_in_policy_kwargs_must_be_passed_to_load(tmp_path):
    def make_activation():
        return torch.nn.LeakyReLU(0.3)

    model = make_small_ppo(Sampled(), policy_kwargs={"activation_fn": make_activation}).learn(16)
    model.save(tmp_path / "model")
    with pytest.raises(CheckpointError, match=r"policy_kwargs=dict\(activation_fn="):
        MemoryPPO.load(tmp_path / "model")
    loaded = MemoryPPO.load(tmp_path / "model", policy_kwargs={"activation_fn": make_activation})
    assert torch.equal(get_weights(loaded), get_weights(model))


def test_rejects_unsavable_model_before_training(monkeypatch):
    with pytest.raises(ValueError, match="a schedule must return a number"):
        make_small_ppo(Sampled(), learning_rate=lambda remaining: 1e-4 / float(remaining))
    monkeypatch.setitem(archive.MAX_MEMBER_BYTES, "tensors.safetensors", 100)
    with pytest.raises(ValueError, match="larger than the limit"):
        make_small_ppo(Sampled())


def make_resumable_env():
    return make_env("recallrl/CueRecall-v0", 2, delay=5)


def save_and_resume(model):
    file = io.BytesIO()
    model.save(file, resumable=True)
    return MemoryPPO.load(file, make_resumable_env(), "cpu", force_reset=False)


def assert_training_matches(loaded, model):
    before = get_weights(model)
    for agent in (loaded, model):
        agent.learn(96, reset_num_timesteps=False)
    assert torch.equal(get_weights(loaded), get_weights(model)) and not torch.equal(get_weights(model), before)


OPTIMIZER_FACTORIES = {
    "sgd": lambda policy: torch.optim.SGD(policy.parameters(), lr=0.1, momentum=0.7),
    "adam-subset": lambda policy: torch.optim.Adam(policy.network.trunk.parameters(), betas=(0.5, 0.9)),
}


@pytest.mark.parametrize("name", OPTIMIZER_FACTORIES)
def test_replaced_optimizer_is_restored_and_trains_identically(name):
    model = make_small_ppo(make_resumable_env())
    optimizer = model.policy.optimizer = OPTIMIZER_FACTORIES[name](model.policy)
    initial_value_weight = model.policy.network.value.weight.clone()
    loaded = save_and_resume(save_and_resume(model.learn(64)))
    assert type(loaded.policy.optimizer) is type(optimizer)
    torch.testing.assert_close(loaded.policy.optimizer.state_dict()["state"], optimizer.state_dict()["state"])
    assert_training_matches(loaded, model)
    assert torch.equal(loaded.policy.network.value.weight, initial_value_weight) == (name == "adam-subset")


@pytest.mark.parametrize(
    "learning_rate", [1e-3, ConstantSchedule(1e-3), lambda _: 1e-3], ids=["float", "sb3", "lambda"]
)
def test_loaded_model_follows_the_same_learning_rate_schedule(learning_rate):
    model = make_small_ppo(make_resumable_env(), learning_rate=learning_rate).learn(64)
    assert_training_matches(save_and_resume(model), model)


@pytest.mark.parametrize(("saved_name", "loaded_name"), [("muon", "adam"), ("adam", "muon")])
def test_load_with_other_optimizer_keeps_weights_and_trains(saved_name, loaded_name):
    model, file = make_small_ppo(Sampled(), policy_kwargs={"optimizer": saved_name}).learn(32), io.BytesIO()
    model.save(file)
    loaded = MemoryPPO.load(file, Sampled(), "cpu", policy_kwargs={"optimizer": loaded_name})
    assert type(loaded.policy.optimizer).__name__.lower() == loaded_name
    assert torch.equal(get_weights(loaded), get_weights(model))
    assert get_weights(loaded.learn(32)).isfinite().all() and not torch.equal(get_weights(loaded), get_weights(model))


def test_set_parameters_skips_state_of_other_optimizer_class(checkpoint_path):
    model = make_small_ppo(Sampled(), seed=1)
    model.policy.optimizer = torch.optim.RMSprop(model.policy.parameters())
    model.set_parameters(checkpoint_path)
    assert torch.equal(get_weights(model), get_weights(MemoryPPO.load(checkpoint_path)))
    assert not model.policy.optimizer.state and get_weights(model.learn(16)).isfinite().all()
