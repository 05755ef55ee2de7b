"""Seconds for each command and Python entry point, on a small input and on one ten times the size.

python benchmarks/entry_points.py [NAME ...]

A command's time includes starting Python. A Python call has one warm-up run.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from sb3_contrib import RecurrentPPO

from recallrl.agents import Actor, MemoryDQN, MemoryPolicy, MemoryPPO, MemorySAC, evaluate
from recallrl.envs import make_env
from recallrl.experiments import load_sequence_model, train_sequence
from recallrl.sequence_bench import SequenceConfig

# name -> (small size, arguments). A command may read the outputs of earlier ones.
COMMANDS = {
    "train": (10_000, "train --env Acrobot-v1 --steps {size} --out train{scale}"),
    "eval": (20, "eval train1 --episodes {size}"),
    "watch": (30, "watch train1 --max-steps {size} --out watch{scale}.gif"),
    "export": (1, "export train{scale}"),
    "compare": (3000, "compare --envs Acrobot-v1 --cores hybrid none --seeds 0 --steps {size} --out compare{scale}"),
    "rebuild": (1, "compare --rebuild compare{scale} --out rebuild{scale}"),
    "tune": (1000, "tune --env Acrobot-v1 --steps {size} --trials 3 --out tune{scale}"),
    "adapt": (4000, "adapt --cores hybrid --seeds 0 --steps {size} --stream period=50 --out adapt{scale}"),
    "sequence": (20, "sequence --benchmark text --task-kwargs file=text{scale} --steps {size} --out sequence{scale}"),
}


def train_agent(algorithm, env, steps):
    algorithm("MemoryPolicy", env, seed=0).learn(steps)


def learn_in_sb3(steps):
    RecurrentPPO(MemoryPolicy, make_env("Acrobot-v1", 8), seed=0).learn(steps)


def save_and_load(n_envs):
    MemoryPPO("MemoryPolicy", "Acrobot-v1", n_envs=n_envs).save("agent.zip")
    MemoryPPO.load("agent.zip")


def evaluate_agent(episodes):
    evaluate(MemoryPPO("MemoryPolicy", "Acrobot-v1"), "Acrobot-v1", episodes=episodes)


def run_actor(steps):
    actor, observation = Actor(MemoryPPO("MemoryPolicy", "Acrobot-v1")), gym.make("Acrobot-v1").reset()[0]
    for _ in range(steps):
        actor.act(observation)


def fit_arrays(sequences):
    inputs, directory = np.random.default_rng(0).normal(size=(sequences, 50, 4)), tempfile.mkdtemp(dir=".")
    train_sequence(
        SequenceConfig(steps=sequences // 50), directory, data={"inputs": inputs, "targets": inputs[:, 0, 0]}
    )
    model, arrays = load_sequence_model(directory)
    arrays.predict(model, inputs)


def generate_text(tokens):
    if not Path("writer").exists():
        train_sequence(SequenceConfig("text", task_kwargs={"file": "text1"}, steps=1), "writer")
    model, text = load_sequence_model("writer")
    text.generate(model, tokens=tokens)


CALLS = {
    "MemoryPPO.learn": (10_000, partial(train_agent, MemoryPPO, "Acrobot-v1")),
    "MemorySAC.learn": (500, partial(train_agent, MemorySAC, "Pendulum-v1")),
    "MemoryDQN.learn": (500, partial(train_agent, MemoryDQN, "Acrobot-v1")),
    "RecurrentPPO.learn": (1024, learn_in_sb3),
    "save+load": (16, save_and_load),
    "evaluate": (20, evaluate_agent),
    "Actor.act": (2000, run_actor),
    "train_sequence": (1000, fit_arrays),
    "generate": (200, generate_text),
}


def run_command(template, size, scale):
    arguments = template.format(size=size * scale, scale=scale).split()
    subprocess.run([sys.executable, "-m", "recallrl.scripts", *arguments], check=True, stdout=subprocess.DEVNULL)


def print_timings(name, small, large):
    seconds = []
    for function in (small, large):
        start_time = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start_time)
    print(f"{name:20} {seconds[0]:6.2f} {seconds[1]:6.2f}", flush=True)


names = sys.argv[1:] or [*COMMANDS, *CALLS]
with tempfile.TemporaryDirectory() as work_directory, contextlib.chdir(work_directory):
    for scale in (1, 10):
        words = np.random.default_rng(0).zipf(1.3, size=(3000 * scale, 20)) % 20_000
        np.savetxt(f"text{scale}", words, "w%d")
    for name in names:
        if name in COMMANDS:
            size, template = COMMANDS[name]
            print_timings(name, partial(run_command, template, size, 1), partial(run_command, template, size, 10))
        else:
            size, call = CALLS[name]
            call(size)
            print_timings(name, partial(call, size), partial(call, 10 * size))
