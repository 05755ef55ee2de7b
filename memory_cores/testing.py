"""Checks of the core contract, for any core: `check_core(MyCore(8, 16), input_dim=8)`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from recallrl.memory_cores.contract import MemoryCore, State

STEPS, ROWS = 23, 5
_assert_close = partial(torch.testing.assert_close, rtol=1e-3, atol=1e-4)


def _make_inputs(core: MemoryCore, input_dim: int) -> tuple[Tensor, State, Tensor]:
    """Return inputs, a non-zero state, and resets that include the first and the last step."""
    generator, device = torch.Generator().manual_seed(0), core.zeros().device
    x = torch.randn(STEPS + 7, ROWS, input_dim, generator=generator).to(core.zeros())
    starts = torch.rand(STEPS, ROWS, generator=generator) < 0.12
    starts[:, 0], starts[0, 1], starts[-1, 2] = False, True, True
    with torch.no_grad():
        _, state = core(x[STEPS:], core.initial_state(ROWS))
    return x[:STEPS], state, starts.to(device)


def check_state_format(core: MemoryCore, input_dim: int) -> None:
    """Empty memory is all zeros; the state is real, batch-first, fixed in shape and never changed in place."""
    initial = core.initial_state(ROWS)
    assert isinstance(initial, tuple), "the state must be a tuple"
    for tensor in initial:
        assert tensor.is_floating_point() and len(tensor) == ROWS, "state tensors must be real and batch-first"
        assert not tensor.any(), "empty memory must be all zeros"
    x, state, starts = _make_inputs(core, input_dim)
    before = [tensor.clone() for tensor in state]
    output, after = core(x, state, starts)
    assert output.shape == (STEPS, ROWS, core.output_dim), "the output must be [T, B, output_dim]"
    assert [tensor.shape for tensor in after] == [tensor.shape for tensor in initial], "the state must keep its shape"
    assert all(map(torch.equal, state, before)), "forward must not modify its state argument"


def check_chunking(core: MemoryCore, input_dim: int) -> None:
    """Stepping, the whole sequence and uneven chunks agree in outputs, final state and gradients."""
    x, start_state, starts = _make_inputs(core, input_dim)
    x.requires_grad_()
    leaves = [x, *(parameter for parameter in core.parameters() if parameter.requires_grad)]

    def run(sizes: list[int]) -> tuple[Tensor, State, tuple[Tensor, ...]]:
        state, outputs = start_state, []
        for chunk, chunk_starts in zip(x.split(sizes), starts.split(sizes), strict=True):
            output, state = core(chunk, state, chunk_starts)
            outputs.append(output)
        all_outputs = torch.cat(outputs)
        return all_outputs, state, torch.autograd.grad(all_outputs.sin().sum(), leaves, materialize_grads=True)

    expected = run([STEPS])
    _assert_close(run([1] * STEPS), expected)
    _assert_close(run([4, 1, 11, STEPS - 16]), expected)
    _assert_close(core.final_state(x, start_state, starts), expected[1])
    _assert_close(core.final_state(x, start_state), core(x, start_state)[1])


def check_resets(core: MemoryCore, input_dim: int) -> None:
    """After a reset a row matches the initial state and passes no gradient back. `None` means no resets."""
    x, state, starts = _make_inputs(core, input_dim)
    starts = torch.zeros_like(starts)
    _assert_close(core(x, state, None), core(x, state, starts))
    starts[9] = True
    output, _ = core(x.requires_grad_(), state, starts)
    _assert_close(output[9:], core(x[9:], core.initial_state(ROWS))[0])
    (gradient,) = torch.autograd.grad(output[9:].sin().sum(), x)
    assert not gradient[:9].any(), "a gradient crossed a reset"


def check_causality(core: MemoryCore, input_dim: int) -> None:
    x, state, starts = _make_inputs(core, input_dim)
    changed_future = torch.cat([x[:12], -x[12:]])
    _assert_close(core(changed_future, state, starts)[0][:12], core(x, state, starts)[0][:12])


def check_rows_are_independent(core: MemoryCore, input_dim: int) -> None:
    x, state, starts = _make_inputs(core, input_dim)
    batched, _ = core(x, state, starts)
    for row in range(ROWS):
        single, _ = core(x[:, [row]], tuple(tensor[[row]] for tensor in state), starts[:, [row]])
        _assert_close(single, batched[:, [row]])


def check_long_stream(core: MemoryCore, input_dim: int) -> None:
    """Everything is still finite after 10,000 steps without a reset."""
    x = torch.randn(10_000, 2, input_dim, generator=torch.Generator().manual_seed(0)).to(core.zeros())
    x[:, 1] = 3  # a constant input is the worst case for an integrator
    with torch.no_grad():
        output, state = core(x, core.initial_state(2))
    assert all(tensor.isfinite().all() for tensor in (output, *state)), "not finite after 10,000 steps"


CHECKS: list[Callable[[MemoryCore, int], None]] = [
    check_state_format,
    check_chunking,
    check_resets,
    check_causality,
    check_rows_are_independent,
    check_long_stream,
]


def check_core(core: MemoryCore, input_dim: int) -> None:
    """Raise AssertionError if `core` violates the contract."""
    for check in CHECKS:
        check(core, input_dim)
