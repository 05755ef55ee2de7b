from collections import Counter

import gymnasium as gym
import minigrid  # noqa: F401
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy.stats import chi2_contingency
from torch.utils._pytree import tree_leaves

from recallrl.envs import make_env
from recallrl.envs.registry import CONTROL_TASKS
from recallrl.envs.task import copy_row
from recallrl.envs.vector.batched import BatchedEnv

MINIGRID_CASES = [(f"MiniGrid-MemoryS{name}-v0", {}) for name in ("7", "9", "11", "13", "13Random", "17Random")]
MINIGRID_CASES.append(("recallrl/MiniGridMemory-v0", {"size": 15, "agent_view_size": 3}))
BUILTIN_IDS = [name for name in gym.registry if name.startswith("recallrl/")]


def collect_final_infos(env, policy, steps):
    """Return the final info of each episode that ends within `steps`."""
    observation, final_infos = env.reset(), []
    for _ in range(steps):
        observation, _, dones, infos = env.step(policy(observation))
        final_infos += [infos[row] for row in dones.nonzero()[0]]
    return final_infos


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("env_id", BUILTIN_IDS)
def test_passes_env_checker_and_is_deterministic_under_seed(env_id):
    check_env(gym.make(env_id).unwrapped, skip_render_check=True)
    actions = np.array([gym.make(env_id).action_space.sample() for _ in range(5)])
    first, second = (make_env(env_id, 5, seed=3) for _ in range(2))
    assert isinstance(first, BatchedEnv)
    np.testing.assert_equal(first.reset(), second.reset())
    for _ in range(150):
        np.testing.assert_equal(first.step(actions)[:3], second.step(actions)[:3])


@pytest.mark.parametrize(("env_id", "options"), MINIGRID_CASES, ids=str)
def test_batched_minigrid_matches_reference_dynamics(env_id, options):
    """The batch contains every start pose, and one row must match MiniGrid's episode in every step."""
    reference, rng, outcomes = gym.make(env_id, max_steps=90, **options), np.random.default_rng(0), set()
    for seed in range(14):
        task = make_env(env_id, max_steps=90, **options).task
        task.state["pose"] = task.tables.start_poses.copy()
        task.state["time"] = np.zeros_like(task.state["pose"])
        observation, _ = reference.reset(seed=seed)
        matches, terminated, truncated = True, False, False
        while True:
            observations = task.get_observation()
            matches &= (observations["image"] == observation["image"]).all(axis=(1, 2, 3)) & (
                observations["direction"] == observation["direction"]
            )
            assert matches.any()
            if terminated or truncated:
                break
            action = rng.choice(7, p=[0.12, 0.12, 0.56, 0.05, 0.05, 0.05, 0.05])
            observation, reward, terminated, truncated, _ = reference.step(action)
            rewards, batch_terminated, batch_truncated = task.step(np.full(len(matches), action))
            matches &= (rewards == reward) & (batch_terminated == terminated) & (batch_truncated == truncated)
        outcomes.add((terminated, reward > 0))
    assert len(outcomes) > 1


