"""The CPU kernels of the layers around the core. They are float32 only, so float64 selects the reference."""

import itertools

import pytest
import torch

from recallrl.memory_cores import kernels
from recallrl.memory_cores.ops.action_slots import read_slots
from recallrl.memory_cores.ops.code_sums import sum_code_embeddings


def assert_uses_kernel(output):
    assert "Differentiable" in output.grad_fn.name()


def test_code_sums_kernel_matches_one_hot_matmul():
    table, centre = torch.randn(9, 21, requires_grad=True), torch.rand(9)
    ranges, codes = torch.tensor([[0, 5], [3, 9], [0, -1]]).int(), torch.randint(-1, 11, (50, 2)).int()

    def run_operation(dtype):
        sums = sum_code_embeddings(table.to(dtype), centre.to(dtype), codes, ranges)
        return sums, torch.autograd.grad(sums.sin().sum(), table)

    actual, expected = run_operation(torch.float32), run_operation(torch.float64)
    assert_uses_kernel(actual[0])
    torch.testing.assert_close(actual, expected, check_dtype=False, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("steps", [1, 37])
def test_action_slots_kernel_matches_reference_and_loop(steps):
    values, rates, queries = torch.randn(steps, 3, 4), torch.rand(steps, 3, 4), torch.randn(steps, 3, 2, 4)
    inputs = [tensor.requires_grad_() for tensor in (values, rates, queries, torch.randn(3, 4, 5))]
    actions, starts = torch.randint(5, (steps, 3)), torch.rand(steps, 3) < 0.1

    def run_operation():
        reads, slots = read_slots(*inputs, actions, starts)
        return reads, slots, torch.autograd.grad(reads.sin().sum() + slots.cos().sum(), inputs)

    actual = run_operation()
    with kernels.disabled():
        torch.testing.assert_close(actual, run_operation(), rtol=1e-4, atol=1e-5)
    assert_uses_kernel(actual[0])
    slots = inputs[3].detach().clone()
    for t, row in itertools.product(range(steps), range(3)):
        slot = slots[row, :, actions[t, row]]
        slot += (rates[t, row] * (values[t, row] - slot)).detach()
        slots[row] *= ~starts[t, row]
        torch.testing.assert_close(actual[0][t, row], queries[t, row] @ slots[row], rtol=1e-4, atol=1e-5)
