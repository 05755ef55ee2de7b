"""The environments and measurements that fixtures/write_format_2.py and test_format_2.py share.

expected.npz holds what these functions returned at commit c4e52d4, so their results must not change.
"""

from functools import partial

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.callbacks import BaseCallback

from recallrl.agents import MemoryDQN, MemoryPPO, MemorySAC
from recallrl.envs import make_env

ALGORITHMS = {"ppo": MemoryPPO, "sac": MemorySAC, "dqn": MemoryDQN}
STEP_COUNT, RESET_STEP = 12, 7


class RandomEnv(gym.Env):
    """Random observations and rewards, in episodes of 7 steps."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.step_count = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.step_count += 1
        return self.observation_space.sample(), self.np_random.random(), False, self.step_count == 7, {}


class RandomWalkEnv(RandomEnv):
    """The vector changes by small increments, because `observation_changes` ignores entries that jump."""

    def reset(self, *, seed=None, options=None):
        self.position, info = super().reset(seed=seed)
        return self.position, info

    def step(self, action):
        target, *outcome = super().step(action)
        self.position = self.position + (target - self.position) / 32
        return self.position, *outcome


class MaskedEnv(RandomEnv):
    """Every third action is invalid, with an offset that changes at each step."""

    def action_masks(self):
        return (np.arange(self.action_space.n) + self.step_count) % 3 > 0

    def step(self, action):
        assert self.action_masks()[action]
        return super().step(action)


VECTOR, TORQUES = Box(-3, 5, (3,)), Box(np.float32([-2, 0]), np.float32([2, 10]))
NESTED = Dict(position=VECTOR, parts=Tuple([Discrete(3, start=1), Dict(flags=MultiBinary(2))]))

ENV_FACTORIES = {
    "ppo-hybrid": partial(RandomWalkEnv, VECTOR, Discrete(3)),
    "ppo-hybrid-board": partial(RandomEnv, MultiDiscrete([3] * 9), MultiDiscrete([3, 3])),
    "ppo-anchor-slots-masks": partial(MaskedEnv, Discrete(5), Discrete(8)),
    "ppo-gated-anchor-minigrid": partial(gym.make, "minigrid:MiniGrid-GoToDoor-5x5-v0", agent_view_size=3),
    "ppo-workspace-nested-joint": partial(RandomEnv, NESTED, MultiDiscrete([2, 3])),
    "ppo-lstm-two-layers-ragged": partial(RandomEnv, MultiDiscrete([2, 4]), MultiDiscrete([2, 5, 3])),
    "ppo-gru-colours-multibinary": partial(RandomEnv, Box(0, 255, (2, 2, 3), np.uint8), MultiBinary(3)),
    "ppo-attention-float64-gaussian": partial(RandomWalkEnv, Box(1e9, 1e9 + 1, (2,), np.float64), TORQUES),
    "ppo-ssm-sde-squashed": partial(RandomWalkEnv, VECTOR, TORQUES),
    "ppo-delta-vec-normalize": partial(RandomWalkEnv, VECTOR, TORQUES),
    "ppo-last-extractor": partial(RandomEnv, Dict(position=VECTOR, code=Discrete(3)), Discrete(3)),
    "ppo-mean-schedule": partial(RandomEnv, VECTOR, Discrete(3)),
    "ppo-none": partial(RandomEnv, Discrete(4), Discrete(3)),
    "ppo-gru-cnn": partial(RandomEnv, Box(0, 255, (36, 36, 1), np.uint8), Discrete(3)),
    "ppo-gru-float-frames": partial(RandomEnv, Box(0, 1, (1, 36, 36)), Discrete(3)),
    "ppo-lstm-policy": partial(RandomEnv, VECTOR, TORQUES),
    "sac-hybrid": partial(RandomWalkEnv, VECTOR, TORQUES),
    "sac-gru-sde": partial(RandomEnv, NESTED, TORQUES),
    "sac-none": partial(RandomEnv, VECTOR, TORQUES),
    "dqn-hybrid": partial(RandomWalkEnv, VECTOR, Discrete(3)),
    "dqn-lstm-masks-target": partial(MaskedEnv, Discrete(5), Discrete(8)),
    "dqn-gru-joint": partial(RandomEnv, MultiBinary(4), MultiDiscrete([2, 3])),
}

RESUMABLE_ENV_FACTORIES = {
    "ppo-novelty": partial(make_env, "recallrl/CueRecall-v0", 2, delay=28, distractors=0.0),
    "ppo-slots-separate-critic": partial(make_env, "recallrl/CueRecall-v0", 2, delay=28, symbols=8),
    "sac": partial(make_env, "recallrl/PendulumNoVelocity-v0", 2),
    "dqn": partial(make_env, "recallrl/CueRecall-v0", 2, delay=28, symbols=8),
}


def get_algorithm(name):
    return ALGORITHMS[name.partition("-")[0]]


def flatten_state(state):
    return np.concatenate([np.zeros(0, np.float32), *(np.asarray(part).ravel() for part in state)])


def get_observation(space, inputs, step, key="observation"):
    """Rebuild the observation at `step` from `inputs`, which has an array for each leaf of `space`."""
    if isinstance(space, Dict):
        return {name: get_observation(part, inputs, step, f"{key}.{name}") for name, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(get_observation(part, inputs, step, f"{key}.{index}") for index, part in enumerate(space))
    return inputs[key][step]


def record_predictions(model, space, inputs):
    """The actions, flat states and PPO values for `inputs`. Even steps are deterministic, and odd steps sampled."""
    state, outputs = None, {}
    critic_state = tuple(inputs[key] for key in sorted(inputs) if key.startswith("critic_state."))
    for step in range(STEP_COUNT):
        observation, is_start = get_observation(space, inputs, step), step in (0, RESET_STEP)
        if hasattr(model, "normalize"):
            observation = model.normalize(observation)
        options = {name: inputs[name][step] for name in ("reward", "action_masks") if name in inputs}
        # predict_values has no reward argument, so it does not apply to a policy with previous_reward.
        if hasattr(model.policy, "predict_values") and "reward" not in options and state is not None:
            tensor, states = model.policy.obs_to_tensor(observation)[0], RNNStates(state, critic_state or state)
            with torch.no_grad():
                value = model.policy.predict_values(tensor, states, [is_start])
            outputs.setdefault("values", []).append(value.item())
        torch.manual_seed(step)
        action, state = model.predict(observation, state, is_start, deterministic=step % 2 == 0, **options)
        outputs.setdefault("actions", []).append(np.array(action))
        outputs.setdefault("states", []).append(flatten_state(state))
    return outputs


def summarize_optimizer(model):
    """A sorted row for each parameter: its size, its sum, and the sorted absolute sums of its optimiser state."""
    rows = []
    for parameter in model.policy.parameters():
        tensors = model.policy.optimizer.state.get(parameter, {}).values()
        sums = sorted(torch.as_tensor(tensor).double().abs().sum().item() for tensor in tensors)
        rows.append([parameter.numel(), parameter.double().sum().item(), *[0.0] * (3 - len(sums)), *sums])
    return {"optimizer": sorted(rows), "counters": [model.num_timesteps, model._n_updates]}


class StepRecorder(BaseCallback):
    """Records the callback variables that do not depend on sampled actions."""

    def __init__(self):
        super().__init__()
        self.outputs = {}

    def _on_step(self):
        variables = self.locals
        if isinstance(self.model, MemoryPPO) and self.n_calls == 1:
            states = variables["lstm_states"]
            self.outputs["first_observation"] = np.array(variables["obs_tensor"].tolist())
            self.outputs["first_values"] = np.array(variables["values"].tolist())
            self.outputs["first_states"] = flatten_state([*states.pi, *states.vf])
        if not isinstance(self.model, MemoryPPO) and self.n_calls <= 8:  # before the first update
            self.outputs.setdefault("next_actions", []).append(np.array(variables["actions"]))
            self.outputs.setdefault("next_observations", []).append(np.array(variables["new_obs"]))
        if variables["dones"][0]:
            self.outputs.setdefault("episode_end", [self.num_timesteps, variables["infos"][0]["episode"]["l"]])
        return True

    def _on_rollout_end(self):
        if (bonus := self.logger.name_to_value.get("train/novelty_bonus")) is not None:
            self.outputs.setdefault("novelty_bonus", bonus)


def record_continuation(model):
    """Train a resumable fixture until its current episodes have ended. Its off-policy agents act without noise."""
    recorder = StepRecorder()
    model.learn(32, recorder, reset_num_timesteps=False)
    return recorder.outputs
