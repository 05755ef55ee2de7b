"""Rejection of policy subclasses whose overrides would be silently ignored."""

from stable_baselines3.common.policies import BasePolicy

# SB3's algorithms call these methods; this library's algorithms call the policy's `network`.
UNCALLED_METHODS = (
    "forward",
    "evaluate_actions",
    "predict_values",
    "get_distribution",
    "extract_features",
    "make_features_extractor",
    "init_weights",
    "reset_noise",
    "_build",
    "_build_mlp_extractor",
    "_get_action_dist_from_latent",
    "_predict",
    "_process_sequence",
)
HOW_TO_PORT = (
    "Pass its constructor's arguments as policy_kwargs; move layers before the memory into a "
    "features_extractor_class, the memory into a MemoryCore (core=...), layers after it into net_arch, a change of "
    "the loss into extra_losses, and a mask into the environment's action_masks(). Or let a subclass of MemoryPolicy "
    "set its own self.network"
)


def check_policy_class(policy: type, default_class: type, algorithm: str) -> None:
    """Raise ValueError if `algorithm`, which builds `default_class` by default, cannot train the class `policy`."""
    if issubclass(policy, BasePolicy) and not issubclass(policy, default_class):
        raise ValueError(f"{algorithm} cannot train {policy.__name__}, which builds SB3's layers. {HOW_TO_PORT}.")
    user_classes = [base for base in policy.__mro__ if base not in default_class.__mro__]
    if overridden := [name for name in UNCALLED_METHODS if any(name in vars(base) for base in user_classes)]:
        names = ", ".join(overridden)
        raise ValueError(f"{policy.__name__} overrides {names}, which {algorithm} never calls. {HOW_TO_PORT}.")
