"""Compatibility with scripts and tools written for `RecurrentPPO`."""

import io
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from minigrid.wrappers import FlatObsWrapper
from sb3_contrib import RecurrentPPO
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from sb3_contrib.ppo_recurrent import MlpLstmPolicy
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize, VecTransposeImage
from torch import nn

from recallrl.agents import MemoryPolicy, MemoryPPO, evaluate
from recallrl.common.archive import CheckpointError
from support.toys import Masked, Sampled, get_weights, make_small_ppo

pytestmark = pytest.mark.usefixtures("defer_capture")

SMALL_SETTINGS = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "seed": 0, "device": "cpu"}
IMAGE, VECTOR = spaces.Box(0, 255, (36, 40, 3), np.uint8), spaces.Box(-1, 1, (3,))
UNSORTED = spaces.Dict([("z", VECTOR), ("image", IMAGE), ("a", spaces.Discrete(3))])


def save_and_load(model, save_kwargs=None, **load_kwargs):
    file = io.BytesIO()
    model.save(file, **save_kwargs or {})
    return MemoryPPO.load(file, **load_kwargs)


def train_recurrent_ppo(policy="MlpLstmPolicy", space=VECTOR, actions=None, use_sde=False, **options):
    env, options = make_vec_env(lambda: Sampled(space, actions), 2), {"lstm_hidden_size": 8, **options}
    model = RecurrentPPO(policy, env, use_sde=use_sde, policy_kwargs=options, **SMALL_SETTINGS)
    if not isinstance(actions, spaces.MultiBinary):  # RecurrentPPO acts in this space, but fails to train there
        model.learn(16)
    model.policy.action_net.weight.data.normal_()
    return model


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"actions": spaces.MultiBinary(3), "n_lstm_layers": 2, "lstm_kwargs": {"dropout": 0.3}},
        {"actions": spaces.MultiDiscrete([2, 4]), "enable_critic_lstm": False, "activation_fn": nn.ReLU},
        {"actions": spaces.Box(-1, 5, (2,)), "shared_lstm": True, "enable_critic_lstm": False, "net_arch": []},
        {"actions": spaces.Box(-1, 5, (2,)), "use_sde": True, "squash_output": True, "activation_fn": nn.PReLU},
        {"policy": "CnnLstmPolicy", "space": IMAGE, "share_features_extractor": False},
        {"policy": "MultiInputLstmPolicy", "space": UNSORTED, "net_arch": {"pi": [4], "vf": [5, 6]}},
    ],
    ids=lambda arguments: " ".join(arguments),
)
def test_converted_model_matches_actions_and_values(arguments):
    reference = train_recurrent_ppo(**arguments)
    converted = MemoryPPO.from_recurrent_ppo(reference)
    ours, states = save_and_load(converted), [None, None]
    for t in range(6):
        observation = Sampled(arguments.get("space")).observation_space.sample()
        starts, results = torch.tensor([float(t == 3)]), []
        for index, model in enumerate((reference, ours)):
            action, state = model.predict(observation, states[index], starts.numpy(), deterministic=True)
            states[index], tensors = state, tuple(map(torch.tensor, state))
            obs = model.policy.obs_to_tensor(observation)[0]
            distribution = model.policy.get_distribution(obs, tensors, starts)[0]
            results.append([torch.tensor(action).float(), model.policy.predict_values(obs, tensors, starts)])
            results[-1] += [model.policy.extract_features(obs)]
            # SB3 scores squashed actions on [-1, 1], and MemoryPPO in the environment's units.
            if not arguments.get("squash_output"):
                reference_action = results[0][0][None]
                results[-1] += [
                    distribution.log_prob(reference_action),
                    distribution.entropy(),
                    distribution.mode().float(),
                ]
                results[-1] += model.policy.evaluate_actions(obs, reference_action, RNNStates(tensors, tensors), starts)
        torch.testing.assert_close(results[1], results[0], atol=2e-4, rtol=1e-4)
    before = get_weights(reference)
    assert converted.learn(16, reset_num_timesteps=False).num_timesteps == reference.num_timesteps + 16
    assert torch.equal(get_weights(reference), before)


