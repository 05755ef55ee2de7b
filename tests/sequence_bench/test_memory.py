import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from recallrl.acceleration import backends
from recallrl.sequence_bench import SequenceConfig, builders
from recallrl.sequence_bench.training import Learner


class PeakMemoryTracker(TorchDispatchMode):
    """Tracks the peak total size of the live storages that torch operations allocate."""

    def __init__(self):
        super().__init__()
        self.live_storages, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf)):
            self.live_storages[storage] = storage.nbytes()
        self.peak = max(self.peak, sum(self.live_storages.values()))
        return result


@pytest.mark.parametrize("batch_size", [4, 64])
def test_peak_memory_of_training_and_testing_is_within_the_estimate(batch_size, monkeypatch):
    monkeypatch.setattr("recallrl.sequence_bench.classification.PROBE_EXAMPLE_COUNT", 320)
    sizes = {"hidden_size": 32, "horizon": 512, "batch_size": batch_size}
    config = builders.resolve_config(SequenceConfig(core="attention", task_kwargs={"gap": 3}, device="cpu", **sizes))
    benchmark = builders.build_benchmark(config)
    benchmark.split_sizes.update(valid=320, test=250)
    with backends.disabled(), PeakMemoryTracker() as tracker:
        learner = Learner(config, benchmark)
        learner.update(), learner.validate(), learner.test()
    estimate = sum(builders.estimate_training_memory(config, benchmark).values())
    assert estimate / 3 < tracker.peak < 1.25 * estimate
