"""A thread pool for compiled work that is too small for torch's intra-op parallelism, and for futures."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

import torch


class _ThreadPoolState(threading.local):
    size = 1
    requests: Any = None  # functions for the workers to call; None ends a worker


thread_pool = _ThreadPoolState()


@contextmanager
def use_thread_pool(size: int) -> Iterator[None]:
    """Within the block, `run_parallel` uses `size` threads, including the calling thread."""
    previous, requests = (thread_pool.size, thread_pool.requests), SimpleQueue[Any]()

    def serve_requests() -> None:
        while request := requests.get():
            request()

    with ThreadPoolExecutor(size, "recallrl") as executor:
        try:
            for _ in range(size - 1):
                executor.submit(serve_requests)
            thread_pool.size, thread_pool.requests = size, requests
            yield
        finally:
            thread_pool.size, thread_pool.requests = previous
            for _ in range(size - 1):
                requests.put(None)


@contextmanager
def limit_spin_waiting() -> Iterator[None]:
    """Within the block, torch's idle threads sleep after microseconds, and leave the cores to other processes.

    GNU OpenMP spins for milliseconds unless it manages more threads than there are cores (see GOMP_SPINCOUNT). Each
    thread that has run a parallel operation keeps a team of its own, so an idle one raises that count.
    """
    thread_count = torch.get_num_threads()
    with ThreadPoolExecutor(1, "recallrl", torch.set_num_threads, (thread_count,)) as executor:
        if thread_count > 1:
            executor.submit(lambda: torch.ones(2**17).add_(1)).result()
        yield


def run_parallel(jobs: Sequence[Callable[[], Any]]) -> list[Any]:
    """Return the results of independent `jobs`. They run concurrently only while they release the GIL."""
    errors: SimpleQueue[BaseException | None]
    pending, errors, results = deque(enumerate(jobs)), SimpleQueue(), {}

    def run_pending() -> None:  # under load a worker may be late; the calling thread then runs its job
        while pending:
            try:
                index, job = pending.popleft()
            except IndexError:
                return
            try:
                results[index], error = job(), None
            except BaseException as raised:
                error = raised
            errors.put(error)

    for _ in range(min(thread_pool.size, len(jobs)) - 1):
        thread_pool.requests.put(run_pending)
    run_pending()
    for error in filter(None, [errors.get() for _ in jobs]):
        raise error
    return [results[index] for index in range(len(jobs))]
