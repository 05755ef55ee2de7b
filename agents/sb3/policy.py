"""The actor-critic policy, with the protocol that sb3-contrib's `RecurrentPPO` expects of one."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from recallrl.agents.networks.encoders import to_named_tensors
from recallrl.agents.networks.extractor_adapter import ExtractorAdapter
from recallrl.agents.networks.heads import make_policy_head
from recallrl.agents.networks.memory import NetworkInput
from recallrl.agents.networks.network import ActorCritic, NetworkOutput
from recallrl.agents.networks.options import PolicyOptions
from recallrl.agents.networks.state import flatten_state
from recallrl.agents.policy import Policy
from recallrl.agents.sb3.distribution import HeadDistribution
from recallrl.agents.sb3.states import StateConverter
from recallrl.agents.sb3.subclasses import HOW_TO_PORT
from recallrl.common.spaces import get_named_spaces
from recallrl.envs.adapters.validation import to_tensor
from recallrl.memory_cores import State
from recallrl.memory_cores.footprint import count_bytes

SB3_LAYERS = (
    "features_extractor",
    "pi_features_extractor",
    "vf_features_extractor",
    "mlp_extractor",
    "action_net",
    "value_net",
)
MAX_PENDING_BYTES = 2**26  # the limit on observations kept from a RecurrentPPO rollout for the input statistics


class OffPolicyError(ValueError, AttributeError):
    """Also an AttributeError, so that `hasattr` returns False."""


class MemoryPolicy(Policy, RecurrentActorCriticPolicy):
    """An actor and a critic around any memory core, for `MemoryPPO` and for stock `RecurrentPPO`.

    `policy_kwargs` are the fields of `PolicyOptions`. RecurrentPPO requires the second base class, whose constructor
    is skipped because it would build an LSTM.
    """

    network: ActorCritic

    def _build_layers(self, options: PolicyOptions) -> None:
        make_head = partial(make_policy_head, space=self.action_space, options=options, use_sde=self.use_sde)
        self.network = ActorCritic(self.observation_space, options, make_head)
        self.sde_noise: Tensor | None = None
        self.pending_observations: list[dict[str, Tensor]] = []
        self.has_trained = False

    def _bind_network(self) -> None:
        super()._bind_network()
        self.state_converter = StateConverter(self.network)
        size = self.state_converter.packed_size  # RecurrentPPO stores two vectors of this size for each step
        self.lstm_actor = SimpleNamespace(num_layers=1, hidden_size=size)  # type: ignore[assignment]
        self.lstm_hidden_state_shape = (1, 1, size)

    def __getattr__(self, name: str) -> Any:
        if name in ("actor", "q_net"):  # the first attributes that SB3's off-policy algorithms read
            raise OffPolicyError(
                "SB3's SAC, TD3 and DQN replay single steps, so they cannot train a memory; "
                'use recallrl.agents.MemorySAC("MemoryPolicy", env) or MemoryDQN("MemoryPolicy", env)'
            )
        return super().__getattr__(name)

    @property
    def log_std(self) -> Tensor:  # type: ignore[override]
        return self.network.head.get_parameter("log_std")

    def reset_noise(self, n_envs: int = 1) -> None:
        self.sde_noise = self.network.head.sample_noise((n_envs,))

    def forward(  # type: ignore[override]
        self, obs: PyTorchObs, lstm_states: RNNStates, episode_starts: Tensor, deterministic: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, RNNStates]:
        observations = self._to_network_observation(obs)
        self._update_statistics(observations)
        rows, head = len(episode_starts), self.network.head
        noise = None if deterministic else self.sde_noise if self.use_sde else head.sample_noise((rows,))
        inputs = NetworkInput(observations, (1, rows), episode_starts.bool()[None])
        state = self.state_converter.to_agent_state(lstm_states.pi, lstm_states.vf, self.device)
        actions, output = self.network.act_with_critic(inputs, state, noise)
        assert output.values is not None and self.action_space.shape is not None
        log_probs = head.score(output.parameters, actions)[0]
        actions = head.to_env_actions(actions, clip=False).view(rows, *self.action_space.shape)
        packed = self.state_converter.pack(output.state, rows, self.device)
        return actions, output.values[:, None], log_probs, RNNStates(packed, packed)

    def _update_statistics(self, tensors: dict[str, Tensor]) -> None:
        """Update the input statistics from a rollout only when the next one starts, so that replay equals acting."""
        if self.has_trained and self.pending_observations:
            batches = self.pending_observations
            self.network.update_statistics({name: torch.cat([batch[name] for batch in batches]) for name in tensors})
            self.pending_observations = []
        self.has_trained = False
        if len(self.pending_observations) * count_bytes(tensors.values()) < MAX_PENDING_BYTES:
            self.pending_observations.append({name: tensor.detach().clone() for name, tensor in tensors.items()})

    def predict_values(self, obs: PyTorchObs, lstm_states: Any, episode_starts: Any) -> Tensor:  # type: ignore[override]
        output, rows = self._replay(obs, None, lstm_states, episode_starts)
        assert output.values is not None
        return _to_batch_major(output.values[:, None], rows)

    def evaluate_actions(  # type: ignore[override]
        self, obs: PyTorchObs, actions: Tensor, lstm_states: Any, episode_starts: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        self.has_trained |= self.training
        head, step_count = self.network.head, torch.as_tensor(episode_starts).numel()
        actions = head.from_env_actions(torch.as_tensor(actions, device=self.device).reshape(step_count, -1))
        output, rows = self._replay(obs, actions, lstm_states, episode_starts)
        assert output.values is not None
        results = (output.values[:, None], *head.score(output.parameters, _to_time_major(actions, rows)))
        values, log_probs, entropies = (_to_batch_major(result, rows) for result in results)
        return values, log_probs, entropies

    def get_distribution(  # type: ignore[override]
        self, obs: PyTorchObs, lstm_states: Any, episode_starts: Any
    ) -> tuple[HeadDistribution, State]:
        """Return the action distribution, and the next state in the format of `lstm_states`.

        If the policy reads its previous action, that state holds the action last sampled from the distribution, and
        initially the most likely one.
        """
        network, example = self.network, getattr(lstm_states, "pi", lstm_states) or ()
        output, rows = self._replay(obs, None, lstm_states, episode_starts)
        parameters, features = _to_batch_major(output.parameters, rows), _to_batch_major(output.features, rows)
        convert_state = partial(self.state_converter.match_format, example=example, rows=rows, device=self.device)
        state = tuple(part.clone() for part in convert_state(output.state))

        def store_actions(actions: Tensor) -> None:
            if network.memory.action_dim:
                updated_state = convert_state(network.store_actions(output.state, actions))
                for part, updated_part in zip(state, updated_state, strict=True):
                    part.data.copy_(updated_part)

        distribution = HeadDistribution(network.head, parameters, features, self.action_space, store_actions)
        distribution.mode()
        return distribution, state

    def _replay(self, obs: Any, actions: Tensor | None, state: Any, episode_starts: Any) -> tuple[NetworkOutput, int]:
        """Run the network on batch-major sequences. Return its time-major output and the number of sequences."""
        starts = torch.as_tensor(episode_starts, device=self.device).bool().flatten()
        if state is None:
            state = flatten_state(self.network.initial_actor_state(len(starts)))
        actor, critic = state if isinstance(state, RNNStates) else (state, state)
        rows = self.state_converter.count_rows(actor, len(starts))
        if actions is None and rows < len(starts) and self.network.memory.action_dim:
            raise ValueError("this policy reads its previous action, so pass it one step at a time")
        observations = {name: _to_time_major(value, rows) for name, value in self._to_network_observation(obs).items()}
        inputs = NetworkInput(observations, (len(starts) // rows, rows), starts.view(rows, -1).T)
        actions = None if actions is None else _to_time_major(actions, rows)
        return self.network(inputs, self.state_converter.to_agent_state(actor, critic, self.device), actions), rows

    # Observations and extractors, in SB3's interface

    def obs_to_tensor(self, observation: Any) -> tuple[PyTorchObs, bool]:
        arrays, batch_shape = self.input_checker.check_observations(observation)
        tensors = {name: to_tensor(array, self.device) for name, array in arrays.items()}
        return self.to_sb3_observation(tensors), bool(batch_shape)

    def to_sb3_observation(self, obs: PyTorchObs) -> PyTorchObs:
        """Return `obs` in SB3's format: a single array as a tensor, and an SB3 extractor's images channels-first."""
        tensors = dict(to_named_tensors(obs))
        for name in getattr(self.network.memory.encoder, "transposed_names", ()):
            tensors[name] = tensors[name].movedim(-1, 1)
        return tensors.get("", tensors)

    def _to_network_observation(self, obs: Any) -> dict[str, Tensor]:
        tensors = {}
        for name, leaf in get_named_spaces(self.observation_space).items():
            tensor = torch.as_tensor(to_named_tensors(obs)[name], device=self.device)
            is_transposed = tensor.dim() == 4 and len(leaf.shape) == 3 and tensor.shape[1:] != leaf.shape
            tensors[name] = tensor.movedim(1, -1) if is_transposed else tensor
        return tensors

    def extract_features(self, obs: PyTorchObs, features_extractor: Any = None) -> Any:
        """Return the encoded observation; a pair of them if the actor and the critic have separate extractors."""
        encoders = self.network.get_encoders()
        selected = [encoder for encoder in encoders if _get_extractor(encoder) is features_extractor] or encoders
        features = tuple(encoder(self._to_network_observation(obs)) for encoder in selected)
        return features[0] if len(features) == 1 else features

    @property
    def features_extractor(self) -> nn.Module:  # type: ignore[override]
        return _get_extractor(self.network.memory.encoder)

    pi_features_extractor = features_extractor  # type: ignore[assignment]

    @property
    def vf_features_extractor(self) -> nn.Module:  # type: ignore[override]
        return _get_extractor(self.network.get_encoders()[-1])

    @property
    def features_dim(self) -> int:  # type: ignore[override]
        return self.network.memory.encoder.features_dim

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in SB3_LAYERS:
            super().__setattr__(name, value)
        elif value is not None:  # SB3's constructor sets None
            raise ValueError(f"a new {name} would never be called. {HOW_TO_PORT}.")


def _get_extractor(encoder: nn.Module) -> nn.Module:
    return encoder.extractor if isinstance(encoder, ExtractorAdapter) else encoder


def _to_time_major(tensor: Tensor, rows: int) -> Tensor:
    """[B · T, ...] -> [T · B, ...]: RecurrentPPO is batch-major, and the network is time-major."""
    return tensor.unflatten(0, (rows, -1)).transpose(0, 1).flatten(0, 1)


def _to_batch_major(tensor: Tensor, rows: int) -> Tensor:
    return _to_time_major(tensor, len(tensor) // rows)
