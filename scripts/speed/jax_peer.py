"""The fastest known peer on a CPU: recurrent PPO on CartPole without velocity, compiled by XLA as one program.

A standalone script that needs only jax, and runs on the device that JAX_PLATFORMS selects. It prints one JSON object.
"""

import argparse
import json
import statistics
import time
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

Array = Any
GAMMA, LAMBDA, CLIP, ENT_COEF, VF_COEF = 0.99, 0.9, 0.2, 0.01, 0.5
REWARD = 0.02  # per step, so that values are near 1
ITERATIONS = 30
LEARNING_RATE, BETA1, BETA2, EPSILON, MAX_GRAD_NORM = 2e-3, 0.9, 0.999, 1e-5, 0.5


class RolloutState(NamedTuple):
    physics: Array  # [(position, velocity, angle, angular velocity), B]
    episode_steps: Array
    hidden: Array


def init_weights(key: Array, width: int) -> dict[str, Array]:
    shapes = {"encoder": (2, width), "inputs": (width, 3 * width), "recurrent": (width, 3 * width)}
    shapes |= {"actor": (width, width), "logits": (width, 2), "critic": (width, width), "value": (width, 1)}
    weights = {}
    for layer_key, (name, shape) in zip(jax.random.split(key, len(shapes)), shapes.items(), strict=True):
        scale = 0.01 if name == "logits" else shape[0] ** -0.5
        weights[name] = scale * jax.random.normal(layer_key, shape), jnp.zeros(shape[1])
    return weights


