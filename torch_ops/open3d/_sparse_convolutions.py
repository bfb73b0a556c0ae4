"""Open3D's convolutions in which each edge names its cell of the filter."""

import torch
from torch import Tensor

from torch_ops.csr_spmv import csr_spmv
from torch_ops.neighbors import Neighbors
from torch_ops.open3d._arguments import check_shape, optional
from torch_ops.segments import segment_reduce


def _vector(name: str, tensor: Tensor, size: int, like: Tensor) -> Tensor | None:
    given = optional(tensor, like)
    if given is not None:
        check_shape(name, given, size)
    return given


def _divisors(sums: Tensor) -> Tensor:
    return sums.masked_fill(sums == 0, 1)


def _edges(
    features: Tensor, index: Tensor, importance: Tensor, row_splits: Tensor
) -> tuple[Neighbors, Tensor]:
    """The checked list, and its weights in the type of the sums."""
    check_shape("inp_features", features, "N", "Cin")
    near = Neighbors.from_lists(
        index.to(features.device), row_splits.to(features.device), len(features)
    )
    dtype = torch.promote_types(features.dtype, torch.float32)
    weights = _vector("neighbors_importance", importance, len(index), features)
    return near, features.new_ones(len(index), dtype=dtype) if weights is None else weights.to(
        dtype
    )


def _convolve(
    filters: Tensor, features: Tensor, near: Neighbors, cells: Tensor, weights: Tensor
) -> Tensor:
    """The edges meet their matrices cell by cell, and a sparse product adds them up by row."""
    device = features.device.type
    if torch.is_autocast_enabled(device) and features.dtype != torch.float64:
        filters, features = (x.to(torch.get_autocast_dtype(device)) for x in (filters, features))
    if filters.ndim < 3 or filters.size(-2) != features.size(1) or filters.dtype != features.dtype:
        raise RuntimeError(
            f"filters must have shape [..., {features.size(1)}, Cout] and dtype {features.dtype}, "
            f"got invalid shape {list(filters.shape)} of {filters.dtype}"
        )
    check_shape("neighbors_kernel_index", cells, len(near.index))
    filters, cells = filters.flatten(0, -3), cells.to(features.device)
    if cells.is_floating_point() or ((cells := cells.long()).lt(0) | cells.ge(len(filters))).any():
        raise RuntimeError(
            f"neighbors_kernel_index must hold integers from 0 to {len(filters) - 1}, got "
            f"{cells.dtype} from {cells.min()} to {cells.max()}"
        )
    _, splits, edges = torch.ops.torch_ops.invert_neighbors(
        cells, near.row_splits, len(filters), False
    )
    gathered = torch.ops.torch_ops._gather(features.to(weights.dtype), near.index[edges])
    with torch.autocast(device, enabled=False):
        pairs = zip(gathered.split(splits.diff().tolist()), filters.to(weights.dtype), strict=True)
        products = torch.cat([values @ matrix for values, matrix in pairs])
    places = torch.empty_like(edges).scatter_(
        0, edges, torch.arange(len(edges), device=edges.device)
    )
    return csr_spmv(near.row_splits, places, weights, products, check=False).to(features.dtype)


def sparse_conv(
    filters: Tensor,
    inp_features: Tensor,
    inp_importance: Tensor,
    neighbors_index: Tensor,
    neighbors_kernel_index: Tensor,
    neighbors_importance: Tensor,
    neighbors_row_splits: Tensor,
    normalize: bool = False,
    max_temp_mem_MB: int = 64,
    allow_tf32: bool = False,
) -> Tensor:
    """`filters` is `[..., Cin, Cout]`, and `neighbors_kernel_index` counts through its cells."""
    near, weights = _edges(
        inp_features, neighbors_index, neighbors_importance, neighbors_row_splits
    )
    if normalize:
        sums = _divisors(segment_reduce(weights, near))
        weights = weights / torch.ops.torch_ops._segment_expand(sums, near.row_splits, len(weights))
    if (
        factors := _vector("inp_importance", inp_importance, len(inp_features), weights)
    ) is not None:
        weights = weights * factors.to(weights.dtype)[near.index]
    return _convolve(filters, inp_features, near, neighbors_kernel_index, weights)


def sparse_conv_transpose(
    filters: Tensor,
    out_importance: Tensor,
    inp_features: Tensor,
    inp_neighbors_index: Tensor,
    inp_neighbors_importance_sum: Tensor,
    inp_neighbors_row_splits: Tensor,
    neighbors_index: Tensor,
    neighbors_kernel_index: Tensor,
    neighbors_importance: Tensor,
    neighbors_row_splits: Tensor,
    normalize: bool = False,
    max_temp_mem_MB: int = 64,
    allow_tf32: bool = False,
) -> Tensor:
    """The same, with normalisers that belong to the input points."""
    near, weights = _edges(
        inp_features, neighbors_index, neighbors_importance, neighbors_row_splits
    )
    points, rows = len(inp_features), len(near.row_splits) - 1
    check_shape("inp_neighbors_index", inp_neighbors_index, len(weights))
    check_shape("inp_neighbors_row_splits", inp_neighbors_row_splits, points + 1)
    if normalize:
        sums = _vector(
            "inp_neighbors_importance_sum", inp_neighbors_importance_sum, points, weights
        )
        if sums is None and len(neighbors_importance) == 0:
            sums = inp_neighbors_row_splits.diff().to(weights.device)
        elif sums is None:
            sums = torch.ops.torch_ops._scatter_sum(weights, near.index, points)
        weights = weights / _divisors(sums.to(weights.dtype))[near.index]
    if (factors := _vector("out_importance", out_importance, rows, weights)) is not None:
        factors = factors.to(weights.dtype)
        weights = weights * torch.ops.torch_ops._segment_expand(
            factors, near.row_splits, len(weights)
        )
    return _convolve(filters, inp_features, near, neighbors_kernel_index, weights)
