"""Builds a benchmark and a model from a `SequenceConfig`."""

import dataclasses
import inspect
from typing import Any

import torch
from torch import nn

from recallrl.common import checks
from recallrl.common.checks import check_arguments, check_choice, check_counts, check_dropouts, check_range
from recallrl.common.devices import check_fits, resolve_device
from recallrl.common.settings import merge_settings
from recallrl.memory_cores.backbone import estimate_footprint
from recallrl.memory_cores.footprint import count_bytes
from recallrl.memory_cores.registry import find_core
from recallrl.sequence_bench.arrays import Arrays
from recallrl.sequence_bench.classification import DelayedBit, PermutedMNIST, SwitchingMNIST
from recallrl.sequence_bench.config import SequenceConfig, get_preset_values
from recallrl.sequence_bench.contract import Benchmark
from recallrl.sequence_bench.language import Enwik8, OwnText, WikiText2
from recallrl.sequence_bench.model import BLOCK_OPTIONS, SequenceModel

BENCHMARKS: dict[str, type[Benchmark]] = {
    "wikitext-2": WikiText2,
    "enwik8": Enwik8,
    "text": OwnText,
    "arrays": Arrays,
    "mnist": PermutedMNIST,
    "switching-mnist": SwitchingMNIST,
    "delayed-bit": DelayedBit,
}
STATE_MEMORY_FACTOR = 4  # the states before and after a step, and their gradients
WEIGHT_MEMORY_FACTOR = 6  # the weights, the gradient, Adam's two moments, the best weights and a checkpoint


def find_benchmark(name: str) -> type[Benchmark]:
    """Return the class registered as `name`, or import it if `name` is module:Class."""
    if ":" not in name:
        check_choice("benchmark", name, BENCHMARKS)
        return BENCHMARKS[name]
    benchmark_class = checks.import_reference("benchmark", name)
    if not (isinstance(benchmark_class, type) and issubclass(benchmark_class, Benchmark)):
        raise ValueError(f"{name} is not a subclass of recallrl.sequence_bench.Benchmark")
    return benchmark_class


def build_benchmark(config: SequenceConfig) -> Benchmark:
    """Return a new benchmark on each call, so that it reads the current contents of its files."""
    benchmark_class: Any = find_benchmark(config.benchmark)
    check_arguments(f"{config.benchmark} option", config.task_kwargs, benchmark_class)
    takes_data_dir = "data_dir" in inspect.signature(benchmark_class).parameters
    return benchmark_class(**({"data_dir": config.data_dir} if takes_data_dir else {}) | config.task_kwargs)


def check_benchmark(benchmark: Benchmark) -> None:
    for name in ("label", "length", "lower_is_better"):
        if not hasattr(benchmark, name):
            raise ValueError(f"the benchmark {type(benchmark).__name__} must set {name}")
    check_counts(length=benchmark.length)


def apply_presets(config: SequenceConfig) -> SequenceConfig:
    """Return `config` with every setting filled in and validated, except a horizon that depends on the data."""
    if ":" not in config.benchmark:
        check_choice("benchmark", config.benchmark, BENCHMARKS)
    find_core(config.core)
    check_choice("preset", config.preset, ["cpu", "gpu"])
    check_choice("precision", config.precision, ["auto", "float32", "bfloat16"])
    explicit = {name: value for name, value in dataclasses.asdict(config).items() if value is not None}
    values = merge_settings(get_preset_values(config.benchmark, config.preset, config.core), explicit)
    config = SequenceConfig(**values)
    check_counts(**{name: values[name] for name in ("steps", "batch_size", "hidden_size", "n_layers", "evaluations")})
    check_counts(**{name: values[name] for name in ("width", "input_width") if values.get(name) is not None})
    check_choice("optimizer", config.optimizer, ["muon", "adamw"])
    check_choice("schedule", config.schedule, ["trapezoid", "cosine"])
    check_range(0, 1, learning_rate=config.learning_rate, adversarial=config.adversarial)
    check_dropouts(dropout=config.dropout, step_dropout=config.step_dropout, output_dropout=config.output_dropout)
    check_range(0, 100, weight_decay=config.weight_decay)
    return config


def resolve_config(config: SequenceConfig, benchmark: Benchmark | None = None) -> SequenceConfig:
    config = apply_presets(config)
    if config.horizon is not None:
        return config
    benchmark = benchmark or build_benchmark(config)
    check_benchmark(benchmark)
    return dataclasses.replace(config, horizon=benchmark.length)


def build_model(config: Any, benchmark: Benchmark) -> SequenceModel:
    return _build_sequence_model(config, *_build_embed_and_head(config, benchmark))


def estimate_training_memory(config: Any, benchmark: Benchmark) -> dict[str, int]:
    """Return the bytes that training and the final test need, by purpose, without allocating any weights."""
    layers = BLOCK_OPTIONS | {"shared_memory": config.shared_memory, "core_kwargs": _get_core_kwargs(config)}
    core, width = find_core(config.core), _get_width(config)
    backbone = estimate_footprint(core, config.input_width or width, config.n_layers, width=width, **layers)
    with torch.device("meta"):
        embed_and_head = nn.ModuleList(_build_embed_and_head(config, benchmark))
    footprint = backbone._replace(weights=backbone.weights + count_bytes(embed_and_head.parameters()))
    rows = max(config.batch_size, benchmark.evaluation_rows)
    return footprint.estimate_bytes(STATE_MEMORY_FACTOR * rows, rows * benchmark.length, WEIGHT_MEMORY_FACTOR)


def build_trainable_model(config: SequenceConfig, benchmark: Benchmark | None = None) -> SequenceModel:
    """Return the model on its device. Raise an error if training would not fit in that device's memory."""
    device, benchmark = resolve_device(config.device), benchmark or build_benchmark(config)
    check_benchmark(benchmark)
    check_fits(estimate_training_memory(config, benchmark), device)
    return build_model(config, benchmark).to(device)


def compute_core_sizes(config: SequenceConfig) -> dict[str, int]:
    with torch.device("meta"):
        return _build_sequence_model(config, nn.Identity(), nn.Identity()).backbone.core_sizes()


def _get_width(config: Any) -> int:
    return config.width or config.hidden_size


def _build_embed_and_head(config: Any, benchmark: Benchmark) -> tuple[nn.Module, nn.Module]:
    embed, head = benchmark.ends(_get_width(config))
    if config.input_width not in (None, _get_width(config)):
        embed, _ = benchmark.ends(config.input_width)
        if isinstance(embed, nn.Embedding):
            embed.sparse = False  # it is no longer tied to the head, whose gradient would make the sum dense
    return embed, head


def _get_core_kwargs(config: Any) -> dict[str, Any]:
    return {"hidden_size": config.hidden_size, "horizon": config.horizon} | config.core_kwargs


def _build_sequence_model(config: Any, embed: nn.Module, head: nn.Module) -> SequenceModel:
    names = ("dropout", "step_dropout", "output_dropout", "shared_memory", "input_width")
    options = {name: getattr(config, name) for name in names} | _get_core_kwargs(config)
    return SequenceModel(embed, head, find_core(config.core), _get_width(config), config.n_layers, **options)
