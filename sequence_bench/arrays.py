"""Classification or regression on user-supplied arrays, in their original units."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recallrl.common.checks import check_choice
from recallrl.memory_cores import State
from recallrl.sequence_bench import data, examples
from recallrl.sequence_bench.contract import Benchmark, get_batch_indices
from recallrl.sequence_bench.examples import Examples, make_step_mask
from recallrl.sequence_bench.model import LossAndState, SequenceModel, make_vector_embedding

LINEAR_RANGE = 4  # in standard deviations; larger inputs are compressed by arcsinh
MAX_SAMPLED_STEPS = 100_000  # the number of steps sampled to estimate the inputs' centre and scale


class Encoding(NamedTuple):
    """The normalisation and class labels, fitted on the training split and saved with the model."""

    input_centre: np.ndarray
    input_scale: np.ndarray
    per_step: bool
    classes: list[Any] | None
    target_centre: np.ndarray | None  # in the shape of one target
    target_scale: np.ndarray | None


class Arrays(Benchmark):
    """`inputs` [N, T, features] and `targets`, one for each sequence or for each step.

    :param file: an .npz with both arrays, optionally `lengths`, and the same three prefixed by `valid_` and `test_`.
    :param task: "classification" or "regression". By default, float targets other than 0 and 1 mean regression.
    :param per_step: whether every step has a target. By default, true if `targets` is [N, T, ...].
    """

    def __init__(self, file: str | None = None, task: str | None = None, per_step: bool | None = None) -> None:
        if task is not None:
            check_choice("task", task, ["classification", "regression"])
        self.file, self.task, self.per_step = None if file is None else Path(file).absolute(), task, per_step
        self.label = "Own arrays" if file is None else Path(file).name

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any], **options: Any) -> Self:
        benchmark = cls(**options)
        benchmark.arrays = examples.convert_to_arrays(arrays)
        return benchmark

    @cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        if self.file is None:
            raise ValueError("the benchmark 'arrays' requires an .npz file: --task-kwargs file=PATH")
        return examples.convert_to_arrays(examples.read_npz(self.file))

    @cached_property
    def splits(self) -> dict[str, Examples]:
        splits = examples.extract_splits(self.arrays)
        per_step, has_classes = self._infer_target_kind(splits["train"])
        for split, split_examples in splits.items():
            _check_split(split, split_examples, splits["train"], per_step, has_classes)
        return examples.add_held_out_splits(splits, by_class=has_classes and not per_step)

    def _infer_target_kind(self, train: Examples) -> tuple[bool, bool]:
        """Return whether every step has a target, and whether the targets are class labels."""
        per_step = train.targets.shape[:2] == train.inputs.shape[:2] if self.per_step is None else self.per_step
        if per_step and train.targets.shape[:2] != train.inputs.shape[:2]:
            raise ValueError(f"per_step needs targets {list(train.inputs.shape[:2])}, got {list(train.targets.shape)}")
        if self.task is not None:
            return per_step, self.task == "classification"
        targets = _flatten_targets(train, per_step)
        return per_step, targets.dtype.kind != "f" or bool(np.isin(targets, (0, 1)).all())

    @cached_property
    def encoding(self) -> Encoding:
        train = self.splits["train"]
        per_step, has_classes = self._infer_target_kind(examples.extract_splits(self.arrays)["train"])
        sequences, steps = np.nonzero(make_step_mask(train.lengths, train.inputs.shape[1]))
        sample_indices = np.random.default_rng(0).permutation(len(steps))[:MAX_SAMPLED_STEPS]
        input_scaling = _estimate_centre_and_scale(train.inputs[sequences[sample_indices], steps[sample_indices]])
        targets = _flatten_targets(train, per_step)
        if has_classes:
            return Encoding(*input_scaling, per_step, np.unique(targets).tolist(), None, None)
        return Encoding(*input_scaling, per_step, None, *_estimate_centre_and_scale(targets))

    @property
    def length(self) -> int:  # type: ignore[override]
        return max(int(split.lengths.max()) for split in self.splits.values())

    @property
    def metric(self) -> str:  # type: ignore[override]
        return "root mean squared error" if self.encoding.classes is None else "accuracy"

    def fingerprint(self) -> str:
        return data.hash_arrays(part for split in self.splits.values() for part in split)

    def state_dict(self) -> dict[str, Any]:
        return self.encoding._asdict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.encoding = Encoding(**state)

    def ends(self, width: int) -> tuple[nn.Module, nn.Module]:
        encoding: Any = self.encoding
        output_count = encoding.target_centre.size if encoding.classes is None else len(encoding.classes)
        return make_vector_embedding(len(encoding.input_centre), width), nn.Linear(width, output_count)

    def _compute_outputs(self, model: SequenceModel, inputs: np.ndarray, lengths: np.ndarray) -> Tensor:
        """Return [targets, outputs] for each sequence's last step, or for all unpadded steps in batch-major order."""
        encoding = self.encoding
        if inputs.shape[2] != len(encoding.input_centre):
            raise ValueError(f"inputs must have {len(encoding.input_centre)} features per step, got {inputs.shape[2]}")
        is_unpadded = make_step_mask(lengths, lengths.max())
        scaled = (inputs[:, : lengths.max()] - encoding.input_centre) / encoding.input_scale
        scaled = np.where(is_unpadded[..., None], LINEAR_RANGE * np.arcsinh(scaled / LINEAR_RANGE), 0)
        x = torch.from_numpy(scaled).float().transpose(0, 1)  # [T, B, features]
        if not encoding.per_step and is_unpadded.all():
            return model.head(model(x, last_only=True)[0][-1])
        has_target = is_unpadded if encoding.per_step else np.arange(len(x)) == lengths[:, None] - 1
        return model.head(model(x)[0].transpose(0, 1)[torch.from_numpy(has_target)])

    def loss(self, model: SequenceModel, seed: int, update: int, batch_size: int, state: State | None) -> LossAndState:
        train, encoding = self.splits["train"], self.encoding
        batch = train.select_rows(get_batch_indices(len(train.inputs), seed, update, batch_size).numpy())
        outputs = self._compute_outputs(model, batch.inputs, batch.lengths)
        targets = _flatten_targets(batch, encoding.per_step)
        if encoding.classes is not None:
            class_indices = torch.from_numpy(np.searchsorted(encoding.classes, targets.ravel()))
            return F.cross_entropy(outputs, class_indices.to(outputs.device)), None
        scaled = (targets - encoding.target_centre) / encoding.target_scale
        # The Huber loss keeps one outlier target from dominating a batch.
        return F.huber_loss(outputs, torch.from_numpy(scaled).to(outputs).view_as(outputs), delta=LINEAR_RANGE), None

    @torch.no_grad()
    def _compute_predictions(self, model: SequenceModel, inputs: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        encoding: Any = self.encoding
        batches = [slice(start, start + self.evaluation_rows) for start in range(0, len(inputs), self.evaluation_rows)]
        outputs = np.concatenate([self._compute_outputs(model, inputs[b], lengths[b]).cpu().numpy() for b in batches])
        if encoding.classes is not None:
            return np.array(encoding.classes)[outputs.argmax(axis=-1)]
        return outputs.reshape(-1, *encoding.target_centre.shape) * encoding.target_scale + encoding.target_centre

    def score(self, model: SequenceModel, split: str) -> float:
        held_out = self.splits[split]
        predictions = self._compute_predictions(model, held_out.inputs, held_out.lengths)
        targets = _flatten_targets(held_out, self.encoding.per_step).reshape(predictions.shape)
        if self.encoding.classes is not None:
            return float(np.mean(predictions == targets))
        return float(np.sqrt(np.mean((predictions - targets) ** 2)))

    def predict(self, model: SequenceModel, inputs: Any, lengths: Any = None) -> np.ndarray:
        """Return labels or values in the format of `targets`, [N, ...] or [N, T, ...], with zeros on padding."""
        arrays = examples.convert_to_arrays({"inputs": inputs} | ({} if lengths is None else {"lengths": lengths}))
        inputs, lengths = examples.validate_inputs(arrays["inputs"], arrays.get("lengths"), "inputs")
        predictions = self._compute_predictions(model, inputs, lengths)
        if not self.encoding.per_step:
            return predictions
        by_step = np.zeros((*inputs.shape[:2], *predictions.shape[1:]), predictions.dtype)
        by_step[make_step_mask(lengths, inputs.shape[1])] = predictions
        return by_step


def _flatten_targets(split: Examples, per_step: bool) -> np.ndarray:
    """Return the targets along one leading axis, without padding."""
    return split.targets[make_step_mask(split.lengths, split.inputs.shape[1])] if per_step else split.targets


def _estimate_centre_and_scale(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the mean and standard deviation of a normal variable from quantiles, which are robust to outliers."""
    values = values.astype(np.float64)
    low, centre, high = np.quantile(values, [0.025, 0.5, 0.975], axis=0)
    # A sparse feature has equal quantiles, so its largest deviation sets the scale.
    scale = np.where(high > low, (high - low) / 4, np.abs(values - centre).max(axis=0) / 2)
    return np.asarray(centre), np.where(scale > 0, scale, 1.0)


def _check_split(name: str, split: Examples, train: Examples, per_step: bool, has_classes: bool) -> None:
    prefix, leading_dims = examples.SPLIT_PREFIXES[name], 2 if per_step else 1
    shape = (*split.inputs.shape[:leading_dims], *train.targets.shape[leading_dims:])
    if split.targets.shape != shape:
        raise ValueError(f"{prefix}targets must be {list(shape)}, got {list(split.targets.shape)}")
    if split.inputs.shape[2] != train.inputs.shape[2]:
        raise ValueError(f"{prefix}inputs has {split.inputs.shape[2]} features, and inputs {train.inputs.shape[2]}")
    targets = _flatten_targets(split, per_step)
    if targets.dtype.kind not in ("biufU" if has_classes else "biuf"):
        raise ValueError(f"{prefix}targets must be numbers{' or text' * has_classes}, got {targets.dtype}")
    if (targets.dtype.kind == "U") != (train.targets.dtype.kind == "U"):
        raise ValueError(f"{prefix}targets and targets must both be text, or both numbers")
    if targets.dtype.kind == "f" and not np.isfinite(targets).all():
        raise ValueError(f"{prefix}targets contains values that are not finite")
    if has_classes and targets.size != len(targets):
        raise ValueError(f"a class is one number or name, but targets is {[*shape]}; for vectors set task=regression")
