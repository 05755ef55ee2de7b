"""The commands that load a trained agent: `eval`, `watch` and `export`."""

import dataclasses
import logging
import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import tyro

from recallrl.common.checks import check_counts
from recallrl.common.flags import Pairs
from recallrl.experiments.config import TrainConfig
from recallrl.experiments.user_code import check_imports_allowed
from recallrl.scripts import display

DEFAULT_EVAL_EPISODES = 100  # for a model without a run directory


@dataclass(frozen=True)
class RunCommand:
    run_path: tyro.conf.Positional[Path]
    """A run directory, a model in one, or a zip saved from Python."""
    env: str | None = None
    """Another environment, or the run's again if it is custom: a run directory alone never triggers an import."""
    env_kwargs: Pairs = field(default_factory=dict)
    """Environment arguments to override."""
    wrappers: tuple[str, ...] | None = None
    """The run's wrappers again, or other wrappers."""
    core: str | None = None
    """module:Class, if the model uses a custom core."""
    classes: tuple[str, ...] = ()
    """module:Class of any other custom class in the model, such as a features extractor."""

    def load_model(self, device: str = "cpu") -> tuple[Any, Path, Any]:
        """Return the model, its file, and its run directory or None."""
        from recallrl.experiments.saved_runs import find_model, load_model

        file, directory = find_model(self.run_path)
        return load_model(file, self.core, device=device, classes=self.classes), file, directory

    def build_config(self, file: Path, directory: Any) -> Any:
        """Return the run's configuration, with the environment that the options specify."""
        from recallrl.envs.registry import find_spec
        from recallrl.experiments.saved_runs import load_config

        if directory is None and self.env is None:
            raise ValueError(f"{file} does not record its environment; add --env")
        saved = load_config(directory) if directory else TrainConfig(self.env, eval_episodes=DEFAULT_EVAL_EPISODES)
        env = self.env or saved.env.rpartition(":")[2]  # without its module, only a registered id resolves
        if self.env is None:
            try:
                find_spec(env)
            except ValueError as error:
                problem = f"{env} is a custom environment; name its module again: --env {saved.env}"
                hint = f"{error} For a custom environment, name its module: --env MODULE:{env}"
                raise ValueError(problem if ":" in saved.env else hint) from None
        if self.wrappers is None:
            check_imports_allowed({"wrappers": saved.wrappers}, [])
        is_same_task = env.rpartition(":")[2] == saved.env.rpartition(":")[2]
        env_kwargs = (saved.env_kwargs if is_same_task else {}) | self.env_kwargs
        return dataclasses.replace(saved, env=env, env_kwargs=env_kwargs, wrappers=self.wrappers or ())


@dataclass(frozen=True)
class Eval(RunCommand):
    """Evaluate a trained agent on the stock environment. By default this repeats the run's final evaluation."""

    episodes: int | None = None
    """By default as many as in the run's final evaluation, or 100 for a zip saved from Python."""
    seed: int | None = None
    """By default the run's seed."""
    deterministic: bool | None = None
    """Take the most likely actions instead of sampling."""
    batched: bool = False
    """Use the batched implementation of the environment, if there is one; much faster on MiniGrid."""
    device: str = "cpu"

    def run(self) -> None:
        from recallrl.experiments.recorder import evaluate_run, plan_evaluation

        model, file, directory = self.load_model(self.device)
        config = self.build_config(file, directory)
        overrides = {"eval_episodes": self.episodes, "deterministic": self.deterministic, "seed": self.seed}
        config = dataclasses.replace(config, **{name: value for name, value in overrides.items() if value is not None})
        episodes, step_limit = plan_evaluation(config, directory.read_metrics() if directory else [])
        check_counts(episodes=episodes)
        result = evaluate_run(model, config, config.seed, episodes, self.batched, step_limit)
        display.show_evaluation(result, config.env)


@dataclass(frozen=True)
class Watch(RunCommand):
    """Write one episode as a GIF, with plots of the actions, the memory and its gates."""

    seed: int = 0
    max_steps: int = 2000
    out: Path | None = None
    """By default episode-SEED.gif in the model's directory."""

    def run(self) -> None:
        from recallrl.experiments.report.video import record_video

        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # otherwise pygame warns that there is no display
        model, file, directory = self.load_model()
        path = self.out or file.with_name(f"episode-{self.seed}.gif")
        episode_return = record_video(model, self.build_config(file, directory), self.seed, self.max_steps, path)
        display.show_line(f"{path}: return {episode_return:.3f}")


@dataclass(frozen=True)
class Export(RunCommand):
    """Export one acting step, with state, reset flag and normalisation, to ONNX and torch.export."""

    formats: tuple[Literal["onnx", "pt2"], ...] = ("onnx", "pt2")
    out: Path | None = None
    """The directory for model.onnx and model.pt2, which are named after the zip; by default that of the zip."""

    def run(self) -> None:
        from recallrl.agents.export import export

        logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)  # torchvision warnings
        warnings.filterwarnings("ignore", category=FutureWarning, module="copyreg")  # torch copies a deprecated class
        model, file, _ = self.load_model()
        name = "model" if file.stem == "checkpoint" else file.stem
        for suffix in self.formats:
            display.show_line(str(export(model, (self.out or file.parent) / f"{name}.{suffix}")))
