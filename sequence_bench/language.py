"""Language modelling on words or bytes, with the state carried from chunk to chunk."""

import math
import statistics
import time
import zipfile
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from recallrl.common.checks import check_choice, check_counts, check_range, check_up_to
from recallrl.memory_cores import State
from recallrl.sequence_bench import data
from recallrl.sequence_bench.contract import Benchmark, Curve, make_curve
from recallrl.sequence_bench.diagnostics import make_log_grid, measure_anchor_geometry
from recallrl.sequence_bench.model import LossAndState, SequenceModel
from recallrl.sequence_bench.neural_cache import NeuralCache
from recallrl.sequence_bench.vocabulary import TokenTable, Vocabulary

STREAM_COUNT, CONTEXT_WINDOW_COUNT, BYTE_VOCABULARY_SIZE, PROMPT_CHUNK_LENGTH = 16, 64, 256, 256
ENWIK8_BYTES = 10**8
MAX_CACHE_SIZE = 16_384  # bounds the size of the [chunk, cache] similarity matrix


def split_into_streams(tokens: Tensor, stream_count: int) -> Tensor:
    """Return [T + 1, stream_count]: consecutive streams that overlap by one token, so that no target is lost."""
    length = (len(tokens) - 1) // stream_count
    return tokens.unfold(0, length + 1, length)[:stream_count].T


def compute_stream_losses(model: SequenceModel, tokens: Tensor, chunk_length: int, cache: int = 0) -> Tensor:
    """Return losses [T, B] for `tokens` [T + 1, B], computed in chunks, with a neural cache of `cache` tokens."""
    state, losses = None, []
    neural_cache = NeuralCache(cache, tokens.shape[1], model.width, model.device) if cache else None
    tokens = tokens.long()
    for inputs, targets in zip(tokens[:-1].split(chunk_length), tokens[1:].split(chunk_length), strict=True):
        features, state = model(inputs, state)
        model_losses = model.head(features, targets)
        losses.append(neural_cache.update(features, targets, model_losses) if neural_cache else model_losses)
    return torch.cat(losses)


@torch.no_grad()
def generate(
    model: SequenceModel,
    prompt: Tensor,
    generator: torch.Generator | None = None,
    temperature: float = 1.0,
    cache: int = 0,
) -> Iterator[int]:
    """Yield sampled tokens indefinitely, one recurrent step for each. At `temperature` 0, decoding is greedy."""
    head = model.head
    assert isinstance(head, Vocabulary)
    inputs = prompt.long()[:, None]
    features, state = model(inputs)
    neural_cache = NeuralCache(cache, 1, model.width, model.device) if cache else None
    if neural_cache and len(inputs) > 1:
        chunks = features[:-1].split(PROMPT_CHUNK_LENGTH)
        for chunk, targets in zip(chunks, inputs[1:].split(PROMPT_CHUNK_LENGTH), strict=True):
            neural_cache.update(chunk, targets, head(chunk, targets))
    while True:
        log_probabilities = head.compute_log_probabilities(features[-1])  # [1, tokens]
        mixture = neural_cache.predict(features[-1], log_probabilities) if neural_cache else log_probabilities
        if temperature:
            token = (mixture.cpu() / temperature).softmax(-1).multinomial(1, generator=generator)
        else:
            token = mixture.argmax(-1, keepdim=True)
        yield int(token)
        if neural_cache:
            neural_cache.update(features[-1:], token, -log_probabilities[:, int(token), None])
        features, state = model(token, state)


