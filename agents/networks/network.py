"""An agent's network: a memory and its heads. Acting and replay call the same `forward`, over one step or many."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from gymnasium import spaces
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from recallrl.agents.networks.action_memory import ActionMemory, Board, make_output_layer
from recallrl.agents.networks.extractor_adapter import ExtractorAdapter
from recallrl.agents.networks.heads import ActionHead, CategoricalHead, GaussianHead
from recallrl.agents.networks.memory import Encoder, Memory, NetworkInput, StepPair, get_previous_actions
from recallrl.agents.networks.options import PolicyOptions
from recallrl.agents.networks.state import AgentState
from recallrl.common.checks import check_counts
from recallrl.memory_cores import State
from recallrl.memory_cores.linear import Linear

HeadFactory = Callable[[int], ActionHead]  # builds the action head from the width of its input
CRITIC_CORE_SIZE = PolicyOptions.hidden_size  # the actor's hidden_size may be invalid for a different core


class NetworkOutput(NamedTuple):
    parameters: Tensor  # of the action distribution, [T · B, ...]
    features: Tensor  # the input of the action head, [T · B, width]
    state: AgentState
    values: Tensor | None = None  # [T · B]
    memory_features: Tensor | None = None  # the output of the actor's memory, [T, B, width]
    episode_terms: Tensor | None = None  # [T · B, 2]: the slope and the intercept of the episodic value


def make_hidden_layers(input_dim: int, sizes: list[int], options: PolicyOptions) -> tuple[nn.Module, int]:
    """Return the layers and their output width."""
    is_relu = options.activation_fn in (None, nn.ReLU)
    modules: list[nn.Module] = []
    for size in sizes:
        check_counts(net_arch=size)
        modules.append(Linear(input_dim, size, relu=is_relu))
        if not is_relu:
            modules.append(options.activation_fn())
        input_dim = size
    return modules[0] if len(modules) == 1 else nn.Sequential(*modules), input_dim


def initialise_orthogonally(module: nn.Module, gain: float = 2**0.5) -> None:
    """Apply SB3's initialisation. Never apply it to a core, whose initial values set its time constants."""
    if isinstance(module, ExtractorAdapter):  # pretrained and frozen layers keep their weights
        layers = [layer for layer in module.extractor.modules() if layer not in module.pretrained_layers]
    else:
        layers = list(module.modules())
    for layer in layers:
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer.weight.requires_grad:
            nn.init.orthogonal_(layer.weight, gain)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


class Network(nn.Module):
    """memory -> trunk -> action head: the layers that acting needs, under any algorithm."""

    def __init__(self, observation_space: spaces.Space, options: PolicyOptions, make_head: HeadFactory) -> None:
        super().__init__()
        self.memory = Memory(observation_space, options, make_head(1).feedback_dim)
        self.trunk, width = make_hidden_layers(self.memory.features_dim, options.get_hidden_layers("pi"), options)
        self.head = make_head(width)
        self.action_memory = self.board = None
        if options.action_memory:
            if not isinstance(self.head, CategoricalHead) or self.head.noise_shape[0] > 1:
                raise ValueError("action_memory needs Discrete actions, or MultiDiscrete ones with joint_actions")
            self.action_memory = ActionMemory(self.memory.features_dim, width, self.head.choice_counts)
            action_count, encoded_dim = self.action_memory.action_count, self.memory.encoder.features_dim
            self.board = Board.find(observation_space, action_count, encoded_dim, width)
        if options.ortho_init:
            if isinstance(self.memory.encoder, ExtractorAdapter):
                initialise_orthogonally(self.memory.encoder)
            initialise_orthogonally(self.trunk)
            initialise_orthogonally(self.head.linear, gain=0.01)

    def get_memories(self) -> list[Memory]:
        return [self.memory]

    def get_encoders(self) -> list[Encoder]:
        return list(dict.fromkeys(memory.encoder for memory in self.get_memories()))

    def update_statistics(
        self, observations: PyTorchObs, rewards: Tensor | None = None, consecutive: StepPair | None = None
    ) -> None:
        for memory in self.get_memories():
            memory.update_statistics(observations, rewards, consecutive)

    def initial_actor_state(self, batch_size: int) -> AgentState:
        """Return the empty state for `act` and `run_actor`, which has no critic."""
        slots = None if self.action_memory is None else self.action_memory.initial_state(batch_size)
        return AgentState(slots, self.memory.initial_state(batch_size), None)

    initial_state = initial_actor_state

    def get_core_state(self, state: AgentState) -> State:
        """Return the tensors of `state` that belong to cores."""
        return state.actor.core + (() if state.critic is None else state.critic.core)

    def _encode_actions(self, memory: Memory, inputs: NetworkInput, actions: Tensor | None) -> Tensor | None:
        """Map `actions` [T · B, entries] to [T, B, action_dim], or to None if `memory` does not read actions."""
        if actions is None or not memory.action_dim:
            return None
        return self.head.encode_actions(actions).view(*inputs.shape, -1)

    def run_actor(
        self,
        inputs: NetworkInput,
        state: AgentState,
        actions: Tensor | None = None,
        masks: Tensor | None = None,
        encoded: Tensor | None = None,
    ) -> NetworkOutput:
        """Run the actor only; the next state has no critic. `actions` [T · B, entries] are those of these steps."""
        head, board, slots = self.head, self.board, None
        encoded_actions = self._encode_actions(self.memory, inputs, actions)
        encoded = self.memory.encode(inputs) if encoded is None else encoded
        if self.action_memory is not None:
            assert isinstance(head, CategoricalHead)
            previous_indices = head.decode_action_indices(get_previous_actions(state.actor, encoded_actions))
        if board is not None:
            cells = board.get_cells(inputs)
            encoded = encoded + board.embed_selected_cell(cells, previous_indices, inputs.starts)
        memory_features, actor_state = self.memory(inputs, state.actor, encoded_actions, encoded)
        features = self.trunk(memory_features.flatten(0, 1))
        if self.action_memory is None:
            parameters = head(features, masks)
        else:
            slots = state.action_slots
            scores, slots = self.action_memory(memory_features, features, slots, previous_indices, inputs.starts)
            if board is not None:
                scores = scores + board.query(features).gather(1, cells)
            parameters = head(features, masks, scores)
        return NetworkOutput(parameters, features, AgentState(slots, actor_state, None), None, memory_features)

    forward = run_actor

    def act(
        self, inputs: NetworkInput, state: AgentState, noise: Tensor | None, masks: Tensor | None = None
    ) -> tuple[Tensor, NetworkOutput]:
        """Sample the actions of one step, or take the most likely ones if `noise` is None."""
        return self._sample_actions(self.run_actor(inputs, state, None, masks), noise)

    def _sample_actions(self, output: NetworkOutput, noise: Tensor | None) -> tuple[Tensor, NetworkOutput]:
        actions = self.head.sample(output.parameters, output.features, noise)
        return actions, output._replace(state=self.store_actions(output.state, actions))

    def store_actions(self, state: AgentState, actions: Tensor) -> AgentState:
        """Return `state` with `actions` [B, entries] as the previous action of each memory that reads it."""
        slots, actor, critic = state
        if actor.previous_action is not None:
            actor = actor._replace(previous_action=self.head.encode_actions(actions))
        if critic is not None and critic.previous_action is not None:
            critic = critic._replace(previous_action=self.head.encode_actions(actions))
        return AgentState(slots, actor, critic)


