"""One iteration of SAC or DQN, top to bottom: `run_iteration` alternates `collect_steps` and `update_policy`."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.utils import FloatSchedule
from torch import Tensor

from recallrl.agents.collector import PolicyOutput, StepMonitor, collect, make_step_input
from recallrl.agents.defaults import off_policy as defaults
from recallrl.agents.networks.network import Network, NetworkOutput
from recallrl.agents.networks.state import AgentState
from recallrl.agents.off_policy.losses import compute_change_loss, compute_lambda_returns
from recallrl.agents.off_policy.policies import TargetPolicy
from recallrl.agents.off_policy.sequences import Batch, BatchShape, sample_batch
from recallrl.agents.off_policy.settings import OffPolicySettings, parse_train_freq
from recallrl.agents.off_policy.state import OffPolicyState
from recallrl.agents.ppo.terms import LossContext
from recallrl.agents.runtime import Gradient, Runtime, compute_gradient
from recallrl.agents.threads import count_active_threads
from recallrl.common.schedules import compute_annealing_factor
from recallrl.envs.adapters.validation import to_tensor
from recallrl.envs.tensor_env import Observations, TensorEnv, Transition

Logs = dict[str, Tensor]
LossSettings = dict[str, Any]
Loss = tuple[Tensor, Logs, NetworkOutput]
Metrics = dict[str, float]
Normalise = Callable[[Observations], Observations]

ITERATION_STEPS = 500  # of all environments together
STATISTICS_SAMPLE_SIZE = 512


class Method(ABC):
    """What differs between the algorithms. It has no state of its own."""

    loss_settings: tuple[str, ...] = ("gamma", "trace_lambda", "n_steps", "prediction_coef")
    """The settings that `compute_loss` reads."""

    compute_loss: Callable[..., Loss]
    """A static method of (policy, batch, loss settings, *loss inputs). It draws no random numbers."""

    @classmethod
    @torch.enable_grad()
    def compute_gradient(
        cls,
        policy: TargetPolicy,
        parameters: tuple[Tensor, ...],
        extra_losses: dict[str, Any] | None,
        batch: Batch,
        settings: LossSettings,
        *inputs: Tensor,
    ) -> Gradient:
        """Add the user's terms to the loss, and return its gradient."""
        loss, logs, output = cls.compute_loss(policy, batch, settings | {"extra_losses": extra_losses}, *inputs)
        for name, function in (extra_losses or {}).items():
            logs[name] = function(LossContext(policy.network, batch, output))  # type: ignore[arg-type]
            loss = loss + logs[name]
        return compute_gradient(loss, logs | {"loss": loss}, parameters)

    @abstractmethod
    def sample_noise(self, t: int, previous: np.ndarray | None, state: Any, settings: Any) -> np.ndarray:
        """Return what the head needs to choose the actions of step `t` of a round."""

    @abstractmethod
    def make_loss_inputs(self, batch: Batch, state: Any, settings: Any) -> tuple[np.ndarray, ...]:
        """Return the random numbers and changing coefficients of the loss."""

    @abstractmethod
    def should_update_target(self, state: Any, settings: Any) -> bool:
        """Called after each gradient step."""

    def finish_step(self, state: Any, settings: Any) -> None:  # noqa: B027
        """Called after each step of the environments."""

    @abstractmethod
    def finish_iteration(self, logs: Metrics, state: Any, settings: Any) -> Metrics:
        """Return `logs` with the algorithm's own."""


class LoopContext(NamedTuple):
    """What stays the same during an iteration."""

    method: Method
    state: OffPolicyState
    env: TensorEnv  # without `VecNormalize`, whose statistics change while steps wait in the replay buffer
    normalise: Normalise  # applies its current statistics
    runtime: Runtime
    monitor: StepMonitor


