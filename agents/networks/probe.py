"""Inspection of the actor's memory during acting."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from recallrl.memory_cores import MemoryCore, forget


class Probe:
    """The first core's memory after its latest step, and its gates on that step. Both are [B, units]."""

    def __init__(self, core: MemoryCore) -> None:
        self.core = core

    def record(self, core: MemoryCore, inputs: Any, outputs: Any) -> None:
        if len(inputs[0]) == 1:  # a single acting step, not a replayed sequence
            self.inputs, self.state = inputs, outputs[1]

    def memory(self) -> Tensor:
        return self.core.flatten_contents(self.state, rows=self.inputs[0].shape[1])

    def gates(self) -> Tensor | None:
        x, state, starts = self.inputs
        with torch.inference_mode():
            return self.core.gates(x[0], tuple(forget(part, None if starts is None else starts[0]) for part in state))


@contextmanager
def attach_probe(model: Any) -> Iterator[Probe]:
    probe = Probe(model.policy.network.memory.backbone.cores[0])
    with probe.core.register_forward_hook(probe.record):
        yield probe
