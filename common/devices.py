"""Device selection, memory checks and thread counts."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch


def resolve_device(device: torch.device | str) -> torch.device:
    """Return a usable device. Unlike SB3, raise instead of falling back to the CPU if CUDA was requested."""
    if device == "auto":
        reason = _find_cuda_error(torch.device("cuda"))
        if reason and torch.cuda.is_available():
            warnings.warn(f"training on the CPU, since {reason}", stacklevel=2)
        return torch.device("cpu" if reason else "cuda")
    try:
        resolved = torch.device(device)
    except RuntimeError:
        raise ValueError(f"unknown device {device!r}; use 'auto', 'cpu' or 'cuda'") from None
    if resolved.type not in ("cpu", "cuda", "meta"):  # meta is used to check shapes and transfers
        raise ValueError(f"recallrl does not run on {resolved.type!r}; use 'cpu' or 'cuda'")
    if resolved.type == "cuda" and (reason := _find_cuda_error(resolved)):
        raise ValueError(f"device {str(device)!r} was requested, but {reason}; use 'cpu'")
    return resolved


def _find_cuda_error(device: torch.device) -> str | None:
    """Return why `device` is unusable, or None. torch also counts unsupported GPUs, so this launches a kernel."""
    if not torch.cuda.is_available() or (device.index or 0) >= torch.cuda.device_count():
        return "torch finds no such CUDA device"
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        return f"torch cannot run on the GPU ({str(error).strip().splitlines()[0]})"
    return None


def check_fits(bytes_by_purpose: dict[str, int], device: torch.device) -> None:
    """Raise if the sum of the memory estimates exceeds the device's total memory."""
    is_gpu = device.type == "cuda"
    capacity = torch.cuda.get_device_properties(device).total_memory if is_gpu else psutil.virtual_memory().total
    if (total := sum(bytes_by_purpose.values())) > capacity:
        largest = max(bytes_by_purpose, key=bytes_by_purpose.__getitem__)
        raise ValueError(
            f"this needs about {total / 2**30:,.1f} GiB, mostly for {largest}, "
            f"but the {device.type} has {capacity / 2**30:.1f} GiB"
        )


@contextmanager
def use_cpu_threads(count: int | None) -> Iterator[None]:
    """Set torch's thread count within the block. None leaves it unchanged."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count or previous_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def count_parameters(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
