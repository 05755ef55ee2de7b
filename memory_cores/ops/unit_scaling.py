"""Per-head normalisation of vectors. It has no CPU kernel, since the CPU JIT runs the reference as fast."""

from torch import Tensor

from recallrl.memory_cores.ops.dispatch import Operation, Outputs

EPSILON = 1e-6


def scale_to_lengths(vectors: Tensor, lengths: Tensor, triton: bool = False) -> Tensor:
    """Split `vectors` [T, B, C] into heads, and scale each to the L2 norm in `lengths` [T, B, heads]."""
    return UNIT_SCALING(vectors, lengths, triton=triton)[0]


def compute_unit_scaling(vectors: Tensor, lengths: Tensor) -> Outputs:
    heads = vectors.unflatten(-1, (lengths.shape[-1], -1))
    norms = (heads.square().sum(-1) + EPSILON**2).sqrt()
    return ((heads * (lengths / norms).unsqueeze(-1)).flatten(-2),)


UNIT_SCALING = Operation("unit_scaling", compute_unit_scaling, ["sequence", "sequence"])
UNIT_SCALING.disabled_backends.add("cpu")
