"""The configuration of one sequence run, which also defines the options of `recallrl sequence`."""

import tomllib
from collections import defaultdict
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Annotated, Any, Literal

import tyro

from recallrl.common.flags import Pairs
from recallrl.common.settings import merge_settings

_PRESETS = tomllib.loads(files("recallrl.sequence_bench").joinpath("presets.toml").read_text(encoding="utf-8"))


def get_preset_values(benchmark: str, preset: str, core: str | None = None) -> dict[str, Any]:
    presets = _PRESETS["module:Class" if ":" in benchmark else benchmark]
    values = _PRESETS["general"] | presets["cpu"] | presets[preset]
    for table in _PRESETS["for-cores"]:
        if benchmark in table.get("benchmarks", [benchmark]) and core in table["cores"]:
            values = merge_settings(values, table["set"])
    return values


def _make_hint(text: str) -> Any:
    return tyro.conf.arg(help_behavior_hint=f"(default: {text})")


def _make_preset_hint(setting: str) -> Any:
    """List the values of `setting` in the CPU presets for --help, with the most common one last."""
    benchmarks = defaultdict(list)
    for benchmark in [name for name in _PRESETS if name not in ("general", "for-cores")]:
        benchmarks[get_preset_values(benchmark, "cpu").get(setting, "none")].append(benchmark)
    *other_values, modal_value = sorted(benchmarks, key=lambda value: len(benchmarks[value]))
    exceptions = "".join(f"{value} for {', '.join(benchmarks[value])}; " for value in other_values)
    return _make_hint(f"{exceptions}{'otherwise ' if other_values else ''}{modal_value}")


@dataclass(frozen=True)
class SequenceConfig:
    """A setting that is None takes its value from the benchmark's preset."""

    benchmark: str = "delayed-bit"
    """wikitext-2, enwik8, mnist, switching-mnist or delayed-bit; for your own data text, arrays or module:Class."""
    core: str = "hybrid"
    """A core's name, or module:Class."""
    preset: Literal["cpu", "gpu"] = "cpu"
    """cpu trains in minutes; gpu is the full size. The defaults shown here are those of cpu."""
    seed: int = 0
    task_kwargs: Pairs = field(default_factory=dict)
    """Options of the benchmark, such as gap=512, context=1024, pixels_per_step=1 or file=PATH."""
    core_kwargs: Pairs = field(default_factory=dict)
    """Options of the core, such as heads=4."""
    data_dir: Annotated[str | None, _make_hint("the user's cache directory")] = None
    """The directory that datasets are read from and downloaded to."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The dtype of training's matrix multiplications; auto is bfloat16 if supported. The rest is float32."""
    steps: Annotated[int | None, _make_preset_hint("steps")] = None
    """The number of updates."""
    batch_size: Annotated[int | None, _make_preset_hint("batch_size")] = None
    optimizer: Annotated[Literal["muon", "adamw"] | None, _make_preset_hint("optimizer")] = None
    """muon is Muon for the matrices of the blocks, and AdamW for the rest."""
    learning_rate: Annotated[float | None, _make_preset_hint("learning_rate")] = None
    schedule: Annotated[Literal["trapezoid", "cosine"] | None, _make_preset_hint("schedule")] = None
    """After a warm-up, the learning rate is constant for half the run and then decays linearly, or follows a cosine."""
    weight_decay: Annotated[float | None, _make_preset_hint("weight_decay")] = None
    dropout: Annotated[float | None, _make_preset_hint("dropout")] = None
    """The dropout probability of the embedded inputs and of each residual branch."""
    step_dropout: Annotated[float | None, _make_preset_hint("step_dropout")] = None
    """The fraction of steps whose input is zeroed in training."""
    output_dropout: Annotated[float | None, _make_preset_hint("output_dropout")] = None
    """The dropout probability of the final features."""
    adversarial: float = 0.0
    """The size of the adversarial perturbation of the inputs, as a fraction of their standard deviation."""
    hidden_size: Annotated[int | None, _make_preset_hint("hidden_size")] = None
    """The size of each core."""
    width: Annotated[int | None, _make_preset_hint("width")] = None
    """The size of the layers around the cores; none means the cores' size."""
    input_width: Annotated[int | None, _make_hint("the width")] = None
    """The size of an embedded input. A small value suffices for low-dimensional inputs, and is faster."""
    n_layers: Annotated[int | None, _make_preset_hint("n_layers")] = None
    horizon: Annotated[int | None, _make_hint("the sequence length; less for some cores on text and streams")] = None
    """The longest gap that a core should bridge."""
    shared_memory: bool = False
    """Use one core for the whole model instead of one per layer."""
    evaluations: Annotated[int | None, _make_preset_hint("evaluations")] = None
    """The number of validations. The best weights by validation are kept, and tested once."""
    stop_score: Annotated[float | None, _make_preset_hint("stop_score")] = None
    """Stop once the validation score reaches this value."""
    triton: bool = False
    """On a GPU, run the cores' time loops as Triton kernels, if Triton is available."""
