"""Classification: one label per sequence, predicted at its last step, or one for each step of a stream."""

from abc import abstractmethod
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recallrl.common.checks import check_choice, check_counts, check_range, check_up_to
from recallrl.memory_cores import State
from recallrl.sequence_bench import data, diagnostics
from recallrl.sequence_bench.contract import Benchmark, Curve, generator_for, get_batch_indices, make_curve
from recallrl.sequence_bench.model import LossAndState, SequenceModel, make_vector_embedding

SPLIT_SEEDS = {"valid": -1, "test": -3}  # not -2, whose hash in Python is that of -1
GENERATION_BATCH_SIZE, PROBE_EXAMPLE_COUNT = 250, 1000
REGIME_COUNT, TRAINING_STEPS, EVALUATION_STEPS, LAG_COUNT = 4, 64, 640, 16


class Classification(Benchmark):
    input_dim: int
    class_count: int
    split_sizes: dict[str, int]
    evidence_steps: int | None = None  # the number of leading steps that determine the label; None means all

    @abstractmethod
    def make_batch(self, split: str, indices: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return inputs [T, B, input_dim] and labels [B]."""

    @abstractmethod
    def sample_distractors(self, step_count: int, batch_size: int, generator: torch.Generator) -> Tensor:
        """Return inputs that are independent of the label."""

    def ends(self, width: int) -> tuple[nn.Module, nn.Module]:
        return make_vector_embedding(self.input_dim, width), nn.Linear(width, self.class_count)

    def loss(self, model: SequenceModel, seed: int, update: int, batch_size: int, state: State | None) -> LossAndState:
        indices = get_batch_indices(self.split_sizes["train"], seed, update, batch_size)
        inputs, labels = self.make_batch("train", indices, generator_for(seed, update, 1))
        return F.cross_entropy(model.head(model(inputs, last_only=True)[0][-1]), labels.to(model.device)), None

    def score(self, model: SequenceModel, split: str) -> float:
        generator, correct_count = generator_for(SPLIT_SEEDS[split]), 0
        for indices in torch.arange(self.split_sizes[split]).split(GENERATION_BATCH_SIZE):
            inputs, labels = self.make_batch(split, indices, generator)
            features = [model(batch, last_only=True)[0][-1] for batch in inputs.split(self.evaluation_rows, dim=1)]
            correct_count += int((model.head(torch.cat(features)).argmax(-1).cpu() == labels).sum())
        return correct_count / self.split_sizes[split]

    def diagnose(self, model: SequenceModel) -> tuple[dict[str, float], dict[str, Curve]]:
        generator = generator_for(SPLIT_SEEDS["valid"])
        indices = torch.arange(min(PROBE_EXAMPLE_COUNT, self.split_sizes["valid"]))
        inputs, labels = self.make_batch("valid", indices, generator)
        noise = self.sample_distractors(min(len(inputs), 512), len(labels), generator)
        batch_size = self.evaluation_rows
        curves = diagnostics.measure_retention(model, inputs[: self.evidence_steps], noise, labels, batch_size)
        curves["gradient"] = diagnostics.measure_gradient_by_lag(model, inputs[:, :batch_size], labels[:batch_size])
        return {}, curves


class DelayedBit(Classification):
    """A bit, then `gap` random bits on another channel. The label is the first bit."""

    input_dim, class_count, evidence_steps = 2, 2, 1

    def __init__(self, gap: int = 128) -> None:
        check_counts(gap=gap)
        self.gap, self.length, self.label = gap, gap + 1, "Delayed bit"
        self.split_sizes = {"train": 1024, "valid": 500, "test": 1000}  # every training batch is newly sampled

    def sample_distractors(self, step_count: int, batch_size: int, generator: torch.Generator) -> Tensor:
        return F.pad(2.0 * torch.randint(2, (step_count, batch_size, 1), generator=generator) - 1, (1, 0))

    def make_batch(self, split: str, indices: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        labels = torch.randint(2, (len(indices),), generator=generator)
        cue = F.pad(2.0 * labels[None, :, None] - 1, (0, 1))
        return torch.cat([cue, self.sample_distractors(self.gap, len(indices), generator)]), labels


def make_pixel_permutation(seed: int) -> Tensor:
    """Return numpy.random.RandomState(seed).permutation(784), which is stable across numpy versions."""
    return torch.from_numpy(np.random.RandomState(seed).permutation(784))


def standardise_pixels(images: Tensor) -> Tensor:
    return (images / 255 - 0.1307) / 0.3081


class PermutedMNIST(Classification):
    """The pixels in the order of `make_pixel_permutation(permutation)`, `pixels_per_step` at a time.

    Each such step is followed by `distractors` steps of pixels sampled from other images. An extra input feature
    flags the distractor steps.
    """

    class_count = 10

    def __init__(
        self, data_dir: str | None, pixels_per_step: int = 1, distractors: int = 0, permutation: int = 0
    ) -> None:
        check_counts(pixels_per_step=pixels_per_step)
        check_up_to(10_000, distractors=distractors)
        if 784 % pixels_per_step:
            raise ValueError(f"pixels_per_step must divide 784, as 4, 16 and 28 do; got {pixels_per_step}")
        self.data_dir, self.permutation, self.gap = data_dir, make_pixel_permutation(permutation), distractors
        self.pixels_per_step, self.input_dim = pixels_per_step, pixels_per_step + 1
        self.length = 784 // pixels_per_step * (1 + distractors)
        suffix = f", {distractors} distractors after each" if distractors else ""
        self.label = f"Permuted MNIST, {784 // pixels_per_step} steps{suffix}"

    @cached_property
    def splits(self) -> dict[str, tuple[Tensor, Tensor]]:
        return data.load_mnist(self.data_dir)

    @property
    def split_sizes(self) -> dict[str, int]:  # type: ignore[override]
        return {name: len(labels) for name, (_, labels) in self.splits.items()}

    def sample_distractors(self, step_count: int, batch_size: int, generator: torch.Generator) -> Tensor:
        pixels = self.splits["train"][0].flatten()
        indices = torch.randint(len(pixels), (step_count, batch_size, self.pixels_per_step), generator=generator)
        return F.pad(standardise_pixels(pixels[indices]), (0, 1), value=1)

    def make_batch(self, split: str, indices: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        images, labels = self.splits[split]
        pixels = standardise_pixels(images[indices][:, self.permutation])
        steps = F.pad(pixels.view(len(indices), -1, self.pixels_per_step).transpose(0, 1), (0, 1))
        noise = self.sample_distractors(len(steps) * self.gap, len(indices), generator)
        inputs = torch.cat([steps[:, None], noise.unflatten(0, (len(steps), self.gap))], dim=1)
        return inputs.flatten(0, 1), labels[indices]


class SwitchingMNIST(Benchmark):
    """A stream of digits whose labels or pixel order switch at unsignalled steps. The state is never reset.

    Each step is a whole image and the previous step's label. Evaluation streams are 10 times longer.
    Regime r adds r to the labels, modulo 10, or permutes the pixels by `make_pixel_permutation(r)`.
    """

    length = TRAINING_STEPS

    def __init__(self, data_dir: str | None, switch: str = "labels", hazard: float = 0.03) -> None:
        check_choice("switch", switch, ["labels", "permutation"])
        check_range(0.001, 1, hazard=hazard)
        self.data_dir, self.switch, self.hazard = data_dir, switch, hazard
        self.permutations = torch.stack([make_pixel_permutation(regime) for regime in range(REGIME_COUNT)])
        self.label = f"MNIST stream, switching {switch}"

    @cached_property
    def splits(self) -> dict[str, tuple[Tensor, Tensor]]:
        return data.load_mnist(self.data_dir)

    def ends(self, width: int) -> tuple[nn.Module, nn.Module]:
        return nn.Sequential(nn.Linear(784 + 10, width), nn.GELU(), nn.Linear(width, width)), nn.Linear(width, 10)

    def sample_stream(
        self, split: str, step_count: int, batch_size: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return inputs, labels and a mask of regime switches, each [step_count, batch_size, ...]."""
        images, labels = self.splits[split]
        indices = torch.randint(len(labels), (step_count, batch_size), generator=generator)
        switched = torch.rand(step_count, batch_size, generator=generator) < self.hazard
        regime_offsets = switched * torch.randint(1, REGIME_COUNT, (step_count, batch_size), generator=generator)
        initial_regimes = torch.randint(REGIME_COUNT, (batch_size,), generator=generator)
        regimes = (initial_regimes + regime_offsets.cumsum(0)) % REGIME_COUNT
        images, labels = images[indices], labels[indices]
        if self.switch == "labels":
            labels = (labels + regimes) % 10
        else:
            images = images.gather(-1, self.permutations[regimes])
        # Scaled so that the label's norm is comparable to that of 784 pixels.
        previous_labels = F.pad(F.one_hot(labels[:-1], 10), (0, 0, 0, 0, 1, 0)) * 784**0.5 / 2
        return torch.cat([standardise_pixels(images), previous_labels], dim=-1), labels, switched

    def loss(self, model: SequenceModel, seed: int, update: int, batch_size: int, state: State | None) -> LossAndState:
        inputs, labels, _ = self.sample_stream("train", TRAINING_STEPS, batch_size, generator_for(seed, update))
        return F.cross_entropy(model.head(model(inputs)[0]).flatten(0, 1), labels.flatten().to(model.device)), None

    def _evaluate_stream(self, model: SequenceModel, split: str) -> tuple[Tensor, Tensor]:
        generator = generator_for(SPLIT_SEEDS[split])
        inputs, labels, switched = self.sample_stream(split, EVALUATION_STEPS, self.evaluation_rows, generator)
        state, predictions = None, []
        for chunk in inputs.split(TRAINING_STEPS):
            features, state = model(chunk, state)
            predictions.append(model.head(features).argmax(-1).cpu())
        return (torch.cat(predictions) == labels).float(), switched

    def score(self, model: SequenceModel, split: str) -> float:
        return self._evaluate_stream(model, split)[0].mean().item()

    def diagnose(self, model: SequenceModel) -> tuple[dict[str, float], dict[str, Curve]]:
        correct, switched = self._evaluate_stream(model, "valid")
        steps = torch.arange(len(correct))[:, None]
        lags = steps - torch.where(switched, steps, -LAG_COUNT).cummax(dim=0).values
        by_lag = {lag: correct[lags == lag].mean().item() for lag in range(LAG_COUNT) if (lags == lag).any()}
        return {}, {"recovery": make_curve("images since the switch", "accuracy", by_lag)}