def test_converts_recurrent_ppo_with_memory_policy():
    reference = RecurrentPPO(MemoryPolicy, Sampled(), policy_kwargs={"hidden_size": 16}, **SMALL_SETTINGS).learn(8)
    assert torch.equal(get_weights(MemoryPPO.from_recurrent_ppo(reference)), get_weights(reference))


def test_get_distribution_accepts_and_returns_torch_lstm_state():
    reference = train_recurrent_ppo(n_lstm_layers=2)
    arguments = torch.randn(6, 3), (torch.randn(2, 2, 8), torch.randn(2, 2, 8)), torch.tensor([0.0, 0, 1, 0, 0, 0])
    results = [
        model.policy.get_distribution(*arguments) for model in (reference, MemoryPPO.from_recurrent_ppo(reference))
    ]
    torch.testing.assert_close(*[(distribution.distribution.probs, state) for distribution, state in results])


@pytest.mark.parametrize("actions", [spaces.Discrete(9, start=3), spaces.MultiDiscrete([3, 4]), spaces.Box(2, 9, (2,))])
def test_get_distribution_matches_predict_with_previous_action(actions):
    model = make_small_ppo(Sampled(action_space=actions), policy_kwargs={"ortho_init": False})
    observations, starts = np.random.default_rng(0).normal(size=(5, 4, 3)), np.zeros(4, bool)
    state = stepped_state = model.predict(observations[0])[1]
    for t, observation in enumerate(observations):
        torch.manual_seed(t)
        action, state = model.predict(observation, state, starts)
        obs, before = model.policy.obs_to_tensor(observation)[0], stepped_state
        distribution, stepped_state = model.policy.get_distribution(obs, before, starts)
        torch.manual_seed(t)
        sampled_action = distribution.sample().detach()
        np.testing.assert_allclose(
            sampled_action.clamp(2, 9) if actions.dtype.kind == "f" else sampled_action, action, atol=1e-4
        )
        torch.testing.assert_close(stepped_state, tuple(map(torch.tensor, state)), atol=1e-4, rtol=0)
        log_probs = model.policy.evaluate_actions(obs, sampled_action, before, starts)[1]
        torch.testing.assert_close(distribution.log_prob(sampled_action), log_probs)
    with pytest.raises(ValueError, match="all of the state"):
        model.policy.predict_values(obs, state[:1], starts)


@pytest.mark.parametrize(("policy", "space"), [("MlpLstmPolicy", VECTOR), ("CnnLstmPolicy", IMAGE)])
def test_callback_locals_match_recurrent_ppo(policy, space):
    class LocalsRecorder(BaseCallback):
        def _on_step(self):
            recorded_locals[type(self.model)].append(dict(self.locals))
            return True

    recorded_locals, sizes = {RecurrentPPO: [], MemoryPPO: []}, []
    for algorithm in recorded_locals:
        env = make_vec_env(lambda: Sampled(space, spaces.Box(-0.1, 0.1, (2,))), 2)
        model = algorithm(policy, env, 0, policy_kwargs={"lstm_hidden_size": 8}, **SMALL_SETTINGS).learn(
            32, LocalsRecorder()
        )
        sizes.append([parameter.numel() for parameter in model.policy.features_extractor.parameters()])
        sizes[-1].append(
            sum(parameter.numel() for name, parameter in model.policy.named_parameters() if "bias_hh" not in name)
        )
    reference, ours = recorded_locals[RecurrentPPO][0], recorded_locals[MemoryPPO][0]
    assert reference.keys() - ours.keys() <= {"__class__"} and sizes[0] == sizes[1]
    for name in ("obs_tensor", "episode_starts", "actions", "clipped_actions", "values", "log_probs", "rewards"):
        assert (ours[name].shape, ours[name].dtype) == (reference[name].shape, reference[name].dtype), name
    assert torch.equal(ours["obs_tensor"], reference["obs_tensor"]) and ours["actions"].max() > 0.1
    after = recorded_locals[MemoryPPO][1]
    arguments = after["obs_tensor"], after["actions"], ours["lstm_states"], after["episode_starts"]
    torch.testing.assert_close(model.policy.evaluate_actions(*arguments)[:2], (after["values"], after["log_probs"]))