def run_iteration(context: LoopContext, transition: Transition, get_settings: Callable[[], Any]) -> Metrics | None:
    """Take about `ITERATION_STEPS` steps with their updates. Return the logs, or None if a callback stops training."""
    state, settings = context.state, get_settings()
    warmup_size, has_statistics = defaults.choose_warmup_size(settings, state), bool(len(state.reward_scaler.history))
    # No update precedes the first statistics, even if the replay buffer was loaded.
    missing_count = max(0, warmup_size - len(state.replay)) or (0 if has_statistics else warmup_size)
    last_step = min(state.step_count + min(missing_count or ITERATION_STEPS, ITERATION_STEPS), state.last_step)
    transitions, log_rows = [transition], []
    while state.step_count < last_step:
        collected, state.memory = collect_steps(context, transitions[-1], settings)
        if context.monitor.should_stop:
            return None
        transitions += collected
        settings = get_settings()  # a callback may have changed them
        state.progress_remaining = 1 - state.step_count / state.last_step
        if has_statistics and len(state.replay) >= warmup_size:
            log_rows += update_policy(context, len(collected) * settings.n_envs, settings)
    logs = summarise_updates(log_rows, state, settings)
    update_statistics(context, transitions[1:], settings)
    return context.method.finish_iteration(logs, state, settings)


def collect_steps(
    context: LoopContext, transition: Transition, settings: OffPolicySettings
) -> tuple[list[Transition], AgentState]:
    """Act for `train_freq`, and store the steps. Return their transitions, and the recurrent state after them."""
    method, state, env, normalise, runtime, monitor = context
    state.policy.set_training_mode(False)
    act = runtime.capture(choose_actions, state.policy.network, use_cuda_graphs=settings.cuda_graphs)
    count, unit = parse_train_freq(settings.train_freq)
    last_episode, transitions, noise = state.episode_count + count, [], None
    until_last_episode = itertools.takewhile(lambda _: state.episode_count < last_episode, itertools.count())
    steps = range(count) if unit == "step" else until_last_episode

    def act_step(t: int, transition: Transition, memory: AgentState) -> PolicyOutput:
        nonlocal noise
        noise = method.sample_noise(t, noise, state, settings)
        inputs = transition._replace(observations=normalise(transition.observations), final_observations=None)
        return act(inputs, memory, noise)

    def store_step(_: int, previous: Transition, output: PolicyOutput, transition: Transition) -> None:
        state.replay.add(previous, output.actions, transition)
        transitions.append(transition)
        method.finish_step(state, settings)

    return transitions, collect(env, act_step, store_step, transition, state.memory, steps, monitor)[1]


def choose_actions(network: Network, transition: Transition, state: AgentState, noise: Tensor) -> PolicyOutput:
    inputs = make_step_input(transition.observations, transition.observed_rewards, transition.dones)
    actions, output = network.act(inputs, state, noise, transition.action_masks)
    return PolicyOutput(actions, network.head.to_env_actions(actions), output.state, transition.dones)


def update_policy(context: LoopContext, collected_steps: int, settings: OffPolicySettings) -> list[Logs]:
    """Take the gradient steps that are due after `collected_steps`, and return the logs of each."""
    method, state, policy, runtime = context.method, context.state, context.state.policy, context.runtime
    policy.set_training_mode(True)
    policy.target.requires_grad_(False)  # a user's `policy.requires_grad_(True)` also reaches it
    step = runtime.prepare_gradient_step(policy.optimizer, compute_learning_rate(state, settings), settings.cuda_graphs)
    constants = policy, step.parameters, settings.extra_losses or None
    compute = runtime.capture(type(method).compute_gradient, *constants, use_cuda_graphs=settings.cuda_graphs)
    loss_settings = {name: np.asarray(getattr(settings, name)).item() for name in method.loss_settings}
    log_rows = []
    for _ in range(defaults.choose_update_count(settings, collected_steps)):
        batch = sample_training_batch(state, settings, context.env.device, context.normalise)
        gradient = compute(batch, loss_settings, *method.make_loss_inputs(batch, state, settings))
        step.apply_gradients([gradient.vector], settings.max_grad_norm)
        log_rows.append(dict(zip(gradient.log_names, gradient.log_values.clone(), strict=True)))
        state.update_count += 1
        if method.should_update_target(state, settings):
            policy.update_target(settings.tau)
    runtime.check_gradient()  # before diverged weights can act
    return log_rows


