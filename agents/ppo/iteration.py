"""One iteration of PPO, top to bottom: collect a rollout, compute its targets, update the policy."""

import math
from contextlib import ExitStack
from functools import reduce
from typing import Any, NamedTuple

import torch
from stable_baselines3.common.utils import FloatSchedule
from torch import Tensor
from torch.nn import functional as F

from recallrl.acceleration.capture import CapturedFunction
from recallrl.acceleration.thread_pool import run_parallel, thread_pool
from recallrl.agents.collector import PolicyOutput, StepMonitor, collect, make_step_input
from recallrl.agents.defaults import schedules
from recallrl.agents.networks.action_scale import vary_noise_scale
from recallrl.agents.networks.encoders import ObservationEncoder
from recallrl.agents.networks.heads import CategoricalHead, GaussianHead, correlate_noise
from recallrl.agents.networks.network import ActorCritic
from recallrl.agents.networks.state import AgentState, map_state
from recallrl.agents.novelty import hash_observations, mask_clocks
from recallrl.agents.ppo import losses
from recallrl.agents.ppo.buffer import RolloutBuffer
from recallrl.agents.ppo.losses import Coefficients, Targets
from recallrl.agents.ppo.minibatches import Minibatch, MinibatchSampler, count_shards, select_shard
from recallrl.agents.ppo.settings import PPOSettings
from recallrl.agents.ppo.state import PPOState
from recallrl.agents.ppo.terms import TERMS, LossContext
from recallrl.agents.runtime import Gradient, Runtime, compute_gradient
from recallrl.agents.threads import count_active_threads
from recallrl.common.schedules import compute_annealing_factor
from recallrl.envs.tensor_env import TensorEnv, Transition
from recallrl.optimizers.gradient_step import DivergedError

MIN_VALUE_ROWS = 16
HORIZON_RATIO = 10  # of the episodic critic to the discounted one

# Collection


def collect_rollout(
    env: TensorEnv,
    transition: Transition,
    buffer: RolloutBuffer,
    state: PPOState,
    settings: PPOSettings,
    runtime: Runtime,
    monitor: StepMonitor,
) -> AgentState:
    """Fill `buffer` with the steps that follow `transition`, and return the recurrent state after them."""
    state.policy.set_training_mode(False)
    network = state.policy.network
    act = runtime.capture(choose_actions, network, use_cuda_graphs=settings.cuda_graphs)
    evaluate = runtime.capture(estimate_values, network, use_cuda_graphs=settings.cuda_graphs)
    noise = sample_action_noise(state, settings, buffer.n_steps, env.device)
    is_lifelong = torch.arange(env.num_envs, device=env.device) < int(settings.lifelong_share * env.num_envs)

    def act_step(t: int, transition: Transition, memory: AgentState) -> PolicyOutput:
        if transition.final_observations is not None:
            transition = transition._replace(final_observations=None)  # so that one capture serves every step
        return act(transition, memory, is_lifelong, noise[t])

    def store_step(t: int, _: Transition, output: PolicyOutput, transition: Transition) -> None:
        buffer.store(t, output, transition)
        if transition.final_observations is not None and settings.bootstrap_time_limits is not False:
            buffer.final_values[t] = estimate_final_values(evaluate, transition, output.state)

    buffer.start(transition, state.memory)
    with ExitStack() as stack:
        for function in (act, evaluate) if monitor.is_passive else ():
            stack.enter_context(function.assume_unchanged(constant_weights=True))
        transition, memory = collect(
            env, act_step, store_step, transition, state.memory, range(buffer.n_steps), monitor
        )
        state_resets = find_state_resets(transition, is_lifelong)
        buffer.values[-1], terms = evaluate(transition.observations, transition.observed_rewards, state_resets, memory)
        buffer.episode_terms[-1] = 0 if terms is None else terms
    return memory


