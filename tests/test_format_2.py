"""Checkpoints and run directories of format 2, which fixtures/write_format_2.py wrote at commit c4e52d4.

test_project.py covers fixtures/format-2 and fixtures/sequence-format-2/run.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sb3_contrib import RecurrentPPO

from recallrl.common import archive
from recallrl.experiments import load_sequence_model
from recallrl.memory_cores import CORES
from recallrl.scripts.cli import main
from support.format_2 import (
    ENV_FACTORIES,
    RESUMABLE_ENV_FACTORIES,
    get_algorithm,
    record_continuation,
    record_predictions,
    summarize_optimizer,
)
from support.toys import Sampled

FIXTURES = Path(__file__).parent / "fixtures"
MODELS = FIXTURES / "models-format-2"
EXPECTED = dict(np.load(MODELS / "expected.npz"))
TASK_STATISTIC_NAMES = {
    "ages": "episode_ages",
    "steps": "step_count",
    "episodes": "episode_count",
    "shortest": "short_length",
    "longest": "max_episode_length",
    "informative_rewards": "informative_reward_count",
    "squares": "square_sum",
    "final_squares": "terminal_square_sum",
    "recent_steps": "recent_steps",
    "recent_novel_steps": "recent_novel_steps",
    "recent_episodes": "recent_episodes",
}


def get_expected(name):
    return {key.removeprefix(f"{name}:"): value for key, value in EXPECTED.items() if key.startswith(f"{name}:")}


def load_model(name, path=None, **options):
    return get_algorithm(name).load(path or MODELS / f"{name}.zip", device="cpu", **options)


def flatten_parameters(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.policy.parameters()])


def assert_outputs_match(outputs, expected, keys, rtol=1e-5, atol=1e-5):
    """Compare every array of `expected` whose name is in `keys`. An array that `outputs` lacks is an error."""
    for key in expected.keys() & set(keys):
        np.testing.assert_allclose(outputs[key], expected[key], rtol=rtol, atol=atol, err_msg=key)


def assert_model_matches(model, expected, space):
    assert_outputs_match(record_predictions(model, space, expected), expected, ["actions", "states", "values"])
    assert_optimizer_matches(model, expected)


def assert_optimizer_matches(model, expected):
    assert_outputs_match(summarize_optimizer(model), expected, ["optimizer", "counters"], rtol=1e-7, atol=1e-12)


def assert_training_continues(model):
    parameters, step_count, update_count = flatten_parameters(model), model.num_timesteps, model._n_updates
    model.learn(32, reset_num_timesteps=False)
    assert model.num_timesteps == step_count + 32 and model._n_updates > update_count
    assert flatten_parameters(model).isfinite().all() and not torch.equal(flatten_parameters(model), parameters)


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8").splitlines()))


def read_metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text(encoding="utf-8").splitlines()]


def assert_run_continues(run, *options, steps, command="train"):
    """`--resume` keeps the existing metric rows, appends later ones, and finishes at `steps`."""
    earlier_rows = read_metrics(run)
    main([command, "--resume", "--out", str(run), *options])
    rows = read_metrics(run)
    assert rows[: len(earlier_rows)] == earlier_rows and rows[len(earlier_rows)]["step"] > earlier_rows[-1]["step"]
    assert read_json(Path(run, "result.json"))["steps"] == rows[-1]["step"] == steps
    assert Path(run, "model.zip").exists() and not Path(run, "checkpoint.zip").exists()


@pytest.fixture
def copied_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "directories-format-2", tmp_path / "copy"))


@pytest.mark.parametrize("name", ENV_FACTORIES)
def test_predictions_and_optimizer_state_match_after_loading_and_resaving(name, tmp_path):
    model, space = load_model(name), ENV_FACTORIES[name]().observation_space
    assert_model_matches(model, get_expected(name), space)
    model.save(tmp_path / "resaved.zip")
    assert_model_matches(load_model(name, tmp_path / "resaved.zip"), get_expected(name), space)


@pytest.mark.parametrize("name", ENV_FACTORIES)
def test_training_continues_with_the_saved_learning_rate(name):
    model = load_model(name, env=ENV_FACTORIES[name])
    assert_training_continues(model)
    assert model.logger.name_to_value["train/learning_rate"] == pytest.approx(get_expected(name)["learning_rate"])


@pytest.mark.parametrize(("name", "ent_coef"), [("ppo-anchor-slots-masks", 0.03), ("sac-gru-sde", 0.05)])
def test_explicit_ent_coef_is_kept(name, ent_coef):
    assert load_model(name).ent_coef == ent_coef


@pytest.mark.parametrize(
    ("name", "key", "value"), [("ppo-delta-vec-normalize", "betas", (0.8, 0.95)), ("dqn-gru-joint", "eps", 1e-6)]
)
def test_optimizer_kwargs_still_select_adam(name, key, value):
    optimizer = load_model(name).policy.optimizer
    assert isinstance(optimizer, torch.optim.Adam) and all(group[key] == value for group in optimizer.param_groups)


@pytest.mark.parametrize("is_resaved", [False, True], ids=["original", "resaved"])
@pytest.mark.parametrize("name", RESUMABLE_ENV_FACTORIES)
def test_resumable_checkpoint_restores_environment_memory_and_replay(name, is_resaved, tmp_path):
    expected, build_env = get_expected(f"resumable/{name}"), RESUMABLE_ENV_FACTORIES[name]
    model = load_model(name, MODELS / "resumable" / f"{name}.zip", env=build_env(), force_reset=False)
    if is_resaved:
        model.save(tmp_path / "resaved.zip", resumable=True)
        model = load_model(name, tmp_path / "resaved.zip", env=build_env(), force_reset=False)
    assert_optimizer_matches(model, expected)
    if "replay_length" in expected:
        assert len(model.replay_buffer) == expected["replay_length"]

    outputs = record_continuation(model)
    assert_outputs_match(outputs, expected, ["first_observation", "first_values", "first_states", "episode_end"])
    # SAC clamps its log standard deviation at -10, which leaves noise of about 1e-4 in its actions.
    assert_outputs_match(outputs, expected, ["next_actions", "next_observations"], atol=1e-3)
    assert ("novelty_bonus" in outputs) == ("novelty_bonus" in expected)
    if name == "ppo-novelty":  # in the other PPO fixture, the bonus depends on the novelty keys, which are not restored
        assert outputs["novelty_bonus"] == pytest.approx(expected["novelty_bonus"])
    assert model._n_updates > expected["counters"][1] and flatten_parameters(model).isfinite().all()


@pytest.mark.parametrize("is_resaved", [False, True], ids=["original", "resaved"])
@pytest.mark.parametrize("name", ["ppo-novelty", "ppo-slots-separate-critic"])
def test_resumable_checkpoint_restores_task_statistics_and_restarts_novelty(name, is_resaved, tmp_path):
    """The saved novelty keys come from another hash function, so only the episode ids are kept."""
    path, build_env = MODELS / "resumable" / f"{name}.zip", RESUMABLE_ENV_FACTORIES[name]
    model = load_model(name, path, env=build_env(), force_reset=False)
    if is_resaved:
        model.save(tmp_path / "resaved.zip", resumable=True)
        model = load_model(name, tmp_path / "resaved.zip", env=build_env(), force_reset=False)
    contents = archive.read(path, CORES.values())
    saved, state = contents["learner"]["measures"], model.train_state
    np.testing.assert_equal(
        {name: np.asarray(getattr(state.task_statistics, name)) for name in TASK_STATISTIC_NAMES.values()},
        {new_name: saved[old_name] for old_name, new_name in TASK_STATISTIC_NAMES.items()},
    )
    assert state.task_statistics.length_deciles == (saved["shortest"], saved["longest"])
    assert state.task_statistics.step_count == model.num_timesteps > 0
    assert state.novelty.episode_ids.tolist() == contents["progress"]["algorithm"]["novelty"]["episodes"].tolist()
    assert state.novelty.seen.shape == (2, 0)


def test_replay_file_loads_and_trains():
    name = "dqn-lstm-masks-target"
    model = load_model(name, env=ENV_FACTORIES[name])
    model.load_replay_buffer(MODELS / "replay" / f"{name}.zip")
    assert len(model.replay_buffer) == get_expected(name)["replay_length"]
    assert_training_continues(model)


def test_recurrent_ppo_checkpoint_predicts_and_trains(tmp_path):
    env, expected = ENV_FACTORIES["ppo-hybrid"](), get_expected("sb3/recurrent-ppo")
    model = RecurrentPPO.load(MODELS / "sb3" / "recurrent-ppo.zip", device="cpu")
    assert_model_matches(model, expected, env.observation_space)
    model.save(tmp_path / "resaved.zip")
    model = RecurrentPPO.load(tmp_path / "resaved.zip", env, device="cpu")
    assert_model_matches(model, expected, env.observation_space)
    assert_training_continues(model)


@pytest.mark.parametrize("algorithm", ["sac", "dqn"])
def test_interrupted_off_policy_run_evaluates_and_resumes(algorithm, copied_directories):
    main(["eval", f"{algorithm}-interrupted", "--episodes", "1"])
    assert_run_continues(f"{algorithm}-interrupted", steps=576)


@pytest.mark.parametrize("algorithm", ["sac", "dqn"])
def test_finished_off_policy_run_evaluates_and_extends(algorithm, copied_directories, capsys):
    run = Path(f"{algorithm}-finished")
    result = read_json(run / "result.json")
    main(["eval", str(run), "--episodes", "2"])
    output = capsys.readouterr().out
    mean_return = float(output.partition("return ")[2].split()[0].replace(",", ""))
    assert mean_return == pytest.approx(result["return"], rel=1e-3)
    assert_run_continues(run, "--steps", "640", steps=640)
    assert read_json(run / "result-576.json") == result and (run / "model-576.zip").exists()


def test_compare_sweep_resumes_and_rebuilds(copied_directories):
    (interrupted_run,) = Path("compare/runs").glob("*-gru-0-*")
    assert_run_continues(interrupted_run, steps=256)
    main(["compare", "--rebuild", "compare", "--out", "report"])
    rows, expected_rows = read_csv("report/runs.csv"), read_csv("compare/runs.csv")
    assert len(rows) == 2 and Path("report/report.html").exists()
    for row, expected in zip(rows, expected_rows, strict=True):
        is_resumed = expected["agent"] == "gru"
        keys = ["task", "agent", "seed", "steps"] + ([] if is_resumed else ["return", "success"])
        assert [row[key] for key in keys] == [expected[key] for key in keys]


def test_adapt_sweep_is_measured_again_from_its_runs(copied_directories, in_process_workers):
    stream_options = ["--stream", "period=50", "--stream-steps", "150", "--long", "0"]
    main(["adapt", "--runs", "adapt", *stream_options, "--out", "report"])
    rows, expected_rows = read_csv("report/runs.csv"), read_csv("adapt/runs.csv")
    keys = ["task", "agent", "seed", "stream", "condition"]
    assert [[row[key] for key in keys] for row in rows] == [[row[key] for key in keys] for row in expected_rows]


def test_tune_directory_rebuilds_and_its_best_options_train(copied_directories):
    main(["compare", "--rebuild", "tune/check", "--out", "report"])
    returns = {row["agent"]: row["return"] for row in read_csv("report/runs.csv")}
    assert returns == {row["agent"]: row["return"] for row in read_csv("tune/check.csv")}
    main(["train", "--file", "tune/best.json", "--out", "best"])
    assert read_json("best/result.json")["steps"] == 256


def test_sequence_runs_load_and_resume(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "sequence-format-2", tmp_path / "copy"))
    model, text = load_sequence_model("hybrid-finished")
    assert text.score(model, "test") == pytest.approx(read_json("hybrid-finished/result.json")["perplexity"], rel=1e-4)
    assert_run_continues("delta-interrupted", steps=60, command="sequence")
    model, text = load_sequence_model("delta-interrupted")
    assert text.score(model, "test") < 1.3


@pytest.mark.parametrize("name", ["ppo-hybrid", "ppo-attention-float64-gaussian"])
def test_set_parameters_fills_a_new_default_model(name):
    old = load_model(name)
    newer_defaults = ("episode_value", "fit_action_scale", "net_arch", "log_std_init")
    options = {key: value for key, value in old.policy_kwargs.items() if key not in newer_defaults}
    model = type(old)("MemoryPolicy", Sampled(old.observation_space, old.action_space), policy_kwargs=options)
    model.set_parameters(MODELS / f"{name}.zip")
    observation, _ = old.policy.obs_to_tensor(old.observation_space.sample())
    expected, actual = (each.policy.predict_values(observation, None, [True]) for each in (old, model))
    assert model.policy.network.episode_value is not None and torch.equal(actual, expected)
    assert model.learn(32).num_timesteps == 32
