"""Process-wide switches for the accelerated backends."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np

_enabled = True


def set_enabled(enabled: bool) -> None:
    """Switch all kernels and capture on or off for the process. Eager torch code is slower, but can be debugged."""
    global _enabled
    _enabled = enabled


@contextmanager
def disabled() -> Iterator[None]:
    previous = _enabled
    set_enabled(False)
    try:
        yield
    finally:
        set_enabled(previous)


def is_enabled() -> bool:
    """Return the value of the user's switch, which applies to every backend."""
    return _enabled


def is_numba_available() -> bool:
    """Return whether CPU kernels and the CPU JIT may run. Triton and CUDA graphs do not depend on this."""
    return _enabled and _can_compile_matmul()


@cache
def _can_compile_matmul() -> bool:
    """Probe the kernel that depends most on numba's internals, which any numba release may change."""
    try:
        from recallrl.acceleration.matmul import add_matmul

        add_matmul(*np.zeros((3, 1, 1), np.float32))
    except Exception as error:
        warnings.warn(f"numba cannot compile the kernels, so the CPU runs slower torch code: {error}", stacklevel=1)
        return False
    return True
