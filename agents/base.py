"""The facade that every algorithm shares: SB3's interface around a configuration and a `TrainState`."""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, ClassVar, Self

import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from torch import nn

from recallrl.agents.checkpoint import loading, saving
from recallrl.agents.checkpoint.saving import Names
from recallrl.agents.defaults.hardware import should_shard_minibatches, should_use_gpu
from recallrl.agents.defaults.network import choose_feedback
from recallrl.agents.defaults.task import TaskSpec
from recallrl.agents.networks.options import PolicyOptions, translate_policy_kwargs
from recallrl.agents.networks.state import flatten_state
from recallrl.agents.optimizer import describe_optimizer, make_optimizer
from recallrl.agents.policy import Policy
from recallrl.agents.registry import ALGORITHMS
from recallrl.agents.runtime import Runtime
from recallrl.agents.sb3.attributes import make_setting_property, make_signature, make_state_property
from recallrl.agents.sb3.callbacks import CallbackMonitor
from recallrl.agents.sb3.normalisation import Normalisation, get_observation_space
from recallrl.agents.sb3.spaces import check_same_space
from recallrl.agents.sb3.subclasses import check_policy_class
from recallrl.agents.threads import use_training_threads
from recallrl.agents.train_state import TrainState
from recallrl.common.archive import Unsaved, limit_parameter_count
from recallrl.common.checks import check_choice
from recallrl.common.devices import resolve_device, use_cpu_threads
from recallrl.common.settings import get_defaults, merge_settings
from recallrl.envs.adapters import conversion
from recallrl.envs.adapters.conversion import to_vec_env
from recallrl.envs.adapters.vec_env import VecEnvAdapter
from recallrl.envs.tensor_env import Transition
from recallrl.envs.vector.batched import BatchedEnv
from recallrl.memory_cores import use_triton
from recallrl.memory_cores.precision import round_products


