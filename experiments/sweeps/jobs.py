"""Job execution on local processes or a Dask cluster. A cluster returns each job's files, so no disk is shared."""

import re
import tempfile
import traceback
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch

from recallrl.common.archive import open_atomic
from recallrl.common.devices import use_cpu_threads
from recallrl.experiments.provenance import compute_digest
from recallrl.experiments.runs import RunDirectory
from recallrl.experiments.sweeps.workers import Worker, assign_worker_gpus

OnDone = Callable[[int, int, str], None]


class WorkerError(ValueError):
    """The worker cannot run a job, whatever the job's settings are."""


SYSTEM_ERRORS = (OSError, MemoryError, torch.OutOfMemoryError, ImportError, WorkerError)


@dataclass(frozen=True)
class Job:
    """`function(*arguments, directory)` fills a new directory, and writes result.json in it last."""

    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    resumable: bool = False
    """Whether `function` takes `resume`, and keeps its directory consistent if it is interrupted."""
    device: str = "cpu"


class JobOutput(NamedTuple):
    files: dict[str, bytes]
    """The files that the driver must store."""
    is_system_failure: bool = False
    """Whether the worker died or raised one of `SYSTEM_ERRORS`, which says nothing about the job's settings."""


def make_job_name(label: str, identity: Any) -> str:
    """Return a directory name made of `label` and a digest of `identity`."""
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', label).strip('-')[:80]}-{compute_digest(identity)}"


def execute_job(job: Job, out: Path | None = None) -> JobOutput:
    """Run `job` in a temporary directory, or under `out` if it is resumable, so that its checkpoints persist.

    It uses one thread, so that its result does not depend on the number of concurrent jobs.
    """
    with tempfile.TemporaryDirectory() as scratch, use_cpu_threads(1):
        directory = Path(scratch, "run")
        try:
            if out is not None and job.resumable:
                run = RunDirectory(out / job.name)
                run.error_file.unlink(missing_ok=True)
                job.function(*job.arguments, run.path, resume=run.config_file.exists())
                return JobOutput({})
            job.function(*job.arguments, directory)
        except KeyboardInterrupt:  # the run has written a checkpoint, and is unfinished
            return JobOutput({})
        except (Exception, SystemExit) as error:
            return JobOutput({"error.txt": traceback.format_exc().encode()}, isinstance(error, SYSTEM_ERRORS))
        return JobOutput({file.name: file.read_bytes() for file in directory.iterdir() if file.name[0] != "."})


def run_jobs(jobs: list[Job], out: Path, workers: int | None, scheduler: str | None, on_done: OnDone | None) -> None:
    """Run the jobs that have no result under `out`. A failed job leaves error.txt, and the next call retries it."""
    unique = {job.name: job for job in jobs}.values()
    pending = [job for job in unique if RunDirectory(out / job.name).read_result() is None]
    if not pending:
        return
    with closing(dispatch_jobs(pending, out, {job.device for job in pending}, workers, scheduler)) as completed:
        for count, (job, _) in enumerate(completed, start=1):
            if on_done:
                has_failed = RunDirectory(out / job.name).error_file.exists()
                on_done(count, len(pending), job.name + (" failed" if has_failed else ""))


def dispatch_jobs(
    jobs: Iterable[Job], out: Path, devices: Collection[str], workers: int | None, scheduler: str | None
) -> Generator[tuple[Job, JobOutput], None, None]:
    """Yield each job and its output once that is stored under `out`. An iterator advances only for a free worker."""
    if scheduler:
        completed = _run_on_cluster(jobs, scheduler)
    else:
        completed = _run_locally(iter(jobs), out, assign_worker_gpus(devices, workers))
    try:
        with closing(completed):
            for job, future in completed:
                output = _get_output(future)
                _store_files(RunDirectory(out / job.name), output.files)
                yield job, output
    except KeyboardInterrupt:
        raise KeyboardInterrupt("stopped; the same command continues from the runs' last checkpoints") from None


def _get_output(future: Any) -> JobOutput:
    try:
        return future.result()
    except Exception as error:
        cause = "refused the job" if isinstance(error, WorkerError) else f"died: {type(error).__name__}"
        first_line = str(error).partition("\n")[0]
        return JobOutput({"error.txt": f"the worker {cause}: {first_line}".encode()}, is_system_failure=True)


def _store_files(directory: RunDirectory, files: dict[str, bytes]) -> None:
    directory.path.mkdir(parents=True, exist_ok=True)
    directory.error_file.unlink(missing_ok=True)
    for name in sorted(files, key=lambda name: name == directory.result_file.name):
        with open_atomic(directory.path / Path(name).name) as file:
            file.write(files[name])


def _run_locally(jobs: Iterator[Job], out: Path, gpus: list[str | None]) -> Generator[tuple[Job, Any], None, None]:
    idle: list[Worker] = []
    running: dict[Any, tuple[Job, Worker]] = {}
    try:
        while True:
            for job in islice(jobs, len(gpus) - len(running)):
                if not idle:
                    idle.append(Worker(gpus[len(running)]))
                running[idle[-1].submit(execute_job, job, out.absolute())] = job, idle[-1]
                idle.pop()
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job, worker = running.pop(future)
                if future.exception():
                    worker.kill()
                    worker = Worker(worker.gpu)
                idle.append(worker)
                yield job, future
    finally:
        try:
            for _, worker in running.values():
                worker.request_stop()
            # Wait for their checkpoints; a second Ctrl-C interrupts this.
            wait([future for future, (job, _) in running.items() if job.resumable])
        finally:
            for worker in [*idle, *(worker for _, worker in running.values())]:
                worker.kill()


def _check_single_threaded(address: str, thread_count: int) -> None:
    if thread_count > 1:
        raise WorkerError(f"runs in one process would share random generators; start {address} with --nthreads 1")


def _execute_on_dask_worker(job: Job) -> JobOutput:
    """Check the thread count again, since this worker may have joined after the driver's check."""
    from distributed import get_worker

    _check_single_threaded(get_worker().address, get_worker().state.nthreads)
    return execute_job(job)


def _run_on_cluster(jobs: Iterable[Job], scheduler: str) -> Generator[tuple[Job, Any], None, None]:
    """Yield each job with its completed future. The scheduler reassigns the job of a worker that dies."""
    from distributed import Client, as_completed

    with Client(scheduler, timeout=10) as client:
        for address, thread_count in client.nthreads().items():
            _check_single_threaded(address, thread_count)
        pending = iter(jobs)
        by_future: dict[Any, Job] = {}
        completed = as_completed()
        while True:
            # A list is submitted at once, so that an autoscaling cluster sees the whole load.
            capacity = len(jobs) if isinstance(jobs, list) else max(1, len(client.nthreads()))
            for job in islice(pending, max(0, capacity - len(by_future))):
                future = client.submit(_execute_on_dask_worker, job, pure=False)
                by_future[future] = job
                completed.add(future)
            if not by_future:
                return
            future = next(completed)
            yield by_future.pop(future), future
            future.release()
