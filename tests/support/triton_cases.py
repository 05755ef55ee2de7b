"""Compares the Triton kernels with their references. As a script, runs every case in Triton's interpreter."""

import copy
import warnings
from collections import Counter
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch

from recallrl.memory_cores import linear_scan, make_core
from recallrl.memory_cores.ops import dispatch
from support import scan_cases

RECURRENT_CORES = ("lstm", "gru", "workspace", "delta")
# core, options, step_count, row_count, has_resets
CORE_CASES = [
    *[(core, {"hidden_size": 12}, 5, 2, True) for core in RECURRENT_CORES],
    *[(core, {"hidden_size": 8}, 1, 1, False) for core in RECURRENT_CORES],
    ("lstm", {"hidden_size": 70}, 2, 1, False),  # the matrix spans several tiles
    ("workspace", {"hidden_size": 16, "cells": 8, "microsteps": 3, "gated": False}, 3, 2, True),
    ("hybrid", {"hidden_size": 16, "horizon": 2}, 5, 2, True),
    ("hybrid", {"hidden_size": 48, "horizon": 2, "modes": 12}, 2, 1, False),
]
OPERATIONS_BY_CORE = {
    "hybrid": {"unit_scaling", "scan", "turning_anchor", "workspace"},
    "delta": {"unit_scaling", "delta"},
}


@contextmanager
def assert_kernels_run(names):
    """Assert that the block launches both Triton kernels of exactly these operations, without a fallback."""
    from recallrl.memory_cores.kernels.gpu import common

    with mock.patch.object(common, "launch", wraps=common.launch) as launch, warnings.catch_warnings():
        warnings.filterwarnings("error", "the GPU kernel of")
        yield
    functions = {call.args[0].fn for call in launch.call_args_list}
    assert Counter(function.__module__.rpartition(".")[2] for function in functions) == dict.fromkeys(names, 2)
    assert not any("gpu" in dispatch.OPERATIONS[name].disabled_backends for name in names)


def assert_scan_matches_recurrence(*case, device="cpu"):
    with assert_kernels_run({"scan"}):
        scan_cases.assert_matches_recurrence(partial(linear_scan, triton=True), *case, device=device)


def assert_core_matches_reference(name, options, step_count, row_count, has_resets, device="cpu"):
    core = make_core(name, 5, **options)
    for parameter in core.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    x, state = torch.randn(step_count, row_count, 5), list(map(torch.rand_like, core.initial_state(row_count)))
    starts = torch.arange(step_count * row_count).view(step_count, row_count) % 5 == 1

    def run(core, dtype, device):
        inputs = [tensor.to(device, dtype).requires_grad_() for tensor in (x, *state)]
        resets = starts.to(device) if has_resets else None
        output, final_state = core.to(device, dtype)(inputs[0], tuple(inputs[1:]), resets)
        loss = sum(result.sin().sum() for result in (output, *final_state))
        gradients = torch.autograd.grad(loss, [*inputs, *core.parameters()], materialize_grads=True)
        return [result.float().cpu() for result in (output, *final_state, *gradients)]

    expected = run(copy.deepcopy(core), torch.float64, "cpu")  # float64 always runs the reference
    with assert_kernels_run(OPERATIONS_BY_CORE.get(name, {name})):
        actual = run(core, torch.float32, device)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


if __name__ == "__main__":
    torch.manual_seed(0)
    dispatch.TRITON_DEVICE_TYPE = "cpu"
    for case in scan_cases.CASES:
        assert_scan_matches_recurrence(*case)
    for case in CORE_CASES:
        assert_core_matches_reference(*case)