def test_supports_rl_zoo_training_loading_and_pruning():
    env = VecNormalize(make_vec_env("minigrid:MiniGrid-Empty-5x5-v0", 2, wrapper_class=FlatObsWrapper))
    model = MemoryPPO("MlpLstmPolicy", env, policy_kwargs={"lstm_hidden_size": 8}, **SMALL_SETTINGS).learn(16)
    custom_objects = {"learning_rate": 0.0, "lr_schedule": lambda _: 0.0, "clip_range": lambda _: 0.0}
    observation, loaded = env.reset(), save_and_load(model, custom_objects=custom_objects, seed=0)
    np.testing.assert_equal(*(agent.predict(observation, deterministic=True) for agent in (model, loaded)))
    model.policy.network.value.weight.data.fill_(1e38)
    with pytest.raises(ValueError, match="not finite"):
        model.learn(16)


class PartialVecEnv(VecEnvWrapper):
    """Like the adapters of other libraries, it implements only part of the interface."""

    def __init__(self, response):
        super().__init__(make_vec_env(Sampled, 2))
        self.response = response

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.venv.step_wait()

    def has_attr(self, attr_name):
        self.get_attr(attr_name)
        return True

    def get_attr(self, attr_name, indices=None):
        if isinstance(response := vars(self).get("response", [None, None]), type):
            raise response
        return response


@pytest.mark.parametrize("response", [AttributeError, NotImplementedError, None, [None, None]])
def test_supports_vec_env_without_get_attr(response):
    model = make_small_ppo(PartialVecEnv(response)).learn(32)
    assert len(evaluate(model, PartialVecEnv(response), 2).returns) == 2


def test_attribute_error_in_action_masks_propagates():
    class BrokenMasks(Masked):
        def action_masks(self):
            return self.alowed

    with pytest.raises(AttributeError, match="alowed"):
        make_small_ppo(BrokenMasks()).learn(16)


@pytest.mark.filterwarnings("ignore:Training and eval env")
@pytest.mark.parametrize("policy", ["CnnLstmPolicy", "MemoryPolicy"])
def test_eval_callback_accepts_transposed_images(policy):
    def make_image_env():
        return make_vec_env(lambda: Sampled(IMAGE))

    callback = EvalCallback(VecTransposeImage(make_image_env()), n_eval_episodes=1, eval_freq=16, verbose=0)
    make_small_ppo(make_image_env(), policy).learn(16, callback)
    assert callback.best_mean_reward > 0


def test_load_resets_excluded_and_restores_included_attributes(capsys):
    model = make_small_ppo(
        Sampled(), "MlpLstmPolicy", learning_rate=lambda progress_remaining: progress_remaining / 50, gamma=0.5
    ).learn(16)
    model.stage, model.lock = {"level": 3}, object()
    save_kwargs = {
        "exclude": ["learning_rate", "policy.optimizer", "num_timesteps", "gamma"],
        "include": ["stage", "gamma"],
    }
    loaded = save_and_load(model, save_kwargs, print_system_info=True)
    assert (loaded.learning_rate, loaded.num_timesteps, loaded.gamma, loaded.stage) == (3e-4, 0, 0.5, {"level": 3})
    assert not loaded.policy.optimizer.state and torch.equal(get_weights(loaded), get_weights(model))
    assert capsys.readouterr().out.count(torch.__version__) == 2
    with pytest.warns(UserWarning, match="'lock' is not saved"):
        assert not hasattr(save_and_load(model, {"include": ["lock"]}), "lock")


