"""Serialisation of nested data to a zip of JSON and safetensors. Reading runs no code and imports nothing."""

import json
import os
import threading
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.torch
import torch
from gymnasium import spaces
from stable_baselines3.common import torch_layers
from stable_baselines3.common.sb2_compat import rmsprop_tf_like
from torch import Tensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy

from recallrl.common import module_data

FORMAT, VERSION = "recallrl", 3
MAX_MEMBER_BYTES = {"model.json": 2**26, "tensors.safetensors": 2**32}
PARAMETER_MARGIN = 2**26  # a user's extractor may build temporary layers
LIBRARY_CLASSES = {
    name: member
    for module in (torch.nn, torch.nn.modules.linear, torch.optim, torch_layers, rmsprop_tf_like)
    for name, member in vars(module).items()
    if isinstance(member, type) and issubclass(member, torch.nn.Module | torch.optim.Optimizer)
}
ACTIVATIONS = {  # the functions that modules commonly store as attributes
    f"{prefix}.{name}": getattr(module, name)
    for prefix, module, names in [
        ("torch", torch, "relu sigmoid tanh"),
        ("functional", torch.nn.functional, "elu gelu leaky_relu mish relu selu sigmoid silu softplus tanh"),
    ]
    for name in names.split()
}
SPACE_FIELDS = {
    "Box": ("low", "high"),
    "Discrete": ("n", "start"),
    "MultiDiscrete": ("nvec", "start"),
    "MultiBinary": ("n",),
    "Dict": ("spaces",),
}


class CheckpointError(ValueError):
    pass


@dataclass(frozen=True)
class Unsaved:
    """A placeholder for code, which an archive cannot store: a function, an object, or a class not passed to `read`."""

    name: str
    is_class: bool = False

    def format_remedy(self, argument: str) -> str:
        """Return an error message that explains how to supply the code, through `argument` of `load`."""
        name = self.name
        if self.is_class:
            return f"the model uses the custom class {name}; pass classes=[{name}] to load, or use --core module:{name}"
        return f"the model was built with {name}, and a checkpoint stores no code; pass it as load(..., {argument})"


def find_unsaved(value: Any) -> Unsaved | None:
    if isinstance(value, dict | list | tuple):
        results = map(find_unsaved, value.values() if isinstance(value, dict) else value)
        return next(filter(None, results), None)
    return value if isinstance(value, Unsaved) else None


@contextmanager
def wrap_format_errors(file: object, expected: str) -> Iterator[None]:
    """Raise `CheckpointError` for the errors that malformed contents cause in code that does not validate them."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise CheckpointError(f"{file} does not describe {expected}: {error!r}") from error


def check_size(member: str, size: int, description: object) -> None:
    if size > MAX_MEMBER_BYTES[member]:
        raise CheckpointError(f"{description} is larger than the limit of {MAX_MEMBER_BYTES[member]:,} bytes")


@contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `path` once it is complete and flushed to disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


class _TensorStore:
    """The contents of tensors.safetensors. Repeated tensors, such as a user-supplied module's, are stored once."""

    def __init__(self) -> None:
        self.by_key: dict[str, Tensor] = {}
        self.by_address: dict[Any, tuple[str, Tensor]] = {}  # the reference prevents reuse of the address

    def add(self, tensor: Tensor) -> str:
        address = (tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride())
        if address not in self.by_address:
            key = str(len(self.by_key))
            self.by_key[key] = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
            self.by_address[address] = key, tensor
        return self.by_address[address][0]


def is_data(value: Any) -> bool:
    """Return whether `value` can be restored from an archive without supplying any code."""
    tensors = _TensorStore()
    return find_unsaved(_decode(_encode(value, tensors), tensors.by_key, classes=())) is None


def write(file: Path | IO[bytes], contents: dict[str, Any]) -> None:
    """Write to an open file, or atomically to a path."""
    tensors = _TensorStore()
    document = json.dumps({"format": FORMAT, "version": VERSION, "contents": _encode(contents, tensors)})
    members = {"model.json": document.encode(), "tensors.safetensors": safetensors.torch.save(tensors.by_key)}
    opener = open_atomic(file) if isinstance(file, Path) else nullcontext(file)
    with opener as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, member in members.items():
            check_size(name, len(member), f"the checkpoint's {name}")  # `read` enforces the same limit
            archive.writestr(name, member)


