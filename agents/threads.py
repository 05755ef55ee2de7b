"""How training uses the CPU's threads."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from recallrl.acceleration.thread_pool import limit_spin_waiting, thread_pool, use_thread_pool
from recallrl.common.devices import use_cpu_threads


@contextmanager
def use_training_threads(thread_count: int | None, shards_minibatches: bool) -> Iterator[None]:
    """Give each thread a shard of every minibatch, or else let torch split each operation among them."""
    thread_count = thread_count or torch.get_num_threads()
    intra_op_count, pool_size = (1, thread_count) if shards_minibatches else (thread_count, 1)
    with use_cpu_threads(intra_op_count), use_thread_pool(pool_size), limit_spin_waiting():
        yield


def count_active_threads() -> int:
    """Return the thread count within `use_training_threads`."""
    return max(thread_pool.size, torch.get_num_threads())
