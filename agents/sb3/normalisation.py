"""`VecNormalize`'s statistics, stored with a model so that they cannot be lost or mismatched."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from recallrl.common.spaces import flatten_space, get_named_arrays, get_named_spaces

OPTIONS = ("norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon")


def get_observation_space(env: VecEnv) -> spaces.Space:
    """Return the flat space of `env`'s observations. `VecNormalize` converts bytes to floats without declaring it."""
    space = flatten_space(env.observation_space)
    leaves, wrapper = get_named_spaces(space), unwrap_vec_normalize(env)
    for name in leaves.keys() & (_get_statistics(wrapper) if wrapper else {}):
        if leaves[name].dtype.kind != "f":
            leaves[name] = spaces.Box(-np.inf, np.inf, leaves[name].shape, np.float32)
    return leaves[""] if "" in leaves else spaces.Dict(list(leaves.items()))


def _get_statistics(env: VecNormalize) -> dict[str, RunningMeanStd]:
    if not env.norm_obs:
        return {}
    return env.obs_rms if isinstance(env.obs_rms, dict) else {"": env.obs_rms}


def _get_moments(statistics: RunningMeanStd) -> list[Any]:
    return [np.asarray(statistics.mean), np.asarray(statistics.var), float(statistics.count)]


def normalise_values(values: Any, mean: Any, variance: Any, options: Any) -> Any:
    """Apply `VecNormalize`'s transformation to an array or a tensor."""
    return ((values - mean) / (variance + options["epsilon"]) ** 0.5).clip(-options["clip_obs"], options["clip_obs"])


class Normalisation:
    """A copy of a `VecNormalize`'s options and statistics, in their checkpoint format."""

    def __init__(self, saved: dict[str, Any], space: spaces.Space) -> None:
        self.saved, self.space = saved, space
        self.options, self.moments = saved["options"], saved["observations"]

    @classmethod
    def from_wrapper(cls, env: VecNormalize, space: spaces.Space) -> "Normalisation":
        observations = {name: _get_moments(statistics) for name, statistics in _get_statistics(env).items()}
        options = {name: getattr(env, name) for name in OPTIONS}
        return cls({"options": options, "observations": observations, "returns": _get_moments(env.ret_rms)}, space)

    def is_outermost(self) -> bool:
        """Return False if a wrapper such as `VecFrameStack` changed the observations after they were normalised."""
        leaves = get_named_spaces(self.space)
        return all(name in leaves and leaves[name].shape == mean.shape for name, (mean, _, _) in self.moments.items())

    def wrap_env(self, env: VecEnv, training: bool = True) -> VecEnv:
        """Return `env` under a `VecNormalize` with these statistics, unless it has one with data of its own."""
        wrapper = unwrap_vec_normalize(env)
        if wrapper is None:
            self._check_outermost()
            keys = [name for name in self.moments if name] or None
            env = wrapper = VecNormalize(env, training, norm_obs_keys=keys, **self.options)
        statistics = _get_statistics(wrapper)
        is_unused = all(running_stats.count < 1 for running_stats in [wrapper.ret_rms, *statistics.values()])
        if is_unused and statistics.keys() == self.moments.keys():
            wrapper.ret_rms.mean, wrapper.ret_rms.var, wrapper.ret_rms.count = self.saved["returns"]
            for name, running_stats in statistics.items():
                running_stats.mean, running_stats.var, running_stats.count = self.moments[name]
        return env

    def __call__(self, observation: Any) -> Any:
        """Normalise a raw observation as the wrapper would."""
        self._check_outermost()
        arrays = get_named_arrays(observation, self.space)
        for name, (mean, variance, _) in self.moments.items():
            arrays[name] = normalise_values(arrays[name], mean, variance, self.options)
        return arrays.get("", arrays)

    def reject_raw_observation(self, observation: Any) -> None:
        """Raise ValueError if a value exceeds `clip_obs`, which shows that `observation` was not normalised."""
        arrays = get_named_arrays(observation, self.space)
        for name in self.moments.keys() & arrays.keys():
            if (max_abs := np.abs(arrays[name]).max(initial=0)) > self.options["clip_obs"] * 1.0001:
                raise ValueError(
                    f"this model was trained under VecNormalize, which never returns {max_abs:g}; "
                    "pass model.normalize(observation) to predict"
                )

    def _check_outermost(self) -> None:
        if not self.is_outermost():
            raise ValueError(
                "this model was trained with other wrappers around its VecNormalize; build the environment with "
                "the same wrappers, and the new VecNormalize will receive the saved statistics"
            )
