"""Compilation with numba, with a disk cache that is safe for concurrent processes."""

import pickle
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from numba.core.caching import IndexDataCacheFile

LOCK_TIMEOUT_SECONDS = 30


def compile_cached(function: Callable[..., Any], **options: Any) -> Any:
    try:
        dispatcher = numba.njit(cache=True, **options)(function)
        dispatcher._cache._cache_file.__class__ = _VerifiedCacheFile
    except (RuntimeError, AttributeError):  # no writable cache directory, or numba's cache works differently
        return numba.njit(**options)(function)
    return dispatcher


class _VerifiedCacheFile(IndexDataCacheFile):
    """numba numbers its data files without a lock, so two processes can give two signatures the same file.

    Here writers hold a lock. Each data file also stores its key, source stamp and checksum, because numba writes the
    index before the data and reuses the numbers of stale files. An entry that fails verification is a cache miss.
    """

    def save(self, key: Any, data: Any) -> None:
        payload = self._dump((key, self._source_stamp, self._version, data))
        lock = FileLock(Path(self._cache_path, "numba.lock"), timeout=LOCK_TIMEOUT_SECONDS)
        with suppress(OSError, NotImplementedError), lock:  # a full disk or no file locking: recompile next time
            super().save(key, (zlib.crc32(payload), payload))

    def load(self, key: Any) -> Any:
        with suppress(Exception):
            checksum, payload = super().load(key)
            if checksum == zlib.crc32(payload):
                *header, data = pickle.loads(payload)
                if header == [key, self._source_stamp, self._version]:
                    return data
        _report_compilation()
        return None

    def _load_index(self) -> Any:
        try:
            return super()._load_index()
        except Exception:  # a corrupt index is replaced by the next save
            return {}


@cache
def _report_compilation() -> None:
    if sys.stderr is not None:
        print("recallrl: compiling kernels on first use; they will be cached for later runs", file=sys.stderr)
