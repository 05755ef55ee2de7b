"""A worker process that holds a `SerialVecEnv` and serves calls to it.

loky starts a new interpreter without re-running the main script, so a script needs no `__main__` guard.
"""

import os
import pickle
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from multiprocessing.util import Finalize
from typing import Any, NoReturn

import gymnasium as gym
import loky.backend.resource_tracker
import psutil

from recallrl.envs.vector.serial import SerialVecEnv
from recallrl.envs.vector.serialization import dump_request, dump_response, load_request, resolve_main_entry_point

ENVIRONMENT_VARIABLES = {"OMP_NUM_THREADS": "1", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}
CLOSE_TIMEOUT_SECONDS, ORPHAN_TIMEOUT_SECONDS = 20.0, 2.0
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class WorkerDiedError(RuntimeError):
    pass


class Worker:
    """The parent's handle to the process that steps the environments at `rows`.

    The worker survives SIGINT and SIGTERM, which a terminal or a service manager sends to every process, so that the
    parent can finish its update and save. It exits on `close`, and when the parent exits or dies.
    """

    def __init__(self, rows: range) -> None:
        self.rows, self.pending_count = rows, 0
        context = loky.backend.get_context("loky")
        self.pipe, child_pipe = context.Pipe()
        sentinel_reader, sentinel_writer = context.Pipe(duplex=False)
        arguments = (child_pipe, sentinel_reader)
        self.process = context.Process(target=_run_worker, args=arguments, daemon=True, env=ENVIRONMENT_VARIABLES)
        # At exit, multiprocessing sends SIGTERM to its daemons and joins them without a timeout. Unlike a
        # `weakref.finalize`, this finaliser is guaranteed to run before that. It does nothing in a fork.
        self.close = Finalize(self, _stop_worker, (self.process, self.pipe, sentinel_writer), exitpriority=0)
        with child_pipe, sentinel_reader, _block_stop_signals():
            self.process.start()

    def build_envs(self, make_single: Callable[[], gym.Env]) -> None:
        """Send the first request, with the Gymnasium registry, since the factory may pass any id to `gym.make`."""
        specs = {}
        for env_id, spec in gym.registry.items():
            with suppress(Exception):  # if the factory needs this id, the worker reports it as unknown
                specs[env_id] = dump_request(resolve_main_entry_point(spec))
        self.send(_build_envs, specs, dump_request(make_single), len(self.rows), has_code=False)

    def send(self, target: str | Callable[..., Any], *arguments: Any, has_code: bool = True) -> None:
        """Request a call of `target`: a function, or the name of a method of the worker's `SerialVecEnv`."""
        if not self.close.still_active():
            raise ValueError("the environment is closed")
        request = dump_request((target, arguments), has_code)
        while self.pending_count:  # an exception or Ctrl-C left an earlier response unread
            self._receive_bytes()
        with suppress(ConnectionError):  # the worker has died, which `receive` reports
            self.pipe.send_bytes(request)
        self.pending_count += 1

    def receive(self) -> Any:
        """Return the result of the last request, or raise its exception."""
        result, error = pickle.loads(self._receive_bytes())
        if error is not None:
            raise error
        return result

    def _receive_bytes(self) -> bytes:
        try:
            response = self.pipe.recv_bytes()
        except (EOFError, OSError):
            self.process.join(CLOSE_TIMEOUT_SECONDS)
            raise WorkerDiedError(
                f"the worker process of environments {self.rows[0]} to {self.rows[-1]} died with exit code "
                f"{self.process.exitcode}; make_env(..., workers=1) steps them in this process"
            ) from None
        self.pending_count -= 1
        return response

    def __reduce__(self) -> NoReturn:
        raise TypeError("an environment that has worker processes cannot be copied; create it with workers=1")


@contextmanager
def _block_stop_signals() -> Iterator[None]:
    """A child inherits the signal mask, which protects it during the imports that precede its own handlers."""
    if sys.platform == "win32":
        yield
        return
    # Starting a process also starts these trackers if they are not running, and that unblocks both signals.
    resource_tracker.ensure_running()
    loky.backend.resource_tracker.ensure_running()
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _stop_worker(process: Any, pipe: Any, sentinel_writer: Any) -> None:
    try:
        with pipe, suppress(OSError):
            pipe.send_bytes(b"")  # a fork of this process may hold the pipe open, so closing it is not enough
        if process.is_alive():
            process.join(CLOSE_TIMEOUT_SECONDS)
    finally:
        sentinel_writer.close()
        if process.is_alive():
            psutil.Process(process.pid).kill()  # loky's processes implement only `terminate`
            process.join()


# The remaining functions run in the worker.

_envs: SerialVecEnv | None = None


def _run_worker(pipe: Any, sentinel_reader: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # SIG_IGN would be inherited by a simulator's subprocess, which the environment could then not terminate.
    signal.signal(signal.SIGTERM, lambda *_: None)
    if sys.platform != "win32":
        signal.siginterrupt(signal.SIGTERM, False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    threading.Thread(target=_watch_parent, args=(sentinel_reader,), daemon=True).start()
    with suppress(EOFError, OSError):
        while request := pipe.recv_bytes():
            pipe.send_bytes(_handle_request(request))
    if _envs is not None:
        _envs.close()


def _build_envs(specs: dict[str, bytes], factory: bytes, count: int) -> None:
    global _envs
    warnings.filterwarnings("ignore", message=".*Overriding environment")
    for env_id, spec in specs.items():
        with suppress(Exception):
            gym.registry[env_id] = load_request(spec)
    make_single = load_request(factory)
    _envs = SerialVecEnv([make_single() for _ in range(count)])


def _handle_request(request: bytes) -> bytes:
    try:
        target, arguments = load_request(request)
        function = getattr(_envs, target) if isinstance(target, str) else target
        return dump_response((function(*arguments), None))
    except Exception as error:
        note = f"In a worker process of the environment:\n{traceback.format_exc()}"
        error.add_note(note)
        try:
            pickle.loads(response := dump_response((None, error)))
        except Exception:  # not every exception can be reconstructed from its `args`
            return dump_response((None, RuntimeError(note)))
        return response


def _watch_parent(sentinel_reader: Any) -> None:
    """Exit even during a blocked call once the parent is gone: the operating system then closes its end of the pipe."""
    with suppress(EOFError, OSError):
        sentinel_reader.recv_bytes()
    time.sleep(ORPHAN_TIMEOUT_SECONDS)
    os._exit(1)
