import gymnasium as gym
import minigrid  # noqa: F401
import numpy as np
import popgym  # noqa: F401
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_masked
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from recallrl.agents import MemoryPPO, evaluate
from recallrl.envs import make_single_env
from recallrl.memory_cores import CORES
from support.toys import Masked, Sampled, collect_one_rollout, get_weights, make_small_ppo

OBSERVATIONS = [
    spaces.Box(-1, 1, (2, 3), np.float64),
    spaces.Box(-1, 1, ()),
    spaces.Box(-5, 5, (2,), np.int64),
    spaces.Discrete(4, start=-2),
    spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [5, -1]]),
    spaces.MultiBinary([2, 3]),
    spaces.Box(0, 255, (40, 38, 3), np.uint8),
    spaces.Box(0, 255, (1, 36, 36), np.uint8),
    spaces.Box(0, 255, (7, 7, 3), np.uint8),
    spaces.Box(0, 255, (12, 12, 1), np.uint8),
    spaces.Tuple([spaces.Discrete(2), spaces.Dict(a=spaces.Tuple([spaces.MultiBinary(2)]), b=spaces.Box(0, 1, (1,)))]),
]
ACTIONS = [
    spaces.Discrete(3, start=5),
    spaces.MultiDiscrete([2, 4], start=[-1, 3]),
    spaces.MultiBinary(3),
    spaces.Box(-1, 2, (2, 2), np.float64),
]
POPGYM = [name for name in gym.registry if name.startswith("popgym-")]
MINIGRID = [name for name in gym.registry if name.startswith("MiniGrid-") and "WFC" not in name]


def train_and_act(env, tmp_path=None, **options):
    model = make_small_ppo(env, **options).learn(16)
    assert get_weights(model).isfinite().all()
    if tmp_path:
        model.save(tmp_path / "model")
        model = MemoryPPO.load(tmp_path / "model", env)
    observation, state = env.reset(seed=0)[0], None
    for _ in range(2):
        action, state = model.predict(observation, state)
        assert env.action_space.contains(action)


@pytest.mark.parametrize("space", OBSERVATIONS, ids=lambda space: str(space)[:40])
@pytest.mark.parametrize("policy", ["MemoryPolicy", "MultiInputLstmPolicy"])
def test_supports_observation_space(space, policy, tmp_path):
    train_and_act(Sampled(space), tmp_path, policy=policy)


@pytest.mark.parametrize("space", ACTIONS, ids=str)
def test_supports_action_space(space, tmp_path):
    train_and_act(Sampled(action_space=space), tmp_path, policy_kwargs={"previous_action": True})


def make_random_space(rng, depth):
    shape = tuple(rng.integers(1, 4, rng.integers(1, 3)).tolist())
    factories = [
        lambda: spaces.Box(-2, 3, shape, [np.float32, np.float64][rng.integers(2)]),
        lambda: spaces.Discrete(rng.integers(1, 6), start=rng.integers(-3, 3)),
        lambda: spaces.MultiDiscrete(rng.integers(1, 5, shape), start=rng.integers(-3, 3, shape)),
        lambda: spaces.MultiBinary(shape),
        lambda: spaces.Tuple([make_random_space(rng, depth - 1) for _ in range(shape[0])]),
        lambda: spaces.Dict({name: make_random_space(rng, depth - 1) for name in "zab"[: shape[0]]}),
    ]
    return factories[rng.integers(6 if depth else 4)]()


@pytest.mark.parametrize("seed", range(40))
def test_replay_matches_acting_and_model_reloads_on_random_spaces(seed, tmp_path):
    rng = np.random.default_rng(seed)
    env = Sampled(make_random_space(rng, depth=3), make_random_space(rng, depth=0))
    options = {"core": list(CORES)[seed % len(CORES)], "previous_action": True}
    chunking = {"learning_rate": 0, "sequence_length": int(rng.integers(1, 17))}
    replayed = make_small_ppo(env, policy_kwargs=options, **chunking).learn(16)
    assert replayed.logger.name_to_value["train/approx_kl"] < 1e-7
    train_and_act(env, tmp_path, policy_kwargs=options)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("env_id", [*POPGYM, *MINIGRID, "BabyAI-BossLevel-v0", "Blackjack-v1", "FrozenLake-v1"])
def test_trains_on_unwrapped_third_party_environments(env_id, defer_capture):
    train_and_act(gym.make(env_id))


def test_mission_encoding_is_injective():
    assert len(POPGYM) >= 42 and len(MINIGRID) > 60
    for env_id in MINIGRID:
        env, missions = make_single_env(env_id), set()
        for seed in range(6):
            codes = env.reset(seed=seed)[0].get("mission", np.zeros(0))
            missions.add((env.unwrapped.mission, codes.tobytes()))
        texts, encodings = map(set, zip(*missions, strict=True))
        assert len(texts) == len(encodings), env_id


