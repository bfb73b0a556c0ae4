"""Neighbour search."""

import torch
from torch import Tensor

from torch_ops._arguments import Period, as_period, as_tensor, whole, whole_or_none
from torch_ops.neighbors import Neighbors, found_neighbors


def radius_search(
    points: Tensor,
    queries: Tensor,
    radius: Tensor | float | int,
    metric: str = "L2",
    ignore_query_point: bool = False,
    points_row_splits: Tensor | None = None,
    queries_row_splits: Tensor | None = None,
    period: Period = None,
    max_neighbors: int | None = None,
    sort: bool = False,
    exclude_self: bool = False,
    capacity: int | None = None,
) -> Neighbors:
    """Finds, for each query, exactly the points at a distance of at most `radius`.

    Args:
        points: `[N, D]`, with D of 1, 2 or 3; float32 or float64, finite.
        queries: `[M, D]`, likewise.
        radius: a number, or `[M]` for one radius per query. It is never squared.
        metric: "L1", "L2" or "Linf".
        ignore_query_point: drops every point that has the query's coordinates.
        points_row_splits: `[B + 1]`, cuts the points into B independent clouds.
        queries_row_splits: `[B + 1]`, cuts the queries likewise.
        period: the size of a periodic box: one number, or one for each axis, where None, 0 or
            infinity leaves that axis open. `[B, D]` is a box for each cloud. It has to be more than
            twice the radius.
        max_neighbors: keeps the nearest so many of each row, ties to the lower index, and sorts.
        sort: orders each row by distance, then index.
        exclude_self: drops the edge from point i to query i. It needs as many queries as points.
        capacity: makes room for so many edges, so that the result's shapes are known in advance and
            the host never waits. See `Neighbors.overflowed`.
    """
    lengths = as_period(period, points.device)
    radii = as_tensor(radius, "radius", points)
    found = torch.ops.torch_ops.radius_search(
        points,
        queries,
        radii,
        metric,
        ignore_query_point,
        points_row_splits,
        queries_row_splits,
        lengths,
        whole_or_none(max_neighbors, "max_neighbors"),
        sort,
        exclude_self,
        whole_or_none(capacity, "capacity"),
    )
    is_one_cloud = points is queries and points_row_splits is queries_row_splits
    return found_neighbors(
        found,
        points.size(0),
        lengths,
        points_row_splits,
        queries_row_splits,
        radii,
        capacity is not None,
        is_one_cloud and max_neighbors is None and bool(radii.numel() == 1),
    )


def knn_search(
    points: Tensor,
    queries: Tensor,
    k: int,
    metric: str = "L2",
    ignore_query_point: bool = False,
    points_row_splits: Tensor | None = None,
    queries_row_splits: Tensor | None = None,
    period: Period = None,
    exclude_self: bool = False,
) -> Neighbors:
    """Finds each query's `k` nearest points: nearest first, ties to the lower index.

    A row is shorter if the cloud is smaller. Ignored points are dropped before the k are chosen.
    The other arguments are those of `radius_search`.
    """
    lengths = as_period(period, points.device)
    found = torch.ops.torch_ops.knn_search(
        points,
        queries,
        whole(k, "k"),
        metric,
        ignore_query_point,
        points_row_splits,
        queries_row_splits,
        lengths,
        exclude_self,
    )
    return found_neighbors(found, points.size(0), lengths, points_row_splits, queries_row_splits)


@torch.library.register_fake("torch_ops::_search")
def _fake_search(
    points: Tensor,
    queries: Tensor,
    radius: Tensor | None,
    k: int,
    metric: str = "L2",
    ignore_query_point: bool = False,
    points_row_splits: Tensor | None = None,
    queries_row_splits: Tensor | None = None,
    period: Tensor | None = None,
    max_neighbors: int | None = None,
    sort: bool = False,
    exclude_self: bool = False,
    capacity: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    edges: int | torch.SymInt
    if capacity is not None:
        edges = capacity
    elif radius is None and not ignore_query_point and points_row_splits is None:
        edges = queries.size(0) * torch.sym_min(k, points.size(0) - int(exclude_self))
    else:
        edges = torch.library.get_ctx().new_dynamic_size()
    return (
        points.new_empty([edges]),
        points.new_empty([edges], dtype=torch.int32),
        points.new_empty([queries.size(0) + 1], dtype=torch.int64),
    )