def sample_training_batch(
    state: OffPolicyState, settings: OffPolicySettings, device: torch.device, normalise: Normalise = dict
) -> Batch:
    """Return a batch with normalised observations and scaled rewards. The rewards that the memory reads stay raw."""
    batch = sample_batch(state.replay, get_batch_shape(state, settings), state.rng, device)
    assert isinstance(batch.inputs.observations, dict)
    return batch._replace(
        inputs=batch.inputs._replace(observations=normalise(batch.inputs.observations)),
        rewards=state.reward_scaler.scale(batch.rewards) if settings.scale_rewards else batch.rewards,
    )


def get_batch_shape(state: OffPolicyState, settings: OffPolicySettings) -> BatchShape:
    return defaults.choose_batch_shape(settings, state.replay.longest_episode, state.policy.options.horizon)


def get_reward_scale(state: OffPolicyState, settings: OffPolicySettings) -> float:
    return state.reward_scaler.std if settings.scale_rewards else 1.0


def compute_learning_rate(state: OffPolicyState, settings: OffPolicySettings) -> float:
    learning_rate = FloatSchedule(settings.learning_rate)(max(state.progress_remaining, 0))
    if not settings.anneal or callable(settings.learning_rate):  # a user's schedule replaces ours
        return learning_rate
    annealing = compute_annealing_factor(state.get_remaining_fraction(state.step_count - settings.n_envs))
    return learning_rate * annealing * defaults.compute_continuation_factor(state)


def update_statistics(context: LoopContext, transitions: list[Transition], settings: OffPolicySettings) -> None:
    """Update the reward scale and the input statistics. They describe the whole buffer, which the updates read."""
    state, device = context.state, context.env.device
    rewards, dones = (torch.stack([getattr(step, name) for step in transitions]) for name in ("rewards", "dones"))
    state.reward_scaler.update(rewards, dones, settings.gamma)
    *samples, sampled_rewards = state.replay.sample_steps(STATISTICS_SAMPLE_SIZE, state.rng)
    observations = [{name: to_tensor(array, device) for name, array in arrays.items()} for arrays in samples]
    state.policy.update_statistics(*map(context.normalise, observations), to_tensor(sampled_rewards, device))


def summarise_updates(log_rows: list[Logs], state: OffPolicyState, settings: OffPolicySettings) -> Metrics:
    if not log_rows:
        return {}
    means = torch.stack([torch.stack([row[name] for row in log_rows if name in row]).mean() for name in log_rows[0]])
    logs = dict(zip(log_rows[0], means.tolist(), strict=True))
    logs |= {"learning_rate": compute_learning_rate(state, settings), "n_updates": state.update_count}
    logs |= {"sequence_length": get_batch_shape(state, settings).length, "threads": count_active_threads()}
    return {f"train/{name}": value for name, value in logs.items()}


# The parts of a loss that both algorithms have


def compute_targets(batch: Batch, values: Tensor, settings: LossSettings, is_on_policy: Tensor | None = None) -> Tensor:
    """Return the target of each step's action value, given the policy's `values`. All are [T · B].

    :param is_on_policy: where this is false, the step's rewards do not propagate to earlier steps.
    """
    shape, traces = batch.inputs.shape, settings["trace_lambda"]
    if is_on_policy is not None:
        traces = traces * is_on_policy.view(shape)
    outcomes = batch.rewards, values.detach().view(shape), batch.terminated, batch.continues
    return compute_lambda_returns(*outcomes, settings["gamma"], traces, settings["n_steps"]).flatten()


def compute_prediction_loss(policy: TargetPolicy, batch: Batch, encoded: Tensor, memory_features: Tensor) -> Tensor:
    actions = policy.network.head.encode_actions(batch.actions).view(*batch.inputs.shape, -1)
    predicted = policy.predictor(torch.cat([memory_features, actions], dim=-1))
    return compute_change_loss(predicted, encoded, batch.weights * batch.continues)
