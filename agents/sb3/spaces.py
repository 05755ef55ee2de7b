"""Whether a model can use an environment's spaces."""

import numpy as np
from gymnasium import spaces

from recallrl.agents.networks.extractor_adapter import to_channels_first
from recallrl.common.spaces import get_named_spaces, is_small_image


def check_same_space(model_space: spaces.Space, env_space: spaces.Space) -> None:
    if _normalise_leaves(model_space) != _normalise_leaves(env_space):
        raise ValueError(f"the model was built for the space {model_space}, but the environment has {env_space}")


def _normalise_leaves(space: spaces.Space) -> dict[str, spaces.Space]:
    """Images may have their channels first or last, and a grid's codes may be declared as any bytes."""
    leaves = get_named_spaces(space)
    grids = {name: spaces.Box(0, 255, leaf.shape, np.uint8) for name, leaf in leaves.items() if is_small_image(leaf)}
    return {name: to_channels_first(leaf) for name, leaf in (leaves | grids).items()}
