"""Updates, validation and the final test of one sequence model."""

import copy
import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from recallrl.common import archive
from recallrl.common.devices import count_parameters
from recallrl.common.optimizer_state import get_optimizer_state, load_optimizer_state
from recallrl.common.schedules import compute_rate_factor
from recallrl.memory_cores import State, parameter_groups, use_triton
from recallrl.memory_cores.legacy_names import rename_legacy_keys
from recallrl.memory_cores.precision import has_bfloat16, round_products
from recallrl.optimizers.muon import Muon
from recallrl.sequence_bench.adversarial import compute_adversarial_loss
from recallrl.sequence_bench.builders import build_trainable_model
from recallrl.sequence_bench.checkpoint import extract_optimizer_state, read_archive
from recallrl.sequence_bench.contract import Benchmark
from recallrl.sequence_bench.diagnostics import estimate_gradient_variance
from recallrl.sequence_bench.model import SequenceModel


def build_optimizer(model: SequenceModel, config: Any, length: int) -> torch.optim.Optimizer:
    # The rows of an embedding or an output layer are independent, so orthogonalising their update does not help.
    embed_and_head = nn.ModuleList([model.embed, model.norm, model.head])
    groups = [group | {"muon": False} for group in parameter_groups(embed_and_head, length)]
    groups += parameter_groups(model.backbone, length)
    if config.optimizer == "muon":
        return Muon(groups, weight_decay=config.weight_decay)
    return torch.optim.AdamW(groups, weight_decay=config.weight_decay, fused=True)


class Learner:
    """The model, its optimiser, and the weights with the best validation score so far."""

    def __init__(self, config: Any, benchmark: Benchmark) -> None:
        self.config, self.benchmark = config, benchmark
        torch.manual_seed(config.seed)
        self.model = build_trainable_model(config, benchmark)
        use_triton(self.model, config.triton)
        if config.precision == "bfloat16" or (config.precision == "auto" and has_bfloat16(self.model.device)):
            round_products(self.model, torch.bfloat16)
        self.optimizer = build_optimizer(self.model, config, benchmark.length)
        self.updates = 0
        self.state: State | None = None
        self.best: dict[str, Any] | None = None

    def update(self) -> torch.Tensor:
        config = self.config
        torch.manual_seed(hash((config.seed, self.updates)) % 2**63)  # so that resuming repeats the dropout masks
        model = self.model.train()
        compute_loss = partial(self.benchmark.loss, model, config.seed, self.updates, config.batch_size, self.state)
        if config.adversarial:
            loss, state = compute_adversarial_loss(self.model.embed, config.adversarial, compute_loss)
        else:
            loss, state = compute_loss()
        self.state = None if state is None else tuple(part.detach() for part in state)
        self.optimizer.zero_grad()
        loss.backward()
        gradient_norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        rate_factor = compute_rate_factor(config.schedule, self.updates, config.steps)
        for group in self.optimizer.param_groups:
            group["lr"] = config.learning_rate * group["rate_share"] * rate_factor
        self.optimizer.step()
        self.updates += 1
        return loss.detach() + 0 * gradient_norm  # not finite if the gradient was not

    def _is_no_worse(self, score: float, other: float) -> bool:
        return score <= other if self.benchmark.lower_is_better else score >= other

    @torch.no_grad()
    def validate(self) -> float:
        score = float(self.benchmark.score(self.model.eval(), "valid"))
        if math.isnan(score):  # no later score would compare as better
            raise FloatingPointError(f"the {self.benchmark.metric} on the validation split is not a number")
        if self.best is None or self._is_no_worse(score, self.best["score"]):
            self.best = {"score": score, "step": self.updates, "weights": copy.deepcopy(self.model.state_dict())}
        return score

    def is_finished(self) -> bool:
        stop_score = self.config.stop_score
        has_reached_score = stop_score is not None and self.best and self._is_no_worse(self.best["score"], stop_score)
        return self.updates >= self.config.steps or bool(has_reached_score)

    def get_model_contents(self) -> dict[str, Any]:
        return {"weights": self.model.state_dict(), "benchmark": self.benchmark.state_dict()}

    def save(self, path: Path) -> None:
        moments = get_optimizer_state(self.model, self.optimizer)
        progress = {"updates": self.updates, "state": self.state, "best": self.best, "moments": moments}
        archive.write(path, self.get_model_contents() | progress)

    def restore(self, path: Path) -> None:
        with read_archive(path) as saved:
            self.model.load_state_dict(saved["weights"])
            moments = rename_legacy_keys(self.model, extract_optimizer_state(self.model, saved))
            load_optimizer_state(self.model, self.optimizer, moments)
            self.updates, self.best = saved["updates"], saved["best"]
            self.state = saved["state"] and tuple(part.to(self.model.device) for part in saved["state"])

    @torch.no_grad()
    def test(self) -> dict[str, Any]:
        assert self.best is not None
        config, benchmark, model = self.config, self.benchmark, self.model.eval()
        model.load_state_dict(self.best["weights"])
        scalars, curves = benchmark.diagnose(model)
        scalars["gradient variance"] = estimate_gradient_variance(benchmark, model, config.seed, config.batch_size)
        return {
            "data": benchmark.label,
            "metric": benchmark.metric,
            "lower_is_better": benchmark.lower_is_better,
            benchmark.metric: float(benchmark.score(model, "test")),
            "validation": self.best["score"],
            "best_step": self.best["step"],
            "parameters": count_parameters(model),
            **model.backbone.core_sizes(),
            "figures": scalars,
            "curves": curves,
        }
