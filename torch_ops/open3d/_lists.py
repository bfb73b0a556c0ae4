"""Open3D's operators on neighbour lists."""

from typing import Any

import torch
from torch import Tensor

from torch_ops._arguments import whole
from torch_ops.open3d._arguments import check_shape, constant, result_type
from torch_ops.segments import segment_reduce

_Inverted = result_type(
    "invert_neighbors_list", "neighbors_index", "neighbors_row_splits", "neighbors_attributes"
)


def check_splits(row_splits: Tensor, entries: int) -> None:
    """A sum of no channels does nothing but check."""
    segment_reduce(row_splits.new_empty([entries, 0], dtype=torch.float32), row_splits)


def checked_rows(row_splits: Tensor, entries: int) -> Tensor:
    """The row of each entry. Broken row splits raise."""
    check_splits(row_splits, entries)
    rows = torch.arange(len(row_splits) - 1, device=row_splits.device)
    return torch.ops.torch_ops._segment_expand(rows, row_splits, entries)


def invert_neighbors_list(
    num_points: int,
    inp_neighbors_index: Tensor,
    inp_neighbors_row_splits: Tensor,
    inp_neighbors_attributes: Tensor,
) -> Any:
    """Lists the same edges by their targets. Attributes, `[E, ...]` or `[0]`, travel with them."""
    attributes = constant(inp_neighbors_attributes)
    check_shape("inp_neighbors_index", inp_neighbors_index, "E")
    if attributes.shape != (0,):
        check_shape(
            "inp_neighbors_attributes", attributes, len(inp_neighbors_index), *attributes.shape[1:]
        )
    index, row_splits, edges = torch.ops.torch_ops.invert_neighbors(
        inp_neighbors_index, inp_neighbors_row_splits, whole(num_points, "num_points")
    )
    if len(attributes) > 0:
        attributes = attributes[edges]
    return _Inverted(index.to(inp_neighbors_index.dtype), row_splits, attributes)


def reduce_subarrays_sum(values: Tensor, row_splits: Tensor) -> Tensor:
    """One sum for each row. Empty values under rows that are not empty give `[0]`."""
    check_shape("values", values, "E")
    check_shape("row_splits", row_splits, "rows + 1")
    if values.element_size() < 4:
        raise RuntimeError(
            f"values must have dtype int32, int64, float32 or float64, got {values.dtype}"
        )
    if len(values) == 0 and len(row_splits) > 0 and row_splits[-1] > 0:
        return values.new_empty([0])
    sums = segment_reduce(constant(values), row_splits.to(values.device))
    narrowed = sums.to(values.dtype)
    if sums.dtype != values.dtype and (narrowed != sums).any():
        raise RuntimeError("a sum of these int32 values does not fit in int32: pass them as int64")
    return narrowed


def ragged_to_dense(
    values: Tensor, row_splits: Tensor, out_col_size: int, default_value: Tensor
) -> Tensor:
    """`[rows, out_col_size, ...]`: each row, cut or filled up with the default."""
    check_shape("row_splits", row_splits, "rows + 1")
    if default_value.ndim > 0:
        check_shape("default_value", default_value, *values.shape[1:])
    if default_value.dtype != values.dtype:
        raise RuntimeError(
            f"default_value must have dtype {values.dtype}, got {default_value.dtype}"
        )
    if (width := whole(out_col_size, "out_col_size")) < 0:
        raise RuntimeError(f"out_col_size must be at least 0, got {width}")
    row_splits = row_splits.to(values.device)
    check_splits(row_splits, len(values))
    default = constant(default_value).to(values.device).expand(1, *values.shape[1:])
    places = row_splits[:-1, None] + torch.arange(width, device=values.device)
    places.masked_fill_(places >= row_splits[1:, None], len(values))
    dense = torch.cat([constant(values), default]).index_select(0, places.flatten())
    return dense.view(*places.shape, *values.shape[1:])
