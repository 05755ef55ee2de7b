"""The sequence suites of `recallrl speed`. The tokens are random bytes: the time does not depend on their values."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recallrl.experiments.report.tables import Rows
from recallrl.memory_cores import State
from recallrl.memory_cores.precision import has_bfloat16, round_products
from recallrl.sequence_bench import SequenceModel
from recallrl.sequence_bench.vocabulary import TokenTable, Vocabulary

Step = Callable[[], object]
BYTES, LAYERS, DROPOUT, HEADS, STREAM_CONTEXT = 256, 2, 0.1, 4, 1024
SHORT_HORIZON = 16  # as in the text presets
SHAPES = [(128, 128, 32), (128, 1024, 4), (96, 200, 12), (384, 256, 8)]  # width, context, batch
STREAMING_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "attention": ("attention", {}),
    "anchor": ("anchor", {}),
    "anchor + window 32": ("anchor", {"read": "key-value", "window": 32, "heads": HEADS}),
    **{core: (core, {}) for core in ("hybrid", "gated-anchor", "workspace", "lstm", "ssm")},
}


class TorchBlock(nn.TransformerEncoderLayer):
    """Our block built from torch's own layers, without positional encoding.

    Like ours, its attention spans a full context, into the previous chunk. `mixer="chunk"` attends within the chunk.
    """

    def __init__(self, width: int, mixer: str) -> None:
        super().__init__(width, HEADS, 2 * width, DROPOUT, "gelu", norm_first=True)
        self.self_attn.dropout, self.mixer = 0.0, mixer
        self.lstm = nn.LSTM(width, width)
        self.previous_chunk: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        x = x + self.dropout1(self.apply_mixer(self.norm1(x)))
        return x + self.dropout2(self.linear2(F.gelu(self.linear1(self.norm2(x)))))

    def apply_mixer(self, x: Tensor) -> Tensor:
        if self.mixer == "lstm":
            return self.lstm(x)[0]
        if self.mixer == "chunk":
            causal_mask = nn.Transformer.generate_square_subsequent_mask(len(x), x.device)
            return self.self_attn(x, x, x, need_weights=False, attn_mask=causal_mask, is_causal=True)[0]
        context = torch.cat([x if self.previous_chunk is None else self.previous_chunk, x])
        self.previous_chunk = x.detach()
        attention_mask = torch.ones(len(x), len(context), dtype=torch.bool, device=x.device).triu(1).tril(len(x))
        return self.self_attn(x, context, context, need_weights=False, attn_mask=~attention_mask)[0]


def _make_update_step(model: nn.Module, compute_loss: Callable[[], Tensor]) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def run_step() -> None:
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()

    return run_step


def _make_torch_update(core: str, width: int, tokens: Tensor, dtype: torch.dtype | None) -> Step:
    embed, head = nn.Embedding(BYTES, width), nn.Linear(width, BYTES)
    embed.weight = head.weight
    blocks = (TorchBlock(width, core) for _ in range(LAYERS))
    model = nn.Sequential(embed, nn.Dropout(DROPOUT), *blocks, nn.LayerNorm(width), head).to(tokens.device)

    def compute_loss() -> Tensor:
        with torch.autocast(tokens.device.type, dtype, enabled=dtype is not None):
            return F.cross_entropy(model(tokens[:-1]).flatten(0, 1), tokens[1:].flatten())

    return _make_update_step(model, compute_loss)


def _build_model(core: str, width: int, context: int, device: torch.device, options: dict[str, Any]) -> SequenceModel:
    embed = TokenTable(BYTES, width)
    head = Vocabulary(embed, torch.ones(BYTES))
    sizes = {"hidden_size": width, "horizon": context if core in ("attention", "anchor") else SHORT_HORIZON}
    return SequenceModel(embed, head, core, width, LAYERS, DROPOUT, False, **options | sizes).to(device)


def _make_recallrl_update(core: str, width: int, tokens: Tensor, dtype: torch.dtype | None) -> Step:
    model = _build_model(core, width, len(tokens) - 1, tokens.device, {})
    round_products(model, dtype)
    state = model.initial_state(tokens.shape[1])

    def compute_loss() -> Tensor:
        nonlocal state
        features, next_state = model(tokens[:-1], state)
        state = tuple(part.detach() for part in next_state)
        return model.head(features, tokens[1:]).mean()

    return _make_update_step(model, compute_loss)


def _make_streaming_step(model: SequenceModel, tokens: Tensor) -> Step:
    with torch.no_grad():
        state: State = model.eval()(tokens)[1]  # fills the cache

    @torch.no_grad()
    def run_step() -> None:
        nonlocal state
        features, state = model(tokens[:1], state)
        model.head(features, tokens[:1])

    return run_step


def _compare_with_peers(steps: dict[str, Step], tokens: int, repeats: int, device: torch.device, peers: int) -> Rows:
    """Return speeds relative to the fastest of the first `peers` steps. Interleaving spreads changes in load evenly."""
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(2 + 5 * repeats):
        for name, step in steps.items():
            start_time, calls = time.perf_counter(), 0
            while time.perf_counter() - start_time < 0.02:
                step()
                calls += 1
                if device.type == "cuda":
                    torch.cuda.synchronize(device)
            seconds[name].append((time.perf_counter() - start_time) / calls)
    speeds = {name: tokens / statistics.median(times[2:]) for name, times in seconds.items()}
    best_peer = max(list(speeds.values())[:peers])
    return [{"agent": name, "steps_per_second": speeds[name], "times_peer": speeds[name] / best_peer} for name in steps]


def time_training(repeats: int, device: torch.device) -> Iterator[tuple[str, Rows]]:
    dtypes = {"float32": None} | ({"bfloat16": torch.bfloat16} if has_bfloat16(device) else {})
    for width, context, batch in SHAPES:
        tokens = torch.randint(BYTES, (context + 1, batch), device=device)
        for core in ("attention", "lstm"):
            candidates = [("torch's layers", _make_torch_update, core), (core, _make_recallrl_update, core)]
            if core == "attention":
                candidates.insert(1, ("within the chunk only", _make_torch_update, "chunk"))
            steps = {
                f"{label}, {name}": build(mixer, width, tokens, dtype)
                for label, build, mixer in candidates
                for name, dtype in dtypes.items()
            }
            title = f"sequence-training: {core}, {LAYERS} layers of {width}, {batch} x {context} tokens"
            yield title, _compare_with_peers(steps, batch * context, repeats, device, peers=len(dtypes))


def time_streaming(repeats: int, device: torch.device) -> Iterator[tuple[str, Rows]]:
    for streams in (1, 16):
        tokens = torch.randint(BYTES, (STREAM_CONTEXT, streams), device=device)
        steps = {
            name: _make_streaming_step(_build_model(core, 128, STREAM_CONTEXT, device, options), tokens)
            for name, (core, options) in STREAMING_MODELS.items()
        }
        title = f"sequence-streaming: {LAYERS} layers of 128, context {STREAM_CONTEXT}, {streams} at a time"
        yield title, _compare_with_peers(steps, streams, repeats, device, peers=1)


SUITES = {"sequence-training": time_training, "sequence-streaming": time_streaming}
