"""Supervised probes of a core's memory. Each trains in seconds, whereas an agent takes minutes.

python benchmarks/probes.py --cores hybrid gru --probes lag reverse
"""

import statistics
import time
from collections.abc import Callable

import torch
import tyro
from torch import Tensor, nn
from torch.nn import functional as F

from recallrl.memory_cores import make_core

SYMBOLS, KEYS, LENGTH = 4, 16, 64
IGNORE_INDEX = -100  # the target that cross_entropy ignores
Batch = tuple[Tensor, Tensor]  # tokens and targets, both [T, B] and below LENGTH + 1


def sample_hold(batch_size: int) -> Batch:
    """The last step's target is the first symbol."""
    tokens = torch.randint(SYMBOLS, (LENGTH, batch_size))
    targets = torch.full_like(tokens, IGNORE_INDEX)
    targets[-1] = tokens[0]
    return tokens, targets


def sample_lag(batch_size: int) -> Batch:
    """The target is the symbol from LENGTH / 2 steps earlier."""
    tokens = torch.randint(SYMBOLS, (LENGTH, batch_size))
    first_half = tokens[: LENGTH // 2]
    return tokens, torch.cat([torch.full_like(first_half, IGNORE_INDEX), first_half])


def sample_reverse(batch_size: int) -> Batch:
    """The second half's targets are the first half's symbols in reverse order."""
    prompt = torch.randint(SYMBOLS, (LENGTH // 2, batch_size))
    tokens = torch.cat([prompt, torch.full_like(prompt, SYMBOLS)])
    return tokens, torch.cat([torch.full_like(prompt, IGNORE_INDEX), prompt.flip(0)])


def sample_count(batch_size: int) -> Batch:
    """Each token encodes a symbol and a query. The target is the queried symbol's count so far."""
    prompt, queries = torch.randint(SYMBOLS, (2, LENGTH, batch_size))
    counts = F.one_hot(prompt, SYMBOLS).cumsum(0)
    return prompt * SYMBOLS + queries, counts.gather(2, queries.unsqueeze(-1)).squeeze(-1)


def sample_flip(batch_size: int) -> Batch:
    """The target is the parity of the toggles so far, which occur with probability 1/8."""
    toggles = (torch.rand(LENGTH, batch_size) < 1 / 8).long()
    return toggles, toggles.cumsum(0) % 2


def sample_lookup(batch_size: int) -> Batch:
    """Key/symbol pairs are followed by the keys in random order. The target is each key's symbol."""
    keys, symbols = torch.rand(KEYS, batch_size).argsort(0), torch.randint(SYMBOLS, (KEYS, batch_size))
    prompt = torch.stack([SYMBOLS + keys, symbols], dim=1).flatten(0, 1)
    queries = torch.rand(KEYS, batch_size).argsort(0)
    tokens = torch.cat([prompt, SYMBOLS + keys.gather(0, queries)])
    return tokens, torch.cat([torch.full_like(prompt, IGNORE_INDEX), symbols.gather(0, queries)])


PROBES: dict[str, Callable[[int], Batch]] = {
    probe.__name__.removeprefix("sample_"): probe
    for probe in (sample_hold, sample_lag, sample_reverse, sample_count, sample_flip, sample_lookup)
}


def measure_accuracy(core_name: str, probe: Callable[[int], Batch], updates: int, width: int, seed: int) -> float:
    """Train an embedding, the core and a small head with Adam, and score them on new sequences."""
    torch.manual_seed(seed)
    embedding = nn.Embedding(LENGTH + 1, width)
    core = make_core(core_name, width, width, horizon=LENGTH)
    head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, LENGTH + 1))
    model = nn.ModuleList([embedding, core, head])
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, fused=True)

    def predict(tokens: Tensor) -> Tensor:
        x = embedding(tokens)
        return head(x + core(x, core.initial_state(tokens.shape[1]))[0])

    for _ in range(updates):
        tokens, targets = probe(16)
        optimizer.zero_grad()
        F.cross_entropy(predict(tokens).flatten(0, 1), targets.flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    with torch.no_grad():
        tokens, targets = probe(256)
        return (predict(tokens).argmax(-1) == targets)[targets != IGNORE_INDEX].float().mean().item()


def main(
    cores: tuple[str, ...] = ("hybrid", "delta", "gated-anchor", "workspace", "gru"),
    probes: tuple[str, ...] = tuple(PROBES),
    updates: int = 1000,
    width: int = 64,
    seeds: tuple[int, ...] = (0,),
) -> None:
    """Print each core's mean accuracy on each probe, as CSV."""
    torch.set_num_threads(1)
    print("core,probe,accuracy,cpu_seconds")
    for core in cores:
        for name in probes:
            start = time.process_time()
            score = statistics.mean(measure_accuracy(core, PROBES[name], updates, width, seed) for seed in seeds)
            print(f"{core},{name},{score:.3f},{time.process_time() - start:.1f}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
