"""Export of one acting step as a graph that runs without this library."""

import copy
import importlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recallrl.agents.networks.memory import NetworkInput
from recallrl.agents.networks.standardiser import Standardiser
from recallrl.agents.networks.state import flatten_state, unflatten_state
from recallrl.agents.sb3.normalisation import normalise_values
from recallrl.common.archive import open_atomic
from recallrl.common.spaces import get_named_spaces, get_storage_dtype


class ActingStep(nn.Module):
    """(observations, start, [reward], [action masks], state) -> (greedy action, its distribution, next state)."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        policy = model.policy
        self.network = copy.deepcopy(policy.network).cpu().eval().requires_grad_(False)
        self.action_shape, self.leaves = policy.action_space.shape, get_named_spaces(policy.observation_space)
        normalisation = model.normalisation
        if normalisation is not None and not normalisation.is_outermost():
            normalisation = None  # the caller must apply the outer wrappers, and therefore the normalisation too
        self.normalisation = normalisation and normalisation.options
        moments = normalisation.moments if normalisation else {}
        self.moments = {name: [torch.tensor(moment).float() for moment in moments[name][:2]] for name in moments}

        rows = 2  # torch.export specialises dimensions of size 1
        standardisers = [module for module in self.network.modules() if isinstance(module, Standardiser)]
        widest_float = np.float64 if any(standardiser.needs_float64() for standardiser in standardisers) else np.float32
        input_dtypes = {np.int32: np.int64, np.uint8: np.uint8, np.float32: np.float32, np.float64: widest_float}
        self.example = {}
        for name, leaf in copy.deepcopy(self.leaves).items():
            sample = np.stack([leaf.sample()] * rows).astype(input_dtypes[get_storage_dtype(leaf)])
            self.example[f"observation.{name}".rstrip(".")] = torch.from_numpy(sample)
        self.example["start"] = torch.zeros(rows, dtype=torch.bool)
        if policy.options.previous_reward:
            self.example["reward"] = torch.zeros(rows)
        if getattr(model, "uses_masks", False):
            self.example["action_masks"] = torch.ones(rows, sum(policy.input_checker.action_choices), dtype=torch.bool)
        self.state_template = self.network.initial_actor_state(rows)
        state = {f"state_{index}": part for index, part in enumerate(flatten_state(self.state_template))}
        self.input_names, self.state_names = [*self.example, *state], list(state)
        self.example |= state

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        named = dict(zip(self.input_names, inputs, strict=True))
        tensors = dict(zip(self.leaves, inputs, strict=False))
        for name, (mean, variance) in self.moments.items():
            tensors[name] = normalise_values(tensors[name], mean, variance, self.normalisation)
        starts, rewards = named["start"][None], named["reward"][None] if "reward" in named else None
        network_input = NetworkInput(tensors, (1, starts.shape[1]), starts, rewards)
        state = unflatten_state(self.state_template, [named[name] for name in self.state_names])
        actions, output = self.network.act(network_input, state, None, named.get("action_masks"))
        head = self.network.head
        actions = head.to_env_actions(actions).reshape(-1, *self.action_shape)
        return actions, head.to_env_parameters(output.parameters), *flatten_state(output.state)


def export(model: Any, path: Path | str) -> Path:
    """Write `model`'s acting step, for any batch size, to a file that ends in .onnx or .pt2."""
    path, step = Path(path), ActingStep(model).eval()
    if path.suffix not in (".onnx", ".pt2"):
        raise ValueError(f"an export's name must end in .onnx or .pt2, got {path.name!r}")
    if path.suffix == ".onnx":
        importlib.import_module("onnxscript")  # fail before the slow tracing
    example = tuple(step.example.values())
    batch = torch.export.Dim.DYNAMIC
    program = torch.export.export(step, example, dynamic_shapes=(tuple({0: batch} for _ in example),))
    with open_atomic(path) as file:
        if path.suffix == ".pt2":
            torch.export.save(program, file)
        else:
            outputs = ["action", "distribution", *(f"next_{name}" for name in step.state_names)]
            onnx: Any = torch.onnx.export(program, input_names=step.input_names, output_names=outputs, verbose=False)
            file.write(onnx.model_proto.SerializeToString())
    return path