@pytest.mark.parametrize(("env_id", "options"), MINIGRID_CASES, ids=str)
def test_batched_minigrid_matches_reference_start_distribution(env_id, options):
    reference, env = gym.make(env_id, **options).unwrapped, make_env(env_id, 30_000, seed=0, **options)
    env.reset()
    tables = env.task.tables

    def describe_pose(pose):
        def apply_actions(pose, actions):
            for action in actions:
                pose = tables.successors[pose, action]
            return pose

        junction = apply_actions(pose, [2] * 20)
        cue = tables.images[apply_actions(pose, [0, 0, *[2] * 20, 1])][reference.agent_view_size // 2, -2, 0]
        return tables.columns[pose], tables.columns[junction], tables.is_success[apply_actions(junction, [0, 2])], cue

    def describe_reference_start(seed):
        reference.reset(seed=seed)
        return (
            reference.agent_pos[0],
            reference.success_pos[0],
            reference.success_pos[1] < reference.height // 2,
            reference.grid.get(1, reference.height // 2 - 1).encode()[0],
        )

    actual = Counter({describe_pose(pose): count for pose, count in Counter(env.task.state["pose"]).items()})
    expected = Counter(map(describe_reference_start, range(2500)))
    assert expected.keys() <= actual.keys()
    assert chi2_contingency([[actual[key], expected[key]] for key in actual]).pvalue > 1e-3
    assert env.task.max_steps == reference.max_steps


def test_final_info_follows_sb3_conventions():
    env = make_env("MiniGrid-MemoryS7-v0", 2, seed=0, max_steps=3)
    first, _ = collect_final_infos(env, lambda _: np.zeros(2, int), 3)
    assert first["TimeLimit.truncated"] and not first["is_success"] and first["episode"]["l"] == 3
    assert first["terminal_observation"]["direction"] == 1 and not env.task.get_observation()["direction"].any()


@pytest.mark.parametrize("env_id", BUILTIN_IDS)
def test_step_arrays_matches_step_and_returns_new_contiguous_arrays(env_id):
    env, reference = (make_env(env_id, 6, seed=1) for _ in range(2))
    env.reset(), reference.reset(), env.action_space.seed(0)
    episode_count, previous_arrays = 0, []
    while episode_count < 12:
        actions = np.array([env.action_space.sample() for _ in range(6)])
        step, (observation, rewards, dones, infos) = env.step_arrays(actions), reference.step(actions)
        np.testing.assert_equal((*step[:2], step.terminated | step.truncated), (observation, rewards, dones))
        assert step.rewards.dtype == np.float32 and not (step.terminated & step.truncated).any()
        assert (step.final_observation is None) == (not dones.any())
        rows = dones.nonzero()[0]
        assert step.successes == ([infos[row]["is_success"] for row in rows] if env.task.defines_success else None)
        for row, episode in zip(rows, step.episodes, strict=True):
            assert episode | {"t": 0} == infos[row]["episode"] | {"t": 0}
            np.testing.assert_equal(copy_row(step.final_observation, row), infos[row]["terminal_observation"])
        arrays = [array for array in tree_leaves(step[:5]) if array is not None]
        for index, array in enumerate(arrays):
            others = [*env.task.state.values(), *previous_arrays, *arrays[:index]]
            assert array.flags.c_contiguous and not any(np.may_share_memory(array, other) for other in others)
        episode_count, previous_arrays = episode_count + len(rows), arrays


def test_termination_at_time_limit_is_not_truncation():
    env = make_env("recallrl/CueRecall-v0", 8, seed=0, delay=0)
    cues = env.reset()[:, 1]
    _, step = env.step_arrays(cues), env.step_arrays(np.zeros(8, int))
    assert step.terminated.all() and not step.truncated.any() and step.successes == (cues == 0).tolist()


@pytest.mark.parametrize("env_id", CONTROL_TASKS)
def test_batched_control_matches_gymnasium(env_id):
    reference, task = gym.make(env_id), make_env(env_id).task
    reference.action_space.seed(0)
    for seed in range(4):
        reference.reset(seed=seed)
        task.reset_rows(np.arange(1))
        done = False
        while not done:
            task.state["body"][0] = reference.unwrapped.source_env.state
            is_bang_bang = "Mountain" in env_id and seed > 1
            action = (
                np.sign(reference.unwrapped.source_env.state[1:] + 1e-9, dtype=np.float32)
                if is_bang_bang
                else reference.action_space.sample()
            )
            observation, reward, terminated, truncated, _ = reference.step(action)
            rewards, batch_terminated, batch_truncated = task.step(np.array([action]))
            np.testing.assert_allclose(
                [*task.get_observation()[0], *task.state["body"][0], rewards[0]],
                [*observation, *reference.unwrapped.source_env.state, reward],
                atol=1e-5,
            )
            assert (batch_terminated[0], batch_truncated[0]) == (terminated, truncated)
            done = terminated or truncated


def test_cue_recall_rewards_only_cue_and_observations_ignore_actions():
    env, other = (make_env("recallrl/CueRecall-v0", 400, seed=0, delay=5) for _ in range(2))
    cues = env.reset()[:, 1]
    other.reset()
    for step in range(7):
        (observations, rewards, dones, _), (other_observations, other_rewards, _, _) = (
            env.step(cues),
            other.step(np.zeros(400, int)),
        )
        assert (
            np.array_equal(observations, other_observations)
            and (rewards == (step == 6)).all()
            and (dones == (step == 6)).all()
        )
    assert other_rewards.mean() == pytest.approx(0.25, abs=0.06)


@pytest.mark.parametrize(
    ("moves", "best", "mean"), [([0] * 5 + [1], 1, 0.5), ([1] + [0] * 5, -1, -1), ([0, 0, 0, 2, 0, 0], -0.4, -0.4)]
)
def test_t_maze_rewards_goal_arm_and_penalises_delay(moves, best, mean):
    env, actions = make_env("recallrl/PassiveTMaze-v0", 500, seed=0, length=5), iter(moves)
    returns = [info["episode"]["r"] for info in collect_final_infos(env, lambda _: np.full(500, next(actions)), 6)]
    assert max(returns) == pytest.approx(best) and np.mean(returns) == pytest.approx(mean, abs=0.06)


@pytest.mark.parametrize(
    ("env_id", "options", "message"),
    [
        ("MiniGrid-MemoryS31-v0", {}, "did you mean 'MiniGrid-MemoryS"),
        ("recallrl/CueRecall-v0", {"dely": 3}, "did you mean 'delay'"),
        ("recallrl/CueRecall-v0", {"delay": -1}, "at least 0"),
        ("recallrl/MiniGridMemory-v0", {"size": 8}, "must be odd"),
        ("CartPole-v1", {"gravity": 1}, "does not take the options"),
    ],
)
def test_rejects_invalid_ids_and_options(env_id, options, message):
    with pytest.raises(ValueError, match=message):
        make_env(env_id, **options)
