"""Reductions over the rows of a ragged array."""

import torch
from torch import Tensor


def segment_reduce(
    values: Tensor, row_splits: Tensor, reduce: str = "sum", check: bool = True
) -> Tensor:
    """Reduces `values[row_splits[i]:row_splits[i + 1]]` for each row i. An empty row gives 0.

    Args:
        values: `[E, ...]`, of a float type, int32 or int64.
        row_splits: `[rows + 1]`, int32 or int64, rising from 0 to E.
        reduce: "sum", "mean", "min" or "max". A sum of integers is int64; a mean needs floats.
        check: whether broken row splits raise, which waits for the GPU. If not, their rows are NaN.

    Returns:
        `[rows, ...]`
    """
    return torch.ops.torch_ops.segment_reduce(values, row_splits, reduce, check)
