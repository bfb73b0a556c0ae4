"""PointNet++'s operators as Open3D has them, on batches of clouds of one size."""

from typing import Any

import torch
from torch import Tensor

from torch_ops._arguments import real, whole
from torch_ops.csr_spmv import csr_spmv
from torch_ops.neighbors import invert_neighbors
from torch_ops.open3d._arguments import check_shape, constant, result_type
from torch_ops.open3d._lists import ragged_to_dense
from torch_ops.sampling import farthest_point_sample
from torch_ops.search import knn_search, radius_search

_ThreeNearest = result_type("three_nn", "dist", "idx")


def _stacked(name: str, clouds: Tensor, count: int | str = "B") -> tuple[Tensor, Tensor]:
    """From `[B, N, 3]` to the points and their row splits."""
    check_shape(name, clouds, count, "N", 3)
    splits = torch.arange(len(clouds) + 1, device=clouds.device) * clouds.size(1)
    return constant(clouds).flatten(0, 1), splits


def _size(value: int, name: str) -> int:
    if (size := whole(value, name)) < 0:
        raise RuntimeError(f"{name} must be at least 0, got {size}")
    return size


def furthest_point_sampling(points: Tensor, sample_size: int) -> Tensor:
    """`[B, sample_size]`, int32, from each cloud's first point on, and 0 past its size."""
    stacked, splits = _stacked("points", points)
    count = _size(sample_size, "sample_size")
    found = min(count, points.size(1))
    index = farthest_point_sample(stacked, count, None, splits)[0].view(len(points), found)
    return torch.nn.functional.pad((index - splits[:-1, None]).int(), (0, count - found))


def ball_query(xyz: Tensor, center: Tensor, radius: float, nsample: int) -> Tensor:
    """`[B, M, nsample]`, int32: the first points within `radius`, then the first again, or 0."""
    check_shape("xyz", xyz, "B", "N", 3)
    queries, queries_splits = _stacked("center", center, len(xyz))
    count, size = _size(nsample, "nsample"), xyz.size(1)
    radii = queries.new_full([len(queries)], real(radius, "radius"))
    limit, lacking = radii[:1].square(), queries.new_full([], size, dtype=torch.int32)
    # Ever larger blocks of the points, until a ball has enough: it may hold most of the cloud.
    index, first = lacking.expand(len(queries), count), 0
    while first < size and count > 0:
        end = min(size, 4 * first + 16 * count)
        points, splits = _stacked("xyz", xyz[:, first:end])
        open_radii = radii.masked_fill(index[:, -1] < size, 0)
        near = radius_search(points, queries, open_radii, "L2", False, splits, queries_splits)
        near = near.masked(near.distance < limit)
        near = invert_neighbors(invert_neighbors(near)[0])[0]  # which orders each row by index
        more = ragged_to_dense(near.index % (end - first) + first, near.row_splits, count, lacking)
        index = more if first == 0 else torch.cat([index, more], 1).topk(count, largest=False)[0]
        first = end
    index = torch.where(index < size, index, index[:, :1] % max(size, 1))
    return index.view(*center.shape[:2], count)


def three_nn(query_pts: Tensor, data_pts: Tensor) -> Any:
    """Squared distances and indices, `[B, M, 3]`. A point that is lacking has index 0, far away."""
    queries, queries_splits = _stacked("query_pts", query_pts)
    points, points_splits = _stacked("data_pts", data_pts, len(query_pts))
    near = knn_search(points, queries, 3, "L2", False, points_splits, queries_splits)
    found = min(3, data_pts.size(1))
    shape, lacking = (*query_pts.shape[:2], found), (0, 3 - found)
    index = (near.index.view(shape) - points_splits[:-1, None, None]).int()
    return _ThreeNearest(
        torch.nn.functional.pad(
            near.distance.view(shape), lacking, value=torch.finfo(points.dtype).max
        ),
        torch.nn.functional.pad(index, lacking),
    )


def _columns(idx: Tensor, weights: Tensor, clouds: int, size: int) -> Tensor:
    """`idx` as indices into all the clouds' points."""
    check_shape("idx", idx, clouds, "N", 3)
    check_shape("weights", weights, *idx.shape)
    if ((idx < 0) | (idx >= size)).any():
        raise RuntimeError(f"idx must be from 0 to {size - 1}, got {idx.min()} to {idx.max()}")
    return (idx + size * torch.arange(clouds, device=idx.device).view(-1, 1, 1)).flatten()


def _weighted_sums(
    splits: Tensor, index: Tensor, weights: Tensor, values: Tensor, size: int
) -> Tensor:
    """From `[B, C, M]` to `[B, C, size]`."""
    dtype = torch.promote_types(values.dtype, weights.dtype)
    out = csr_spmv(
        splits, index, constant(weights).to(dtype), values.mT.flatten(0, 1).to(dtype), False
    )
    return out.view(len(values), size, values.size(1)).mT.to(values.dtype).contiguous()


def three_interpolate(points: Tensor, idx: Tensor, weights: Tensor) -> Tensor:
    """From features `[B, C, M]` to their weighted sums `[B, C, N]`."""
    check_shape("points", points, "B", "C", "M")
    clouds, _, size = points.shape
    columns = _columns(idx, weights, clouds, size)
    splits = torch.arange(0, len(columns) + 1, 3, device=columns.device)
    return _weighted_sums(splits, columns, weights.flatten(), points, idx.size(1))


def three_interpolate_grad(points: Tensor, idx: Tensor, weights: Tensor, N: int) -> Tensor:
    """Its adjoint: from the gradient of its result to that of `N` points' features."""
    check_shape("points", points, "B", "C", idx.size(1) if idx.ndim == 3 else "M")
    clouds, size = len(points), _size(N, "N")
    columns = _columns(idx, weights, clouds, size)
    splits = torch.arange(0, len(columns) + 1, 3, device=columns.device)
    rows, splits, edges = torch.ops.torch_ops.invert_neighbors(
        columns, splits, clouds * size, False
    )
    return _weighted_sums(splits, rows, weights.flatten()[edges], points, size)
