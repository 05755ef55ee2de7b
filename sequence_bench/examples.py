"""Reads, validates and splits user-supplied sequences and targets."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from recallrl.common.checks import check_choice

ARRAY_NAMES = ("inputs", "targets", "lengths")
SPLIT_PREFIXES = {"train": "", "valid": "valid_", "test": "test_"}
HELD_OUT_FRACTION = 0.1  # for each of the validation and test splits


class Examples(NamedTuple):
    inputs: np.ndarray  # [N, T, features]
    targets: np.ndarray  # [N, ...], or [N, T, ...] with a target on every step
    lengths: np.ndarray  # [N]: the steps after these are padding

    def select_rows(self, indices: np.ndarray) -> "Examples":
        return Examples(*(array[indices] for array in self))


def make_step_mask(lengths: np.ndarray, step_count: int) -> np.ndarray:
    """Return a mask [N, step_count] that is false on padding."""
    return np.arange(step_count) < lengths[:, None]


def read_npz(path: Path | str) -> dict[str, np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as file:
            return dict(file)
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"{path} is not an .npz of plain arrays; write it with numpy.savez(path, inputs=..., targets=...), "
            "with sequences padded to one length and the unpadded lengths in lengths=..."
        ) from error


def convert_to_arrays(values: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Convert lists, tensors and other array-likes to arrays that an .npz can store, zero-padding ragged lists."""
    arrays = {}
    for name, value in values.items():
        check_choice("array", name, [prefix + suffix for prefix in SPLIT_PREFIXES.values() for suffix in ARRAY_NAMES])
        if isinstance(value, list | tuple) and len({np.shape(sequence)[:1] for sequence in value}) > 1:
            lengths, steps = np.array([len(sequence) for sequence in value]), np.concatenate(value)
            arrays[name] = np.zeros((len(lengths), lengths.max(), *steps.shape[1:]), steps.dtype)
            arrays[name][make_step_mask(lengths, lengths.max())] = steps
            split_lengths = arrays.setdefault(name.removesuffix("inputs").removesuffix("targets") + "lengths", lengths)
            if not np.array_equal(split_lengths, lengths):
                raise ValueError(f"the sequences of {name} differ in length from the other arrays of their split")
        else:
            array = np.asarray(value)
            arrays[name] = np.array(array.tolist()) if array.dtype == object else array  # text from pandas
    return arrays


def validate_inputs(inputs: np.ndarray, lengths: np.ndarray | None, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return `inputs` as [N, T, features] and `lengths` as [N], or raise a ValueError."""
    if inputs.ndim < 2 or not inputs.size or inputs.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be numbers [sequences, steps, features], got {inputs.dtype} {inputs.shape}")
    sequence_count, step_count = inputs.shape[:2]
    lengths = np.full(sequence_count, step_count) if lengths is None else lengths
    is_integer_vector = lengths.shape == (sequence_count,) and lengths.dtype.kind in "iu"
    if not is_integer_vector or lengths.min() < 1 or lengths.max() > step_count:
        raise ValueError(f"the lengths of {name} must be {sequence_count} integers from 1 to {step_count}")
    inputs = inputs.reshape(sequence_count, step_count, -1)
    is_invalid = ~np.isfinite(inputs).all(axis=-1) & make_step_mask(lengths, step_count)
    if is_invalid.any():
        sequence, step = np.argwhere(is_invalid)[0]
        raise ValueError(f"{name}[{sequence}, {step}] is not finite; fill it in, or mark padding by lengths")
    return inputs, lengths.astype(np.int64)


def extract_splits(arrays: Mapping[str, np.ndarray]) -> dict[str, Examples]:
    splits = {}
    for split, prefix in SPLIT_PREFIXES.items():
        inputs, targets, lengths = (arrays.get(prefix + suffix) for suffix in ARRAY_NAMES)
        if split != "train" and inputs is None and targets is None:
            continue
        if inputs is None or targets is None:
            raise ValueError(f"the arrays need {prefix}inputs and {prefix}targets, but are {', '.join(arrays)}")
        inputs, lengths = validate_inputs(inputs, lengths, f"{prefix}inputs")
        if targets.shape[:1] != inputs.shape[:1]:
            raise ValueError(f"{prefix}inputs has {len(inputs)} sequences, but {prefix}targets is {[*targets.shape]}")
        splits[split] = Examples(inputs, targets, lengths)
    return splits


def add_held_out_splits(splits: dict[str, Examples], by_class: bool) -> dict[str, Examples]:
    """Fill each missing split with a tenth of the training data, taken from its end or from the end of each class.

    Shuffling would leak data between splits, since windows of one series overlap their neighbours.
    """
    missing, train = [split for split in SPLIT_PREFIXES if split not in splits], splits["train"]
    if not missing:
        return splits
    groups = np.unique(train.targets, return_inverse=True)[1].ravel() if by_class else np.zeros(len(train.inputs))
    split_names = np.full(len(groups), "train")
    for group in np.unique(groups):
        indices = np.flatnonzero(groups == group)
        size = round(HELD_OUT_FRACTION * len(indices))
        split_names[indices[len(indices) - size * len(missing) :]] = np.repeat(missing, size)
    if not np.isin(missing, split_names).all():
        hint = "; if the targets are quantities and not classes, set task=regression" if by_class else ""
        raise ValueError(f"{len(groups)} sequences are too few to hold out a tenth{' of each class' * by_class}{hint}")
    return splits | {split: train.select_rows(split_names == split) for split in ("train", *missing)}
