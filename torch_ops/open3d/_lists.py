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
