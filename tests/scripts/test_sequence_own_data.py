import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from recallrl.experiments import load_sequence_model, train_sequence
from recallrl.experiments.runs import RunDirectory
from recallrl.scripts.cli import main
from recallrl.sequence_bench import SequenceConfig
from recallrl.sequence_bench.arrays import Arrays
from support.commands import get_error_message

SMALL = {"hidden_size": 16, "n_layers": 1, "device": "cpu", "learning_rate": 0.02, "evaluations": 2}
CUSTOM_BENCHMARK_SOURCE = """
import torch
from recallrl.sequence_bench import Benchmark, generator_for

class Echo(Benchmark):
    label, metric, lower_is_better = "Echo", "squared error", True

    def __init__(self, length=4):
        self.length = length

    def ends(self, width):
        return torch.nn.Linear(1, width), torch.nn.Linear(width, 1)

    def loss(self, model, seed, update, batch_size, state):
        x = torch.randn(self.length, batch_size, 1, generator=generator_for(seed, update))
        return (model.head(model(x)[0]) - x).square().mean(), None

    def score(self, model, split):
        return self.loss(model, -1, len(split), 32, None)[0]

class MissingDirection(Echo):
    lower_is_better = Benchmark.lower_is_better
"""


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train_until_interrupted(config, out, **options):
    with pytest.raises(KeyboardInterrupt):
        train_sequence(config, out, on_row=lambda row: os.kill(os.getpid(), signal.SIGTERM), **options)


def make_text_config(level="word", steps=40):
    Path("text.txt").write_text("один fish two fish\n" * 150, encoding="utf-8")
    return SequenceConfig(
        "text", "ssm", task_kwargs={"file": "text.txt", "level": level, "context": 16}, steps=steps, **SMALL
    )


def test_text_model_keeps_vocabulary_after_corpus_is_edited_or_deleted():
    train_sequence(make_text_config(), "run")
    Path("text.txt").write_text("two two two new один\n" * 150, encoding="utf-8")
    model, text = load_sequence_model("run")
    assert text.decode(text.splits["train"][:6]) == "two two two <unk> один\n"
    Path("text.txt").unlink()
    model, text = load_sequence_model("run")
    assert text.generate(model, "один fish", tokens=5, temperature=0) == "two fish\nодин fish"


def test_second_run_in_same_process_rereads_corpus():
    config = make_text_config(steps=1)
    train_sequence(config, "first")
    Path("text.txt").write_text("other words\n" * 200)
    train_sequence(config, "second")
    assert set(load_sequence_model("second")[1].words) == {"other", "words", "<eos>", "<unk>"}


@pytest.mark.parametrize("level", ["word", "byte"])
def test_resume_rejects_changed_corpus(level):
    config, corpus = make_text_config(level, steps=3), Path("text.txt")
    train_until_interrupted(config, "run")
    before = corpus.read_bytes()
    corpus.write_bytes(before.replace(b"two", b"six"))
    with pytest.raises(ValueError, match=r"text\.txt has changed since this run began"):
        train_sequence(config, "run", resume=True)
    corpus.write_bytes(before)
    assert train_sequence(config, "run", resume=True)["steps"] == 3


def test_byte_model_generates_text_from_prompt():
    train_sequence(make_text_config("byte", steps=150), "run")
    model, text = load_sequence_model("run")
    assert text.generate(model, "один fish tw", tokens=15, temperature=0) == "o fish\nодин"
    assert text.generate(model, seed=1) == text.generate(model, seed=1) != ""


def test_cli_learns_unnormalized_npz_sorted_by_class():
    rng, labels = np.random.default_rng(0), np.repeat(["cold", "hot"], 150)
    inputs = rng.normal(size=(300, 8, 2))
    inputs[:, 2, 0] += np.where(labels == "hot", 4, -4)
    inputs = inputs * [1e-3, 1e4] + [1e9, 0]
    inputs[0, 0, 0] = 1e15  # one outlier
    np.savez("mine.npz", inputs=inputs, targets=labels)
    flags = (
        "--benchmark arrays --task-kwargs file=mine.npz --core gru --steps 100 --hidden-size 16 --learning-rate 0.02"
    )
    main(["sequence", *flags.split(), "--precision", "float32", "--out", "run"])  # auto depends on the CPU
    assert RunDirectory("run").read_result()["accuracy"] > 0.95
    Path("mine.npz").unlink()
    model, arrays = load_sequence_model("run")
    assert np.mean(arrays.predict(model, inputs) == labels) > 0.95


