"""The options of `policy_kwargs`, including those of sb3-contrib's recurrent policies."""

from dataclasses import dataclass
from typing import Any, Literal

from recallrl.common.checks import check_choice
from recallrl.common.settings import check_count, check_settings, define_setting, get_defaults, require_range

SB3_OPTION_NAMES = {"lstm_hidden_size": "hidden_size", "n_lstm_layers": "n_layers", "lstm_kwargs": "core_kwargs"}
CRITIC_FLAGS = ("shared_lstm", "enable_critic_lstm")


@dataclass(frozen=True)
class PolicyOptions:
    core: Any = define_setting("hybrid", "A core's name, or a subclass of MemoryCore.", flag=None)
    core_kwargs: dict[str, Any] | None = define_setting(None, "Arguments of the core.", flag=None)
    hidden_size: int = define_setting(64, "The size of the core.", check_count)
    width: int | None = define_setting(None, "The width of the other layers; by default hidden_size.", check_count)
    horizon: int = define_setting(128, "The longest dependency, in steps, for the core to learn.", check_count)
    n_layers: int = define_setting(1, "The number of stacked cores.", check_count)
    residual: bool = define_setting(True, "Add a residual connection around each core.", flag=None)
    dropout: float = define_setting(0.0, "Dropout around the cores during updates.", require_range(0, 1), flag=None)
    critic_memory: Literal["shared", "separate", "none"] = define_setting("shared", "The memory that the critic reads.")
    critic_core: Any = define_setting(None, "A separate critic's own core; it reads the previous action.", flag=str)
    previous_action: bool = define_setting(False, "Input the previous action. Automatic, except for core none.")
    previous_reward: bool = define_setting(False, "Input the previous reward; `predict` then needs it.")
    observation_changes: bool = define_setting(False, "Input each number's first difference. Automatic for vectors.")
    action_memory: bool = define_setting(False, "One memory slot per action. Automatic in PPO for 8 to 512 actions.")
    joint_actions: bool = define_setting(False, "Sample MultiDiscrete jointly. Automatic in PPO up to 256 actions.")
    predict_reward: bool = define_setting(False, "Add each action's predicted reward to its logit. Automatic in PPO.")
    episode_value: bool = define_setting(False, "Add a critic of the episode's remaining return. Automatic in PPO.")
    fit_action_scale: bool = define_setting(
        False, "Measure where the effect of continuous actions saturates. Automatic in PPO for bounds beyond ±4."
    )
    net_arch: list[int] | dict[str, list[int]] | None = define_setting(
        None,
        "The hidden layers of each head; by default one, shared except for PPO's continuous actions.",
        flag=tuple[int, ...],
    )
    activation_fn: Any = define_setting(None, "The activation of those layers; by default ReLU.", flag=None)
    ortho_init: bool = define_setting(True, "SB3's orthogonal initialisation, outside the cores.", flag=None)
    rescale_actions: bool = define_setting(
        True, "Learn continuous actions on [-1, 1], and rescale them to their bounds.", formerly=False, flag=None
    )
    log_std_init: float = define_setting(
        0.0, "The initial log std of continuous actions; -0.5 in PPO.", require_range(-50, 50)
    )
    full_std: bool = define_setting(True, "As in SB3's gSDE.", flag=None)
    use_expln: bool = define_setting(False, "As in SB3's gSDE.", flag=None)
    squash_output: bool = define_setting(False, "Bound continuous actions by a tanh, not by clipping.", flag=None)
    encoder_version: int = define_setting(
        2, "1 clips z-scores and byte codes at 10, and uses NatureCNN.", require_range(1, 2), formerly=1, flag=None
    )
    features_extractor_class: Any = define_setting(None, "An SB3 features extractor to use as the encoder.", flag=None)
    features_extractor_kwargs: dict[str, Any] | None = define_setting(None, "Arguments of that class.", flag=None)
    share_features_extractor: bool = define_setting(True, "Share one encoder between actor and critic.", flag=None)
    normalize_images: bool = define_setting(True, "False if images are floats that are already scaled.", flag=None)
    optimizer: Literal["muon", "adam"] | None = define_setting(
        None, "By default muon for MemoryPPO, and adam otherwise.", formerly="adam"
    )
    weight_decay: float = define_setting(
        0.0, "Weight decay of matrices, unless optimizer_class is set; 2 in MemoryDQN.", require_range(0)
    )
    optimizer_class: Any = define_setting(None, "A torch optimiser class that overrides optimizer.", flag=None)
    optimizer_kwargs: dict[str, Any] | None = define_setting(None, "Keyword arguments of that class.", flag=None)

    def __post_init__(self) -> None:
        check_settings(PolicyOptions, vars(self))
        if self.critic_memory == "shared" and not self.share_features_extractor:
            raise ValueError("a critic that shares the actor's memory shares its features extractor too")
        if self.action_memory and not self.previous_action:
            raise ValueError("action_memory needs previous_action")
        if self.features_extractor_kwargs and self.features_extractor_class is None:
            raise ValueError("features_extractor_kwargs needs a features_extractor_class")

    @property
    def layer_width(self) -> int:
        return self.width or self.hidden_size

    def get_hidden_layers(self, head: str) -> list[int]:
        """Return the layer sizes of the head "pi", "vf" or "qf", as SB3 names them."""
        if self.net_arch is None:
            return [self.layer_width]
        return list(self.net_arch.get(head, []) if isinstance(self.net_arch, dict) else self.net_arch)


def translate_policy_kwargs(policy_kwargs: dict[str, Any]) -> dict[str, Any]:
    """Translate sb3-contrib's LSTM options in `policy_kwargs`. Raise ValueError for an unknown name."""
    options = {}
    for name, value in policy_kwargs.items():
        check_choice("policy option", name, [*get_defaults(PolicyOptions), *SB3_OPTION_NAMES, *CRITIC_FLAGS])
        if SB3_OPTION_NAMES.get(name) in policy_kwargs:
            raise ValueError(f"give only one of {name} and {SB3_OPTION_NAMES[name]}")
        if name not in CRITIC_FLAGS:
            options[SB3_OPTION_NAMES.get(name, name)] = value

    shared, separate = (policy_kwargs.get(flag) for flag in CRITIC_FLAGS)
    if shared and separate:
        raise ValueError("shared_lstm and enable_critic_lstm cannot both be true")
    if shared is not None or separate is not None:
        options["critic_memory"] = "shared" if shared else "none" if separate is False else "separate"

    if "dropout" in (policy_kwargs.get("lstm_kwargs") or {}):
        options["core_kwargs"] = dict(options["core_kwargs"])
        options["dropout"] = options["core_kwargs"].pop("dropout")
    match options.get("net_arch"):
        case [dict() as sizes_by_head]:  # the format of SB3 before version 1.8
            options["net_arch"] = sizes_by_head
    return options
