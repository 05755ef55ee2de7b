"""The device and the kind of CPU parallelism, from the amount of work in a minibatch."""

from torch import nn

from recallrl.agents.networks.encoders import ObservationEncoder
from recallrl.common.devices import count_parameters

# Multiply-adds in a minibatch's forward pass: about what a CPU does while a GPU's kernels are being launched.
MIN_GPU_WORK = 2**30
MAX_SHARDED_WORK = 2**27
MAX_SHARDED_STATE_SIZE = 2**17  # elements, over all environments
CONVOLUTION_REUSE = 100  # roughly how often a convolution uses each weight, in NatureCNN as in a ResNet


def count_multiply_adds(network: nn.Module) -> int:
    """Estimate the work of one step of one environment."""
    layers = list(network.modules())
    encoders = [layer for layer in layers if isinstance(layer, ObservationEncoder) and layer.code_names]
    convolutions = [layer for layer in layers if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d)]
    lookup_size = sum(encoder.table.numel() for encoder in encoders)
    convolution_size = sum(convolution.weight.numel() for convolution in convolutions)
    return count_parameters(network) - lookup_size + (CONVOLUTION_REUSE - 1) * convolution_size


def should_use_gpu(network: nn.Module, batch_size: int) -> bool:
    return count_multiply_adds(network) * batch_size >= MIN_GPU_WORK


def should_shard_minibatches(network: nn.Module, batch_size: int, state_size: int) -> bool:
    """Return whether the operations are too small for torch's intra-op threads to pay off."""
    has_convolutions = any(isinstance(layer, nn.Conv2d) for layer in network.modules())
    is_small = count_multiply_adds(network) * batch_size < MAX_SHARDED_WORK and state_size < MAX_SHARDED_STATE_SIZE
    return is_small and not has_convolutions
