"""`sum_code_embeddings` on the CPU, without materialising the one-hot vectors."""

from typing import Any

import numpy as np

from recallrl.acceleration.elementwise import ONE, copy
from recallrl.acceleration.matmul import add_matmul
from recallrl.acceleration.numba_kernel import Arrays, Kernel, jit, jit_internal


@jit_internal
def _encode_differences(codes: np.ndarray, ranges: np.ndarray, mean: np.ndarray) -> Any:
    """Delta-encode the observations against the first one, since most of their codes are equal.

    Returns the first observation's centred one-hot vector, an (observation index, table row, first observation's
    table row) triple per difference, and the number of differences.
    """
    batch_size, columns = codes.shape
    first, current = np.empty(columns, np.int32), np.empty(columns, np.int32)
    differences, difference_count = np.empty((batch_size * columns + 1, 3), np.uint32), np.uint64(0)
    for n in range(batch_size):
        rows = current if n else first
        for k in range(columns):
            rows[k] = min(max(codes[n, k], ranges[0, k]), ranges[1, k]) + ranges[2, k]
        for k in range(columns):
            differences[difference_count, 0] = n
            differences[difference_count, 1], differences[difference_count, 2] = rows[k], first[k]
            difference_count += np.uint64(rows[k] != first[k])  # branchless, to avoid mispredictions
    weights = np.empty((1, len(mean)), np.float32)
    for row in range(len(mean)):
        weights[0, row] = -mean[row]
    for k in range(columns):
        weights[0, first[k]] += ONE
    return weights, differences, difference_count


@jit
def _forward(inputs: Arrays) -> Any:
    table, mean, codes, ranges = inputs
    (weights, differences, difference_count), width = _encode_differences(codes, ranges, mean), table.shape[1]
    first, sums = np.zeros((1, width), np.float32), np.empty((len(codes), width), np.float32)
    add_matmul(first, weights, table)
    for n in range(len(codes)):
        copy(sums[n], first[0])
    for index in range(difference_count):
        n, current, baseline = differences[index, 0], differences[index, 1], differences[index, 2]
        for c in range(width):
            sums[n, c] += table[current, c] - table[baseline, c]
    return (sums,), ()


@jit
def _backward(d_outputs: Arrays, inputs: Arrays, saved: Arrays) -> Any:
    (d_sums,), (table, mean, codes, ranges) = d_outputs, inputs
    (weights, differences, difference_count), width = _encode_differences(codes, ranges, mean), table.shape[1]
    d_table, total = np.empty((len(table), width), np.float32), np.zeros(width, np.float32)
    for n in range(len(d_sums)):
        for c in range(width):
            total[c] += d_sums[n, c]
    for row in range(len(table)):
        for c in range(width):
            d_table[row, c] = weights[0, row] * total[c]
    for index in range(difference_count):
        n, current, baseline = differences[index, 0], differences[index, 1], differences[index, 2]
        for c in range(width):
            d_table[current, c] += d_sums[n, c]
        for c in range(width):
            d_table[baseline, c] -= d_sums[n, c]
    return (d_table,)


run_kernel = Kernel(_forward, _backward)
