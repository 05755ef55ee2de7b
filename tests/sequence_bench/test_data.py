import gzip
import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch

from recallrl.sequence_bench import data, diagnostics
from recallrl.sequence_bench.classification import PermutedMNIST, SwitchingMNIST, standardise_pixels


@pytest.fixture
def server_directory(tmp_path, monkeypatch):
    """Serve small files in MNIST's format on localhost. Every pixel of image n is its position plus n."""
    directory, sources = tmp_path / "served", {}
    directory.mkdir()
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory))
    for name in [name for name in data.SOURCES if name.startswith("mnist")]:
        indices = np.arange(30)
        values = indices[:, None] + np.arange(784) if "images" in name else indices % 10
        contents = gzip.compress(bytes(16 if "images" in name else 8) + values.astype(np.uint8).tobytes())
        (directory / name[6:]).write_bytes(contents)
        sources[name] = (f"http://127.0.0.1:{server.server_port}/{name[6:]}", hashlib.sha256(contents).hexdigest())
    monkeypatch.setattr(data, "SOURCES", sources)
    monkeypatch.setattr(data, "MNIST_VALIDATION_SIZE", 10)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield directory
    server.shutdown()
    server.server_close()


def test_downloads_once_and_reports_corrupt_file_without_overwriting_it(server_directory, tmp_path):
    name = "mnist/t10k-labels-idx1-ubyte.gz"
    path = data.fetch(name, tmp_path)
    (server_directory / path.name).write_bytes(b"changed on the server")
    assert gzip.decompress(data.fetch(name, tmp_path).read_bytes())[9] == 1
    path.write_bytes(b"mine")
    with pytest.raises(ValueError, match=f"{path} is damaged"):
        data.fetch(name, tmp_path)
    assert path.read_bytes() == b"mine"
    for break_source in (lambda: None, (server_directory / path.name).unlink):
        break_source()
        with pytest.raises(ValueError, match=r"could not download .* save that file as .*t10k-labels"):
            data.fetch(name, tmp_path / "elsewhere")
    assert not (tmp_path / "elsewhere" / name).exists()


def test_mnist_uses_documented_permutation_and_interleaves_distractors(server_directory, tmp_path):
    benchmark = PermutedMNIST(tmp_path, pixels_per_step=16, distractors=2)
    inputs, labels = benchmark.make_batch("valid", torch.tensor([3]), torch.Generator())
    pixels = torch.tensor((np.random.RandomState(0).permutation(784) + 23) % 256)
    torch.testing.assert_close(inputs[::3, 0, :16].flatten(), standardise_pixels(pixels))
    assert inputs[:, 0, 16].tolist() == [0, 1, 1] * 49 and labels == 3 and len(inputs) == benchmark.length


def test_switching_stream_exposes_only_the_previous_label(server_directory, tmp_path):
    inputs, labels, switched = SwitchingMNIST(tmp_path, hazard=0.2).sample_stream(
        "test", 200, 2, torch.Generator().manual_seed(0)
    )
    assert torch.equal(inputs[1:, :, 784:].argmax(-1), labels[:-1]) and not inputs[0, :, 784:].any()
    digits = ((inputs[..., 0] * 0.3081 + 0.1307) * 255).round().long() % 10
    assert torch.equal(((labels - digits) % 10).diff(dim=0) != 0, switched[1:])


def test_probe_decodes_label_only_from_informative_features():
    labels, noise = torch.randint(2, (600,)), torch.randn(600, 20)
    assert diagnostics.compute_probe_accuracy(torch.cat([noise, 1e-3 * labels[:, None]], dim=1), labels) == 1
    assert diagnostics.compute_probe_accuracy(noise, labels) < 0.6