class Agent(BaseAlgorithm):
    """An algorithm subclasses this, and is listed with its settings in `registry.py`.

    :param env: an id, a factory, a Gymnasium environment or vector environment, or an SB3 `VecEnv`.
    :param arguments: the algorithm's settings, `policy_kwargs` and `device`. The others are chosen for the task.
    """

    algorithm_name: ClassVar[str]
    sb3_counterpart: ClassVar[type]
    """Its arguments may be given in the same order."""
    state_class: ClassVar[type[TrainState]]
    loss_names: ClassVar[tuple[str, ...]]
    rollout_settings: ClassVar[tuple[str, ...]] = ()
    """Those that are chosen again for another number of environments, unless they are explicit."""

    settings: Any
    explicit_settings: set[str]
    train_state: Any

    policy: Any = make_state_property("policy")
    num_timesteps: Any = make_state_property("step_count")
    longest_episode: Any = make_state_property("longest_episode")
    ep_info_buffer: Any = make_state_property("recent_episodes")
    ep_success_buffer: Any = make_state_property("recent_successes")
    _n_updates: Any = make_state_property("update_count")
    _num_timesteps_at_start: Any = make_state_property("first_step")
    _total_timesteps: Any = make_state_property("last_step")
    _current_progress_remaining: Any = make_state_property("progress_remaining")
    _episode_num: Any = make_state_property("episode_count")
    _last_obs: Any = make_state_property("last_observation")
    _last_episode_starts: Any = make_state_property("last_dones")
    _stats_window_size: Any = make_setting_property("stats_window_size")

    def __init_subclass__(cls) -> None:
        if "algorithm_name" in vars(cls):
            cls.__signature__ = make_signature(cls.sb3_counterpart, cls.get_settings_class())  # type: ignore[attr-defined]
            for name in get_defaults(cls.get_settings_class()):
                setattr(cls, name, make_setting_property(name))

    def __init__(self, policy: Any, env: Any, *positional: Any, **arguments: Any) -> None:
        signature = type(self).__signature__  # type: ignore[attr-defined]
        for name in arguments:
            check_choice("argument", name, signature.parameters)
        explicit = dict(signature.bind(policy, env, *positional, **arguments).arguments)
        del explicit["policy"], explicit["env"]
        device, builds_now = explicit.pop("device", "auto"), explicit.pop("_init_setup_model", True)
        policy_kwargs = translate_policy_kwargs(explicit.pop("policy_kwargs", None) or {})
        self.policy_name, policy_class = self._resolve_policy(policy)

        self.train_state, self.runtime = self.state_class(), Runtime()
        self.settings, self.explicit_settings = self.get_settings_class()(), set()
        BaseAlgorithm.__init__(self, policy_class, None, 0.0, policy_kwargs, device="cpu")  # assigns SB3's defaults
        self.settings, self.explicit_settings = self.get_settings_class()(**explicit), set(explicit)
        self.selects_device = device == "auto"  # once the network's size is known
        self.device = resolve_device("cpu" if self.selects_device else device)
        self.saved_normalisation: Normalisation | None = None
        self.uses_masks, self.next_env_seed = False, None
        if env is not None:
            check_policy_class(policy_class, self.policy_aliases["MemoryPolicy"], self.algorithm_name)
            self._attach_env(self._make_env(env))
        self.check_settings()
        if env is not None and builds_now:
            self._setup_model()

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the logger, which has open files."""
        return {name: value for name, value in vars(self).items() if name != "_logger"} | {"_custom_logger": False}

    # Settings

    @classmethod
    def get_settings_class(cls) -> type:
        return ALGORITHMS[cls.algorithm_name].settings

    @classmethod
    def resolve_settings(cls, task: TaskSpec, explicit: dict[str, Any], policy_name: str = "MemoryPolicy") -> Any:
        """Return every setting and `policy_kwargs`: the declared defaults, then the task's, then `explicit`."""
        feedback = {"policy_kwargs": choose_feedback(task, explicit.get("policy_kwargs", {}))}
        chosen = cls._choose_settings(task, merge_settings(feedback, explicit), policy_name)
        return merge_settings(get_defaults(cls.get_settings_class()), feedback, chosen, explicit)

    @classmethod
    @abstractmethod
    def _choose_settings(cls, task: TaskSpec, explicit: dict[str, Any], policy_name: str) -> dict[str, Any]:
        """Return the settings and `policy_kwargs` that the rules in `defaults/` give."""

    def configure(self, **settings: Any) -> None:
        """Change settings explicitly. Assigning an attribute calls this."""
        self.settings = dataclasses.replace(self.settings, **settings)
        self.explicit_settings = self.explicit_settings | settings.keys()

    def apply_task_defaults(self, task: TaskSpec) -> None:
        """Take the spaces of `task`, and choose the settings and `policy_kwargs` that are not explicit."""
        chosen = self._resolve_for(task)
        self.policy_kwargs = chosen.pop("policy_kwargs")
        self.settings = self.get_settings_class()(**chosen)
        self.observation_space, self.action_space = task.observation_space, task.action_space

    def _resolve_for(self, task: TaskSpec, **overrides: Any) -> dict[str, Any]:
        explicit = {name: getattr(self, name) for name in [*self.explicit_settings, "policy_kwargs"]}
        return self.resolve_settings(task, explicit | overrides, self.policy_name)

    def check_settings(self) -> None:
        self.settings.validate()
        for name in (self.settings.extra_losses or {}).keys() & {*self.loss_names, "loss"}:
            raise ValueError(f"the name {name!r} in extra_losses is one of {self.algorithm_name}'s own; choose another")

    def describe_choices(self) -> str:
        """Return one line with the core, the sizes, and the settings that differ from their declared defaults."""
        options, defaults = self.policy.options, get_defaults(PolicyOptions) | get_defaults(type(self.settings))
        sizes = ("hidden_size", "horizon", "n_envs", *self.rollout_settings)
        shown = [
            f"{name}={value}"
            for name, value in (vars(options) | vars(self.settings)).items()
            if isinstance(value, int | float | str) and name not in ("core", "seed", "verbose")
            if name in sizes or value != defaults[name]
        ]
        return f"{self.algorithm_name} with {getattr(options.core, '__name__', options.core)}: {', '.join(shown)}"

    @property
    def lr_schedule(self) -> Any:
        return FloatSchedule(self.learning_rate)

    @lr_schedule.setter
    def lr_schedule(self, schedule: Any) -> None:
        self.learning_rate = schedule

    def _setup_lr_schedule(self) -> None:
        """`lr_schedule` always follows `learning_rate`."""

    # The policy

    def _resolve_policy(self, policy: Any) -> tuple[str, Any]:
        """Return the name whose defaults apply, and the class to build."""
        if isinstance(policy, type) and issubclass(policy, self.policy_aliases["MemoryPolicy"]):
            return "MemoryPolicy", policy
        if isinstance(policy, type):
            check_policy_class(policy, self.policy_aliases["MemoryPolicy"], self.algorithm_name)
        check_choice("policy", policy, self.policy_aliases)
        return policy, self.policy_aliases[policy]

    def _make_policy(self) -> Policy:
        sde = {"use_sde": self.use_sde} if hasattr(self.settings, "use_sde") else {}
        policy_class: Any = self.policy_class
        policy = policy_class(self.observation_space, self.action_space, self.lr_schedule, **sde, **self.policy_kwargs)
        terms = self.settings.extra_losses or {}
        if modules := {name: term for name, term in terms.items() if isinstance(term, nn.Module)}:
            policy.extra_losses = nn.ModuleDict(modules)
            policy.optimizer = make_optimizer(policy, policy.options, self.lr_schedule(1))
        return policy

    def _setup_model(self) -> None:
        settings = self.settings
        self.set_random_seed(settings.seed)
        self.train_state.rng = np.random.default_rng(settings.seed)
        with use_cpu_threads(1):  # orthogonal initialisation rounds differently with each thread count
            self.policy = self._make_policy()
        requests_gpu = settings.triton or settings.cuda_graphs
        if self.selects_device and (requests_gpu or should_use_gpu(self.policy.network, settings.minibatch_size)):
            self.device = resolve_device("auto")
            if self.device.type == "cuda":
                self.set_random_seed(settings.seed)  # which also makes cuDNN deterministic
        self.policy.to(self.device)
        self.initial_optimizer = describe_optimizer(self.policy, self.policy.optimizer)  # to notice a replacement
        self._apply_backend_settings()
        saving.check_storable(self)
        if self.env is not None:
            self._prepare_storage()

    def _apply_backend_settings(self) -> None:
        use_triton(self.policy, self.settings.triton)
        round_products(self.policy, torch.bfloat16 if self.settings.bf16 else None)
        self.policy.captured_step.use_cuda_graphs = self.settings.cuda_graphs

    # The environment

    def _make_env(self, env: Any) -> VecEnv:
        """Return `env` as a `VecEnv`, and choose the settings for it."""
        if conversion.needs_building(env):
            with closing(to_vec_env(env)) as sample:
                self.apply_task_defaults(TaskSpec.from_env(sample))
            return to_vec_env(env, self.n_envs)
        venv = to_vec_env(env)
        if "n_envs" in self.explicit_settings and self.n_envs != venv.num_envs:
            raise ValueError(f"n_envs={self.n_envs} needs an environment id or factory; env has {venv.num_envs}")
        self.n_envs = venv.num_envs
        self.apply_task_defaults(TaskSpec.from_env(venv))
        return venv

    def _attach_env(self, env: VecEnv) -> None:
        self.env, self._vec_normalize_env = env, unwrap_vec_normalize(env)
        self.settings = dataclasses.replace(self.settings, n_envs=env.num_envs)
        self.uses_masks = not isinstance(self.action_space, Box) and conversion.has_attribute(env, "action_masks")

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Unlike SB3's, this takes any number of environments, and fits the rollout to it."""
        venv = to_vec_env(env, self.n_envs)
        if self.saved_normalisation is not None:
            venv = self.saved_normalisation.wrap_env(venv)
        check_same_space(self.observation_space, get_observation_space(venv))
        check_same_space(self.action_space, venv.action_space)
        is_resized = venv.num_envs != self.n_envs
        if force_reset or is_resized:
            self._last_obs = None
        self._attach_env(venv)
        self.next_env_seed = None
        if is_resized:
            chosen = self._resolve_for(TaskSpec.from_env(venv), n_envs=venv.num_envs)
            self.settings = dataclasses.replace(self.settings, **{name: chosen[name] for name in self.rollout_settings})

    def close(self) -> None:
        """Close the environment."""
        if self.env is not None:
            self.env.close()

    # Training

    @abstractmethod
    def _prepare_storage(self) -> None:
        """Fit the rollout or replay buffer to the settings, and refuse one that would not fit in memory."""

    @contextmanager
    def _start_learning(
        self, reset_num_timesteps: bool, use_masking: bool, schedule_start: int | None
    ) -> Iterator[None]:
        """Prepare a call to `learn`, and hold its threads."""
        if self.env is None:
            raise ValueError("the model has no environment; pass one to load or to set_env")
        self.check_settings()
        for name, term in (self.settings.extra_losses or {}).items():
            if isinstance(term, Unsaved):
                raise ValueError(f"the model trained with your loss term {name!r}; pass extra_losses or {{}} to load")
        self._attach_env(self.env)
        self._apply_backend_settings()
        self.uses_masks &= use_masking
        state = self.train_state
        if reset_num_timesteps or self._last_obs is None:
            state.start_episodes(self.n_envs, self.device)
            if self.next_env_seed is not None:
                self.env.seed(self.next_env_seed)
        self.next_env_seed = None
        first_step = 0 if reset_num_timesteps else state.step_count
        state.schedule_start = first_step if schedule_start is None else schedule_start
        self._prepare_storage()
        if self.verbose:
            print(self.describe_choices())
        state_size = sum(part.numel() for part in flatten_state(state.memory))
        is_small = should_shard_minibatches(self.policy.network, self.settings.minibatch_size, state_size)
        is_sharded = is_small and self.device.type == "cpu"
        with use_training_threads(self.settings.threads, is_sharded), conversion.report_dead_workers(self.env):
            yield

    def _setup_learn(self, *arguments: Any, **options: Any) -> tuple[int, BaseCallback]:
        result = super()._setup_learn(*arguments, **options)
        # Only after a reset can an environment show that its `action_masks` is a stub.
        self.uses_masks = self.uses_masks and conversion.get_action_masks(self.env) is not None  # type: ignore[arg-type]
        self.policy.requires_masks = self.uses_masks
        self._prepare_storage()
        return result

    def _make_tensor_env(self, monitor: CallbackMonitor, unnormalise: bool = False) -> tuple[VecEnvAdapter, Transition]:
        """Return the environment as tensors, and the transition to continue from."""
        assert self.env is not None
        options = {"needs_infos": monitor.needs_infos, "use_masks": self.uses_masks, "unnormalise": unnormalise}
        env = VecEnvAdapter(self.env, self.policy.input_checker, self.device, monitor.on_env_step, **options)
        state = self.train_state
        flags = state.last_dones, state.last_truncated
        return env, env.make_transition(state.last_observation, state.last_rewards, *flags)

    # Acting

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
        reward: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """As `Policy.predict`. As in SB3, the observation is what the training environment would return."""
        if self.saved_normalisation is not None and self._vec_normalize_env is None:
            self.saved_normalisation.reject_raw_observation(observation)
        return self.train_state.policy.predict(observation, state, episode_start, deterministic, action_masks, reward)

    @property
    def normalisation(self) -> Normalisation | None:
        """The current statistics of the `VecNormalize` that the model was trained under, if any."""
        if self._vec_normalize_env is None:
            return self.saved_normalisation
        return Normalisation.from_wrapper(self._vec_normalize_env, self.observation_space)

    def normalize(self, observation: Any) -> Any:
        """Return a raw observation as `predict` takes it. Only a model trained under `VecNormalize` changes it."""
        normalisation = self.normalisation
        return observation if normalisation is None else normalisation(observation)

    # Checkpoints

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []

    def save(self, path: Any, exclude: Names = None, include: Names = None, resumable: bool = False) -> None:
        """Write a checkpoint atomically.

        :param exclude: settings, counters or optimisers (`"policy.optimizer"`) to leave out. What rebuilds the
            network is always kept.
        :param include: further attributes of the model to keep, if they are plain data. It overrides `exclude`.
        :param resumable: add the recurrent state, generators, environment state and any replay buffer.
        """
        saving.save_model(self, path, resumable, exclude, include)

    @classmethod
    def load(
        cls,
        path: Any,
        env: Any = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        *,
        classes: Sequence[Any] = (),
        **overrides: Any,
    ) -> Self:
        """Read a checkpoint. Nothing in it is run or imported.

        :param classes: the user's own classes that the model was built from, such as a core or an extractor.
        :param force_reset: false restores a `resumable` checkpoint's replay buffer, and on our tasks its episodes.
        :param overrides: settings or `policy_kwargs` to change.
        :param custom_objects: the same, or the spaces. As in SB3, a name that the file does not hold is ignored.
        """
        known = {*get_defaults(cls.get_settings_class()), *saving.NETWORK_KEYS}
        overrides = {name: value for name, value in (custom_objects or {}).items() if name in known} | overrides
        overrides |= {"force_reset": force_reset, "print_system_info": print_system_info}
        return loading.load_model(cls, path, env, device, classes, **overrides)

    @classmethod
    def from_checkpoint(cls, saved: loading.Checkpoint, device: Any, overrides: dict[str, Any]) -> Self:
        """Return a model without an environment. `overrides` are settings that replace the saved ones."""
        settings = saved.settings | overrides
        # Without the saved seed, so that loading a model does not seed the process's generators.
        model = cls(saved.policy_class, None, device=device, **settings | {"seed": overrides.get("seed")})
        model.policy_name, model.policy_kwargs = saved.policy_name, saved.policy_kwargs
        model.observation_space, model.action_space = saved.observation_space, saved.action_space
        if excluded := saved.excluded - overrides.keys():
            model.explicit_settings -= excluded
            model.apply_task_defaults(TaskSpec(model.observation_space, model.action_space))
        with limit_parameter_count(saved.contents["weights"], saved.path):
            model._setup_model()
        model.seed, model.explicit_settings = settings["seed"], saved.explicit_settings
        for name, value in saved.attributes.items():
            setattr(model, name, value)
        loading.load_train_state(model.train_state, saved, model.seed)
        loading.load_parameters(model, saved.contents, exact_match=True)
        model.uses_masks, model.saved_normalisation = saved.uses_masks, saved.normalisation
        model.configure(**{name: getattr(model, name) for name in overrides})
        return model

    def resume(self, saved: loading.Checkpoint, env: Any, force_reset: bool) -> None:
        """Attach `env`. Without `force_reset`, restore the episodes in progress if `saved` and `env` allow that."""
        saved_env_count = self.n_envs
        self.set_env(env)
        if self.seed is not None:
            self.next_env_seed = (self.seed + self.num_timesteps) % 2**31
        episodes = None if force_reset else saved.contents["episodes"]
        if episodes and self.n_envs == saved_env_count and isinstance(self.env, BatchedEnv):
            self.env.load_state_dict(episodes["env"])
            self.train_state.load_episodes(episodes, self._stats_window_size, self.device)

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto") -> None:
        if isinstance(load_path_or_dict, dict):
            super().set_parameters(load_path_or_dict, exact_match, "cpu")
        else:
            loading.load_compatible_parameters(self, load_path_or_dict, exact_match)
