"""Transitions replayed per second by MemoryDQN, and by the same update with `nn.LSTM` on padded episodes.

Both sides have the same layers, Adam, one-step targets and about 512 real steps in a batch. Needs an idle machine.
"""

import time
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from recallrl.agents import MemoryDQN
from recallrl.agents.off_policy.iteration import sample_training_batch
from recallrl.common.devices import use_cpu_threads

WIDTH, BATCH_SIZE, UPDATE_COUNT = 64, 512, 100
TASKS = ["recallrl/CartPoleNoVelocity-v0", "Acrobot-v1"]  # variable and fixed episode lengths
POLICY_KWARGS = {
    "core": "lstm",
    "optimizer": "adam",
    "previous_action": False,
    "predict_reward": False,
    "weight_decay": 0,
}
POLICY_KWARGS |= {"observation_changes": False}


class PaddedNetwork(nn.Module):
    def __init__(self, input_dim: int, action_count: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(input_dim, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        )
        self.lstm = nn.LSTM(WIDTH, WIDTH)
        self.head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, action_count + 1))

    def forward(self, observations: Tensor) -> Tensor:
        encoded = self.encoder(observations)
        outputs = self.head(encoded + self.lstm(encoded)[0])
        return outputs[..., :1] + outputs[..., 1:] - outputs[..., 1:].mean(dim=-1, keepdim=True)


def make_padded_update(model: MemoryDQN) -> Callable[[], int]:
    """Return an update on the episodes in `model`'s replay buffer, which one environment filled in order."""
    replay, rng = model.replay_buffer, np.random.default_rng(0)
    columns = [replay.observations[""], *(replay.arrays[name] for name in ("action", "reward", "terminated"))]
    starts = np.flatnonzero(replay.arrays["age"][: len(replay)] == 0)
    episodes = [[torch.tensor(column[start:stop]) for column in columns] for start, stop in pairwise(starts)]
    rows = max(1, round(BATCH_SIZE / np.diff(starts).mean()))
    network = PaddedNetwork(columns[0].shape[1], int(model.action_space.n))
    optimizer = torch.optim.Adam(network.parameters(), fused=True)

    def run_update() -> int:
        sampled = [episodes[index] for index in rng.integers(len(episodes), size=rows)]
        observations, actions, rewards, terminated = map(pad_sequence, map(list, zip(*sampled, strict=True)))
        lengths = torch.tensor([len(episode[0]) for episode in sampled])
        is_real = torch.arange(len(rewards))[:, None] < lengths
        values = network(observations)
        targets = rewards + 0.99 * ~terminated * values.detach().amax(dim=-1).roll(-1, 0)
        errors = (values.gather(-1, actions).squeeze(-1) - targets).square()
        optimizer.zero_grad()
        (errors * is_real).sum().div(lengths.sum()).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 10)
        optimizer.step()
        return int(lengths.sum())

    return run_update


def make_packed_update(model: MemoryDQN) -> Callable[[], int]:
    """Return a function that takes one gradient step, as `update_policy` does, and returns its transition count."""
    state, settings, method = model.train_state, model.settings, model.method
    step = model.runtime.prepare_gradient_step(model.policy.optimizer, 1e-3, use_cuda_graphs=False)
    constants = model.policy.train(), step.parameters, None
    compute_gradient = model.runtime.capture(type(method).compute_gradient, *constants, use_cuda_graphs=False)
    loss_settings = {name: getattr(settings, name) for name in method.loss_settings}

    def run_update() -> int:
        batch = sample_training_batch(state, settings, model.device)
        gradient = compute_gradient(batch, loss_settings, *method.make_loss_inputs(batch, state, settings))
        step.apply_gradients([gradient.vector], settings.max_grad_norm)
        return int(batch.weights.sum())

    return run_update


def measure_throughput(update: Callable[[], int], thread_count: int) -> float:
    with use_cpu_threads(thread_count):
        for _ in range(5):
            update()
        start_time = time.perf_counter()
        return sum(update() for _ in range(UPDATE_COUNT)) / (time.perf_counter() - start_time)


if __name__ == "__main__":
    for task in TASKS:
        settings = {
            "prediction_coef": 0,
            "trace_lambda": 0,
            "action_gap": 0,
            "learning_starts": 5000,
            "device": "cpu",
            "seed": 0,
        }
        model = MemoryDQN("MemoryPolicy", task, policy_kwargs=POLICY_KWARGS, **settings).learn(5000)
        packed = measure_throughput(make_packed_update(model), thread_count=1)
        padded = max(measure_throughput(make_padded_update(model), thread_count) for thread_count in (1, 2))
        print(f"{task}: {packed:,.0f} against {padded:,.0f} transitions per second, {packed / padded:.2f}x")
