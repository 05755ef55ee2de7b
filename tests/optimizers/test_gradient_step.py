import copy
from contextlib import nullcontext
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from recallrl.acceleration import backends
from recallrl.acceleration.capture import CapturedFunction
from recallrl.optimizers import gradient_step
from recallrl.optimizers.gradient_step import DivergedError, GradientStep, compute_flat_gradient
from recallrl.optimizers.muon import Muon

OPTIMIZERS = {
    "muon": Muon,
    "adam": torch.optim.Adam,
    "fused adam": partial(torch.optim.Adam, fused=True),
    "fused adamw": partial(torch.optim.AdamW, fused=True, amsgrad=True),
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "fused sgd": partial(torch.optim.SGD, momentum=0.9, fused=True),
}
for_each_optimizer = pytest.mark.parametrize("make_optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
MAX_NORM = 0.5


class Trainer:
    """Trains a model through `GradientStep`, and a contiguous copy through torch's clipping and `optimizer.step`."""

    def __init__(self, make_optimizer, device="cpu", use_cuda_graph=False):
        self.model = nn.Sequential(nn.Conv2d(3, 5, 2), nn.Flatten(), nn.Linear(20, 20), nn.Tanh(), nn.Linear(20, 2))
        self.reference = copy.deepcopy(self.model.to(device))
        self.optimizer, self.use_cuda_graph = make_optimizer(self.model.parameters()), use_cuda_graph
        self.reference_optimizer = make_optimizer(self.reference.parameters())
        self.step = GradientStep(self.optimizer, use_cuda_graph)

    def train_and_compare(self, learning_rate=0.01):
        if not self.step.matches(self.optimizer, self.use_cuda_graph):
            self.step = GradientStep(self.optimizer, self.use_cuda_graph)
        self.step.prepare(learning_rate)
        self.reference_optimizer.param_groups[0]["lr"] = learning_rate
        for inputs in torch.randn(3, 8, 3, 3, 3).to(self.model[0].weight):
            losses = [self.model(shard).sin().sum() for shard in inputs.chunk(3)]
            self.step.apply_gradients([compute_flat_gradient(x, self.step.parameters)[0] for x in losses], MAX_NORM)
            self.reference_optimizer.zero_grad()
            self.reference(inputs).sin().sum().backward()
            nn.utils.clip_grad_norm_(self.reference.parameters(), MAX_NORM)
            with backends.disabled():
                self.reference_optimizer.step()
        torch.testing.assert_close(self.model.state_dict(), self.reference.state_dict(), rtol=1e-3, atol=2e-4)


def make_non_contiguous(model):
    model.to(memory_format=torch.channels_last)
    model[2].weight.data = model[2].weight.data.T.contiguous().T
    model[4].weight.data = model[4].weight.data.repeat_interleave(2, dim=1)[:, ::2]


def test_flat_gradient_is_row_major_with_zeros_for_unused_parameters():
    transposed, unused = nn.Parameter(torch.ones(3, 2).T), nn.Parameter(torch.ones(2))
    flat, views = compute_flat_gradient((transposed * torch.arange(6).view(2, 3)).sum(), [transposed, unused])
    assert flat.tolist() == [0, 1, 2, 3, 4, 5, 0, 0]
    flat += 1
    assert [view.tolist() for view in views] == [[[1, 2, 3], [4, 5, 6]], [1, 1]]


def test_flat_gradient_accepts_constant_loss_and_empty_parameters():
    weight = nn.Parameter(torch.ones(2, 3))
    torch.testing.assert_close(compute_flat_gradient(torch.ones(()), [weight]), (torch.zeros(6), (torch.zeros(2, 3),)))
    torch.testing.assert_close(compute_flat_gradient(weight.sum(), []), (torch.zeros(0), ()))


@torch.enable_grad()
def compute_layer_gradient(layer, parameters, inputs):
    return compute_flat_gradient(layer(inputs).sum(), parameters)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_flat_gradient_can_be_captured(is_frozen):
    layer, unused = nn.Linear(3, 2, bias=False).requires_grad_(not is_frozen), nn.Parameter(torch.ones(2))
    layer.weight.data = layer.weight.data.T.contiguous().T
    captured = CapturedFunction(compute_layer_gradient, layer, (unused,) if is_frozen else (layer.weight, unused))
    for inputs in torch.randn(4, 5, 3):
        expected = [torch.zeros(2)] if is_frozen else [inputs.sum(0).expand(2, 3), torch.zeros(2)]
        torch.testing.assert_close(captured(inputs), (torch.cat([part.flatten() for part in expected]), expected))
    assert captured.is_captured


@for_each_optimizer
def test_matches_optimizer_step_while_settings_change(make_optimizer):
    trainer = Trainer(make_optimizer)
    for learning_rate, change in [(0.01, {}), (0.03, {}), (0.01, {"betas": (0.5, 0.6)}), (0.01, {"weight_decay": 1.0})]:
        for optimizer in (trainer.optimizer, trainer.reference_optimizer):
            optimizer.param_groups[0].update(change)
        trainer.train_and_compare(learning_rate)


@pytest.mark.parametrize("name", ["muon", "fused adam"])
def test_plan_is_reused_across_learning_rates(name, monkeypatch):
    trainer = Trainer(OPTIMIZERS[name])
    make_non_contiguous(trainer.model)
    trainer.train_and_compare()
    step = type(trainer.optimizer).step
    monkeypatch.setattr(
        type(trainer.optimizer),
        "step",
        lambda self: pytest.fail("replanned") if self is trainer.optimizer else step(self),
    )
    trainer.train_and_compare(0.02)


@for_each_optimizer
@pytest.mark.parametrize("has_state", [False, True])
def test_non_contiguous_weights_get_the_contiguous_update(make_optimizer, has_state):
    trainer = Trainer(make_optimizer)
    if has_state:
        trainer.train_and_compare()
    make_non_contiguous(trainer.model)
    layouts = [(weight.data_ptr(), weight.stride()) for weight in trainer.model.parameters()]
    trainer.train_and_compare()
    assert [(weight.data_ptr(), weight.stride()) for weight in trainer.model.parameters()] == layouts
    for weight in trainer.model.parameters():
        weight.data = weight.data.contiguous()
    trainer.train_and_compare()


@for_each_optimizer
def test_detects_transpose_at_the_same_address(make_optimizer):
    trainer = Trainer(make_optimizer)
    trainer.train_and_compare()
    trainer.model[2].weight.data = trainer.model[2].weight.data.T
    trainer.reference[2].weight.data = trainer.reference[2].weight.data.T.contiguous()
    trainer.train_and_compare()


@for_each_optimizer
@pytest.mark.parametrize("strided", ["weights", "state"])
def test_loaded_state_may_have_other_strides_than_the_weights(make_optimizer, strided):
    trainer = Trainer(make_optimizer)
    trainer.train_and_compare()
    checkpoint = copy.deepcopy(trainer.reference_optimizer.state_dict())
    if strided == "weights":
        make_non_contiguous(trainer.model)
    else:
        for state in checkpoint["state"].values():
            state.update({key: x.transpose(0, -1).contiguous().transpose(0, -1) for key, x in state.items()})
    trainer.optimizer.load_state_dict(checkpoint)
    trainer.train_and_compare()


@for_each_optimizer
def test_unfrozen_layers_train_and_frozen_layers_do_not(make_optimizer):
    trainer = Trainer(make_optimizer)
    trainer.reference_optimizer.param_groups[0]["fused"] = False
    for frozen_index in (2, 0, 4):
        for model in (trainer.model, trainer.reference):
            model.requires_grad_()[frozen_index].requires_grad_(False)
        frozen_weight = trainer.model[frozen_index].weight.clone()
        trainer.train_and_compare()
        assert torch.equal(trainer.model[frozen_index].weight, frozen_weight)


def test_step_does_nothing_without_trainable_parameters():
    layer = nn.Linear(2, 2).requires_grad_(False)
    expected, step = copy.deepcopy(layer.state_dict()), GradientStep(Muon(layer.parameters(), weight_decay=1))
    step.prepare(0.1)
    step.apply_gradients([compute_flat_gradient(layer.weight.sum(), step.parameters)[0]], MAX_NORM)
    step.check_finite()
    torch.testing.assert_close(layer.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer, _: layer.bias.requires_grad_(False),
        lambda layer, _: layer.double(),
        lambda layer, _: setattr(layer.weight, "data", layer.weight.data.T),
        lambda _, optimizer: optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]}),
    ],
    ids=["frozen", "dtype", "shape", "new group"],
)
def test_matches_is_false_after_a_change(change):
    layer = nn.Linear(2, 3)
    optimizer = Muon(layer.parameters())
    step = GradientStep(optimizer)
    assert step.matches(optimizer, False)
    assert not step.matches(optimizer, True) and not step.matches(Muon(layer.parameters()), False)
    change(layer, optimizer)
    assert not step.matches(optimizer, False)


