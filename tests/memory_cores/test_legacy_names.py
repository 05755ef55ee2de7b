import pytest
import torch
from torch import nn

from recallrl.memory_cores import Backbone, make_core
from recallrl.memory_cores.delta import Delta
from recallrl.memory_cores.legacy_names import rename_legacy_keys

OLD_NAMES = {
    "hybrid": {"read_gate": "question", "output": "answer"},
    "delta": {"decay_gate": "keep", "write_gate": "rate"},
}


def to_old_keys(name, by_name):
    renamed = {".".join(OLD_NAMES[name].get(word, word) for word in key.split(".")): by_name[key] for key in by_name}
    assert renamed.keys() != by_name.keys()
    return renamed


@pytest.mark.parametrize("name", OLD_NAMES)
@pytest.mark.parametrize("make_model", [make_core, lambda name, size: nn.Sequential(Backbone(name, size, 2))])
def test_old_keys_load_and_rename_without_modifying_the_argument(name, make_model):
    model, expected = make_model(name, 8), make_model(name, 8).state_dict()
    saved = to_old_keys(name, expected)
    saved_keys = list(saved)
    model.load_state_dict(saved)
    torch.testing.assert_close(model.state_dict(), expected)
    torch.testing.assert_close(rename_legacy_keys(model, saved), expected)
    torch.testing.assert_close(rename_legacy_keys(model, expected), expected)
    assert list(saved) == saved_keys


def test_other_modules_keep_their_names():
    class DeltaWithRate(Delta):
        def __init__(self):
            super().__init__(4, 8)
            self.rate = nn.Linear(1, 1)

    model = nn.ModuleDict({"core": DeltaWithRate(), "keep": nn.Linear(1, 1)})
    assert rename_legacy_keys(model, model.state_dict()).keys() == model.state_dict().keys()
    model.load_state_dict(model.state_dict())
