"""Copies of many small CPU tensors in one native call. `copy_` takes several times as long for each."""

import struct
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter

import numpy as np
import torch
from numba import types
from torch import Tensor

from recallrl.acceleration.backends import is_numba_available
from recallrl.acceleration.numba_kernel import jit_untraced

copy_bytes = types.ExternalFunction("memmove", types.intp(types.intp, types.intp, types.intp))
_get_format = attrgetter("nbytes", "dtype")


@jit_untraced
def _copy_blocks(table: np.ndarray) -> None:
    """The rows of `table` are the source addresses, the target addresses and the byte counts."""
    for index in range(table.shape[1]):
        copy_bytes(table[1, index], table[0, index], table[2, index])


def plan_copy(targets: list[Tensor], is_checked: bool = False) -> Callable[[Sequence[Tensor]], object]:
    """Return a function that copies its sources, which are on the same device, into `targets`.

    :param is_checked: the caller guarantees that the sources have the targets' shapes and dtypes.
    """
    copy_with_torch = partial(torch._foreach_copy_, targets)
    if not (is_numba_available() and all(target.is_cpu and target.is_contiguous() for target in targets)):
        return copy_with_torch
    formats = list(map(_get_format, targets))
    table = np.array([[0, target.data_ptr(), target.nbytes] for target in targets], np.int64).reshape(-1, 3).T.copy()
    set_sources = partial(struct.Struct(f"{len(targets)}q").pack_into, table.data, 0)

    def copy_natively(sources: Sequence[Tensor]) -> object:
        has_same_formats = is_checked or list(map(_get_format, sources)) == formats
        if not (has_same_formats and all(map(Tensor.is_contiguous, sources))):
            return copy_with_torch(list(sources))
        set_sources(*map(Tensor.data_ptr, sources))
        return _copy_blocks(table)

    return copy_natively