def test_loads_legacy_option_names_and_partials_in_policy_kwargs():
    options = {"net_arch": [{"pi": [5], "vf": [7]}], "n_lstm_layers": 2, "lstm_kwargs": {"dropout": 0.5}}
    options |= {"activation_fn": partial(nn.LeakyReLU, 0.3), "optimizer_class": partial(torch.optim.SGD, momentum=0.7)}
    model = make_small_ppo(Sampled(), "MlpLstmPolicy", options).learn(16)
    for loaded in (save_and_load(model), save_and_load(model, policy_kwargs=options)):
        network = loaded.policy.network
        assert (network.head.linear.in_features, network.value.in_features) == (5, 7)
        assert network.trunk[1].negative_slope == 0.3 and loaded.policy.optimizer.defaults["momentum"] == 0.7
        assert loaded.policy.options.dropout == 0.5 and torch.equal(get_weights(loaded), get_weights(model))


class BackboneExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space, backbone):
        super().__init__(observation_space, 4)
        self.backbone = backbone

    def forward(self, observations):
        return self.backbone(observations)


class Pretrained(nn.Module):
    def __init__(self):
        super().__init__()
        tied, self.gain = nn.Linear(4, 4), 3.0
        self.frozen = nn.Linear(3, 4).requires_grad_(False)
        self.layers = nn.Sequential(tied, nn.BatchNorm1d(4), tied)
        self.rnn, self.attend = nn.GRU(4, 4), nn.TransformerEncoderLayer(4, 2, 4, dropout=0)

    def forward(self, x):
        return self.gain * self.attend(self.rnn(self.layers(self.frozen(x))[None])[0])[0]


def make_extractor_kwargs(backbone):
    return {"features_extractor_class": BackboneExtractor, "features_extractor_kwargs": {"backbone": backbone}}


def test_pretrained_module_keeps_weights_and_loads_from_classes():
    backbone = Pretrained()
    frozen, tied = backbone.frozen.weight.clone(), backbone.layers[0].weight.clone()
    model = make_small_ppo(
        Sampled(), "MlpLstmPolicy", make_extractor_kwargs(backbone) | {"optimizer_class": torch.optim.AdamW}
    )
    assert torch.equal(backbone.layers[0].weight, tied)
    model.learn(16)
    with pytest.raises(CheckpointError, match=r"classes=\[Pretrained\]"):
        save_and_load(model, classes=[BackboneExtractor])
    loaded = save_and_load(model, classes=[BackboneExtractor, Pretrained], env=Sampled())
    np.testing.assert_equal(*(agent.predict(np.ones(3), deterministic=True) for agent in (model, loaded)))
    rebuilt = loaded.learn(16).policy.features_extractor.backbone
    assert torch.equal(rebuilt.frozen.weight, frozen) and rebuilt.layers[0] is rebuilt.layers[2]
    assert not torch.equal(rebuilt.rnn.weight_ih_l0, backbone.rnn.weight_ih_l0)


def test_module_with_hook_must_be_passed_to_load():
    backbone = nn.Linear(3, 4)
    backbone.register_forward_hook(lambda module, inputs, output: 2 * output)
    model = make_small_ppo(Sampled(), policy_kwargs=make_extractor_kwargs(backbone))
    with pytest.raises(CheckpointError, match="features_extractor_kwargs="):
        save_and_load(model, classes=[BackboneExtractor])
    assert torch.equal(
        get_weights(save_and_load(model, policy_kwargs=make_extractor_kwargs(nn.Linear(3, 4)))), get_weights(model)
    )


@pytest.mark.parametrize("parent", [MlpLstmPolicy, MemoryPolicy])
def test_rejects_policy_subclass_with_unused_override(parent):
    class CustomPolicy(parent):
        def evaluate_actions(self, *arguments):
            return super().evaluate_actions(*arguments)

    with pytest.raises(ValueError, match="features_extractor_class"):
        MemoryPPO(CustomPolicy, Sampled())
    with pytest.raises(ValueError, match="overrides evaluate_actions"):
        MemoryPPO.from_recurrent_ppo(RecurrentPPO(CustomPolicy, Sampled()))
    with pytest.raises(ValueError, match="would never be called"):
        make_small_ppo(Sampled()).policy.action_net = nn.Linear(1, 1)