def sample_action_noise(state: PPOState, settings: PPOSettings, n_steps: int, device: torch.device) -> list[Tensor]:
    """Return the noise of each step. gSDE holds one sample for several steps."""
    head, period = state.policy.network.head, 1
    if settings.use_sde:
        period = settings.sde_sample_freq if settings.sde_sample_freq > 0 else n_steps
    generator = state.make_generator(device)
    noise = head.sample_noise((math.ceil(n_steps / period), settings.n_envs), generator)
    if isinstance(head, GaussianHead) and head.needs_scale_limit:
        noise = vary_noise_scale(noise, head.scale.max(), generator)
    elif isinstance(head, GaussianHead) and not settings.use_sde:
        correlation = schedules.choose_noise_correlation(state.task_statistics, settings.noise_correlation)
        noise = correlate_noise(noise, correlation) if correlation else noise
    return [sample for sample in noise for _ in range(period)]


def find_state_resets(transition: Transition, is_lifelong: Tensor) -> Tensor:
    """A lifelong environment keeps its state when a time limit ends its episode."""
    return transition.dones & ~(transition.truncated & is_lifelong)


def choose_actions(
    network: ActorCritic, transition: Transition, state: AgentState, is_lifelong: Tensor, noise: Tensor
) -> PolicyOutput:
    state_resets, head = find_state_resets(transition, is_lifelong), network.head
    inputs = make_step_input(transition.observations, transition.observed_rewards, state_resets)
    actions, output = network.act_with_critic(inputs, state, noise, transition.action_masks)
    estimates = head.log_prob(output.parameters, actions), output.values, output.episode_terms
    return PolicyOutput(actions, head.to_env_actions(actions), output.state, state_resets, *estimates)


def estimate_values(network: ActorCritic, observations: Any, rewards: Tensor, resets: Tensor, state: AgentState) -> Any:
    output = network(make_step_input(observations, rewards, resets), state)
    return output.values, output.episode_terms


def estimate_final_values(evaluate: CapturedFunction, transition: Transition, state: AgentState) -> Tensor:
    """Return the values [B] of the final observations, with the state before its reset. Valid where truncated."""
    observations, rewards, truncated = transition.final_observations, transition.observed_rewards, transition.truncated
    assert observations is not None
    if truncated.is_cpu:  # where finding the rows costs less than evaluating them all
        rows = truncated.nonzero()[:, 0]
        row_count = max(1 << (len(rows) - 1).bit_length(), MIN_VALUE_ROWS)  # each shape is captured separately
        if row_count < len(truncated):
            rows = F.pad(rows, (0, row_count - len(rows)))
            observations = {name: tensor[rows] for name, tensor in observations.items()}
            state = map_state(lambda tensor: tensor[rows], state)
            values = evaluate(observations, rewards[rows], truncated.new_zeros(row_count), state)[0]
            return torch.zeros_like(rewards).index_copy_(0, rows, values)
    return evaluate(observations, rewards, torch.zeros_like(truncated), state)[0]


# Targets


