"""Dataset files: downloaded once and verified by checksum, or read from a directory. There is no synthetic fallback."""

import gzip
import hashlib
import unicodedata
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pooch
import torch
from torch import Tensor

_WIKITEXT_URL = "https://raw.githubusercontent.com/pytorch/examples/77f55b912142e11fcfdf5b530231fb9c52f181e8/word_language_model/data/wikitext-2/{}.txt"
_WIKITEXT_CHECKSUMS = {
    "train": "9e9fa1ad55b1c2c95b08e37dd8e653f638fac2c6de904b79e813611eefbc985f",
    "valid": "f0737ed31fc1329026e95cb8b98e19c2a182c39c240ab909dc31abf2f8af58e8",
    "test": "d790b833ef8cf03a90db7bf1271b7520b83c45ce07ba3c1a9699df81e239eca0",
}
_MNIST_CHECKSUMS = {
    "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}
_ENWIK8_CHECKSUM = "547994d9980ebed1288380d652999f38a14fe291a6247c157c3d33d4932534bc"
_MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist"
SOURCES = {  # (URL, SHA-256) by path in the data directory
    **{f"wikitext-2/wiki.{key}.tokens": (_WIKITEXT_URL.format(key), sha) for key, sha in _WIKITEXT_CHECKSUMS.items()},
    **{f"mnist/{name}": (f"{_MNIST_URL}/{name}", checksum) for name, checksum in _MNIST_CHECKSUMS.items()},
    "enwik8/enwik8.zip": ("https://mattmahoney.net/dc/enwik8.zip", _ENWIK8_CHECKSUM),
}
END_OF_LINE, UNKNOWN = "<eos>", "<unk>"
MNIST_VALIDATION_SIZE = 5000


def fetch(name: str, data_dir: str | None) -> Path:
    """Return the path of the verified file. A corrupt file is never overwritten, since it may be the user's."""
    path, (url, checksum) = Path(data_dir or pooch.os_cache("recallrl"), name), SOURCES[name]
    if path.exists():
        if pooch.file_hash(str(path)) != checksum:
            raise ValueError(f"{path} is damaged (its SHA-256 is not {checksum}); replace it with {url}")
        return path
    try:
        pooch.retrieve(url, f"sha256:{checksum}", path.name, path.parent, progressbar=True)
    except (OSError, ValueError) as error:
        raise ValueError(f"could not download {url} ({type(error).__name__}); save that file as {path}") from error
    return path


def read_words(path: Path | str) -> list[str]:
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            return [word for line in file for word in (*line.split(), END_OF_LINE)]
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}); save it as UTF-8, or use level=byte") from error


def tokenize_prompt(text: str) -> list[str]:
    """Tokenize `text` as a user's file is tokenized, but without a final end-of-line token."""
    return normalise_words([word for line in text.split("\n") for word in (*line.split(), END_OF_LINE)][:-1])


def normalise_words(words: list[str]) -> list[str]:
    """Drop blank lines and normalise to NFC. WikiText-2's published counts do neither."""
    words = [unicodedata.normalize("NFC", word) for word in words]
    return [word for previous, word in pairwise([END_OF_LINE, *words]) if not previous == word == END_OF_LINE]


def build_vocabulary(words: list[str]) -> list[str]:
    """Return the distinct words, most frequent first."""
    counts = Counter(words)
    counts[UNKNOWN] += 0
    return [word for word, _ in counts.most_common()]


def encode_words(words: list[str], vocabulary: list[str]) -> Tensor:
    """Return each word's index in `vocabulary`, or that of the unknown token."""
    indices = {word: index for index, word in enumerate(vocabulary)}
    unknown_index = indices[UNKNOWN]
    return torch.from_numpy(np.array([indices.get(word, unknown_index) for word in words], np.int64))


def encode_bytes(contents: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(contents, np.uint8).copy())


def hash_arrays(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def split_in_order(sequence: Any) -> dict[str, Any]:
    """Return consecutive splits of 90%, 5% and 5%, the convention for enwik8."""
    held_out_size = len(sequence) // 20
    valid_start, test_start = len(sequence) - 2 * held_out_size, len(sequence) - held_out_size
    return {"train": sequence[:valid_start], "valid": sequence[valid_start:test_start], "test": sequence[test_start:]}


def load_mnist(data_dir: str | None) -> dict[str, tuple[Tensor, Tensor]]:
    """Return uint8 images [N, 784] and labels by split. The last 5,000 training images are the validation split."""

    def read_idx(name: str, header_size: int) -> Tensor:
        return encode_bytes(gzip.decompress(fetch(f"mnist/{name}-ubyte.gz", data_dir).read_bytes()))[header_size:]

    (images, labels), test = (
        (read_idx(f"{prefix}-images-idx3", 16).view(-1, 784), read_idx(f"{prefix}-labels-idx1", 8).long())
        for prefix in ("train", "t10k")
    )
    train, valid = slice(-MNIST_VALIDATION_SIZE), slice(-MNIST_VALIDATION_SIZE, None)
    return {"train": (images[train], labels[train]), "valid": (images[valid], labels[valid]), "test": test}
