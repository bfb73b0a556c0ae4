"""Open3D's searches."""

from typing import Any

import torch
from torch import Tensor

from torch_ops._arguments import as_tensor, whole
from torch_ops.open3d._arguments import (
    check_shape,
    constant,
    result_type,
    scalar,
    squares_leave_range,
)

_FIELDS = ("neighbors_index", "neighbors_row_splits", "neighbors_distance")
_FixedRadius = result_type("fixed_radius_search", *_FIELDS)
_Radius = result_type("radius_search", *_FIELDS)
_Knn = result_type("knn_search", *_FIELDS)
_HashTable = result_type(
    "build_spatial_hash_table", "hash_table_index", "hash_table_cell_splits", "hash_table_splits"
)

# Open3D's operators take a dtype or torch's number for it.
_INDEX_TYPES = {3: torch.int32, 4: torch.int64, torch.int32: torch.int32, torch.int64: torch.int64}

_Lists = tuple[Tensor, Tensor, Tensor]  # distance, index, row splits


def _search(
    operator: Any,
    points: Tensor,
    queries: Tensor,
    bound: Tensor | int,
    metric: str,
    ignore_query_point: bool,
    *row_splits: Tensor | None,
) -> _Lists:
    check_shape("points", points, "N", 3)
    splits: list[Tensor | None] = [None, None]
    if row_splits[0] is not None or row_splits[1] is not None:
        splits = [
            (torch.tensor([0, len(cloud)]) if given is None else given).to(points.device)
            for cloud, given in zip((points, queries), row_splits, strict=True)
        ]
    return operator(constant(points), constant(queries), bound, metric, ignore_query_point, *splits)


def _by_edge(values: Tensor, lists: _Lists) -> Tensor:
    return values.repeat_interleave(lists[2].diff(), 0, output_size=len(lists[1]))


def _kept(lists: _Lists, keep: Tensor) -> _Lists:
    distance, index, row_splits = lists
    places = keep.nonzero().squeeze(1)
    return distance[places], index[places], torch.searchsorted(places, row_splits)


def _result(
    kind: Any, lists: _Lists, index_dtype: torch.dtype | int, return_distances: bool
) -> Any:
    if index_dtype not in _INDEX_TYPES:
        raise RuntimeError(f"index_dtype must be torch.int32 or torch.int64, got {index_dtype!r}")
    distance, index, row_splits = lists
    return kind(
        index.to(_INDEX_TYPES[index_dtype]),
        row_splits,
        distance if return_distances else distance.new_empty([0]),
    )


def build_spatial_hash_table(
    points: Tensor,
    radius: float | Tensor,
    points_row_splits: Tensor,
    hash_table_size_factor: float,
    max_hash_table_size: int = 32 * 2**20,
) -> Any:
    """A table of Open3D's shape, with each cloud in its first bucket. No search reads it."""
    check_shape("points", points, "N", 3)
    check_shape("points_row_splits", points_row_splits, "B + 1")
    splits = points_row_splits.cpu()
    buckets = (splits.diff().double() * hash_table_size_factor).long().clamp(1, max_hash_table_size)
    return _HashTable(
        torch.arange(len(points), dtype=torch.int32, device=points.device),
        torch.cat([splits[:1], splits[1:].repeat_interleave(buckets)]).to(
            points.device, torch.int32
        ),
        torch.nn.functional.pad(buckets.cumsum(0), (1, 0)).int(),
    )


def fixed_radius_search(
    points: Tensor,
    queries: Tensor,
    radius: float | Tensor,
    points_row_splits: Tensor | None,
    queries_row_splits: Tensor | None,
    hash_table_splits: Tensor | None,
    hash_table_index: Tensor | None,
    hash_table_cell_splits: Tensor | None,
    index_dtype: torch.dtype | int = 3,
    metric: str = "L2",
    ignore_query_point: bool = False,
    return_distances: bool = False,
) -> Any:
    """The points at a distance of at most `radius`."""
    bound = constant(as_tensor(radius, "radius", points))
    if bound.numel() != 1:
        raise RuntimeError(f"radius must be one number, got invalid shape {list(bound.shape)}")
    bound = scalar(bound if bound.is_cpu else bound.to(points.device))
    lists = _search(
        torch.ops.torch_ops.radius_search,
        points,
        queries,
        bound,
        metric,
        ignore_query_point,
        points_row_splits,
        queries_row_splits,
    )
    return _result(_FixedRadius, lists, index_dtype, return_distances)


def radius_search(
    points: Tensor,
    queries: Tensor,
    radii: Tensor,
    points_row_splits: Tensor | None,
    queries_row_splits: Tensor | None,
    index_dtype: torch.dtype | int = 3,
    metric: str = "L2",
    ignore_query_point: bool = False,
    return_distances: bool = False,
    normalize_distances: bool = False,
) -> Any:
    """The points at a distance of less than each query's radius."""
    check_shape("radii", as_tensor(radii, "radii", points), len(queries))
    radii, dtype = constant(radii).to(points), points.dtype
    if metric == "L2" and dtype == queries.dtype == torch.float32 and squares_leave_range(radii):
        points, queries, radii = points.double(), queries.double(), radii.double()
    lists = _search(
        torch.ops.torch_ops.radius_search,
        points,
        queries,
        radii,
        metric,
        ignore_query_point,
        points_row_splits,
        queries_row_splits,
    )
    distance, index, row_splits = lists
    radii = radii.to(distance.dtype)
    limits = _by_edge(radii * radii if metric == "L2" else radii, lists)
    reported = distance / limits if normalize_distances else distance
    reported = reported if points.dtype == dtype else reported.to(dtype)
    lists = _kept((reported, index, row_splits), distance < limits)
    return _result(_Radius, lists, index_dtype, return_distances)


def knn_search(
    points: Tensor,
    queries: Tensor,
    k: int,
    points_row_splits: Tensor | None,
    queries_row_splits: Tensor | None,
    index_dtype: torch.dtype | int = 3,
    metric: str = "L2",
    ignore_query_point: bool = False,
    return_distances: bool = False,
) -> Any:
    """The `k` nearest points. Those at the query are dropped after the k are chosen."""
    k = whole(k, "k")
    if k < 1:
        raise RuntimeError(f"k must be at least 1, got {k}")
    lists = _search(
        torch.ops.torch_ops.knn_search,
        points,
        queries,
        k,
        metric,
        False,
        points_row_splits,
        queries_row_splits,
    )
    if ignore_query_point:
        lists = _kept(lists, (points[lists[1]] != _by_edge(queries, lists)).any(1))
    return _result(_Knn, lists, index_dtype, return_distances)
