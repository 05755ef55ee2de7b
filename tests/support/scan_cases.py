"""Compares a scan with a float64 loop over its recurrence."""

import torch

# step_count, row_count, channels, group_count, is_constant, pairs
CASES = [
    (1, 1, 1, 1, False, False),
    (37, 3, 12, 4, False, False),
    (9, 5, 33, 33, True, False),
    (17, 1, 6, 1, True, False),
    (21, 4, 35, 35, True, True),
    (6, 2, 6, 3, False, True),
]


def assert_matches_recurrence(scan, step_count, row_count, channels, group_count, is_constant, pairs, device="cpu"):
    pair_axis = (2,) if pairs else ()
    decay = 0.7 * torch.rand(*((1, 1) if is_constant else (step_count, row_count)), group_count, *pair_axis)
    inputs = [
        decay,
        torch.randn(step_count, row_count, channels, *pair_axis),
        torch.randn(row_count, channels, *pair_axis),
    ]
    inputs = [tensor.to(device).requires_grad_() for tensor in inputs]
    starts = torch.rand(step_count, row_count, device=device) < 0.2

    decay, drive, state = (torch.view_as_complex(x.double()) if pairs else x.double() for x in inputs)
    decay = decay.repeat_interleave(channels // group_count, dim=2).expand(step_count, row_count, channels)
    states = []
    for t in range(step_count):
        state = decay[t] * state * ~starts[t, :, None] + drive[t]
        states.append(torch.view_as_real(state) if pairs else state)

    actual, expected = (
        (result, torch.autograd.grad(result.sin().sum(), inputs))
        for result in (scan(*inputs, starts, pairs), torch.stack(states).float())
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