@for_each_optimizer
def test_state_follows_a_change_of_dtype(make_optimizer):
    trainer = Trainer(make_optimizer)
    trainer.train_and_compare()
    trainer.model.double()
    trainer.reference.double()
    trainer.reference_optimizer.load_state_dict(trainer.reference_optimizer.state_dict())  # casts the state
    trainer.train_and_compare()


@pytest.mark.parametrize("name", ["muon", "fused adam"])
def test_state_is_reset_after_a_change_of_shape(name):
    trainer = Trainer(OPTIMIZERS[name])
    trainer.train_and_compare()
    for model in (trainer.model, trainer.reference):
        for parameter in model[4].parameters():
            parameter.data = torch.cat([parameter.data, parameter.data])
            trainer.reference_optimizer.state.pop(parameter, None)
    trainer.train_and_compare()


@pytest.mark.parametrize("name", ["muon", "fused adam"])
@pytest.mark.parametrize("scope", ["global pre", "global post", "instance pre", "instance post"])
def test_hooks_run_on_every_step(name, scope):
    trainer, calls = Trainer(OPTIMIZERS[name]), []
    register_hook = {
        "global pre": register_optimizer_step_pre_hook,
        "global post": register_optimizer_step_post_hook,
        "instance pre": trainer.optimizer.register_step_pre_hook,
        "instance post": trainer.optimizer.register_step_post_hook,
    }[scope]
    trainer.train_and_compare()
    with register_hook(lambda optimizer, *_: calls.append(optimizer)):
        trainer.train_and_compare()
    assert calls.count(trainer.optimizer) == 3


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_check_finite_raises_after_a_non_finite_gradient(value):
    step = GradientStep(Muon([nn.Parameter(torch.ones(2))]))
    step.prepare(0.1)
    step.apply_gradients([torch.tensor([1.0, value])], MAX_NORM)
    with pytest.raises(DivergedError):
        step.check_finite()


def test_failed_capture_falls_back_with_one_warning(monkeypatch):
    monkeypatch.setattr(gradient_step, "use_warmup_stream", lambda _: nullcontext())
    monkeypatch.setattr(gradient_step, "Graph", Mock(side_effect=RuntimeError("capture invalidated")))
    trainer = Trainer(Muon, use_cuda_graph=True)
    trainer.step._can_capture = True  # as on a GPU
    with pytest.warns(UserWarning, match="runs eagerly: capture invalidated") as warnings:
        for weight_decay in (0.0, 0.1):  # the change invalidates the plan
            for optimizer in (trainer.optimizer, trainer.reference_optimizer):
                optimizer.param_groups[0]["weight_decay"] = weight_decay
            trainer.train_and_compare()
    assert len(warnings) == 1 and not trainer.step.is_captured


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["muon", "fused adam", "fused adamw"])
def test_cuda_graph_matches_optimizer_step(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    trainer = Trainer(OPTIMIZERS[name], "cuda", use_cuda_graph=True)
    trainer.train_and_compare()
    trainer.train_and_compare(0.02)
    make_non_contiguous(trainer.model)
    trainer.train_and_compare()
    assert trainer.step.is_captured
