"""The resident memory of one long run of `recallrl train`, at each tenth of its steps."""

import tempfile

import psutil

from recallrl.experiments import TrainConfig, train

STEPS = 20_000_000
printed_deciles = set()


def print_memory(row):
    if (decile := 10 * row["step"] // STEPS) not in printed_deciles:
        printed_deciles.add(decile)
        print(f"{row['step']},{psutil.Process().memory_info().rss / 2**20:.0f}", flush=True)


print("step,resident_mb")
with tempfile.TemporaryDirectory() as directory:
    train(
        TrainConfig(steps=STEPS, stop_success=2, novelty_steps=STEPS, eval_episodes=1, device="cpu"),
        directory,
        on_row=print_memory,
    )
