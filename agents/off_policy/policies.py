"""The policies of the off-policy algorithms: an acting network, auxiliary layers and a target network."""

import copy
import math
from functools import partial
from typing import Any, ClassVar

import torch
from gymnasium import spaces
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from recallrl.agents.networks.action_memory import make_output_layer
from recallrl.agents.networks.heads import GaussianHead, make_policy_head
from recallrl.agents.networks.memory import Memory
from recallrl.agents.networks.network import HeadFactory, Network, NetworkOutput, make_critic_memory
from recallrl.agents.networks.options import PolicyOptions
from recallrl.agents.policy import Policy
from recallrl.common.checks import check_counts
from recallrl.memory_cores import set_group
from recallrl.memory_cores.linear import Linear

LOG_STD_RANGE = (-10.0, 2.0)
INITIAL_TEMPERATURE = 0.003  # scaled returns have a standard deviation of about 1, so one step's reward is about 0.01
TEMPERATURE_LR_MULTIPLIER = 3.0


class SquashedHead(GaussianHead):
    """tanh of a Gaussian whose standard deviation depends on the features, through gSDE or a separate layer."""

    def __init__(self, features_dim: int, space: spaces.Box, options: PolicyOptions, use_sde: bool = False) -> None:
        super().__init__(features_dim, space, options, use_sde)
        self.spread = None
        if not use_sde:
            self.spread = Linear(features_dim, self.feedback_dim, bias=False)  # `log_std` is its bias
            nn.init.zeros_(self.spread.weight)
            set_group(self.spread, "weight", weight_decay=True, muon=False)

    def forward(self, features: Tensor, masks: Tensor | None = None) -> Tensor:
        if self.spread is None:
            return super().forward(features)
        log_std = (self.log_std + self.spread(features)).clamp(*LOG_STD_RANGE)
        return torch.stack([self.linear(features), log_std], dim=1)


class TwinCritics(nn.Module):
    """Two estimates of Q(memory, action).

    Every hidden layer is normalised, which bounds the values of actions that are absent from the replay buffer.
    """

    def __init__(self, features_dim: int, action_dim: int, options: PolicyOptions) -> None:
        super().__init__()
        sizes = [options.layer_width] * 2 if options.net_arch is None else options.get_hidden_layers("qf")
        if not sizes:
            raise ValueError('the critics need a hidden layer; give net_arch as a list, or with the key "qf"')
        self.twins = nn.ModuleList(_make_critic(features_dim, action_dim, sizes, options) for _ in range(2))

    def forward(self, memory_features: Tensor, actions: Tensor) -> Tensor:
        """Return both estimates, [2, N]."""
        joined = torch.cat([memory_features, actions], dim=-1)
        return torch.stack([twin(joined).view(-1) for twin in self.twins])


def _make_critic(features_dim: int, action_dim: int, sizes: list[int], options: PolicyOptions) -> nn.Sequential:
    layers: list[nn.Module] = []
    width = features_dim + action_dim
    for size in sizes:
        check_counts(net_arch=size)
        hidden = Linear(width, size)
        if not layers:
            # Larger action weights, so that the features do not dominate.
            nn.init.normal_(hidden.weight[:, -action_dim:], std=action_dim**-0.5 / 2)
        layers += [hidden, nn.LayerNorm(size), (options.activation_fn or nn.ReLU)()]
        width = size
    return nn.Sequential(*layers, make_output_layer(width, 1))


class DuelingNetwork(Network):
    """A network whose head outputs each action's advantage, with a state-value layer."""

    def __init__(self, observation_space: spaces.Space, options: PolicyOptions, make_head: HeadFactory) -> None:
        super().__init__(observation_space, options, make_head)
        self.value = make_output_layer(self.head.linear.in_features, 1)

    def forward(self, *args: Any, **kwargs: Any) -> NetworkOutput:
        output = self.run_actor(*args, **kwargs)
        return output._replace(values=self.value(output.features).view(-1))


class ChangePredictor(nn.Sequential):
    """Predicts the change of the encoded observation from a memory's features and an action."""

    def __init__(self, memory: Memory, action_dim: int, width: int) -> None:
        hidden = Linear(memory.features_dim + action_dim, width, relu=True)
        super().__init__(hidden, Linear(width, memory.encoder.features_dim))


class TargetPolicy(Policy):
    """A subclass builds `network` and `predictor`, and then calls `add_target`."""

    predictor: ChangePredictor
    online_name: str  # the submodule that `target` tracks

    def get_memories(self) -> list[Memory]:
        return self.network.get_memories()

    def add_target(self) -> None:
        self.target = copy.deepcopy(self.get_submodule(self.online_name)).requires_grad_(False)

    @torch.no_grad()
    def update_target(self, tau: float) -> None:
        torch._foreach_lerp_(list(self.target.parameters()), list(getattr(self, self.online_name).parameters()), tau)

    def update_statistics(self, observations: PyTorchObs, next_observations: PyTorchObs, rewards: Tensor) -> None:
        """Update the statistics that standardise inputs, and copy them to `target`."""
        for memory in self.get_memories():
            memory.update_statistics(observations, rewards, (observations, next_observations))
        for target, online in zip(self.target.buffers(), getattr(self, self.online_name).buffers(), strict=True):
            target.copy_(online)


class SACPolicy(TargetPolicy):
    """An actor, and two critics that read its memory or a separate one. The target covers only the critics."""

    action_space: spaces.Box
    online_name = "critics"
    default_options: ClassVar[dict[str, Any]] = {"squash_output": True}

    def _build_layers(self, options: PolicyOptions) -> None:
        if not options.squash_output:
            raise ValueError("MemorySAC needs squash_output: without bounds, its entropy bonus would be unbounded")
        make_head = partial(SquashedHead, space=self.action_space, options=options, use_sde=self.use_sde)
        self.network = Network(self.observation_space, options, make_head)
        self.critic_memory = make_critic_memory(self.observation_space, options, self.network)
        memory, action_dim = self.get_memories()[-1], self.network.head.feedback_dim
        self.critics = TwinCritics(memory.features_dim, action_dim, options)
        self.predictor = ChangePredictor(memory, action_dim, options.layer_width)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(INITIAL_TEMPERATURE)))
        set_group(self, "log_temperature", weight_decay=False, rate_share=TEMPERATURE_LR_MULTIPLIER)
        self.add_target()

    def get_memories(self) -> list[Memory]:
        return [self.network.memory] if self.critic_memory is None else [self.network.memory, self.critic_memory]


class DQNPolicy(TargetPolicy):
    """The action head's scores are advantages, and the policy takes the best allowed action."""

    network: DuelingNetwork
    online_name = "network"
    is_greedy = True  # epsilon-greedy exploration belongs to training only

    def _build_layers(self, options: PolicyOptions) -> None:
        if options.critic_memory != "shared":
            raise ValueError("MemoryDQN has one network, so critic_memory does not apply to it")
        make_head = partial(make_policy_head, space=self.action_space, options=options)
        self.network = DuelingNetwork(self.observation_space, options, make_head)
        self.predictor = ChangePredictor(self.network.memory, self.network.head.feedback_dim, options.layer_width)
        self.add_target()