def test_supports_vec_env_with_tuple_observations():
    env = make_vec_env("Blackjack-v1", 3)
    assert make_small_ppo(env).learn(48).predict(env.reset())[0].shape == (3,)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("kind", ["sync", "async"])
def test_autoreset_step_is_excluded_from_loss_and_state(mode, kind):
    env = gym.make_vec("recallrl/PassiveTMaze-v0", 2, kind, {"autoreset_mode": mode}, length=2)
    model = collect_one_rollout(make_small_ppo(env, n_steps=12))
    values, weights = model.targets.values.view(12, 2), model.targets.weights.view(12, 2)
    period = 4 if mode is AutoresetMode.NEXT_STEP else 3
    assert weights[:, 0].tolist() == [t % period < 3 for t in range(12)]
    assert [episode["l"] for episode in model.ep_info_buffer] == [3] * (24 // period)
    assert len(model.ep_success_buffer) == 24 // period
    # With an empty state, the first value of an episode depends only on its cue.
    cues = model.rollout_buffer.transitions.observations[""][:-1:period, :, 1]
    assert cues.abs().min() == 1
    for cue in cues.unique():
        assert values[::period][cues == cue].std(correction=0) < 1e-6
    assert evaluate(model, env, 6).lengths == [3] * 6
    env.close()


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_vector_env_returns_match_single_env(mode):
    def compute_returns(env):
        model = make_small_ppo(env, n_steps=12, gae_lambda=1, scale_rewards=False, bootstrap_time_limits=True)
        model.policy.network.head.sample_noise = lambda shape, generator=None: torch.zeros(*shape, 1)
        return collect_one_rollout(model).targets.returns[:5]

    vector = gym.make_vec("Pendulum-v1", 1, "sync", {"autoreset_mode": mode}, max_episode_steps=5)
    torch.testing.assert_close(compute_returns(vector), compute_returns(gym.make("Pendulum-v1", max_episode_steps=5)))


def test_trains_on_gymnasium_vector_cartpole():
    assert len(make_small_ppo(gym.make_vec("CartPole-v1", 4)).learn(256).ep_info_buffer) > 0


@pytest.mark.parametrize(
    "make_vector_env", [lambda: make_vec_env(Masked, 3), lambda: gym.vector.SyncVectorEnv([Masked] * 3)]
)
def test_masks_apply_in_acting_and_replay(make_vector_env):
    model = make_small_ppo(make_vector_env(), learning_rate=0).learn(96)
    assert model.logger.name_to_value["train/approx_kl"] < 1e-8
    assert -model.logger.name_to_value["train/entropy_loss"] == pytest.approx(np.log(2), abs=0.01)
    assert len(evaluate(model, make_vector_env(), 6).returns) == 6
    assert evaluate_masked(model, make_vec_env(Masked), 3)[0] >= 0


def test_predict_requires_masks_after_training_with_masks():
    model = make_small_ppo(Masked()).learn(16)
    with pytest.raises(ValueError, match=r"action_masks=.*recallrl\.agents\.evaluate.*MaskableEvalCallback"):
        evaluate_policy(model, make_vec_env(Masked), 3)
    with pytest.raises(ValueError, match="trained with action masks"):
        model.learn(16, EvalCallback(make_vec_env(Masked), eval_freq=8))
    assert model.predict(0, action_masks=np.ones(5, bool))[0] in range(5)


def test_evaluate_allows_all_actions_if_environment_has_no_masks():
    model = make_small_ppo(Masked()).learn(16)
    assert len(evaluate(model, Sampled(Masked.observation_space, Masked.action_space), 3).returns) == 3


class MaskedActionReward(Sampled):
    """The reward is the index of the action. Action 0 is masked."""

    def __init__(self):
        super().__init__(action_space=spaces.Discrete(5))

    def step(self, action):
        assert action != 0
        observation, _, *rest = super().step(action)
        return observation, float(action), *rest

    def action_masks(self):
        return np.arange(5) > 0


def test_maskable_evaluation_applies_masks_and_carries_the_state():
    def make_eval_env():
        return make_vec_env(MaskedActionReward, 2, seed=1)

    model = make_small_ppo(MaskedActionReward(), policy_kwargs={"ortho_init": False}, learning_rate=0).learn(16)
    for parameter in model.policy.network.memory.backbone.parameters():
        parameter.data.normal_()  # the action must depend on the state
    expected_returns = evaluate(model, make_eval_env(), 20, deterministic=True).returns
    assert evaluate_masked(model, make_eval_env(), 20, return_episode_rewards=True)[0] == expected_returns

    callback = MaskableEvalCallback(make_eval_env(), n_eval_episodes=20, eval_freq=16, verbose=0)
    model.learn(16, callback)
    assert callback.last_mean_reward == pytest.approx(np.mean(expected_returns), rel=0.2)
