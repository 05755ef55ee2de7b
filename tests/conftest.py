import gc
from concurrent.futures import BrokenExecutor, Future

import pytest
import torch


@pytest.fixture(autouse=True)
def seed_and_limit_threads():
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture
def defer_capture(monkeypatch):
    """Defer JIT capture, which would dominate the run time of tests that build many tiny models."""
    monkeypatch.setattr("recallrl.acceleration.capture.INITIAL_TRACE_BUDGET", 0)


@pytest.fixture
def in_process_workers(monkeypatch):
    """Run a sweep's jobs in this process: each real worker takes seconds to import torch."""

    class Worker:
        def __init__(self, gpu):
            self.gpu = gpu

        def submit(self, function, *arguments):
            future = Future()
            try:
                future.set_result(function(*arguments))
            except BrokenExecutor as error:  # a test's stand-in for a killed worker
                future.set_exception(error)
            return future

        def request_stop(self):
            pass

        kill = request_stop

    monkeypatch.setattr("recallrl.experiments.sweeps.jobs.Worker", Worker)
    monkeypatch.setattr("recallrl.experiments.sweeps.plan._loaded_code", {})


def pytest_collection_modifyitems(items):
    # torch's imports and tracing allocate so many objects that garbage collection takes a tenth of the time.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    if not torch.cuda.is_available():
        for item in items:
            if "cuda" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