def forward(weights: dict[str, Array], hidden: Array, observations: Array, starts: Array) -> tuple[Array, ...]:
    """Return the state, log-probabilities and values of a dense layer, a GRU, and heads with one hidden layer each."""

    def apply_layer(name: str, x: Array) -> Array:
        matrix, bias = weights[name]
        return x @ matrix + bias

    def step_gru(hidden: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        inputs, start = step
        hidden = jnp.where(start[:, None], 0, hidden)
        x_reset, x_update, x_new = jnp.split(inputs, 3, -1)
        h_reset, h_update, h_new = jnp.split(apply_layer("recurrent", hidden), 3, -1)
        candidate = jnp.tanh(x_new + jax.nn.sigmoid(x_reset + h_reset) * h_new)
        update_gate = jax.nn.sigmoid(x_update + h_update)
        hidden = update_gate * hidden + (1 - update_gate) * candidate
        return hidden, hidden

    inputs = apply_layer("inputs", jax.nn.relu(apply_layer("encoder", observations)))
    hidden, features = jax.lax.scan(step_gru, hidden, (inputs, starts))
    logits = apply_layer("logits", jax.nn.relu(apply_layer("actor", features)))
    values = apply_layer("value", jax.nn.relu(apply_layer("critic", features)))
    return hidden, jax.nn.log_softmax(logits), values[..., 0]


def get_observations(state: RolloutState) -> tuple[Array, Array]:
    return jnp.stack([state.physics[0], 10 * state.physics[2]], axis=-1), state.episode_steps == 0


def sample_initial_physics(key: Array, count: int) -> Array:
    return jax.random.uniform(key, (4, count), minval=-0.05, maxval=0.05)


def select_log_probs(log_probs: Array, actions: Array) -> Array:
    return jnp.take_along_axis(log_probs, actions[..., None], -1)[..., 0]


def collect_step(weights: dict[str, Array], state: RolloutState, key: Array) -> tuple[RolloutState, tuple[Array, ...]]:
    action_key, reset_key = jax.random.split(key)
    observations, starts = get_observations(state)
    hidden, (log_probs,), (values,) = forward(weights, state.hidden, observations[None], starts[None])
    actions = jax.random.categorical(action_key, log_probs)

    _, velocity, angle, angular_velocity = state.physics
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    force = (10 * (2 * actions - 1) + 0.05 * angular_velocity**2 * sin) / 1.1
    angular_acceleration = (9.8 * sin - cos * force) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
    physics = state.physics + 0.02 * jnp.stack(
        [velocity, force - 0.05 * angular_acceleration * cos / 1.1, angular_velocity, angular_acceleration]
    )
    dones = (abs(physics[0]) > 2.4) | (abs(physics[2]) > 0.2095) | (state.episode_steps == 499)
    physics = jnp.where(dones, sample_initial_physics(reset_key, len(dones)), physics)
    state = RolloutState(physics, jnp.where(dones, 0, state.episode_steps + 1), hidden)
    return state, (observations, starts, actions, select_log_probs(log_probs, actions), values, dones)


def accumulate_advantage(carry: tuple[Array, Array], step: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
    (advantage, next_value), (value, done) = carry, step
    advantage = REWARD + GAMMA * ~done * (next_value + LAMBDA * advantage) - value
    return (advantage, value), advantage


def compute_loss(weights: dict[str, Array], hidden: Array, batch: list[Array]) -> Array:
    observations, starts, actions, old_log_probs, advantages, returns = batch
    _, log_probs, values = forward(weights, hidden, observations, starts)
    ratio = jnp.exp(select_log_probs(log_probs, actions) - old_log_probs)
    advantages = (advantages - advantages.mean()) / advantages.std()
    surrogate = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages)
    entropy = -(jnp.exp(log_probs) * log_probs).sum(-1)
    return (VF_COEF * (values - returns) ** 2 - surrogate - ENT_COEF * entropy).mean()


def apply_adam(weights: Any, moments: Any, gradients: Any) -> tuple[Any, Any]:
    """Clip the global norm of `gradients`, and return the weights and (step, mean, mean square) after one Adam step."""
    norm = jnp.sqrt(sum(jnp.sum(gradient**2) for gradient in jax.tree.leaves(gradients)))
    scale, step = MAX_GRAD_NORM / jnp.maximum(norm, MAX_GRAD_NORM), moments[0] + 1
    means = jax.tree.map(lambda m, g: BETA1 * m + (1 - BETA1) * scale * g, moments[1], gradients)
    squares = jax.tree.map(lambda v, g: BETA2 * v + (1 - BETA2) * (scale * g) ** 2, moments[2], gradients)

    def update_weight(weight: Array, mean: Array, square: Array) -> Array:
        return weight - LEARNING_RATE * mean / (1 - BETA1**step) / (jnp.sqrt(square / (1 - BETA2**step)) + EPSILON)

    return jax.tree.map(update_weight, weights, means, squares), (step, means, squares)


def run_iteration(sizes: argparse.Namespace, carry: Any, key: Array) -> tuple[Any, Array]:
    (weights, moments), initial_state = carry
    acting_key, order_key = jax.random.split(key)
    step_keys = jax.random.split(acting_key, sizes.n_steps)
    state, rollout = jax.lax.scan(partial(collect_step, weights), initial_state, step_keys)
    *inputs, values, dones = rollout
    observations, starts = get_observations(state)
    (last_values,) = forward(weights, state.hidden, observations[None], starts[None])[2]
    _, advantages = jax.lax.scan(accumulate_advantage, (0 * last_values, last_values), (values, dones), reverse=True)

    def train_minibatch(train_state: Any, env_indices: Array) -> tuple[Any, None]:
        weights, moments = train_state
        batch = [array[:, env_indices] for array in (*inputs, advantages, advantages + values)]
        gradients = jax.grad(compute_loss)(weights, initial_state.hidden[env_indices], batch)
        return apply_adam(weights, moments, gradients), None

    shuffle = jax.vmap(lambda key: jax.random.permutation(key, sizes.n_envs))
    minibatches = shuffle(jax.random.split(order_key, sizes.n_epochs)).reshape(-1, sizes.batch_size // sizes.n_steps)
    train_state, _ = jax.lax.scan(train_minibatch, (weights, moments), minibatches)
    return (train_state, state), dones.sum()


def train(sizes: argparse.Namespace, key: Array) -> Array:
    """Return the number of episodes that ended in each iteration."""
    weights_key, reset_key, key = jax.random.split(key, 3)
    weights, count = init_weights(weights_key, sizes.width), sizes.n_envs
    physics = sample_initial_physics(reset_key, count)
    state = RolloutState(physics, jnp.zeros(count, int), jnp.zeros((count, sizes.width)))
    zeros = jax.tree.map(jnp.zeros_like, weights)
    start = (weights, (jnp.zeros(()), zeros, zeros)), state
    return jax.lax.scan(partial(run_iteration, sizes), start, jax.random.split(key, ITERATIONS))[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("n_envs", "n_steps", "batch_size", "n_epochs", "width", "repeats"):
        parser.add_argument(name, type=int)
    sizes = parser.parse_args()
    compiled = jax.jit(partial(train, sizes)).lower(jax.random.key(0)).compile()
    steps, seconds = sizes.n_envs * sizes.n_steps, []
    for seed in range(sizes.repeats):
        start_time = time.perf_counter()
        episode_counts = compiled(jax.random.key(seed)).block_until_ready()
        seconds.append(time.perf_counter() - start_time)
    speed = ITERATIONS * steps / statistics.median(seconds)
    print(json.dumps({"steps_per_second": speed, "last_episode_length": steps / float(episode_counts[-5:].mean())}))


if __name__ == "__main__":
    main()
