"""Pickling between the parent process and its workers.

cloudpickle sends a class from `__main__` or from a function body by value. Unpickling it in the process that defined
it overwrites the original's methods with ones bound to a snapshot of their globals. Workers therefore return the
parent's classes by reference.
"""

import dataclasses
import io
import pickle
from contextlib import suppress
from typing import Any

import cloudpickle
from gymnasium.envs.registration import EnvSpec, load_env_creator

_PARENT_CLASSES: dict[int, type] = {}  # in both processes: the classes sent by value, keyed by id() in the parent


class _RequestPickler(cloudpickle.Pickler):
    classes: dict[int, type]

    def reducer_override(self, value: Any) -> Any:
        reduction = super().reducer_override(value)
        if isinstance(value, type) and reduction is not NotImplemented:
            self.classes[id(value)] = _PARENT_CLASSES[id(value)] = value
        return reduction


class _ResponsePickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        for class_id, parent_class in _PARENT_CLASSES.items():
            if value is parent_class:
                return _get_parent_class, (class_id,)
        return super().reducer_override(value)


def _get_parent_class(class_id: int) -> type:
    return _PARENT_CLASSES[class_id]


def dump_request(value: Any, has_code: bool = True) -> bytes:
    """Serialise `value` for `load_request`. User code needs cloudpickle, which costs as much as several cheap steps."""
    if not has_code:
        return pickle.dumps((value, {}))
    pickler = _RequestPickler(file := io.BytesIO())
    pickler.classes = {}
    pickler.dump((value, pickler.classes))  # pickling `value` fills the dictionary that follows it
    return file.getvalue()


def load_request(message: bytes) -> Any:
    value, classes = pickle.loads(message)
    _PARENT_CLASSES.update(classes)
    return value


def dump_response(value: Any) -> bytes:
    """Serialise `value` for `pickle.loads` in the parent."""
    with suppress(Exception):  # pickle is faster, but fails on code that cannot be imported
        return pickle.dumps(value)
    _ResponsePickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def resolve_main_entry_point(spec: EnvSpec) -> EnvSpec:
    """Replace a `__main__:name` entry point, which a worker cannot import, with the object, which can be sent."""
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        creator: Any = load_env_creator(spec.entry_point)
        return dataclasses.replace(spec, entry_point=creator)
    return spec