def read(file: Path | IO[bytes], classes: Sequence[type]) -> dict[str, Any]:
    """Return the contents. A class that is in neither `LIBRARY_CLASSES` nor `classes` is returned as `Unsaved`."""
    try:
        with zipfile.ZipFile(file) as archive:
            if "model.json" not in archive.namelist():
                raise CheckpointError(f"{file} is not a recallrl checkpoint (SB3's own files load with SB3)")
            for name in MAX_MEMBER_BYTES:
                check_size(name, archive.getinfo(name).file_size, f"{name} in {file}")
            document = json.loads(archive.read("model.json"))
            if document["format"] != FORMAT:
                raise CheckpointError(f"{file} is not a recallrl checkpoint")
            if (version := document["version"]) > VERSION:
                raise CheckpointError(f"{file} has format {version}, newer than {VERSION}; upgrade recallrl")
            tensors = safetensors.torch.load(archive.read("tensors.safetensors"))
        return _decode(document["contents"], tensors, classes)
    except (CheckpointError, FileNotFoundError, PermissionError, IsADirectoryError):
        raise
    except Exception as error:  # zip, zlib, JSON and safetensors each raise their own exception types
        raise CheckpointError(f"{file} is damaged or not a checkpoint: {error}") from error


@contextmanager
def limit_parameter_count(weights: dict[str, Tensor], file: object) -> Iterator[None]:
    """Raise if the model being built far exceeds `weights` in size, before the oversized layer is initialised."""
    budget, thread_id = 2 * sum(tensor.numel() for tensor in weights.values()), threading.get_ident()

    def count_parameter(module: Any, name: str, parameter: Tensor) -> None:
        nonlocal budget
        if threading.get_ident() == thread_id and not (parameter.is_meta or is_lazy(parameter)):
            budget -= parameter.numel()
            if budget < -PARAMETER_MARGIN:
                raise CheckpointError(f"{file} describes a model larger than the weights that it holds")

    with register_module_parameter_registration_hook(count_parameter):
        yield


def _encode(value: Any, tensors: _TensorStore) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [_encode(item, tensors) for item in value]
    if isinstance(value, tuple):
        return {"$": "tuple", "items": _encode(list(value), tensors)}
    if isinstance(value, dict):
        if all(isinstance(key, str) and key != "$" for key in value):
            return {key: _encode(item, tensors) for key, item in value.items()}
        return {"$": "dict", "items": [_encode(list(pair), tensors) for pair in value.items()]}
    if isinstance(value, Tensor):
        return {"$": "tensor", "key": tensors.add(value)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"$": "array", "key": tensors.add(torch.from_numpy(value.copy()))}
    if kind := next((name for name in SPACE_FIELDS if isinstance(value, getattr(spaces, name))), None):
        arguments = {name: getattr(value, name) for name in SPACE_FIELDS[kind]}
        if kind == "Dict":
            arguments["spaces"] = list(arguments["spaces"].items())  # a list preserves the key order
        elif kind != "MultiBinary" and (kind != "Discrete" or value.dtype != np.int64):
            arguments["dtype"] = str(value.dtype)
        return {"$": "space", "kind": kind, "arguments": _encode(arguments, tensors)}
    if isinstance(value, type):
        return {"$": "class", "name": value.__name__, "library": LIBRARY_CLASSES.get(value.__name__) is value}
    if type(value) is partial:
        return {"$": "partial", "parts": _encode([value.func, list(value.args), value.keywords], tensors)}
    if isinstance(value, torch.nn.Module) and (description := module_data.describe_module(value)):
        return {"$": "module", "parts": _encode(description, tensors)}
    if name := next((name for name, function in ACTIVATIONS.items() if function is value), None):
        return {"$": "activation", "name": name}
    if isinstance(value, Unsaved):
        return {"$": "class", "name": value.name, "library": False} if value.is_class else {"$": "code", **vars(value)}
    return {"$": "code", "name": getattr(value, "__name__", type(value).__name__)}


def _decode(value: Any, tensors: dict[str, Tensor], classes: Sequence[type]) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensors, classes) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {key: _decode(item, tensors, classes) for key, item in value.items()}
    match fields.get("$"):
        case None:
            return fields
        case "tuple":
            return tuple(fields["items"])
        case "dict":
            return dict(fields["items"])
        case "tensor":
            return tensors[fields["key"]].clone()
        case "array":
            return tensors[fields["key"]].numpy().copy()
        case "space" if fields["kind"] in SPACE_FIELDS:
            return getattr(spaces, fields["kind"])(**fields["arguments"])
        case "partial" | "module" if missing := find_unsaved(fields["parts"]):
            return missing
        case "partial":
            function, arguments, keywords = fields["parts"]
            return partial(function, *arguments, **keywords)
        case "module":
            return module_data.rebuild_module(fields["parts"])
        case "activation":
            return ACTIVATIONS[fields["name"]]
        case "code":
            return Unsaved(fields["name"])
        case "class":
            classes_by_name = LIBRARY_CLASSES if fields["library"] else {cls.__name__: cls for cls in classes}
            return classes_by_name.get(fields["name"], Unsaved(fields["name"], is_class=True))
    raise ValueError(f"unknown entry {fields['$']!r}")
