import copy
import io

import pytest
import torch
from torch import nn

from recallrl.common import archive
from recallrl.memory_cores import Backbone, make_core, parameter_groups, set_group, use_triton
from recallrl.memory_cores.backbone import estimate_footprint
from recallrl.memory_cores.precision import MixedPrecisionModule, round_products

LAYOUTS = [{}, {"residual": False}, {"norm": True, "mlp": True}, {"norm": True, "mlp": True, "shared_memory": True}]
LAYOUTS += [{"norm": True, "mlp": True, "width": 20}]
SIZES = {"hidden_size": 16, "horizon": 8}


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_reset_clears_every_layer_and_last_only_matches_the_last_output(layout, monkeypatch):
    monkeypatch.setattr("recallrl.memory_cores.contract.CACHED_ROWS", 1)
    backbone, x = Backbone("ssm", 12, 2, core_kwargs=SIZES, **layout), torch.randn(40, 3, 12)
    starts = torch.zeros(40, 3, dtype=torch.bool)
    starts[30] = True
    initial = backbone.initial_state(3)
    output, state = backbone(x, initial, starts)
    assert output.shape == (40, 3, backbone.output_dim) and len(state) == backbone.state_parts
    torch.testing.assert_close((output[30:], state), backbone(x[30:], initial))
    torch.testing.assert_close((output[-1:], state), backbone(x, initial, starts, last_only=True))


def test_non_residual_backbone_matches_stacked_lstm_with_dropout_between_layers():
    backbone, reference = Backbone("lstm", 12, 2, residual=False, dropout=0.5, core_kwargs=SIZES), nn.LSTM(12, 16, 2)
    for core, weights in zip(backbone.cores, reference.all_weights, strict=True):
        core_weights = (core.inputs.weight, core.recurrent.T, core.inputs.bias, torch.zeros(64))
        for weight, value in zip(weights, core_weights, strict=True):
            weight.data.copy_(value)
    x, initial = torch.randn(5, 3, 12), backbone.initial_state(3)
    dropped, exact = backbone.train()(x, initial)[0], backbone.eval()(x, initial)[0]
    torch.testing.assert_close(exact, reference(x)[0], rtol=1e-4, atol=1e-5)
    assert dropped.all() and not torch.allclose(dropped, exact)


def test_forward_uses_a_replaced_core():
    backbone, x = Backbone("lstm", 16, core_kwargs=SIZES), torch.randn(5, 3, 16)
    backbone.blocks[0].core = core = make_core("lstm", 16, 16)
    torch.testing.assert_close(backbone(x, core.initial_state(3))[0], x + core(x, core.initial_state(3))[0])


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_estimated_footprint_equals_actual_footprint(layout):
    backbone = Backbone("attention", 12, 3, core_kwargs=SIZES, **layout)
    estimate = estimate_footprint("attention", 12, 3, core_kwargs=SIZES, **layout)
    assert estimate == backbone.footprint()
    assert estimate.weights == 4 * sum(value.numel() for value in backbone.parameters())
    assert estimate.state == 4 * sum(tensor.numel() for tensor in backbone.initial_state(1))


def test_rejects_oversized_core_before_allocation():
    with pytest.raises(ValueError, match="mostly for the weights"):
        Backbone("lstm", 8, core_kwargs={"hidden_size": 10**6})


def copy_through_archive(model):
    archive.write(file := io.BytesIO(), {"model": model})
    return archive.read(file, [type(module) for module in model.modules()])["model"]


@pytest.mark.parametrize(
    "transform", [copy.deepcopy, copy_through_archive, lambda model: model.to("meta"), lambda model: model.double()]
)
def test_parameter_groups_survive_deepcopy_and_conversion(transform):
    core = make_core("ssm", 4, 8)
    set_group(core.B, "weight", weight_decay=False, rate_share=3)
    core = transform(core)
    names = {value: name for name, value in core.named_parameters()}
    groups = torch.optim.AdamW(parameter_groups(core, sequence_length=10), weight_decay=0.5).param_groups
    actual = {
        names[value]: (group["weight_decay"], group["rate_share"]) for group in groups for value in group["params"]
    }
    assert actual == {
        "frequency": (0, 0.1),
        "log_rate": (0, 1),
        "B.weight": (0, 3),
        "C.weight": (0.5, 1),
        "C.bias": (0, 1),
    }


def test_third_party_module_is_autocast_only_in_training_mode():
    owner, convolution, x = MixedPrecisionModule(), nn.Conv2d(3, 4, 3), torch.randn(2, 3, 8, 8)
    round_products(owner, torch.bfloat16)
    output = owner.run_rounded(convolution, x)
    assert output.dtype == torch.float32 and 0 < (output - convolution(x)).abs().max() < 0.05
    assert torch.equal(owner.eval().run_rounded(convolution, x), convolution(x))


@pytest.mark.parametrize(
    ("module", "core"), [("anchor", "anchor"), ("anchor", "gated-anchor"), ("ssm", "ssm"), ("controls", "mean")]
)
def test_use_triton_affects_only_one_model(module, core, monkeypatch):
    triton_flags = []

    def scan(decay, drive, *rest, triton, pairs=False):
        triton_flags.append(triton)
        return drive

    monkeypatch.setattr(f"recallrl.memory_cores.{module}.linear_scan", scan)
    enabled, disabled = Backbone(core, 8), Backbone(core, 8)
    use_triton(disabled, False)
    for backbone in (enabled, disabled):
        backbone(torch.randn(2, 1, 8), backbone.initial_state(1))
    assert triton_flags == [True, False]
