"""Neighbour search, and the lists that it returns."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops._arguments import as_tensor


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

    @staticmethod
    def from_lists(index: Tensor, row_splits: Tensor, num_points: int) -> "Neighbors":
        """Checks and copies a user's own lists. In TorchScript, call `neighbors_from_lists`."""
        return neighbors_from_lists(index, row_splits, num_points)

    def to(self, device: torch.device | str | int) -> "Neighbors":
        """The same list on another device."""
        return Neighbors(*(tensor.to(device) for tensor in self))


torch.serialization.add_safe_globals([Neighbors])


def _neighbors(index: Tensor, row_splits: Tensor, distance: Tensor, num_points: int) -> Neighbors:
    # The count is the size of an empty tensor: it costs no memory and stays symbolic when traced.
    return Neighbors(index, row_splits, distance, index.new_empty([num_points, 0]))


def neighbors_from_lists(index: Tensor, row_splits: Tensor, num_points: int) -> Neighbors:
    """Checks and copies int32 or int64 lists whose indices lie in `[0, num_points)`."""
    index, row_splits = torch.ops.torch_ops.neighbors_from_lists(index, row_splits, num_points)
    return _neighbors(index, row_splits, index.new_empty([0], dtype=torch.float32), num_points)


def radius_search(
    points: Tensor,
    queries: Tensor,
    radius: Tensor | float | int,
    metric: str = "L2",
    ignore_query_point: bool = False,
    points_row_splits: Tensor | None = None,
    queries_row_splits: Tensor | None = None,
) -> Neighbors:
    """Finds, for each query, exactly the points at a distance of at most `radius`.

    Args:
        points: `[N, 3]`, float32 or float64, finite.
        queries: `[M, 3]`, likewise.
        radius: a number, or `[M]` for one radius per query. It is never squared.
        metric: "L1", "L2" or "Linf".
        ignore_query_point: drops every point that has the query's coordinates.
        points_row_splits: `[B + 1]`, cuts the points into B independent clouds.
        queries_row_splits: `[B + 1]`, cuts the queries likewise.
    """
    distance, index, row_splits = torch.ops.torch_ops.radius_search(
        points,
        queries,
        as_tensor(radius),
        metric,
        ignore_query_point,
        points_row_splits,
        queries_row_splits,
    )
    return _neighbors(index, row_splits, distance, points.size(0))


def knn_search(
    points: Tensor,
    queries: Tensor,
    k: int,
    metric: str = "L2",
    ignore_query_point: bool = False,
    points_row_splits: Tensor | None = None,
    queries_row_splits: Tensor | None = None,
) -> Neighbors:
    """Finds each query's `k` nearest points: nearest first, ties to the lower index.

    A row is shorter if the cloud is smaller. Ignored points are dropped before the k are chosen.
    The other arguments are those of `radius_search`.
    """
    distance, index, row_splits = torch.ops.torch_ops.knn_search(
        points, queries, k, metric, ignore_query_point, points_row_splits, queries_row_splits
    )
    return _neighbors(index, row_splits, distance, points.size(0))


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
    return _neighbors(index, row_splits, distance, neighbors.row_splits.size(0) - 1), edges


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
