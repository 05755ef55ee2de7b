"""The one collection loop of every algorithm: act, step, store."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from torch import Tensor

from recallrl.agents.networks.memory import NetworkInput
from recallrl.agents.networks.state import AgentState, map_state
from recallrl.envs.tensor_env import Observations, TensorEnv, Transition


class PolicyOutput(NamedTuple):
    """One acting step of B environments. The next step may overwrite these tensors."""

    actions: Tensor  # in the action head's units
    env_actions: Tensor  # in the environment's units
    state: AgentState
    state_resets: Tensor  # the rows whose state was emptied before this step
    log_probs: Tensor | None = None
    values: Tensor | None = None
    episode_terms: Tensor | None = None


class StepMonitor(Protocol):
    """Follows the loop on behalf of callbacks."""

    should_stop: bool
    is_passive: bool
    """True if nothing changes the model between two steps."""

    def on_action(self, t: int, transition: Transition, output: PolicyOutput) -> None: ...


def collect(
    env: TensorEnv,
    act: Callable[[int, Transition, AgentState], PolicyOutput],
    store: Callable[[int, Transition, PolicyOutput, Transition], None],
    transition: Transition,
    state: AgentState,
    steps: Iterable[int],
    monitor: StepMonitor,
) -> tuple[Transition, AgentState]:
    """Take `steps` from `transition` and `state`, and return the pair to continue from."""
    for t in steps:
        output = act(t, transition, state)
        monitor.on_action(t, transition, output)
        next_transition = env.step(output.env_actions)
        store(t, transition, output, next_transition)
        transition, state = next_transition, output.state
        if monitor.should_stop:
            break
    return transition, map_state(Tensor.clone, state)


def make_step_input(observations: Observations, previous_rewards: Tensor, state_resets: Tensor) -> NetworkInput:
    """Return the network's input for one step, from tensors [B, ...]."""
    return NetworkInput(observations, (1, len(state_resets)), state_resets[None], previous_rewards[None])