def compute_targets(buffer: RolloutBuffer, state: PPOState, settings: PPOSettings) -> tuple[Targets, dict[str, float]]:
    """Update the statistics of the task, its rewards and its advantages. Return the targets and the logs."""
    transitions, dones, values, statistics = buffer.transitions, buffer.dones, buffer.values[:-1], state.task_statistics
    network, is_real, truncated = state.policy.network, ~transitions.is_padding[1:], transitions.truncated[1:]
    actions = network.head.to_env_actions(buffer.actions) if isinstance(network.head, GaussianHead) else None
    ages = statistics.update(
        buffer.rewards.where(is_real, buffer.rewards.median()), dones & is_real, truncated, actions
    )
    task_rewards, (rewards, logs) = buffer.rewards, add_novelty_bonus(buffer, state, settings)
    if settings.scale_rewards:
        state.reward_scaler.update(rewards, dones, settings.gamma)
        task_rewards, rewards = map(state.reward_scaler.scale, (task_rewards, rewards))

    if weight := schedules.choose_bootstrap_weight(statistics, settings.bootstrap_time_limits):
        rewards = torch.where(truncated, rewards + weight * settings.gamma * buffer.final_values, rewards)
    advantages = losses.compute_advantages(rewards, buffer.values, dones, settings.gamma, settings.gae_lambda)
    returns = advantages + values

    remaining_times = episode_returns = torch.zeros_like(values)
    if network.episode_value is not None:
        # This critic looks further ahead, at what evaluation measures: no bonus, and nothing after a time limit.
        gamma, gae_lambda = settings.gamma ** (1 / HORIZON_RATIO), settings.gae_lambda ** (1 / HORIZON_RATIO)
        times = losses.compute_remaining_times(ages, statistics.max_episode_length, gamma)
        episode_values = losses.compute_episode_values(buffer.episode_terms, times)
        episode_advantages = losses.compute_advantages(task_rewards, episode_values, dones, gamma, gae_lambda)
        remaining_times, episode_returns = times[:-1], episode_advantages + episode_values[:-1]
        ratio = advantages.std(correction=0) / episode_advantages.std(correction=0).clamp(min=1e-12)
        advantages = advantages + settings.episode_advantage_coef * ratio.clamp(max=1) * episode_advantages

    if settings.normalize_advantage and settings.advantage_window:
        advantages = advantages - losses.compute_weighted_mean(advantages, is_real)
        variance = losses.compute_weighted_mean(advantages.square(), is_real).item()
        state.advantage_variances = [*state.advantage_variances, variance][-settings.advantage_window :]
        advantages = advantages / state.advantage_scale
    inverse_frequencies = 1 / buffer.duplicates[1] if settings.barrier_coef else torch.ones_like(values)
    targets = Targets(
        log_probs=buffer.log_probs,
        values=values,
        advantages=advantages,
        returns=returns,
        weights=is_real.float(),
        rewards=losses.standardise_rewards(transitions.observed_rewards[1:]),
        inverse_frequencies=inverse_frequencies / inverse_frequencies.mean(),
        remaining_times=remaining_times,
        episode_returns=episode_returns,
    )
    return Targets(*map(Tensor.flatten, targets)), logs


def add_novelty_bonus(buffer: RolloutBuffer, state: PPOState, settings: PPOSettings) -> tuple[Tensor, dict[str, float]]:
    """Return the rewards with the bonus, and the logs."""
    statistics, starts = state.task_statistics, buffer.transitions.dones
    if not schedules.should_reward_novelty(statistics, settings.novelty_bonus):
        return buffer.rewards, {}
    masked = mask_clocks(buffer.transitions.observations, starts)
    is_novel = state.novelty.update(buffer.hashes if masked is None else hash_observations(masked), starts)
    statistics.update_novelty(is_novel, buffer.dones, buffer.rewards)
    first_step = state.step_count - is_novel.numel()
    remaining = state.get_remaining_fraction(first_step)
    if settings.novelty_steps:
        remaining = max(0, 1 - first_step / settings.novelty_steps)
    bonus = schedules.choose_novelty_bonus(statistics, settings.novelty_bonus, settings.novelty_fraction, remaining)
    return buffer.rewards + bonus * is_novel, {"novelty_bonus": bonus}


# Update


class LossSettings(NamedTuple):
    coefficients: Tensor  # `Coefficients`
    term_weights: dict[str, Tensor]  # of the active `TERMS`
    normalize_advantage: bool  # within the minibatch


