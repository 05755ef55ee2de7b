"""Runs SB3's callbacks inside the collection loop, with the `locals` that SB3's own algorithms provide."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from torch import Tensor

from recallrl.agents.collector import PolicyOutput
from recallrl.agents.networks.state import flatten_state, map_state
from recallrl.agents.train_state import TrainState
from recallrl.envs.adapters.vec_env import VecStep
from recallrl.envs.tensor_env import Transition

ActingStep = tuple[int, Transition, PolicyOutput]  # the index in the rollout, the policy's input and its output
MakeLocals = Callable[[Any, ActingStep, np.ndarray], dict[str, Any]]


class CallbackMonitor:
    """Records each step in the training state, and shows it to `callback`.

    Two attributes of a callback make collection faster. `is_passive = True` promises that on a step it neither changes
    the model nor reads the policy's outputs, and `needs_infos = False` that it does not read `infos`.
    """

    def __init__(self, state: TrainState, callback: BaseCallback, make_locals: MakeLocals) -> None:
        self.state, self.make_locals = state, make_locals
        is_empty = type(callback) is ConvertCallback and callback.callback is None  # SB3's stand-in for None
        self.callback = None if is_empty else callback
        self.is_passive = is_empty or getattr(callback, "is_passive", False)
        self.needs_infos = not is_empty and getattr(callback, "needs_infos", True)
        self.should_stop = False

    def on_action(self, t: int, transition: Transition, output: PolicyOutput) -> None:
        self.acting_step = t, transition, output

    def on_env_step(self, step: VecStep) -> None:
        self.state.count_steps(len(step.dones))
        if self.callback is not None:
            variables = {"new_obs": step.observation, "rewards": step.rewards, "dones": step.dones}
            variables |= {"infos": step.infos, "finished_episodes": step.episodes}
            if not self.is_passive:
                variables |= self.make_locals(self.state.policy, self.acting_step, step.actions)
            self.callback.update_locals(variables)
            self.should_stop = not self.callback.on_step()
        self.state.record_step(step)  # afterwards, since a callback expects `_last_obs` to precede `new_obs`


def make_ppo_locals(policy: Any, step: ActingStep, clipped_actions: np.ndarray) -> dict[str, Any]:
    """Return `RecurrentPPO`'s variables. Tensors are cloned, since the next step overwrites `output`."""
    t, transition, output = step
    assert output.values is not None and output.log_probs is not None
    actions = clipped_actions
    if isinstance(policy.action_space, spaces.Box):
        unclipped = policy.network.head.to_env_actions(output.actions, clip=False)
        actions = unclipped.numpy(force=True).reshape(clipped_actions.shape).copy()
    observations = {name: tensor.clone() for name, tensor in transition.observations.items()}
    state = map_state(Tensor.clone, output.state)
    actor_state = flatten_state(state._replace(critic=None))
    return {
        "n_steps": t,
        "obs_tensor": policy.to_sb3_observation(observations.get("", observations)),
        "episode_starts": output.state_resets.to(torch.float32),
        "actions": actions,
        "clipped_actions": clipped_actions,
        "values": output.values.unsqueeze(1).clone(),
        "log_probs": output.log_probs.clone(),
        "lstm_states": RNNStates(actor_state, flatten_state(state.critic or ()) or actor_state),
    }


def make_off_policy_locals(policy: Any, step: ActingStep, actions: np.ndarray) -> dict[str, Any]:
    return {"actions": actions, "buffer_actions": step[-1].actions.numpy(force=True).copy()}
