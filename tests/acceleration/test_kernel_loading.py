"""numba's cache and internals. Tests that need a new process run on a copy of the library."""

import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from numba.core.caching import IndexDataCacheFile

from recallrl.acceleration import numba_kernel
from recallrl.common import jit

ROOT = Path(__file__).parents[2]
OTHER_KERNEL = """
from recallrl.acceleration.numba_kernel import jit
from recallrl.acceleration.elementwise import sigmoid

@jit
def kernel(x):
    return sigmoid(x)
"""
MOVED_INTERNALS = """
import sys, numba.core, pytest, torch
from numba.core.registry import cpu_target

cpu_target.target_context.refresh()  # imports numba's own users of the module first
del numba.core.cgutils
sys.modules["numba.core.cgutils"] = None
"""


def run_python(directory, code, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")} | variables
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=directory, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


@pytest.fixture
def library(tmp_path):
    for name in ("common", "acceleration", "memory_cores"):
        shutil.copytree(ROOT / name, tmp_path / "recallrl" / name, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "recallrl" / "__init__.py").touch()
    return tmp_path


def test_cached_kernel_is_recompiled_after_an_inlined_file_changes(library):
    (library / "other.py").write_text(OTHER_KERNEL)
    code = "import numpy, other; print(other.kernel(numpy.float32(0)))"
    assert run_python(library, code) == "0.5" and list(library.glob("__pycache__/*.nbi"))
    inlined = library / "recallrl" / "acceleration" / "elementwise.py"
    inlined.write_text(
        inlined.read_text(encoding="utf-8").replace("return ONE / (", "return TWO / ("), encoding="utf-8"
    )
    assert run_python(library, code) == "1.0"


def test_only_cpu_backends_are_disabled_if_numba_internals_move(library):
    code = """
from recallrl.acceleration import backends
from recallrl.memory_cores import make_core

core = make_core("lstm", 4, 16)
with pytest.warns(UserWarning, match="cannot compile the kernels"):
    output, _ = core(torch.ones(3, 2, 4), core.initial_state(2))
with backends.disabled():
    torch.testing.assert_close(output, core(torch.ones(3, 2, 4), core.initial_state(2))[0])
print(backends.is_numba_available(), backends.is_enabled())
"""
    assert run_python(library, MOVED_INTERNALS + code) == "False True"


def test_cpu_jit_is_imported_lazily_and_compiles_with_opaque_pointers(library):
    code = """
import sys, torch
from recallrl.acceleration.capture import CapturedFunction

captured, x = CapturedFunction(torch.mm), torch.randn(20, 20)
print("recallrl.acceleration.cpu_jit" in sys.modules)
torch.testing.assert_close(captured(x, x.T), x @ x.T)
print(captured.is_captured)
"""
    assert run_python(library, code, LLVMLITE_ENABLE_IR_LAYER_TYPED_POINTERS="0").split() == ["False", "True"]


def double(x):
    return 2 * x


def test_kernel_compiles_without_a_writable_cache(monkeypatch):
    def raise_permission_error(*arguments, **options):
        raise PermissionError("read-only file system")

    monkeypatch.setattr(os, "makedirs", raise_permission_error)
    kernel = jit.compile_cached(double)
    assert kernel(21) == 42 and kernel.stats.cache_path is None


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    return tmp_path


def test_concurrent_writers_keep_both_cache_entries(cache_directory, monkeypatch):
    first, second = (jit.compile_cached(double)._cache._cache_file for _ in range(2))
    rival, save_index = threading.Thread(target=second.save, args=("b", 2)), IndexDataCacheFile._save_index

    def save_index_after_rival(self, overloads):
        if self is first:  # it has read the index; without a lock, the rival now picks the same data file
            rival.start()
            rival.join(timeout=0.3)
        save_index(self, overloads)

    monkeypatch.setattr(IndexDataCacheFile, "_save_index", save_index_after_rival)
    first.save("a", 1)
    rival.join()
    assert (first.load("a"), first.load("b")) == (1, 2)


@pytest.mark.parametrize("corruption", ["swapped data", "truncated data", "truncated index"])
def test_corrupt_cache_entry_is_recompiled(corruption, cache_directory):
    def call_both_signatures():
        kernel = jit.compile_cached(double)
        assert (kernel(2), kernel(0.25)) == (4, 0.5)
        return kernel.stats.cache_misses

    call_both_signatures()
    (first, second), (index,) = cache_directory.rglob("*.nbc"), cache_directory.rglob("*.nbi")
    if corruption == "swapped data":
        first.write_bytes(second.read_bytes())
    else:
        path = index if corruption == "truncated index" else first
        path.write_bytes(path.read_bytes()[:50])
    assert call_both_signatures() and not call_both_signatures()


def test_compilation_is_reported_once_and_only_on_a_cache_miss(cache_directory, capsys):
    for expected_count in (1, 0):
        jit._report_compilation.cache_clear()
        kernel = jit.compile_cached(double)
        kernel(1), kernel(1.0)
        assert capsys.readouterr().err.count("compiling kernels on first use") == expected_count


def test_kernel_raises_compile_error_from_the_forward_call(cache_directory):
    invalid = numba_kernel.jit(lambda array: array.missing_attribute)
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(numba_kernel.KernelCompileError):
        numba_kernel.Kernel(lambda inputs: ((invalid(*inputs),), ()), None)(x)
    kernel = numba_kernel.Kernel(lambda inputs: ((np.array(*inputs),), ()), lambda gradients, *_: [invalid(*gradients)])
    assert torch.equal(kernel(x.detach())[0], x)
    with pytest.raises(numba_kernel.KernelCompileError, match="missing_attribute"):
        kernel(x)
