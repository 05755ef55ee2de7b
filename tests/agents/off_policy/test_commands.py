"""The commands are independent of the algorithm, so they must support SAC and DQN as they do PPO."""

import signal

import numpy as np
import pytest
import torch

from recallrl.agents.export import export
from recallrl.agents.networks.state import flatten_state
from recallrl.experiments import Experiment, Protocol, TrainConfig, adapt, compare, train
from recallrl.experiments.adaptation.streams import ONLINE
from recallrl.experiments.runs import RunDirectory
from recallrl.experiments.saved_runs import load_model
from recallrl.scripts.cli import main
from support.toys import get_weights

TASKS = {"MemorySAC": "recallrl/SwitchingPointMass-v0", "MemoryDQN": "recallrl/SwitchingBandit-v0"}
SMALL = {"hidden_size": 16, "eval_episodes": 1, "device": "cpu", "n_envs": 25, "train_freq": 10, "gradient_steps": 1}
SMALL |= {"learning_starts": 250, "buffer_size": 900, "batch_size": 32, "sequence_length": 16}
parametrize_algorithms = pytest.mark.parametrize("algorithm", TASKS)


@parametrize_algorithms
def test_a_killed_run_resumes_to_the_same_model_and_can_be_evaluated_and_exported(algorithm, tmp_path, capsys):
    def kill_run(row):
        if row["step"] > 1500:
            raise SystemExit(signal.SIGKILL)  # no checkpoint is written at exit

    config, run = TrainConfig(TASKS[algorithm], algorithm=algorithm, steps=2250, **SMALL), tmp_path / "run"
    train(config, tmp_path / "uninterrupted")
    with pytest.raises(SystemExit):
        train(config, run, on_row=kill_run, checkpoint_seconds=0)
    main(["train", "--resume", "--out", str(run)])
    model, uninterrupted = (
        load_model(directory / "model.zip", None) for directory in (run, tmp_path / "uninterrupted")
    )
    assert torch.equal(get_weights(model), get_weights(uninterrupted))
    rows = RunDirectory(run).read_metrics()
    assert [row["step"] for row in rows] == [250, 750, 1250, 1750, 2250] and "loss" in rows[-1]

    main(["eval", str(run)])
    main(["watch", str(run), "--max-steps", "5"])
    assert "return" in capsys.readouterr().out
    step = torch.export.load(export(model, tmp_path / "step.pt2")).module()
    state, exported_state = None, flatten_state(model.policy.network.initial_actor_state(2))
    for t in range(4):
        observations = np.stack([model.observation_space.sample() for _ in range(2)])
        starts, rewards = np.array([t == 0, t % 2 == 0]), np.float32([t, -t])
        expected, state = model.predict(observations, state, starts, True, reward=rewards)
        inputs = [observations, starts, rewards][: 2 + model.policy.options.previous_reward]
        actions, _, *exported_state = step(*map(torch.from_numpy, inputs), *exported_state)
        np.testing.assert_allclose(actions, expected, atol=1e-5)


@parametrize_algorithms
def test_an_extended_run_updates_once_per_8_steps(algorithm, tmp_path):
    settings = {
        name: SMALL[name] for name in ("hidden_size", "eval_episodes", "device", "batch_size", "sequence_length")
    }
    train(TrainConfig(TASKS[algorithm], algorithm=algorithm, steps=640, n_envs=4, **settings), tmp_path)
    before = load_model(tmp_path / "model.zip", None)
    main(["train", "--resume", "--out", str(tmp_path), "--steps", "896"])
    after = load_model(tmp_path / "model.zip", None)
    assert (before.num_timesteps, after.num_timesteps) == (640, 896)
    assert 7 / 8 * 256 / 8 <= after._n_updates - before._n_updates <= 256 / 8  # an eighth may refill the replay buffer


@pytest.mark.slow
def test_compare_and_adapt_run_both_algorithms(tmp_path, in_process_workers):
    tasks = [{"env": env, "algorithm": algorithm} for algorithm, env in TASKS.items()]
    experiment = Experiment(tasks, ["gru"], [0], settings=SMALL | {"steps": 500})
    report = compare(experiment, tmp_path / "compare", workers=1)
    assert {row["agent"] for row in report.tables["runs"]} == {"MemorySAC gru", "MemoryDQN gru"}
    protocol = Protocol({"given": {"period": 10}}, steps=30, long=0, window=2)
    report = adapt([tmp_path / "compare"], tmp_path / "adapt", protocol, workers=1)
    assert sum(row["condition"] == ONLINE for row in report.tables["runs"]) == 2
