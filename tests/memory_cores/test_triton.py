import os
import re
import subprocess
import sys
from collections import defaultdict
from unittest import mock

import pytest
import torch

from recallrl.acceleration.cuda_graph import forbid_device_sync
from recallrl.memory_cores import make_core
from recallrl.memory_cores.ops import dispatch
from support import scan_cases
from support.triton_cases import (
    CORE_CASES,
    OPERATIONS_BY_CORE,
    RECURRENT_CORES,
    assert_core_matches_reference,
    assert_kernels_run,
    assert_scan_matches_recurrence,
)

triton = pytest.importorskip("triton")

CORE_OPTIONS = {"hybrid": {"modes": 96}, "ssm": {}, "lstm": {}, "gru": {}, "delta": {}}


@pytest.mark.cuda
@pytest.mark.parametrize(
    "case", [*CORE_CASES, *[(core, {"hidden_size": 256}, 33, 7, True) for core in RECURRENT_CORES]], ids=str
)
def test_cores_match_the_reference_on_a_gpu(case):
    assert_core_matches_reference(*case, device="cuda")


@pytest.mark.cuda
@pytest.mark.parametrize("case", scan_cases.CASES, ids=str)
def test_scan_matches_the_recurrence_on_a_gpu(case):
    assert_scan_matches_recurrence(*case, device="cuda")


@pytest.mark.cuda
def test_first_use_check_passes_in_a_cuda_graph_warmup(monkeypatch):
    monkeypatch.setattr(dispatch.OPERATIONS["gru"], "verified_keys", set())
    core, x = make_core("gru", 5, 12).cuda(), torch.randn(1, 2, 5, device="cuda")
    with assert_kernels_run({"gru"}), torch.no_grad(), forbid_device_sync():
        core(x, core.initial_state(2))


def test_kernels_match_the_reference_in_the_interpreter():
    # Triton reads TRITON_INTERPRET on import, so this needs a separate process.
    environment = {**os.environ, "TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-m", "support.triton_cases"], env=environment, check=True)


@pytest.mark.parametrize("name", CORE_OPTIONS)
def test_kernels_compile_for_sm_90_with_64_bit_offsets(name, monkeypatch):
    """Every launch of the core is bound and compiled by Triton's own launcher, but not run."""
    from triton.backends.compiler import GPUTarget

    driver = mock.Mock(get_current_target=lambda: GPUTarget("cuda", 90, 32))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(dispatch, "TRITON_DEVICE_TYPE", "cpu")
    monkeypatch.setattr(dispatch.Operation, "verify_kernel", mock.Mock())
    for operation in dispatch.OPERATIONS.values():
        monkeypatch.setattr(operation, "verified_keys", set())
    binaries = []

    def compile_only(kernel, grid):
        monkeypatch.setattr(kernel, "device_caches", defaultdict(kernel.create_binder))
        return lambda *arguments: binaries.append(kernel.run(*arguments, grid=grid, warmup=True))

    monkeypatch.setattr(triton.JITFunction, "__getitem__", compile_only)
    core = make_core(name, 5, 48, **CORE_OPTIONS[name])
    with assert_kernels_run(OPERATIONS_BY_CORE.get(name, {"scan" if name == "ssm" else name})):
        core(torch.randn(3, 2, 5), core.initial_state(2))[0].sum().backward()
    assert binaries
    for binary in binaries:
        assert "sm_90" in binary.asm["ptx"] and binary.asm["cubin"]
        # Step and row indices are scalars, and a 32-bit product of them overflows in a tensor of 2^31 elements.
        assert not re.findall(r"arith\.muli .* : i32", binary.asm["ttir"])
