"""Bookkeeping common to all training loops: metrics rows, checkpoints and graceful shutdown on a signal."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from recallrl.experiments.runs import RunDirectory

CHECKPOINT_SECONDS = 30.0
STOP = threading.Event()
"""Requests a checkpoint and a stop in a sweep's worker, which its driver cannot signal on every platform."""
OnRow = Callable[[dict[str, Any]], None]


class RunTracker:
    """Tracks a run from `step`. The first SIGINT or SIGTERM stops at the next checkpoint; a second one immediately."""

    def __init__(
        self, directory: RunDirectory, step: int, on_row: OnRow | None, checkpoint_seconds: float, tensorboard: bool
    ) -> None:
        self.directory, self.on_row, self.checkpoint_seconds = directory, on_row, checkpoint_seconds
        directory.truncate_metrics(step)
        self.rows = directory.read_metrics()
        self.last_row = self.rows[-1] if self.rows else {"step": 0, "seconds": 0.0}
        self.saved_at = time.monotonic()
        self.start_time = self.saved_at - self.last_row["seconds"]
        self.stop_requested = self.checkpoint_requested = False
        self.summary_writer: Any = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.summary_writer = SummaryWriter(str(directory.path), purge_step=step + 1)

    def __enter__(self) -> Self:
        signums = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        self.previous_handlers = {signum: signal.signal(signum, self._request_stop) for signum in signums}
        return self

    def __exit__(self, *_: Any) -> None:
        for signum, handler in self.previous_handlers.items():
            signal.signal(signum, handler)
        if self.summary_writer:
            self.summary_writer.close()

    def _request_stop(self, *_: Any) -> None:
        if self.stop_requested:
            raise KeyboardInterrupt("stopped immediately; --resume continues from the last checkpoint")
        self.stop_requested = True

    @contextmanager
    def pause_timer(self) -> Iterator[None]:
        paused_at = time.monotonic()
        yield
        self.start_time += time.monotonic() - paused_at

    def record(self, step: int, values: dict[str, Any]) -> None:
        self.last_row = {"step": step, "seconds": time.monotonic() - self.start_time, **values}
        self.rows.append(self.last_row)
        self.directory.append_metrics(self.last_row)
        if self.summary_writer:
            for name, value in values.items():
                if isinstance(value, int | float):
                    self.summary_writer.add_scalar(name, value, step)
        if self.on_row:
            self.on_row(self.last_row)

    def is_checkpoint_due(self) -> bool:
        is_requested = self.checkpoint_requested or self.stop_requested or STOP.is_set()
        return is_requested or time.monotonic() - self.saved_at >= self.checkpoint_seconds

    def save_checkpoint_if_due(self, save: Callable[[Path], None]) -> None:
        if self.is_checkpoint_due():
            with self.directory.metrics_file.open("a") as metrics:
                os.fsync(metrics.fileno())  # the rows must be durable before the checkpoint that follows them
            save(self.directory.checkpoint)
            self.saved_at, self.checkpoint_requested = time.monotonic(), False
            if self.stop_requested or STOP.is_set():
                step = self.last_row["step"]
                raise KeyboardInterrupt(f"stopped at step {step:,}; continue with --resume --out {self.directory.path}")
