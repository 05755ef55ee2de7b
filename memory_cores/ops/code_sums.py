"""A linear layer on centred one-hot encodings of categorical codes."""

import torch
from torch import Tensor

from recallrl.memory_cores.ops.dispatch import Operation, Outputs


def get_table_rows(codes: Tensor, ranges: Tensor) -> Tensor:
    """Return the table row of each code [N, K]. `ranges` [3, K] holds each column's minimum, maximum and offset.

    Codes are clamped, because RecurrentPPO pads with zeros and the kernel does not check bounds.
    """
    return codes.clamp(ranges[0], ranges[1]) + ranges[2]


def sum_code_embeddings(table: Tensor, centre: Tensor, codes: Tensor, ranges: Tensor) -> Tensor:
    """Return (one_hot(codes) - centre) @ table."""
    if codes.shape[1] != ranges.shape[1]:
        raise ValueError(f"the observation has {codes.shape[1]} codes, but its space has {ranges.shape[1]}")
    return CODE_SUMS(table, centre, codes, ranges)[0]


def compute_code_sums(table: Tensor, centre: Tensor, codes: Tensor, ranges: Tensor) -> Outputs:
    one_hot = torch.zeros(codes.shape[0], len(table), dtype=table.dtype, device=table.device)
    return ((one_hot.scatter(1, get_table_rows(codes, ranges).long(), 1) - centre) @ table,)


CODE_SUMS = Operation("code_sums", compute_code_sums)
