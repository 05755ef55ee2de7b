import threading

import psutil
import torch

from recallrl.acceleration.thread_pool import limit_spin_waiting
from recallrl.common.devices import use_cpu_threads


def list_native_threads():
    return {thread.id for thread in psutil.Process().threads()}


def test_limit_spin_waiting_holds_a_second_team_of_threads_only_within_its_block():
    with use_cpu_threads(2):
        torch.ones(2**17).add_(1)
        native_threads, python_threads = list_native_threads(), threading.enumerate()
        with limit_spin_waiting():
            assert len(list_native_threads() - native_threads) == 2
            assert torch.get_num_threads() == 2
        assert threading.enumerate() == python_threads
