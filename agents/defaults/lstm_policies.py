"""sb3-contrib's three policy names keep `RecurrentPPO`'s defaults and network, so a ported script learns as it did."""

import inspect
from typing import Any

from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from torch import nn

from recallrl.agents.ppo.settings import PPOSettings
from recallrl.common.settings import get_defaults
from recallrl.common.spaces import get_named_spaces, is_small_image

LSTM_POLICIES = ("MlpLstmPolicy", "CnnLstmPolicy", "MultiInputLstmPolicy")
SB3_AXIS_COUNTS = {spaces.Box: range(1, 9), spaces.MultiDiscrete: range(1, 2)}


def get_lstm_policy_name(policy: Any) -> str | None:
    """Return the name of one of sb3-contrib's policy classes, or None for anything else."""
    return next((name for name, known in RecurrentPPO.policy_aliases.items() if known is policy), None)


def choose_lstm_policy_settings(policy: str, space: spaces.Space, options: dict[str, Any]) -> dict[str, Any]:
    """Return settings and `policy_kwargs`, given the `policy_kwargs` in `options`."""
    parameters = inspect.signature(RecurrentPPO).parameters
    stock_settings = {name: parameters[name].default for name in get_defaults(PPOSettings) if name in parameters}
    extractor = options.get("features_extractor_class") or _choose_extractor(policy, space)
    is_lstm = options.get("core", "lstm") == "lstm"
    policy_kwargs = {
        "core": "lstm",
        "hidden_size": 256,
        "critic_memory": "separate",
        "net_arch": [] if extractor is NatureCNN and is_lstm else [64, 64],
        "activation_fn": nn.Tanh,
        "previous_action": False,
        "previous_reward": False,
        "rescale_actions": False,
        "features_extractor_class": extractor,
        # sb3-contrib's heads read the LSTM alone. Other cores need not pass the current observation on.
        "residual": extractor is None or not is_lstm,
    }
    extensions: dict[str, Any] = {"anneal": False, "scale_rewards": False, "follow_episodes": False}
    extensions |= {"novelty_bonus": 0.0, "barrier_coef": 0.0, "noise_correlation": 0.0}
    extensions |= {"advantage_window": 0, "bootstrap_time_limits": True}
    return stock_settings | extensions | {"n_envs": 1, "policy_kwargs": policy_kwargs}


def _choose_extractor(policy: str, space: spaces.Space) -> type | None:
    """Return the class that sb3-contrib builds, or None, for our encoder, where that would misread `space` or fail."""
    for name, leaf in get_named_spaces(space).items():
        if "." in name or is_small_image(leaf) or len(leaf.shape) not in SB3_AXIS_COUNTS.get(type(leaf), range(9)):
            return None
    if isinstance(space, spaces.Dict):
        return CombinedExtractor
    return NatureCNN if policy == "CnnLstmPolicy" else FlattenExtractor