class Text(Benchmark):
    """`level` is "word" or "byte", and `context` the length of a training chunk.

    With `cache`, scoring and generation use a neural cache of that many tokens.
    The corpus is read lazily, so a saved model loads and generates without it.
    """

    evaluation_rows = STREAM_COUNT

    def __init__(self, level: str, context: int, cache: int = 0) -> None:
        check_choice("level", level, ["word", "byte"])
        check_counts(context=context)
        check_up_to(MAX_CACHE_SIZE, cache=cache)
        self.level, self.length, self.cache = level, context, cache
        self.metric = "bits per character" if level == "byte" else "perplexity"
        self._saved_words: list[str] | None = None

    @abstractmethod
    def read_splits(self) -> dict[str, Any]:
        """Return the three splits, as lists of words or tensors of bytes."""

    @cached_property
    def _corpus(self) -> tuple[dict[str, Tensor], list[str] | None]:
        splits = self.read_splits()
        if min(map(len, splits.values())) <= STREAM_COUNT:
            raise ValueError(f"{self.label} is too short: each of its three splits needs over {STREAM_COUNT} tokens")
        if self.level == "byte":
            return splits, None
        words = self._saved_words or data.build_vocabulary(splits["train"])
        return {name: data.encode_words(split, words) for name, split in splits.items()}, words

    @property
    def splits(self) -> dict[str, Tensor]:
        return self._corpus[0]

    @property
    def words(self) -> list[str] | None:
        """The vocabulary, or None for bytes."""
        return None if self.level == "byte" else self._saved_words or self._corpus[1]

    @cached_property
    def counts(self) -> Tensor:
        """The count of each token in the training split, which initialises a new model's output bias."""
        return self.splits["train"].bincount(minlength=BYTE_VOCABULARY_SIZE if self.words is None else len(self.words))

    def _serialize_vocabulary(self) -> Tensor:
        """Return the vocabulary as bytes, since a large one would exceed the size limit of an archive's JSON."""
        return data.encode_bytes(" ".join(self.words or []).encode())

    def fingerprint(self) -> str:
        return data.hash_arrays(part.numpy() for part in (*self.splits.values(), self._serialize_vocabulary()))

    def state_dict(self) -> dict[str, Any]:
        return {"counts": self.counts} | ({} if self.words is None else {"words": self._serialize_vocabulary()})

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.counts = saved["counts"]
        if self.level == "word":
            self._saved_words = saved["words"].numpy().tobytes().decode().split(" ")
            vars(self).pop("_corpus", None)  # it was encoded with another vocabulary

    def encode(self, text: str) -> Tensor:
        if self.words is None:
            return data.encode_bytes(text.encode())
        return data.encode_words(data.tokenize_prompt(text), self.words)

    def decode(self, tokens: Iterable[int] | Tensor) -> str:
        """Return the text of `tokens`. Invalid UTF-8 becomes U+FFFD."""
        indices, words = [int(token) for token in tokens], self.words
        if words is None:
            return bytes(indices).decode(errors="replace")
        spaced = " ".join("\n" if words[index] == data.END_OF_LINE else words[index] for index in indices)
        return spaced.replace(" \n", "\n").replace("\n ", "\n")

    def generate(
        self,
        model: SequenceModel,
        prompt: str = "",
        tokens: int = 200,
        temperature: float = 1.0,
        seed: int | None = None,
    ) -> str:
        """Return `tokens` words or bytes that continue `prompt`, or that follow a newline if it is empty."""
        check_counts(tokens=tokens)
        check_range(0, 100, temperature=temperature)
        newline = self.encode("\n") if self.words is None else data.encode_words([data.END_OF_LINE], self.words)
        prompt_tokens = encoded if len(encoded := self.encode(prompt)) else newline
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        return self.decode(islice(generate(model, prompt_tokens, generator, temperature, self.cache), tokens))

    def ends(self, width: int) -> tuple[nn.Module, nn.Module]:
        table = TokenTable(len(self.counts), width)
        return table, Vocabulary(table, self.counts)

    def loss(self, model: SequenceModel, seed: int, update: int, batch_size: int, state: State | None) -> LossAndState:
        if len(self.splits["train"]) <= batch_size * self.length:
            raise ValueError(f"{self.label} has too few tokens for one batch; lower batch_size or context")
        streams = split_into_streams(self.splits["train"], batch_size)
        start = update % ((len(streams) - 1) // self.length) * self.length
        tokens = streams[start : start + self.length + 1].long()
        features, state = model(tokens[:-1], state if start else None)
        return model.head(features, tokens[1:]).mean(), state

    def _convert_to_metric(self, losses: Tensor) -> float:
        mean = losses.double().mean().item()
        return math.exp(mean) if self.metric == "perplexity" else mean / math.log(2)

    def score(self, model: SequenceModel, split: str) -> float:
        streams = split_into_streams(self.splits[split], STREAM_COUNT)
        return self._convert_to_metric(compute_stream_losses(model, streams, self.length, self.cache))

    def diagnose(self, model: SequenceModel) -> tuple[dict[str, float], dict[str, Curve]]:
        valid = self.splits["valid"]
        tokens = split_into_streams(valid, STREAM_COUNT)[: self.length + 1].long()
        _, state = model(tokens)
        durations = []
        for step in tokens[:64]:
            start_time = time.perf_counter()
            features, state = model(step[None], state)
            model.head(features, step[None]).sum().item()
            durations.append(time.perf_counter() - start_time)
        scalars = {"streamed tokens/s": STREAM_COUNT / statistics.median(durations)}  # the first steps include tracing
        scalars |= measure_anchor_geometry(model, tokens)
        if self.cache:
            uncached_losses = compute_stream_losses(model, split_into_streams(valid, STREAM_COUNT), self.length)
            scalars["validation without the cache"] = self._convert_to_metric(uncached_losses)

        # Score the same final tokens of each window with increasing context lengths.
        max_context, scored_count = min(self.length, len(valid) // 4), 1 + min(self.length, len(valid)) // 16
        stride = max(scored_count, len(valid) // CONTEXT_WINDOW_COUNT)
        windows = valid.unfold(0, max_context + scored_count + 1, stride).T
        by_context = {}
        for context in make_log_grid(max_context):
            batches = windows[max_context - context :].split(STREAM_COUNT, dim=1)
            losses = torch.cat([compute_stream_losses(model, batch, self.length)[context:] for batch in batches], dim=1)
            by_context[context] = self._convert_to_metric(losses)
        curve = make_curve(f"tokens seen before the {scored_count} scored", self.metric, by_context)
        return scalars, {"context": curve}


class WikiText2(Text):
    label = "WikiText-2"

    def __init__(self, data_dir: str | None, context: int = 128, cache: int = 0) -> None:
        super().__init__("word", context, cache)
        self.data_dir = data_dir

    def read_splits(self) -> dict[str, Any]:
        names = {split: f"wikitext-2/wiki.{split}.tokens" for split in ("train", "valid", "test")}
        return {split: data.read_words(data.fetch(name, self.data_dir)) for split, name in names.items()}


class Enwik8(Text):
    """`file` is a local copy of enwik8 or of a prefix, which replaces the download. `first_bytes` truncates it."""

    def __init__(
        self,
        data_dir: str | None,
        context: int = 256,
        first_bytes: int = ENWIK8_BYTES,
        file: str | None = None,
        cache: int = 0,
    ) -> None:
        super().__init__("byte", context, cache)
        check_counts(first_bytes=first_bytes)
        self.data_dir, self.first_bytes, self.file = data_dir, first_bytes, file

    @cached_property
    def contents(self) -> bytes:
        path = Path(self.file) if self.file else zipfile.Path(data.fetch("enwik8/enwik8.zip", self.data_dir), "enwik8")
        contents = path.read_bytes()
        if not contents.startswith(b"<mediawiki"):
            raise ValueError(f"{self.file} does not begin as enwik8 does; for other text use the benchmark 'text'")
        return contents[: self.first_bytes]

    @property
    def label(self) -> str:  # type: ignore[override]
        size = len(self.contents)
        return "enwik8" if size == ENWIK8_BYTES else f"enwik8, only its first {size:,} bytes"

    def read_splits(self) -> dict[str, Any]:
        return data.split_in_order(data.encode_bytes(self.contents))


class OwnText(Text):
    def __init__(self, file: str | None = None, level: str = "word", context: int = 128, cache: int = 0) -> None:
        super().__init__(level, context, cache)
        if file is None:
            raise ValueError("the benchmark 'text' requires a file: --task-kwargs file=PATH")
        self.file, self.label = Path(file).absolute(), Path(file).name

    def read_splits(self) -> dict[str, Any]:
        if self.level == "byte":
            return data.split_in_order(data.encode_bytes(self.file.read_bytes()))
        return data.split_in_order(data.normalise_words(data.read_words(self.file)))
