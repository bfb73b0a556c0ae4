"""Neighbour search, and the lists that it returns."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops._arguments import Period, as_period, as_tensor, whole


class Neighbors(NamedTuple):
    """A checked neighbour list: query i has the points `index[row_splits[i]:row_splits[i + 1]]`.

    Get one from a search or from `Neighbors.from_lists`. It is a tuple of tensors, so it passes
    through TorchScript, tracing, `torch.export` and `torch.save`.
    """

    index: Tensor  # type: ignore[assignment]
    """`[E]`, int32."""
    row_splits: Tensor
    """`[queries + 1]`, int64."""
    distance: Tensor
    """`[E]`, squared for L2, differentiable in both point sets. `[0]` for a user's own lists."""
    domain: Tensor
    """Opaque: it describes the cloud that `index` points into."""

    @property
    def num_points(self) -> int:
        """The number of points that were searched."""
        return self.domain.size(0)

    @property
    def period(self) -> Tensor | None:
        """`[D]`, `[1]` if it holds for all axes, or None without a periodic box."""
        return period_of(self)

    @staticmethod
    def from_lists(
        index: Tensor, row_splits: Tensor, num_points: int, period: Period = None
    ) -> "Neighbors":
        """Checks and copies a user's own lists. In TorchScript, call `neighbors_from_lists`."""
        return neighbors_from_lists(index, row_splits, num_points, period)

    @staticmethod
    def from_edge_index(
        edge_index: Tensor, num_points: int, num_queries: int | None = None, period: Period = None
    ) -> "Neighbors":
        """From PyG's `[2, E]`: points in row 0, queries in row 1, as many as points by default.

        The edges come in the order `edge_index[1].argsort(stable=True)`.
        """
        if edge_index.dim() != 2 or edge_index.size(0) != 2:
            raise RuntimeError(
                f"edge_index must have shape [2, E], got invalid shape {list(edge_index.shape)}"
            )
        rows, order = edge_index[1].sort(stable=True)
        count = (
            whole(num_points, "num_points")
            if num_queries is None
            else whole(num_queries, "num_queries")
        )
        row_splits = torch.ops.torch_ops._row_splits(rows, count, "edge_index[1]")
        return neighbors_from_lists(edge_index[0][order], row_splits, num_points, period)

    def to_edge_index(self) -> Tensor:
        """PyG's `[2, E]`, int64: points in row 0 and queries in row 1, in this list's order."""
        rows = torch.repeat_interleave(self.row_splits.diff(), output_size=self.index.size(0))
        return torch.stack([self.index.long(), rows])

    def to(self, device: torch.device | str | int) -> "Neighbors":
        """The same list on another device."""
        return Neighbors(*(tensor.to(device) for tensor in self))


torch.serialization.add_safe_globals([Neighbors])


def _neighbors(
    index: Tensor, row_splits: Tensor, distance: Tensor, num_points: int, period: Tensor | None
) -> Neighbors:
    # The count is the size of a tensor, so that it stays symbolic when traced. With a period that
    # has a row for each point: torch cannot pin an expanded one.
    if period is None:
        return Neighbors(index, row_splits, distance, index.new_empty([num_points, 0]))
    return Neighbors(index, row_splits, distance, period.repeat([num_points, 1]))


def period_of(neighbors: Neighbors) -> Tensor | None:
    """`neighbors.period`, in a form that TorchScript compiles."""
    domain = neighbors.domain
    return domain[0] if domain.size(1) > 0 and domain.size(0) > 0 else None


def batch_to_row_splits(batch: Tensor, num_clouds: int | None = None) -> Tensor:
    """Turns PyG's sorted `[N]` of cloud numbers into row splits, `[num_clouds + 1]`.

    Without `num_clouds`, the last point's cloud is the last.
    """
    if num_clouds is not None:
        return torch.ops.torch_ops._row_splits(batch, whole(num_clouds, "num_clouds"), "batch")
    last = torch.cat([batch.flatten(), batch.new_full([1], -1)]).max().long().item()
    return torch.ops.torch_ops._row_splits(batch, last + 1, "batch")


def neighbors_from_lists(
    index: Tensor, row_splits: Tensor, num_points: int, period: Period = None
) -> Neighbors:
    """Checks and copies int32 or int64 lists whose indices lie in `[0, num_points)`.

    A `period` is as in `radius_search`; a single number stands for all axes.
    """
    num_points = whole(num_points, "num_points")
    index, row_splits = torch.ops.torch_ops.neighbors_from_lists(index, row_splits, num_points)
    distance = index.new_empty([0], dtype=torch.float32)
    return _neighbors(index, row_splits, distance, num_points, as_period(period, index.device))


def radius_search(
    points: Tensor,
    queries: Tensor,
    radius: Tensor | float | int,
    metric: str = "L2",
    ignore_query_point: bool = False,
    points_row_splits: Tensor | None = None,
    queries_row_splits: Tensor | None = None,
    period: Period = None,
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
            infinity leaves that axis open. It has to be more than twice the radius.
    """
    lengths = as_period(period, points.device)
    distance, index, row_splits = torch.ops.torch_ops.radius_search(
        points,
        queries,
        as_tensor(radius, "radius", points),
        metric,
        ignore_query_point,
        points_row_splits,
        queries_row_splits,
        lengths,
    )
    return _neighbors(index, row_splits, distance, points.size(0), lengths)


def knn_search(
    points: Tensor,
    queries: Tensor,
    k: int,
    metric: str = "L2",
    ignore_query_point: bool = False,
    points_row_splits: Tensor | None = None,
    queries_row_splits: Tensor | None = None,
    period: Period = None,
) -> Neighbors:
    """Finds each query's `k` nearest points: nearest first, ties to the lower index.

    A row is shorter if the cloud is smaller. Ignored points are dropped before the k are chosen.
    The other arguments are those of `radius_search`.
    """
    lengths = as_period(period, points.device)
    distance, index, row_splits = torch.ops.torch_ops.knn_search(
        points,
        queries,
        whole(k, "k"),
        metric,
        ignore_query_point,
        points_row_splits,
        queries_row_splits,
        lengths,
    )
    return _neighbors(index, row_splits, distance, points.size(0), lengths)


def invert_neighbors(neighbors: Neighbors) -> tuple[Neighbors, Tensor]:
    """Lists the same edges by point instead of by query, with rising indices in each row.

    Returns:
        The new list, and the old position of each of its edges, with which `values[edges]` carries
        a per-edge tensor over.
    """
    index, row_splits, edges = torch.ops.torch_ops.invert_neighbors(
        neighbors.index, neighbors.row_splits, neighbors.domain.size(0), False
    )
    distance = neighbors.distance
    # Slicing leaves no edges where there are no distances, with no branch on a traced size.
    distance = distance[edges[: distance.size(0)]]
    return _neighbors(
        index, row_splits, distance, neighbors.row_splits.size(0) - 1, period_of(neighbors)
    ), edges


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
) -> tuple[Tensor, Tensor, Tensor]:
    if radius is None and not ignore_query_point and points_row_splits is None:
        edges = queries.size(0) * torch.sym_min(k, points.size(0))
    else:
        edges = torch.library.get_ctx().new_dynamic_size()
    return (
        points.new_empty([edges]),
        points.new_empty([edges], dtype=torch.int32),
        points.new_empty([queries.size(0) + 1], dtype=torch.int64),
    )
