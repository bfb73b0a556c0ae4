"""Reductions over the rows of a ragged array."""

import torch
from torch import Tensor

from torch_ops.neighbors import Neighbors, has_spare_room


def segment_reduce(
    values: Tensor, row_splits: Tensor | Neighbors, reduce: str = "sum", check: bool = True
) -> Tensor:
    """Reduces `values[row_splits[i]:row_splits[i + 1]]` for each row i. An empty row gives 0.

    Args:
        values: `[E, ...]`, of a float type, int32 or int64.
        row_splits: `[rows + 1]`, int32 or int64, rising from 0 to E. Or a `Neighbors`, which needs
            no check and may have a capacity.
        reduce: "sum", "mean", "min" or "max". A sum of integers is int64; a mean needs floats.
        check: whether broken row splits raise, which waits for the GPU. If not, their rows are NaN.

    Returns:
        `[rows, ...]`
    """
    if isinstance(row_splits, Tensor):
        return torch.ops.torch_ops.segment_reduce(values, row_splits, reduce, check)
    if not torch.jit.is_scripting() and not isinstance(row_splits, Neighbors):
        raise RuntimeError(
            f"row_splits must be a tensor or a Neighbors, got a {type(row_splits).__name__}"
        )
    size, spare = row_splits.index.size(0), has_spare_room(row_splits)
    if values.dim() > 0 and values.size(0) != size:
        raise RuntimeError(
            f"values must have a row for each of the list's {size} entries, got {values.size(0)}"
        )
    may_overflow = check and values.dtype == torch.int64 and not spare
    return torch.ops.torch_ops.segment_reduce(
        values, row_splits.row_splits, reduce, may_overflow, spare
    )
