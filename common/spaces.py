"""Flattening of observation spaces to a form that SB3 can store: one array, or a one-level Dict of arrays."""

import re
import zlib
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from gymnasium import spaces

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
VOCABULARY_SIZE = 64
MISSION_WORDS = (
    ", a after and at avoid ball behind blue box door end fetch from front get go goal green grey hallway in "
    "it key lava left must near next object of on open pick purple put reach red right room square the then to "
    "unlock up use yellow you your"
)
_TOKEN_IDS = {word: token for token, word in enumerate(MISSION_WORDS.split(), start=1)}


def flatten_space(space: spaces.Space, is_symbolic: bool = True) -> spaces.Space:
    """Join nested keys with dots. A MiniGrid mission becomes token ids, or is dropped if it is constant.

    :param is_symbolic: treat a small image next to a mission as MiniGrid's symbolic grid, not as RGB pixels.
    """
    leaves = {name: get_leaf(space, path) for name, path in get_leaf_paths(space).items()}
    missions = [name for name, leaf in leaves.items() if type(leaf).__name__.endswith("MissionSpace")]
    for name in missions:
        mission = leaves.pop(name)
        if type(mission).__name__ != "MissionSpace":  # BabyAI composes long missions from a grammar
            leaves[name] = spaces.MultiDiscrete([VOCABULARY_SIZE] * 96)
        elif mission.ordered_placeholders is not None:
            leaves[name] = spaces.MultiDiscrete([VOCABULARY_SIZE] * 32)
        image_key = name.removesuffix("mission") + "image"
        if is_symbolic and image_key in leaves and is_small_image(leaves[image_key]):
            # MiniGrid declares 255, so the largest codes are read from its tables, which users can extend.
            from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX, STATE_TO_IDX

            max_state = max(3, *STATE_TO_IDX.values())  # the agent's cell holds its direction instead
            max_codes = max(OBJECT_TO_IDX.values()), max(COLOR_TO_IDX.values()), max_state
            leaves[image_key] = spaces.Box(0, np.broadcast_to(max_codes, leaves[image_key].shape), dtype=np.uint8)
    for name, leaf in leaves.items():
        if not isinstance(leaf, ARRAY_SPACES):
            raise ValueError(
                f"unsupported observation space {type(leaf).__name__}{f' at {name!r}' if name else ''}; use Box, "
                "Discrete, MultiDiscrete or MultiBinary, alone or inside Dict and Tuple"
            )
    return leaves[""] if "" in leaves else spaces.Dict(leaves)


def get_category_range(space: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the minimum and maximum of each element, or None if the elements cannot be categorical."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return np.asarray(space.start), np.asarray(space.start + counts - 1)
    return (space.low, space.high) if is_small_image(space) else None


def get_storage_dtype(space: Any) -> type[np.generic]:
    """Return int32 for categories, uint8 for uint8, and otherwise float32, or float64 if that would lose precision."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return np.int32
    if space.dtype == np.uint8:
        return np.uint8
    return np.float32 if np.can_cast(space.dtype, np.float32) else np.float64


def get_action_choices(space: Any) -> list[int]:
    """Return the number of choices in each action dimension, or an empty list for continuous actions."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
    return [2] * int(np.prod(space.shape)) if isinstance(space, spaces.MultiBinary) else []


def is_small_image(space: spaces.Space) -> bool:
    """Return whether `space` may be a symbolic grid: three uint8 channels, and no larger than MiniGrid's largest."""
    if not isinstance(space, spaces.Box) or space.dtype != np.uint8 or len(space.shape) != 3:
        return False
    return 3 in (space.shape[0], space.shape[2]) and max(space.shape) <= 25


def get_named_spaces(space: spaces.Space) -> dict[str, Any]:
    """Return the subspaces of a flat space by name. A space that is not a Dict has the name ''."""
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {"": space}


def get_named_arrays(observation: Any, space: spaces.Space) -> dict[str, np.ndarray]:
    """Convert one observation or a batch, flat or nested, to the named arrays of the flat `space`."""
    if not isinstance(space, spaces.Dict):
        if isinstance(observation, Mapping):
            raise ValueError(f"got a dictionary observation, but the space is {space}")
        return {"": np.asarray(observation)}
    arrays = {}
    for name, leaf in space.spaces.items():
        array = np.asarray(_find_entry(observation, name))
        if array.dtype.kind in "UO" and leaf.shape:
            tokens = [_tokenize_mission(str(text), leaf.shape[0]) for text in array.flat]
            array = np.reshape(tokens, (*array.shape, -1))
        arrays[name] = array
    return arrays


def flatten_observation(observation: Any, space: spaces.Space) -> Any:
    arrays = get_named_arrays(observation, space)
    return arrays.get("", arrays)


def get_leaf_paths(space: spaces.Space) -> dict[str, tuple[Any, ...]]:
    """Return the key path of each leaf of a nested space, by its flat name."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return {"": ()}
    children = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
    paths = [(key, *path) for key, child in children for path in get_leaf_paths(child).values()]
    return {".".join(map(str, path)): path for path in paths}


def get_leaf(nested: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        nested = nested[key]
    return nested


def _find_entry(observation: Any, name: str) -> Any:
    if isinstance(observation, Mapping) and name in observation:
        return observation[name]
    if isinstance(observation, Mapping | tuple | list):
        for key, child in observation.items() if isinstance(observation, Mapping) else enumerate(observation):
            if name == str(key):
                return child
            if name.startswith(f"{key}."):
                return _find_entry(child, name.removeprefix(f"{key}."))
    raise ValueError(f"the observation has no entry {name!r}")


@lru_cache(maxsize=4096)
def _tokenize_mission(mission: str, length: int) -> np.ndarray:
    words = re.findall(r"\w+|,", mission.lower())
    if len(words) > length:
        raise ValueError(f"a mission may have at most {length} words, got {len(words)}: {mission!r}")
    bucket_count = VOCABULARY_SIZE - len(_TOKEN_IDS) - 1
    tokens = [_TOKEN_IDS.get(word, VOCABULARY_SIZE - 1 - zlib.crc32(word.encode()) % bucket_count) for word in words]
    return np.array(tokens + [0] * (length - len(words)))