@pytest.mark.parametrize("per_step", [False, True])
def test_variable_length_sequences_resume_and_predict_in_original_units(per_step):
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=length) for length in rng.integers(2, 7, 300)]
    targets = [5000 + 100 * (sequence if per_step else sequence[-1]) for sequence in inputs]
    train_until_interrupted(SequenceConfig(steps=100, **SMALL), "run", data={"inputs": inputs, "targets": targets})
    main(["sequence", "--resume", "--out", "run"])
    assert RunDirectory("run").read_result()["root mean squared error"] < 20
    model, arrays = load_sequence_model("run")
    expected = [[5100, 5000, 0], [5000, 5000, 4900]] if per_step else [5000, 4900]
    np.testing.assert_allclose(arrays.predict(model, [[1.0, 0], [0, 0, -1]]), expected, atol=30)


def test_held_out_splits_default_to_last_sequences_of_each_class():
    arrays = {"inputs": np.arange(20)[:, None], "targets": np.arange(20) // 10}

    def get_split_rows(data):
        return {name: split.inputs.ravel().tolist() for name, split in Arrays.from_arrays(data).splits.items()}

    assert get_split_rows(arrays) == {"train": [*range(8), *range(10, 18)], "valid": [8, 18], "test": [9, 19]}
    explicit_test = get_split_rows(arrays | {"test_inputs": [[77]], "test_targets": [0]})
    assert (explicit_test["valid"], explicit_test["test"]) == ([9, 19], [77])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target": np.zeros(40)}, "did you mean 'targets'"),
        ({"targets": np.zeros(39)}, "has 40 sequences"),
        ({"targets": np.arange(40)}, "task=regression"),
        ({"targets": np.eye(40, 3, dtype=int)}, "a class is one number or name"),
        ({"targets": np.full(40, np.nan)}, "not finite"),
        ({"inputs": np.full((40, 5), np.nan)}, "inputs[0, 0] is not finite"),
        ({"inputs": np.zeros(40)}, "[sequences, steps, features]"),
        ({"inputs": np.array([None] * 40)}, "not an .npz of plain arrays"),
        ({"lengths": np.full(40, 6)}, "from 1 to 5"),
        ({"valid_inputs": np.zeros((4, 5))}, "need valid_inputs and valid_targets"),
        ({"valid_inputs": np.zeros((4, 5, 2)), "valid_targets": np.zeros(4)}, "has 2 features"),
    ],
)
def test_invalid_arrays_print_one_line_and_create_no_directory(changes, message, capsys):
    np.savez("bad.npz", **{"inputs": np.zeros((40, 5)), "targets": np.arange(40) % 2} | changes)
    assert message in get_error_message(
        capsys, "sequence", "--benchmark", "arrays", "--task-kwargs", "file=bad.npz", "--out", "run"
    )
    assert not Path("run").exists()


@pytest.fixture
def custom_module(monkeypatch):
    Path("custom_benchmarks.py").write_text(CUSTOM_BENCHMARK_SOURCE)
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("custom_benchmarks", None)


def test_custom_benchmark_is_imported_only_when_named(custom_module, capsys):
    name = "custom_benchmarks:Echo"
    train_until_interrupted(SequenceConfig(name, task_kwargs={"length": 3}, steps=60, **SMALL), "run")
    del sys.modules["custom_benchmarks"]
    assert f"--benchmark {name}" in get_error_message(capsys, "sequence", "--resume", "--out", "run")
    with pytest.raises(ValueError, match="imports your own code"):
        load_sequence_model("run")
    assert "custom_benchmarks" not in sys.modules
    main(["sequence", "--resume", "--out", "run", "--benchmark", name])
    model, echo = load_sequence_model("run", benchmark=name)
    scores = [row["squared error"] for row in RunDirectory("run").read_metrics() if row["squared error"]]
    assert echo.length == 3 and echo.score(model, "valid").item() == pytest.approx(min(scores), rel=1e-3)
    assert min(scores) < 0.1


def test_benchmark_instance_is_accepted_and_requires_metric_direction(custom_module):
    import custom_benchmarks

    config = SequenceConfig(steps=2, **SMALL)
    result = train_sequence(config, "run", data=custom_benchmarks.Echo(7))
    model, echo = load_sequence_model("run", benchmark=custom_benchmarks.Echo(7))
    with torch.no_grad():
        assert echo.score(model, "test") == pytest.approx(result["squared error"])
    with pytest.raises(ValueError, match="must set lower_is_better"):
        train_sequence(config, "other", data=custom_benchmarks.MissingDirection())


def test_help_shows_preset_values(capsys):
    with pytest.raises(SystemExit):
        main(["sequence", "--help"])
    help_text = " ".join(capsys.readouterr().out.replace("│", " ").split())
    assert "(default: 0.1 for wikitext-2; 0.0 for delayed-bit; otherwise 0.01)" in help_text
