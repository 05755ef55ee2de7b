"""Local worker processes, which checkpoint their runs when the driver stops and never outlive it."""

import os
import signal
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

import loky
import torch

from recallrl.common.checks import check_counts
from recallrl.common.devices import resolve_device
from recallrl.experiments.tracker import STOP

# By default glibc returns large freed blocks to the system, which causes page faults in every update.
ENV_VARS = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**30), "PYGAME_HIDE_SUPPORT_PROMPT": "1"}
SHUTDOWN_TIMEOUT = 10.0  # seconds to write a checkpoint after the driver dies
_job_lock = threading.Lock()


class Worker:
    """A single-process pool, because a process that dies breaks its whole pool."""

    def __init__(self, gpu: str | None = None) -> None:
        self.gpu = gpu
        environment = ENV_VARS | ({} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu})
        self.worker_end, self.driver_end = Pipe(duplex=False)
        self.pool = loky.ProcessPoolExecutor(1, initializer=_init_worker, initargs=(self.worker_end,), env=environment)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future:
        return self.pool.submit(_run_locked, function, *arguments)

    def request_stop(self) -> None:
        self.driver_end.send_bytes(b"stop")

    def kill(self) -> None:
        feeder = self.pool._call_queue._thread
        self.pool.shutdown(kill_workers=True)
        # loky does not join this thread. If Python exits while it frees the pool's semaphores, they are
        # reported as leaked.
        if feeder is not None:
            feeder.join(SHUTDOWN_TIMEOUT)
        self.worker_end.close()
        self.driver_end.close()


def _init_worker(pipe: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal signals the workers too; the driver handles it
    threading.Thread(target=_watch_driver, args=(pipe,), daemon=True).start()


def _run_locked(function: Callable[..., Any], *arguments: Any) -> Any:
    with _job_lock:
        return function(*arguments)


def _watch_driver(pipe: Any) -> None:
    """Set `STOP` on each message. Exit at EOF, which the operating system delivers whenever the driver dies."""
    with suppress(EOFError, OSError):
        while True:
            pipe.recv_bytes()
            STOP.set()
    STOP.set()
    _job_lock.acquire(timeout=SHUTDOWN_TIMEOUT)
    os._exit(1)


def assign_worker_gpus(devices: Collection[str], workers: int | None) -> list[str | None]:
    """Return each worker's CUDA_VISIBLE_DEVICES, or None to inherit the driver's.

    The default is one worker per CPU, or one per GPU if the runs use any: processes time-share a GPU, and each
    allocates its own memory on it.
    """
    check_counts(workers=1 if workers is None else workers)
    gpus = [device for device in map(resolve_device, devices) if device.type == "cuda"]
    if not gpus:
        return [None] * (workers or loky.cpu_count())
    if any(device.index is not None for device in gpus):  # explicit device indices must stay valid
        return [None] * (workers or 1)
    gpu_count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu_ids = visible.split(",") if visible else [str(index) for index in range(gpu_count)]
    return [gpu_ids[index % gpu_count] for index in range(workers or min(gpu_count, loky.cpu_count()))]