def update_policy(
    buffer: RolloutBuffer, targets: Targets, state: PPOState, settings: PPOSettings, runtime: Runtime
) -> dict[str, float]:
    """Run the epochs, then update the input statistics. Return the logs."""
    network = state.policy.network
    learning_rate, coefficients, term_weights = evaluate_schedules(targets, state, settings)
    values = torch.tensor([*coefficients, *term_weights.values()]).to(targets.values.device, non_blocking=True)
    coefficient_tensor, weight_tensor = values.split([len(coefficients), len(term_weights)])
    is_per_minibatch = bool(settings.normalize_advantage and not settings.advantage_window)
    loss_settings = LossSettings(
        coefficient_tensor, dict(zip(term_weights, weight_tensor, strict=True)), is_per_minibatch
    )
    means = run_epochs(buffer, targets, state, settings, runtime, learning_rate, loss_settings)
    errors = targets.returns - targets.values
    means["explained_variance"] = 1 - errors.var(correction=0) / targets.returns.var(correction=0)
    if isinstance(network.head, GaussianHead):
        means["std"] = network.head.log_std.detach().exp().mean()
    # After the epochs, so that they standardise inputs as acting did.
    consecutive = buffer.sample_consecutive_observations() if state.policy.options.observation_changes else None
    network.update_statistics(buffer.flat_observations, buffer.transitions.observed_rewards[1:], consecutive)

    logs = dict(zip(means, torch.stack(list(means.values())).tolist(), strict=True))
    if not math.isfinite(logs["loss"]):
        raise DivergedError
    runtime.check_gradient()
    logs |= {"learning_rate": learning_rate, "clip_range": coefficients.clip_range}
    if settings.clip_range_vf is not None:
        logs["clip_range_vf"] = coefficients.clip_range_vf
    return logs | {"gradient_horizon": buffer.chunk_length, "threads": count_active_threads()}


def evaluate_schedules(
    targets: Targets, state: PPOState, settings: PPOSettings
) -> tuple[float, Coefficients, dict[str, float]]:
    """Return the learning rate, PPO's coefficients and the weights of the active `TERMS` for this update."""
    network, progress = state.policy.network, max(state.progress_remaining, 0)
    learning_rate, exploration = FloatSchedule(settings.learning_rate)(progress), 1.0
    if settings.anneal:
        # At the rollout's first step, so that the last update does not have a rate of zero.
        annealing = compute_annealing_factor(state.get_remaining_fraction(state.step_count - len(targets.values)))
        if settings.anneal_exploration:
            exploration = schedules.compute_exploration_factor(annealing)
        if not callable(settings.learning_rate):  # a user's schedule replaces ours
            learning_rate *= annealing
            if isinstance(network.head, CategoricalHead) and not settings.advantage_window:
                entropy = -targets.log_probs.mean().item()
                learning_rate *= schedules.compute_convergence_factor(entropy, state.update_count)
    policy_scale = 1.0  # the terms that shape the policy keep their proportion to this rollout's advantages
    if settings.normalize_advantage and settings.advantage_window:
        policy_scale = state.advantage_variances[-1] ** 0.5 / state.advantage_scale
    exploration *= policy_scale
    coefficients = Coefficients(
        clip_range=FloatSchedule(settings.clip_range)(progress),
        clip_range_vf=math.inf if settings.clip_range_vf is None else FloatSchedule(settings.clip_range_vf)(progress),
        ent_coef=float(settings.ent_coef * exploration),
        vf_coef=float(settings.vf_coef),
        kl_coef=float(settings.kl_coef * policy_scale),
    )
    term_weights = {
        name: float(weight * (exploration if term.is_exploration else 1))
        for name, term in TERMS.items()
        if (weight := getattr(settings, term.weight_setting)) and term.is_applicable(network)
    }
    return learning_rate, coefficients, term_weights


