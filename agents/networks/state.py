"""The recurrent state of an agent, with named fields.

`predict`, exports, `RecurrentPPO` and checkpoints use the flat form: the tensors in field order, depth first.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from recallrl.memory_cores import State


class MemoryState(NamedTuple):
    """The state of one `Memory`. A field is None if the memory does not read that input."""

    core: State
    previous_numbers: Tensor | None  # [B, size]: the standardised numeric features of the last observation
    previous_action: Tensor | None  # [B, action_dim], as encoded by the action head


class AgentState(NamedTuple):
    action_slots: Tensor | None  # [B, SLOT_SIZE, action_count]
    actor: MemoryState
    critic: MemoryState | None  # None if the critic shares the actor's memory, or only the actor runs


NamedState = TypeVar("NamedState", AgentState, MemoryState)


def flatten_state(state: tuple[Any, ...]) -> tuple[Tensor, ...]:
    """Return the tensors of an `AgentState` or a `MemoryState`, in field order."""
    parts: list[Tensor] = []
    for field in state:
        if isinstance(field, tuple):
            parts += flatten_state(field)
        elif field is not None:
            parts.append(field)
    return tuple(parts)


def unflatten_state(template: NamedState, parts: Iterable[Any]) -> NamedState:
    """Return a state with the structure of `template` and the values of `parts`; the inverse of `flatten_state`."""
    parts, expected_count = tuple(parts), len(flatten_state(template))
    if len(parts) != expected_count:
        raise ValueError(f"the state has {len(parts)} parts; expected {expected_count}")
    return _rebuild_state(template, iter(parts))


def map_state(function: Callable[..., Any], *states: NamedState) -> NamedState:
    """Apply `function` to the corresponding tensors of `states`, which must have the same structure."""
    parts = [function(*tensors) for tensors in zip(*map(flatten_state, states), strict=True)]
    return _rebuild_state(states[0], iter(parts))


def _rebuild_state(template: Any, parts: Iterator[Any]) -> Any:
    fields = [
        _rebuild_state(field, parts) if isinstance(field, tuple) else None if field is None else next(parts)
        for field in template
    ]
    return tuple.__new__(type(template), fields)
