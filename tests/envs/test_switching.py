import gymnasium as gym
import numpy as np
import pytest

from recallrl.envs import JoinEpisodes, Schedule, Switching, make_env
from recallrl.envs.tasks.bandit_references import BayesFilter, SlidingWindowUCB

STEP_SCHEDULED_IDS = ["recallrl/SwitchingBandit-v0", "recallrl/MovingGoal-v0", "recallrl/SwitchingPointMass-v0"]


def run_policy(env, policy, steps):
    env.reset()
    regimes, rewards = [env.task.state["regime"].copy()], []
    for _ in range(steps):
        _, step_rewards, _, infos = env.step(policy(env.task))
        regimes.append([info["regime"] for info in infos])
        rewards.append(step_rewards)
    return np.diff(regimes, axis=0) != 0, np.array(rewards)


@pytest.mark.parametrize("env_id", STEP_SCHEDULED_IDS)
def test_switches_follow_the_schedule(env_id):
    def get_switches(**schedule):
        return run_policy(make_env(env_id, 200, seed=0, **schedule), lambda task: task.oracle(), 100)[0]

    for schedule, expected in [({"times": [3, 50]}, [3, 50]), ({"period": 40}, [40, 80])]:
        assert (get_switches(**schedule) == np.isin(np.arange(1, 101), expected)[:, None]).all()
    assert get_switches(hazard=0.1).mean() == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize("env_id", [*STEP_SCHEDULED_IDS, "recallrl/RuleFlip-v0"])
def test_observation_is_independent_of_regime(env_id):
    task = make_env(env_id, 20).task
    before = task.get_observation()
    task.state["regime"][:] = (task.state["regime"] + 1) % task.regimes
    np.testing.assert_equal(task.get_observation(), before)


# The mean distance between two distinct cells of a 3 x 3 grid is 2.
@pytest.mark.parametrize(
    ("env_id", "low", "high"), list(zip(STEP_SCHEDULED_IDS, [0.84, 0.48, 0.9], [0.86, 0.52, 1], strict=True))
)
def test_oracle_reaches_expected_reward(env_id, low, high):
    assert low < run_policy(make_env(env_id, 300, seed=0), lambda task: task.oracle(), 120)[1].mean() < high


def test_fixed_controller_fails_after_gain_reversal():
    def act_with_fixed_gains(task):
        return -2 * task.state["position"] - task.state["velocity"]

    _, rewards = run_policy(
        make_env("recallrl/SwitchingPointMass-v0", 50, seed=0, times=[60]), act_with_fixed_gains, 120
    )
    assert rewards[40:60].mean() > 0.9 and rewards[100:].mean() < 0.05


def test_rule_flips_after_period_and_timeout_is_penalised():
    env = gym.make("recallrl/RuleFlip-v0", period=3)
    observation, _ = env.reset(seed=0)
    outcomes = []
    for _ in range(7):
        cue = observation["image"][2, 6, 0]
        for _ in range(4):
            observation, reward, _, _, info = env.step(2)
            assert reward == 0 and info["score"] is None
        env.step(0 if observation["image"][1, 6, 0] == cue else 1)
        observation, reward, _, _, info = env.step(2)
        outcomes.append((reward, info["score"]))
    assert outcomes == [(1, 1)] * 3 + [(-1, 0)] * 3 + [(1, 1)]
    assert [env.step(0)[1] for _ in range(21)] == [0] * 20 + [-1]


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ({"period": 0}, "at least 1"),
        ({"period": 128}, "can never happen"),
        ({"hazard": 1.5}, "probability"),
        ({"times": [5, 3]}, "strictly increasing"),
        ({"period": 5, "hazard": 0.1}, "exactly one"),
    ],
)
def test_rejects_invalid_schedule(schedule, message):
    with pytest.raises(ValueError, match=message):
        make_env("recallrl/SwitchingBandit-v0", **schedule)


def test_bayes_filter_matches_closed_form_posterior():
    algorithm = BayesFilter(1, arms=2, good=0.8, bad=0.2, hazard=0.1)
    algorithm.update(np.array([0]), np.array([0.0]))
    np.testing.assert_allclose(algorithm.belief, [[0.2 * 0.9 + 0.8 * 0.1, 0.74]])
    assert algorithm.act() == 1


def test_ucb_retries_arm_after_it_leaves_window():
    algorithm, pulled = SlidingWindowUCB(1, arms=2, window=4, exploration=0), []
    for _ in range(8):
        pulled.append(algorithm.act()[0])
        algorithm.update(algorithm.act(), algorithm.act() * 1.0)
    assert pulled == [0, 1, 1, 1, 1, 0, 1, 1]


def test_switching_hooks_receive_current_regime():
    def set_mass(sign, env):
        env.m = 2 + sign

    hooks = dict.fromkeys(["action", "observation", "reward"], lambda sign, value: sign * value)
    env, reference = (
        Switching(gym.make("Pendulum-v1"), [1, -1], Schedule(period=2), configure=set_mass, **hooks),
        gym.make("Pendulum-v1"),
    )
    env.reset(seed=0), reference.reset(seed=0)
    for sign, next_sign in zip([1, 1, -1, -1, 1], [1, -1, -1, 1, 1], strict=True):
        set_mass(sign, reference.unwrapped)
        observation, reward, _, _, info = env.step(np.ones(1))
        expected, expected_reward, *_ = reference.step(sign * np.ones(1))
        np.testing.assert_equal(
            (observation, reward, info["regime"]), (next_sign * expected, sign * expected_reward, next_sign < 0)
        )


def test_joined_episodes_end_once_and_report_inner_returns():
    env = JoinEpisodes(gym.make("CartPole-v1", max_episode_steps=2), episodes=3)
    env.reset(seed=0)
    steps = [env.step(0) for _ in range(6)]
    assert [step[3] for step in steps] == [False] * 5 + [True]
    np.testing.assert_equal([step[4]["score"] for step in steps], [None, 2] * 3)