def run_epochs(
    buffer: RolloutBuffer,
    targets: Targets,
    state: PPOState,
    settings: PPOSettings,
    runtime: Runtime,
    learning_rate: float,
    loss_settings: LossSettings,
) -> dict[str, Tensor]:
    """Take a gradient step for each minibatch, and return the means of their logs. Only `target_kl` reads a value."""
    state.policy.set_training_mode(True)
    network, device = state.policy.network, targets.values.device
    step = runtime.prepare_gradient_step(state.policy.optimizer, learning_rate, settings.cuda_graphs)
    constants = network, step.parameters, settings.extra_losses or None
    functions = [
        runtime.capture(compute_shard_gradient, *constants, use_cuda_graphs=settings.cuda_graphs, shard_index=index)
        for index in range(thread_pool.size)
    ]
    # A user's encoder may use batch statistics, images seldom repeat, and a GPU needs fixed shapes.
    deduplicate = device.type == "cpu" and all(
        isinstance(encoder, ObservationEncoder) and not encoder.image_names for encoder in network.get_encoders()
    )
    sampler = MinibatchSampler(buffer, targets, deduplicate, with_final_state=bool(settings.consistency_penalty))
    generator, log_rows, exceeds_target_kl = state.make_generator(device), [], False
    with ExitStack() as stack:
        for function in functions:
            stack.enter_context(function.assume_unchanged())
        for _ in range(settings.n_epochs):
            state.update_count += 1
            for batch in sampler.sample_epoch(settings.minibatch_size, generator):
                gradients = compute_gradients(functions, batch, loss_settings)
                names = gradients[0].log_names
                log_rows.append(reduce(torch.add, [gradient.log_values for gradient in gradients]).clone())
                if settings.target_kl is not None:
                    exceeds_target_kl = bool(log_rows[-1][names.index("approx_kl")] > 1.5 * settings.target_kl)
                if exceeds_target_kl:
                    break
                step.apply_gradients([gradient.vector for gradient in gradients], settings.max_grad_norm)
            if exceeds_target_kl:
                break
    return dict(zip(names, torch.stack(log_rows).mean(dim=0), strict=True))


def compute_gradients(functions: list[CapturedFunction], batch: Minibatch, settings: LossSettings) -> list[Gradient]:
    """Return gradients that add up to the minibatch's: one for each thread if the function is captured, else one."""
    shard_count = count_shards(batch, len(functions))
    if shard_count > 1:
        replays = [functions[index].bind(batch, settings, index, shard_count) for index in range(shard_count)]
        if all(replays):
            return run_parallel(replays)  # type: ignore[arg-type]
    return [functions[0](batch, settings, 0, 1)]


@torch.enable_grad()
def compute_shard_gradient(
    network: ActorCritic,
    parameters: tuple[Tensor, ...],
    extra_losses: dict[str, Any] | None,
    batch: Minibatch,
    settings: LossSettings,
    shard_index: int,
    shard_count: int,
) -> Gradient:
    targets, shard_weight = batch.targets, None
    if settings.normalize_advantage:
        advantages = losses.standardise_advantages(targets.advantages, targets.weights)
        batch = batch._replace(targets=targets._replace(advantages=advantages))
    if shard_count > 1:
        batch = select_shard(batch, shard_index, shard_count)
        shard_weight = batch.targets.weights.sum() / targets.weights.sum().clamp(min=1)
    return compute_gradient(*compute_loss(network, batch, settings, extra_losses), parameters, shard_weight)


def compute_loss(
    network: ActorCritic, batch: Minibatch, settings: LossSettings, extra_losses: dict[str, Any] | None = None
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the weighted sum of all terms, and each term by name."""
    output = network(batch.inputs, batch.state, batch.actions, batch.masks)
    log_probs, entropies = network.head.score(output.parameters, batch.actions)
    loss, statistics = losses.compute_ppo_loss(
        log_probs, entropies, output.values, batch.targets, settings.coefficients
    )
    logs, context = statistics._asdict(), LossContext(network, batch, output)
    for name, weight in settings.term_weights.items():
        logs[name] = TERMS[name].function(context)
        loss = loss + weight * logs[name]
    for name, function in (extra_losses or {}).items():
        logs[name] = function(context)
        loss = loss + logs[name]
    return loss, logs | {"loss": loss}