def make_critic_memory(observation_space: spaces.Space, options: PolicyOptions, actor: Network) -> Memory | None:
    """Return the critic's own memory, or None if it shares the actor's."""
    if options.critic_memory == "shared":
        return None
    overrides: dict[str, Any] = {}
    if options.critic_memory == "none":
        overrides = {"core": "none", "hidden_size": actor.memory.features_dim, "n_layers": 1}
    elif options.critic_core is not None:
        overrides = {"core": options.critic_core, "hidden_size": CRITIC_CORE_SIZE, "previous_action": True}
    if overrides:
        options = dataclasses.replace(options, core_kwargs=None, width=options.layer_width, **overrides)
    encoder = actor.memory.encoder if options.share_features_extractor else None
    return Memory(observation_space, options, actor.head.feedback_dim, encoder)


class ActorCritic(Network):
    """A network with a value head, which reads the actor's memory or a separate one."""

    def __init__(self, observation_space: spaces.Space, options: PolicyOptions, make_head: HeadFactory) -> None:
        super().__init__(observation_space, options, make_head)
        self.critic_memory = make_critic_memory(observation_space, options, self)

        self.critic_trunk, width = None, self.head.linear.in_features  # None: the critic shares the actor's trunk
        if options.net_arch is not None or self.critic_memory is not None:
            input_dim = (self.critic_memory or self.memory).features_dim
            self.critic_trunk, width = make_hidden_layers(input_dim, options.get_hidden_layers("vf"), options)
        self.value = Linear(width, 1)
        if isinstance(self.head, GaussianHead):
            for memory in self.get_memories():
                memory.attenuate_action_input()
        self.episode_value = make_output_layer(width, 2) if options.episode_value else None
        if options.ortho_init:
            for encoder in self.get_encoders()[1:]:
                if isinstance(encoder, ExtractorAdapter):
                    initialise_orthogonally(encoder)
            if self.critic_trunk is not None:
                initialise_orthogonally(self.critic_trunk)
            initialise_orthogonally(self.value, gain=1)

    def get_memories(self) -> list[Memory]:
        return [self.memory] if self.critic_memory is None else [self.memory, self.critic_memory]

    def initial_state(self, batch_size: int) -> AgentState:
        critic_state = None if self.critic_memory is None else self.critic_memory.initial_state(batch_size)
        return self.initial_actor_state(batch_size)._replace(critic=critic_state)

    def forward(  # type: ignore[override]
        self, inputs: NetworkInput, state: AgentState, actions: Tensor | None = None, masks: Tensor | None = None
    ) -> NetworkOutput:
        critic_memory, encoded = self.critic_memory, self.memory.encode(inputs)
        output = self.run_actor(inputs, state, actions, masks, encoded)
        memory_features, critic_state = output.memory_features, None
        if critic_memory is not None:
            shared_encoding = encoded if critic_memory.encoder is self.memory.encoder else None
            encoded_actions = self._encode_actions(critic_memory, inputs, actions)
            memory_features, critic_state = critic_memory(inputs, state.critic, encoded_actions, shared_encoding)
        assert memory_features is not None
        features = output.features if self.critic_trunk is None else self.critic_trunk(memory_features.flatten(0, 1))
        state, values = output.state._replace(critic=critic_state), self.value(features).view(-1)
        episode_terms = None if self.episode_value is None else self.episode_value(features)
        return output._replace(state=state, values=values, episode_terms=episode_terms)

    def act_with_critic(
        self, inputs: NetworkInput, state: AgentState, noise: Tensor | None, masks: Tensor | None = None
    ) -> tuple[Tensor, NetworkOutput]:
        """As `act`, but also compute the values and advance the critic's state."""
        return self._sample_actions(self(inputs, state, None, masks), noise)
