"""A trained `RecurrentPPO` as a `MemoryPPO` that acts the same."""

import copy
import inspect
from typing import Any

import torch
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn

from recallrl.agents.defaults.task import TaskSpec
from recallrl.agents.sb3.policy import MemoryPolicy
from recallrl.agents.sb3.subclasses import HOW_TO_PORT, check_policy_class
from recallrl.common.settings import get_defaults

# The arguments of sb3-contrib's policy that are not options here, or that are read from its layers instead.
UNCOPIED_ARGUMENTS = {"observation_space", "action_space", "lr_schedule", "use_sde", "full_std", "use_expln"}
UNCOPIED_ARGUMENTS |= {"lstm_hidden_size", "n_lstm_layers", "lstm_kwargs"}
COUNTERS = ("num_timesteps", "_n_updates", "_total_timesteps", "_current_progress_remaining")


def convert_recurrent_ppo(algorithm: Any, source: RecurrentPPO, env: Any, device: Any) -> Any:
    if not isinstance(source, RecurrentPPO):
        raise ValueError(f"from_recurrent_ppo takes a model, such as RecurrentPPO.load(path), got {source!r}")
    source_policy: Any = source.policy
    stock_classes = (MemoryPolicy, *RecurrentPPO.policy_aliases.values())
    stock = next(base for base in type(source_policy).__mro__ if base in stock_classes)
    check_policy_class(type(source_policy), stock, algorithm.algorithm_name)
    shared = get_defaults(algorithm.get_settings_class()).keys() & inspect.signature(RecurrentPPO).parameters.keys()
    settings = {name: getattr(source, name) for name in shared - {"stats_window_size", "seed"}}
    settings |= {"stats_window_size": source._stats_window_size, "n_envs": source.n_envs, "anneal": False}
    settings["policy_kwargs"] = copy.deepcopy(_get_policy_kwargs(source_policy))  # its modules must not be shared
    model = algorithm(_get_policy_name(source), None, device=source.device if device is None else device, **settings)
    model.apply_task_defaults(TaskSpec(source.observation_space, source.action_space))
    model._setup_model()
    for name in (*COUNTERS, "seed"):
        setattr(model, name, getattr(source, name))
    if isinstance(source_policy, MemoryPolicy):
        model.policy.load_state_dict(source_policy.state_dict())
    else:
        _copy_weights(model.policy.network, source_policy)
    if (env := source.env if env is None else env) is not None:
        model.set_env(env)
    return model


def _get_policy_name(source: RecurrentPPO) -> Any:
    if isinstance(source.policy, MemoryPolicy):
        return type(source.policy)
    if isinstance(source.observation_space, spaces.Dict):
        return "MultiInputLstmPolicy"
    return "CnnLstmPolicy" if source.policy.features_extractor_class is NatureCNN else "MlpLstmPolicy"


def _get_policy_kwargs(policy: Any) -> dict[str, Any]:
    """Read them from the policy, since a subclass may have passed its own arguments on."""
    if isinstance(policy, MemoryPolicy):
        return vars(policy.options)
    lstm = policy.lstm_actor
    if type(lstm) is not nn.LSTM or lstm.bidirectional or lstm.proj_size or lstm.batch_first:
        raise ValueError(f"only a plain LSTM can be converted, not {lstm}. {HOW_TO_PORT}.")
    arguments = inspect.signature(RecurrentPPO.policy_aliases["MlpLstmPolicy"]).parameters
    options = {name: getattr(policy, name) for name in arguments if name not in UNCOPIED_ARGUMENTS}
    options |= {name: value for name, value in (policy.dist_kwargs or {}).items() if name in ("full_std", "use_expln")}
    return options | {"hidden_size": lstm.hidden_size, "n_layers": lstm.num_layers, "dropout": lstm.dropout}


@torch.no_grad()
def _copy_weights(network: Any, source_policy: Any) -> None:
    try:
        _copy_module(network.memory.encoder.extractor, source_policy.pi_features_extractor)
        _copy_lstm(network.memory.backbone.cores, source_policy.lstm_actor)
        if (critic := network.critic_memory) is not None:
            _copy_module(critic.encoder.extractor, source_policy.vf_features_extractor)
            if source_policy.lstm_critic is None:
                _copy_module(critic.backbone.cores[0].read, source_policy.critic)
            else:
                _copy_lstm(critic.backbone.cores, source_policy.lstm_critic)
        _copy_layers(network.trunk, source_policy.mlp_extractor.policy_net)
        _copy_layers(network.critic_trunk, source_policy.mlp_extractor.value_net)
        _copy_module(network.value, source_policy.value_net)
        _copy_head(network.head, source_policy)
    except (AttributeError, RuntimeError, ValueError) as error:
        raise ValueError(f"the policy's layers are not those that its arguments describe. {HOW_TO_PORT}.") from error


def _copy_module(target: nn.Module, source: nn.Module) -> None:
    target.load_state_dict(source.state_dict())
    for name, parameter in source.named_parameters():
        target.get_parameter(name).requires_grad_(parameter.requires_grad)


def _copy_layers(target: nn.Module, source: nn.Module) -> None:
    """Layer by layer, since our linear layers may hold their own ReLU."""
    weighted = ([layer for layer in root.modules() if list(layer.parameters(False))] for root in (target, source))
    for own, other in zip(*weighted, strict=True):
        _copy_module(own, other)


def _copy_lstm(cores: list[Any], lstm: nn.LSTM) -> None:
    for core, (inputs, recurrent, *biases) in zip(cores, lstm.all_weights, strict=True):
        core.inputs.weight.copy_(inputs)
        core.recurrent.copy_(recurrent.T)
        core.inputs.bias.copy_(sum(biases))


def _copy_head(head: Any, source: Any) -> None:
    if isinstance(source.action_space, spaces.MultiBinary):  # SB3's one logit is that of 1, and 0 has a logit of 0
        for name, values in source.action_net.named_parameters():
            getattr(head.linear, name).zero_()[1::2] = values
    else:
        _copy_module(head.linear, source.action_net)
    if isinstance(source.action_space, spaces.Box):
        head.log_std.copy_(source.log_std)
