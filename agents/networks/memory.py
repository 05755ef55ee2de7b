"""An agent's memory: all layers between the observation and the heads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from recallrl.agents.checkpoint.legacy_encoders import LegacyObservationEncoder, LegacyRewardStandardiser
from recallrl.agents.networks.changes import Changes
from recallrl.agents.networks.encoders import ObservationEncoder
from recallrl.agents.networks.extractor_adapter import ExtractorAdapter
from recallrl.agents.networks.options import PolicyOptions
from recallrl.agents.networks.standardiser import Standardiser
from recallrl.agents.networks.state import MemoryState
from recallrl.memory_cores import Backbone
from recallrl.memory_cores.linear import Linear

CONTINUOUS_ACTION_GAIN = 0.05
Encoder = ObservationEncoder | ExtractorAdapter
StepPair = Sequence[PyTorchObs]  # observations, and their successors

# The classes that encode observations and rewards, by `encoder_version`.
ENCODER_CLASSES: dict[int, tuple[type[ObservationEncoder], type[Standardiser | LegacyRewardStandardiser]]] = {
    1: (LegacyObservationEncoder, LegacyRewardStandardiser),
    2: (ObservationEncoder, Standardiser),
}


class NetworkInput(NamedTuple):
    """The inputs of T steps of B rows."""

    observations: PyTorchObs  # [T · B, ...], or only the unique ones; in a dict, a single array has the name ""
    shape: tuple[int, int]  # T, B
    starts: Tensor | None  # [T, B]: true on the first step of an episode
    rewards: Tensor | None = None  # [T, B]: the reward of the previous step
    inverse_indices: Tensor | None = None  # [T · B]: the index in `observations` of each step's observation

    def expand_to_steps(self, features: Tensor) -> Tensor:
        """Map `features`, which has one row per row of `observations`, to [T, B, size]."""
        if self.inverse_indices is not None:
            features = features.index_select(0, self.inverse_indices)
        return features.view(*self.shape, -1)


def make_backbone(options: PolicyOptions, input_dim: int) -> Backbone:
    core_kwargs = {"hidden_size": options.hidden_size, "horizon": options.horizon, **(options.core_kwargs or {})}
    block_kwargs: dict[str, Any] = {"residual": options.residual, "dropout": options.dropout}
    return Backbone(options.core, input_dim, options.n_layers, core_kwargs=core_kwargs, **block_kwargs)


class Memory(BaseFeaturesExtractor):
    """observation -> encoder (+ its changes, previous action and reward) -> backbone -> features.

    :param action_dim: the width of an action as the head encodes it.
    :param encoder: the encoder of another memory, to be shared.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        options: PolicyOptions | None = None,
        action_dim: int = 0,
        encoder: Encoder | None = None,
    ) -> None:
        if options is None:
            raise ValueError(
                "RecurrentExtractor carries state between steps, which a feed-forward algorithm cannot do; "
                "use WindowExtractor over stacked frames, or MemoryPolicy with MemoryPPO or RecurrentPPO"
            )
        encoder_class, reward_standardiser_class = ENCODER_CLASSES[options.encoder_version]
        self.owns_encoder = encoder is None
        if encoder is None and options.features_extractor_class is not None:
            encoder = ExtractorAdapter(observation_space, options)
        encoder = encoder or encoder_class(observation_space, options.layer_width, not options.normalize_images)
        action_dim = action_dim if options.previous_action else 0
        feedback_dim, width = action_dim + options.previous_reward, encoder.features_dim
        backbone = make_backbone(options, width if options.residual else width + feedback_dim)

        super().__init__(observation_space, backbone.output_dim)
        self.encoder, self.backbone, self.action_dim = encoder, backbone, action_dim
        self.reward_standardiser = reward_standardiser_class(1) if options.previous_reward else None
        self.feedback = None
        if feedback_dim and options.residual:
            # A hidden layer, because the useful feature is often a conjunction of observation, action and reward.
            hidden = Linear(width + feedback_dim, width, relu=True)
            nn.init.normal_(hidden.weight[:, -feedback_dim:])  # larger, so that the observation does not dominate
            self.feedback = nn.Sequential(hidden, Linear(width, width))
        self.changes = None
        if options.observation_changes:
            if not (isinstance(encoder, ObservationEncoder) and encoder.number_scales):
                raise ValueError("observation_changes needs the default encoder and numeric observation features")
            self.changes = Changes(encoder.numbers.in_features, width)

    @torch.no_grad()
    def attenuate_action_input(self) -> None:
        """Start the previous action with small weights. A continuous one is mostly exploration noise at first."""
        if self.feedback is not None:
            hidden: Any = self.feedback[0]
            hidden.weight[:, self.encoder.features_dim :][:, : self.action_dim] *= CONTINUOUS_ACTION_GAIN

    def initial_state(self, batch_size: int) -> MemoryState:
        return MemoryState(
            self.backbone.initial_state(batch_size),
            None if self.changes is None else self.changes.initial_state(batch_size),
            self.backbone.cores[0].zeros(batch_size, self.action_dim) if self.action_dim else None,
        )

    def update_statistics(self, observations: PyTorchObs, rewards: Tensor | None, consecutive: StepPair | None) -> None:
        """Update the statistics that standardise inputs. A shared encoder's owner must be updated first."""
        if self.owns_encoder:
            self.encoder.update_statistics(observations)
        if rewards is not None and self.reward_standardiser is not None:
            self.reward_standardiser.update(rewards.reshape(-1, 1))
        if consecutive is not None and self.changes is not None:
            assert isinstance(self.encoder, ObservationEncoder)
            self.changes.update_statistics(*map(self.encoder.standardise_numbers, consecutive))

    def encode(self, inputs: NetworkInput) -> Tensor:
        return inputs.expand_to_steps(self.encoder(inputs.observations))

    def forward(
        self, inputs: NetworkInput, state: MemoryState, actions: Tensor | None = None, encoded: Tensor | None = None
    ) -> tuple[Tensor, MemoryState]:
        """Return the features [T, B, features_dim] and the next state.

        :param actions: [T, B, action_dim], the encoded actions of these steps. When acting, pass None and store the
            action in the next state afterwards.
        :param encoded: `encode(inputs)`, if it has been computed already.
        """
        x = self.encode(inputs) if encoded is None else encoded
        _, previous_numbers, previous_action = state
        if self.changes is not None:
            assert isinstance(self.encoder, ObservationEncoder)
            numbers = inputs.expand_to_steps(self.encoder.standardise_numbers(inputs.observations))
            x = x + self.changes(numbers, previous_numbers, inputs.starts)
            previous_numbers = numbers[-1]
        feedback = self._compute_feedback(inputs, state, actions)
        if feedback is not None:
            joined = torch.cat([x, feedback], dim=-1)
            x = joined if self.feedback is None else x + self.feedback(joined)
        features, core_state = self.backbone(x, state.core, inputs.starts)
        if self.action_dim and actions is not None:
            previous_action = actions[-1]
        return features, MemoryState(core_state, previous_numbers, previous_action)

    def _compute_feedback(self, inputs: NetworkInput, state: MemoryState, actions: Tensor | None) -> Tensor | None:
        """Return the previous action and reward of each step, which are zero at an episode start."""
        parts = [get_previous_actions(state, actions)] if self.action_dim else []
        if self.reward_standardiser is not None:
            if inputs.rewards is None:
                raise ValueError(
                    "this policy reads the previous reward: train it with MemoryPPO, and pass reward= to "
                    "predict or Actor.act, as recallrl.agents.evaluate does"
                )
            parts.append(self.reward_standardiser(inputs.rewards.unsqueeze(-1)))
        if not parts:
            return None
        feedback = parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
        return feedback if inputs.starts is None else feedback.masked_fill(inputs.starts.unsqueeze(-1), 0)


def get_previous_actions(state: MemoryState, actions: Tensor | None) -> Tensor:
    """Return the encoded action of the previous step [T, B, action_dim]; without `actions`, T is 1."""
    assert state.previous_action is not None
    first = state.previous_action[None]
    return first if actions is None else torch.cat([first, actions[:-1]])


RecurrentExtractor = Memory  # the public name, after SB3's features extractors
