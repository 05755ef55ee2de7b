"""Device selection with mocked CUDA hardware."""

import pytest
import torch

from recallrl.common.devices import resolve_device


@pytest.fixture
def mock_cuda(monkeypatch):
    def configure(available=True, gpu_count=1, launch_error=None):
        def launch(size, device):
            if launch_error:
                raise RuntimeError(launch_error)
            return torch.zeros(size)

        monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
        monkeypatch.setattr(torch, "ones", launch)

    return configure


def test_selects_working_gpu(mock_cuda):
    mock_cuda(gpu_count=2)
    assert [str(resolve_device(name)) for name in ("auto", "cuda", "cuda:1", "cpu")] == [
        "cuda",
        "cuda",
        "cuda:1",
        "cpu",
    ]
    with pytest.raises(ValueError, match="no such CUDA device"):
        resolve_device("cuda:2")


def test_unsupported_gpu_falls_back_for_auto_and_raises_for_cuda(mock_cuda):
    mock_cuda(launch_error="CUDA error: no kernel image is available\nmany more lines")
    with pytest.warns(UserWarning, match="no kernel image"):
        assert resolve_device("auto").type == "cpu"
    with pytest.raises(ValueError, match=r"no kernel image is available\); use 'cpu'"):
        resolve_device("cuda")


def test_rejects_gpu_that_is_counted_but_unavailable(mock_cuda):
    mock_cuda(available=False, gpu_count=1)  # as with a driver that is too old
    assert resolve_device("auto").type == "cpu"
    with pytest.raises(ValueError, match="no such CUDA device"):
        resolve_device("cuda")


@pytest.mark.parametrize("name", ["mps", "xpu", "gpu"])
def test_rejects_unsupported_device_types(name):
    with pytest.raises(ValueError, match=f"'{name}'; use"):
        resolve_device(name)
