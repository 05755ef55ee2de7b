import pytest
import torch

from recallrl.memory_cores import kernels, linear_scan
from support.scan_cases import CASES, assert_matches_recurrence


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("scan", [linear_scan, kernels.disabled()(linear_scan)], ids=["kernel", "reference"])
def test_scan_equals_the_recurrence(scan, case):
    assert_matches_recurrence(scan, *case)


def test_rejects_a_complex_drive_without_pairs():
    with pytest.raises(ValueError, match="drive must have 3 axes if pairs=False"):
        linear_scan(torch.ones(1, 1, 1, 2), torch.ones(2, 1, 1, 2), torch.ones(1, 1, 2))


def test_slow_decay_stays_accurate_over_a_long_sequence():
    decay = torch.tensor([[[0.999]]])
    states = linear_scan(decay, torch.zeros(5000, 1, 1), torch.ones(1, 1))
    assert states[-1].item() == pytest.approx(decay.item() ** 5000, rel=1e-4)
