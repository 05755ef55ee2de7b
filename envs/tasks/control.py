"""Classic control without velocities: Gymnasium's environments, and batched versions that are tested against them."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from recallrl.common.jit import compile_cached
from recallrl.envs.task import Task

OBSERVED_INDICES = {"CartPole-v1": [0, 2], "Pendulum-v1": [0, 1], "MountainCarContinuous-v0": [0]}


class WithoutVelocity(gym.Env):
    """The Gymnasium environment `source`, with only its positions observed."""

    metadata = {"render_modes": ["human", "rgb_array"], "render_fps": 30}  # noqa: RUF012

    def __init__(self, source: str, render_mode: str | None = None) -> None:
        self.source_env: Any = gym.make(source, render_mode=render_mode).unwrapped
        self.observed_indices = OBSERVED_INDICES[source]
        self.render_mode, self.action_space = render_mode, self.source_env.action_space
        space: Any = self.source_env.observation_space
        self.observation_space = gym.spaces.Box(space.low[self.observed_indices], space.high[self.observed_indices])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        observation, info = self.source_env.reset(seed=seed, options=options)
        return observation[self.observed_indices], info

    def step(self, action: Any) -> Any:
        observation, *rest = self.source_env.step(action)
        return observation[self.observed_indices], *rest

    def render(self) -> Any:
        return self.source_env.render()

    def close(self) -> None:
        self.source_env.close()


class ClassicControl(Task):
    """A batched task that reads its spaces and constants from the Gymnasium environment `source`."""

    source: str

    def __init__(self) -> None:
        env = WithoutVelocity(self.source)
        self.physics = env.source_env
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.max_steps = gym.spec(self.source).max_episode_steps or 0

    def get_observation(self) -> np.ndarray:
        return self.state["body"].take(OBSERVED_INDICES[self.source], axis=1).astype(np.float32)


class CartPole(ClassicControl):
    source = "CartPole-v1"

    def __init__(self) -> None:
        super().__init__()
        names = "force_mag gravity length masspole total_mass tau x_threshold theta_threshold_radians"
        self.constants = np.array([getattr(self.physics, name) for name in names.split()])

    def sample_initial_state(self, row_count: int) -> dict[str, np.ndarray]:
        return {"body": self.rng.uniform(-0.05, 0.05, (row_count, 4))}

    def advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _step_carts(self.state["body"], actions, self.constants)


@compile_cached
def _step_carts(bodies: np.ndarray, actions: np.ndarray, constants: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Integrate `bodies` in place; return rewards and terminations. In numpy this is slower than acting."""
    force, gravity, length, pole_mass, total_mass, tau, max_position, max_angle = constants
    terminated = np.empty(len(bodies), np.bool_)
    for row, body in enumerate(bodies):
        _, velocity, angle, angular_velocity = body
        cos, sin = math.cos(angle), math.sin(angle)
        acceleration = (force * (2 * actions[row] - 1) + pole_mass * length * angular_velocity**2 * sin) / total_mass
        effective_length = length * (4 / 3 - pole_mass * cos**2 / total_mass)
        angular_acceleration = (gravity * sin - cos * acceleration) / effective_length
        body[0] += tau * velocity
        body[1] += tau * (acceleration - pole_mass * length * angular_acceleration * cos / total_mass)
        body[2] += tau * angular_velocity
        body[3] += tau * angular_acceleration
        terminated[row] = abs(body[0]) > max_position or abs(body[2]) > max_angle
    return np.ones(len(bodies)), terminated


class Pendulum(ClassicControl):
    source = "Pendulum-v1"

    def sample_initial_state(self, row_count: int) -> dict[str, np.ndarray]:
        return {"body": self.rng.uniform([-np.pi, -1], [np.pi, 1], (row_count, 2))}

    def advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        physics, (angle, angular_velocity) = self.physics, self.state["body"].T
        torque = actions[:, 0].clip(-physics.max_torque, physics.max_torque)
        cost = ((angle + np.pi) % (2 * np.pi) - np.pi) ** 2 + 0.1 * angular_velocity**2 + 0.001 * torque**2
        angular_acceleration = 1.5 * physics.g / physics.l * np.sin(angle) + 3 * torque / (physics.m * physics.l**2)
        angular_velocity += physics.dt * angular_acceleration
        angular_velocity[:] = angular_velocity.clip(-physics.max_speed, physics.max_speed)
        angle += physics.dt * angular_velocity
        return -cost, np.zeros(len(cost), dtype=bool)

    def get_observation(self) -> np.ndarray:
        angle = self.state["body"][:, 0]
        return np.stack([np.cos(angle), np.sin(angle)], axis=1, dtype=np.float32)


class MountainCar(ClassicControl):
    source = "MountainCarContinuous-v0"

    def sample_initial_state(self, row_count: int) -> dict[str, np.ndarray]:
        return {"body": self.rng.uniform([-0.6, 0], [-0.4, 0], (row_count, 2))}

    def advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        physics, (position, velocity) = self.physics, self.state["body"].T
        acceleration = actions[:, 0].clip(-1, 1) * physics.power - 0.0025 * np.cos(3 * position)
        velocity[:] = (velocity + acceleration).clip(-physics.max_speed, physics.max_speed)
        position[:] = (position + velocity).clip(physics.min_position, physics.max_position)
        velocity[(position == physics.min_position) & (velocity < 0)] = 0
        terminated = (position >= physics.goal_position) & (velocity >= physics.goal_velocity)
        return 100 * terminated - 0.1 * actions[:, 0].astype(float) ** 2, terminated
