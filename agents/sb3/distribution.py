"""An action head's output behind SB3's `Distribution` interface."""

from collections.abc import Callable
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Normal

from recallrl.agents.networks.heads import ActionHead
from recallrl.common.spaces import get_action_choices


class HeadDistribution(Distribution):
    """`distribution` is the torch distribution that SB3 uses for this action space, or a list of them.

    :param on_sample: called with each sampled action, in the head's units.
    """

    def __init__(
        self, head: ActionHead, parameters: Tensor, features: Tensor, space: Any, on_sample: Callable[[Tensor], None]
    ) -> None:
        super().__init__()
        self.head, self.parameters, self.features = head, parameters, features
        self.space, self.on_sample = space, on_sample
        self.distribution = _make_torch_distribution(head.to_env_parameters(parameters), space)

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.head.log_prob(self.parameters, self.head.from_env_actions(actions.reshape(len(self.features), -1)))

    def entropy(self) -> Tensor:
        return self.head.score(self.parameters, self.head.sample(self.parameters, self.features, None))[1]

    def sample(self) -> Tensor:
        return self._sample_env_actions(self.head.sample_noise((len(self.parameters),)))

    def mode(self) -> Tensor:
        return self._sample_env_actions(noise=None)

    def _sample_env_actions(self, noise: Tensor | None) -> Tensor:
        actions = self.head.sample(self.parameters, self.features, noise)
        self.on_sample(actions.detach())
        return self.head.to_env_actions(actions, clip=False).view(len(actions), *self.space.shape)

    def proba_distribution(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("this distribution's parameters are fixed; call policy.get_distribution again")

    proba_distribution_net = actions_from_params = log_prob_from_params = proba_distribution


def _make_torch_distribution(parameters: Tensor, space: Any) -> Any:
    if isinstance(space, spaces.Box):
        return Normal(parameters[:, 0], parameters[:, 1].exp(), validate_args=False)  # std is 0 where low == high
    choices = get_action_choices(space)
    if parameters.shape[1] == len(choices):
        logits = [parameters[:, entry, :count] for entry, count in enumerate(choices)]
    else:  # joint actions: compute the marginal of each entry
        joint_logits = parameters.view(-1, *choices)
        logits = [joint_logits.movedim(axis, 1).flatten(2).logsumexp(dim=2) for axis in range(1, joint_logits.dim())]
    if isinstance(space, spaces.MultiBinary):
        return Bernoulli(logits=torch.stack([pair[:, 1] - pair[:, 0] for pair in logits], dim=1))
    entries = [Categorical(logits=entry_logits) for entry_logits in logits]
    return entries[0] if isinstance(space, spaces.Discrete) else entries
