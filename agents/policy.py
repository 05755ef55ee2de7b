"""A network behind SB3's policy interface, which maps arrays to actions. Each algorithm subclasses it."""

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor, nn

from recallrl.acceleration.capture import CapturedFunction
from recallrl.agents.networks.memory import NetworkInput
from recallrl.agents.networks.network import Network
from recallrl.agents.networks.options import PolicyOptions, translate_policy_kwargs
from recallrl.agents.networks.state import AgentState, flatten_state, map_state, unflatten_state
from recallrl.agents.optimizer import make_optimizer
from recallrl.agents.settings import Schedule
from recallrl.common.spaces import ARRAY_SPACES
from recallrl.envs.adapters.validation import InputChecker

MISSING_MASKS_MESSAGE = (
    "this policy was trained with action masks, but predict got action_masks=None, as it does from SB3's "
    "evaluate_policy and EvalCallback. Pass action_masks= (all true to allow every action), or use "
    "recallrl.agents.evaluate, sb3_contrib.common.maskable.evaluation.evaluate_policy or MaskableEvalCallback"
)


def run_acting_step(
    network: Network,
    state_template: AgentState,
    observations: dict[str, Tensor],
    starts: Tensor | None,
    rewards: Tensor | None,
    noise: Tensor | None,
    masks: Tensor | None,
    *flat_state: Tensor,
) -> tuple[Tensor, ...]:
    """Return the actions in the environment's units, followed by the flat next state."""
    inputs = NetworkInput(observations, (1, len(next(iter(observations.values())))), starts, rewards)
    actions, output = network.act(inputs, unflatten_state(state_template, flat_state), noise, masks)
    return network.head.to_env_actions(actions), *flatten_state(output.state)


class Policy(BasePolicy):
    """A subclass's `_build_layers` assigns `network`, which may be replaced at any time."""

    network: Network
    captured_step: CapturedFunction
    requires_masks = False
    """Whether training used action masks, in which case `predict` needs them too."""
    default_options: ClassVar[dict[str, Any]] = {}
    is_greedy = False  # if true, `predict` ignores `deterministic`
    _dropped_state: tuple[Any, Any] = (None, None)
    _output_views: tuple[Any, Any] = (None, None)

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        use_sde: bool = False,
        **policy_kwargs: Any,
    ) -> None:
        BasePolicy.__init__(self, observation_space, action_space)
        if not isinstance(action_space, ARRAY_SPACES):
            raise ValueError(f"unsupported action space {action_space}; use Box, Discrete, MultiDiscrete, MultiBinary")
        self.policy_kwargs, self.use_sde = self.default_options | policy_kwargs, use_sde
        self.options = PolicyOptions(**translate_policy_kwargs(self.policy_kwargs))
        self.input_checker = InputChecker(observation_space, action_space)
        self._build_layers(self.options)
        self.optimizer = make_optimizer(self, self.options, lr_schedule(1))

    @abstractmethod
    def _build_layers(self, options: PolicyOptions) -> None: ...

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "network":
            self._bind_network()

    def _bind_network(self) -> None:
        """Rebuild the attributes that are derived from `network`."""
        state = self.network.initial_actor_state(1)
        self.state_shapes = [part.shape[1:] for part in flatten_state(state)]
        template = map_state(lambda _: 0, state)  # an immutable constant, so that a replay does no unflattening
        use_cuda_graphs = "captured_step" in vars(self) and self.captured_step.use_cuda_graphs
        self.captured_step = CapturedFunction(run_acting_step, self.network, template, use_cuda_graphs=use_cuda_graphs)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        spaces_ = {"observation_space": self.observation_space, "action_space": self.action_space}
        return {**spaces_, "lr_schedule": self._dummy_schedule, "use_sde": self.use_sde, **self.policy_kwargs}

    def set_training_mode(self, mode: bool) -> None:
        """As `train(mode)`, whose attribute assignments would take a percent or two of an iteration."""
        layers = list(self.modules())
        if any(type(layer).train is not nn.Module.train for layer in layers):
            return super().set_training_mode(mode)
        for layer in layers:
            vars(layer)["training"] = mode

    def _predict(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("a recurrent policy needs its state; call predict")

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
        reward: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """Return the action for one observation or a batch, and the state to pass to the next call.

        :param reward: the reward of the previous step, for a policy with `previous_reward`.
        """
        if self.training:
            self.set_training_mode(False)
        if action_masks is None and self.requires_masks:
            raise ValueError(MISSING_MASKS_MESSAGE)
        # sb3-contrib's maskable `evaluate_policy` discards the returned state, which would reset the memory on every
        # step. It passes one `episode_start` array throughout, all true at first, so the state is kept under that.
        loop_key = None
        if state is None and action_masks is not None and isinstance(episode_start, np.ndarray):
            if episode_start.all():
                loop_key = episode_start
            elif episode_start is self._dropped_state[0]:
                loop_key, state = self._dropped_state

        checker = self.input_checker
        observations, batch_shape = checker.check_observations(observation)
        rows = batch_shape[0] if batch_shape else 1
        if state is None:
            flat_state = [part.numpy(force=True) for part in flatten_state(self.network.initial_actor_state(rows))]
            if reward is None or self.options.encoder_version > 1:  # there is no previous step, so `reward` is ignored
                episode_start, reward = np.ones(rows, bool), np.zeros(rows)
        else:
            shapes, expected = [part.shape for part in state], [(rows, *shape) for shape in self.state_shapes]
            if shapes != expected:
                raise ValueError(f"the state has shapes {shapes}, but {rows} observation(s) need {expected}")
            flat_state = [np.asarray(part, np.float32) for part in state]

        starts = rewards = None
        if episode_start is not None:
            flags = checker.check_row_values("episode_start", episode_start, rows, bool)
            starts = flags if np.count_nonzero(flags) else None
        if self.options.previous_reward and reward is not None:
            rewards = checker.check_row_values("reward", reward, rows, np.float32)
        masks = None if action_masks is None else checker.check_masks(action_masks, rows)
        noise = None if deterministic or self.is_greedy else self.network.head.sample_noise((rows,)).numpy(force=True)

        step = self.captured_step
        with step.lock:  # the next call may overwrite the outputs
            outputs = step(observations, starts, rewards, noise, masks, *flat_state)
            cached_outputs, arrays = self._output_views
            if outputs is not cached_outputs:  # replays return the same tensors, and `Tensor.numpy` is slow
                arrays = [output.numpy(force=True) for output in outputs]
                self._output_views = outputs if outputs[0].is_cpu else None, arrays
            actions, next_state = checker.to_action_array(arrays[0]), tuple([array.copy() for array in arrays[1:]])
        if loop_key is not None:
            self._dropped_state = loop_key, next_state
        return actions if batch_shape else actions[0, ...], next_state
