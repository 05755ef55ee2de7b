"""An episode as a GIF, with plots of the actions, the memory and its gates."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Env, spaces
from matplotlib import rc_context
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image, ImageDraw, ImageFont

from recallrl.agents import Actor
from recallrl.agents.evaluation import fill_missing_masks
from recallrl.agents.networks.probe import attach_probe
from recallrl.common.archive import open_atomic
from recallrl.common.checks import check_counts
from recallrl.experiments.builders import make_single
from recallrl.experiments.config import TrainConfig
from recallrl.experiments.report.plots import STYLE
from recallrl.experiments.saved_runs import get_core_name
from recallrl.experiments.training import get_agent_name

HEIGHT, MAX_UNITS, MAX_FRAMES = 500, 256, 200
MAX_ACTION_DIMS = 6  # action components that are plotted and printed


@dataclass
class Episode:
    rewards: list[float] = field(default_factory=list)
    actions: list[np.ndarray] = field(default_factory=list)
    renders: dict[int, Any] = field(default_factory=dict)
    """The rendered frames by step, subsampled evenly; None if the environment does not render."""
    traces: dict[str, list[np.ndarray]] = field(default_factory=dict)

    def add_trace(self, name: str, values: torch.Tensor | None) -> None:
        if values is not None and values.numel():
            stride = 1 + values.shape[1] // (MAX_UNITS + 1)
            self.traces.setdefault(name, []).append(values[0, ::stride].numpy(force=True))


def record_video(model: Any, config: TrainConfig, seed: int, max_steps: int, path: Path) -> float:
    """Write the GIF and return the episode's return. If the environment does not render, plot its observations."""
    check_counts(max_steps=max_steps)
    with _make_render_env(config) as env:
        episode = _run_episode(model, env, seed, max_steps, bool(config.deterministic))

    agent = get_agent_name(vars(config) | {"core": get_core_name(model), "algorithm": model.algorithm_name})
    chart, (left, right) = _draw_chart(episode, f"{agent} on {config.env}", isinstance(model.action_space, spaces.Box))
    frames, font = [], ImageFont.load_default(14)
    for step, pixels in episode.renders.items():
        frame = chart.copy()
        cursor = left + (right - left) * (step + 0.5) / len(episode.rewards)
        overlay = ImageDraw.Draw(frame)
        overlay.line([(cursor, 25), (cursor, HEIGHT - 70)], fill="black", width=2)
        overlay.text((left, HEIGHT - 22), _format_caption(episode, step), fill="black", font=font)
        if pixels is not None:
            image = Image.fromarray(pixels)
            image = image.resize((image.width * HEIGHT // image.height, HEIGHT))
            frame = Image.fromarray(np.hstack([np.asarray(image), np.asarray(frame)]))
        frames.append(frame.quantize(method=Image.Quantize.FASTOCTREE))
    milliseconds = 200 if len(frames) < 50 else 60
    with open_atomic(path) as file:
        frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=milliseconds, loop=0)
    return sum(episode.rewards)


def _make_render_env(config: TrainConfig) -> Env:
    """Return the environment, in rgb_array mode if possible. A factory may set that itself or reject `render_mode`."""
    env = make_single(config)
    if env.render_mode == "rgb_array" or "rgb_array" not in env.metadata.get("render_modes", []):
        return env
    env.close()
    try:
        return make_single(config, render_mode="rgb_array")
    except ValueError:
        return make_single(config)


def _format_caption(episode: Episode, step: int) -> str:
    action = episode.actions[step]
    components = " ".join(f"{component:.3g}" for component in action[:MAX_ACTION_DIMS])
    components += " ..." if len(action) > MAX_ACTION_DIMS else ""
    return f"step {step}    action {components}    reward {episode.rewards[step]:.4g}"


def _run_episode(model: Any, env: Env, seed: int, max_steps: int, deterministic: bool) -> Episode:
    torch.manual_seed(seed)
    actor, episode = Actor(model, deterministic), Episode()
    observation, _ = env.reset(seed=seed)
    stride, can_render = 1, env.render_mode == "rgb_array"
    has_masks = model.uses_masks and env.has_wrapper_attr("action_masks")
    with attach_probe(model) as probe:
        for step in range(max_steps):
            if len(episode.renders) > MAX_FRAMES:
                episode.renders = dict(list(episode.renders.items())[::2])
                stride *= 2
            if step % stride == 0:
                episode.renders[step] = env.render() if can_render else None
            masks = fill_missing_masks(model, env.get_wrapper_attr("action_masks")() if has_masks else None, 1)
            action = actor.act(model.normalize(observation), episode.rewards[-1] if step else 0.0, masks)
            if not can_render:
                episode.add_trace("observation", torch.tensor(spaces.flatten(env.observation_space, observation))[None])
            episode.add_trace("memory", probe.memory())
            episode.add_trace("gates\n(retention)", probe.gates())
            observation, reward, terminated, truncated, _ = env.step(action[()])
            episode.actions.append(np.ravel(action))
            episode.rewards.append(float(reward))
            if terminated or truncated:
                break
    return episode


def _draw_chart(episode: Episode, title: str, is_continuous: bool) -> tuple[Image.Image, Any]:
    """Return the chart of the whole episode, and the pixel columns where its time axis starts and ends."""
    traces, rewards = {name: np.array(trace) for name, trace in episode.traces.items()}, episode.rewards
    if "observation" in traces:  # its components have different units
        traces["observation"] = traces["observation"] / np.abs(traces["observation"]).max(axis=0).clip(min=1e-12)
    with rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(6, HEIGHT / 100), dpi=100, layout="constrained")
        figure.get_layout_engine().set(rect=(0, 0.05, 1, 0.95))  # type: ignore[union-attr, call-arg]
        heights = [3] * len(traces) + [2, 2]
        panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
        for axes, (name, trace) in zip(panels, traces.items(), strict=False):
            limit = float(np.abs(trace).max()) or 1
            cmap, clim = ("viridis", (0, 1)) if "gates" in name else ("RdBu_r", (-limit, limit))
            image = axes.imshow(trace.T, cmap, aspect="auto", interpolation="nearest", clim=clim)
            figure.colorbar(image, ax=axes, aspect=8)
            axes.set(ylabel=name, yticks=[])
        actions = np.array(episode.actions)[:, :MAX_ACTION_DIMS]
        panels[-2].plot(actions, marker=".", linestyle="-" if is_continuous else "none")
        panels[-2].set(ylabel="action")
        panels[-2].yaxis.set_major_locator(MaxNLocator(3, integer=not is_continuous))
        panels[-1].plot(rewards, marker=".")
        panels[-1].set(xlabel="step", ylabel="reward", xlim=(-0.5, len(rewards) - 0.5))
        panels[0].set_title(title, fontsize=10)
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"), panels[-1].bbox.intervalx
