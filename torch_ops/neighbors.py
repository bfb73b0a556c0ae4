"""Neighbour lists."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops._arguments import Period, as_period, whole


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
    # The other fields are opaque.
    domain: Tensor
    """`[points, 0]`, or `[points, D or 1]` with the period in each row."""
    extents: Tensor
    """Twice the radius of the search, in float64. Without one it holds no floats."""
    boxes: Tensor
    """`[B, D]` if each cloud has its own period, else `[0]`."""
    clouds: Tensor
    """With such boxes `[2, B + 1]`: the row splits of the points, and of the queries."""
    marks: Tensor
    """Empty. Its sizes are flags, which every compiler then knows: see `_marks`."""

    @property
    def num_points(self) -> int:
        """The number of points that were searched."""
        return self.domain.size(0)

    @property
    def period(self) -> Tensor | None:
        """`[D]`, `[1]` if it holds for all axes, `[B, D]` by cloud, or None without a box."""
        return period_of(self)

    @property
    def overflowed(self) -> Tensor:
        """A bool: whether the edges exceed the search's `capacity`. They need `row_splits[-1]`."""
        return self.row_splits[-1] > self.index.size(0)

    def displacement(self, points: Tensor, queries: Tensor) -> Tensor:
        """`[E, D]`: each edge's point minus its query, to the nearest image, differentiably."""
        return displacement_of(self, points, queries)

    def masked(self, keep: Tensor) -> "Neighbors":
        """The edges for which `keep`, `[E]` of bool, is true, with their distances and period."""
        return _masked(self, keep)

    def cut(self, count: int) -> "Neighbors":
        """The first `count` edges of each row. Those are the nearest only in a sorted list."""
        count = whole(count, "count")
        if count < 0:
            raise RuntimeError(f"count must be at least 0, got {count}")
        size, splits = self.index.size(0), self.row_splits
        first = torch.ops.torch_ops._segment_expand(splits[:-1], splits, size, has_spare_room(self))
        return _masked(self, torch.arange(size, device=first.device) - first < count)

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
        size = self.index.size(0)
        if has_spare_room(self):
            size = int(self.row_splits[-1])
            if not 0 <= size <= self.index.size(0):
                raise RuntimeError(
                    f"the list must hold all its edges, but its capacity of {self.index.size(0)} "
                    "overflowed, or the search had bad input. Search again without a capacity"
                )
        rows = torch.repeat_interleave(self.row_splits.diff(), output_size=size)
        return torch.stack([self.index[:size].long(), rows])

    def to(self, device: torch.device | str | int) -> "Neighbors":
        """The same list on another device."""
        return Neighbors(*(tensor.to(device) for tensor in self))


torch.serialization.add_safe_globals([Neighbors])


def _marks(like: Tensor, spare: bool, symmetric: bool, extents_by_point: bool) -> Tensor:
    return like.new_empty([0, int(spare), int(symmetric), int(extents_by_point)])


# Format 1 stored the first four fields. TorchScript refuses tensors as defaults in the class.
_ABSENT = torch.empty(0, dtype=torch.int32, device="cpu")
Neighbors.__new__.__defaults__ = (_ABSENT, _ABSENT, _ABSENT, _marks(_ABSENT, False, False, False))


def has_spare_room(neighbors: Neighbors) -> bool:
    """Whether it has a capacity, and so entries past its last row."""
    return neighbors.marks.size(1) > 0


def is_symmetric(neighbors: Neighbors) -> bool:
    """Whether it is known to have the reverse of each of its edges."""
    return neighbors.marks.size(2) > 0


def period_of(neighbors: Neighbors) -> Tensor | None:
    """`neighbors.period`, in a form that TorchScript compiles."""
    if neighbors.boxes.dim() == 2:
        return neighbors.boxes
    domain = neighbors.domain
    return domain[0] if domain.size(1) > 0 and domain.size(0) > 0 else None


def box_splits_of(neighbors: Neighbors) -> Tensor | None:
    """The queries' row splits, if each cloud has its own period."""
    return neighbors.clouds[1] if neighbors.boxes.dim() == 2 else None


def extents_of(neighbors: Neighbors, by_point: bool) -> Tensor:
    """Twice the radius of the search, for filters that are centred on its points or its queries."""
    extents = neighbors.extents
    if not extents.is_floating_point():
        raise RuntimeError("extents must be given, since neighbors come from no radius search")
    if extents.numel() != 1 and by_point != (neighbors.marks.size(3) > 0):
        raise RuntimeError(
            "extents must be given, since the radii of neighbors belong to the other cloud than "
            "the one on which this layer centres its filters"
        )
    return extents


def check_points(neighbors: Neighbors, positions: Tensor, name: str) -> None:
    """Its indices were checked against this count, so the operators need not check them again."""
    searched = neighbors.domain.size(0)
    if positions.dim() == 2 and searched != positions.size(0):
        raise RuntimeError(
            f"neighbors must list the {positions.size(0)} points of {name}, "
            f"but was made for {searched} points"
        )


def displacement_of(neighbors: Neighbors, points: Tensor, queries: Tensor) -> Tensor:
    """`neighbors.displacement`, in a form that TorchScript compiles."""
    check_points(neighbors, points, "points")
    return torch.ops.torch_ops._displacement(
        points,
        queries,
        neighbors.index,
        neighbors.row_splits,
        period_of(neighbors),
        box_splits_of(neighbors),
        has_spare_room(neighbors),
    )


def _domain(index: Tensor, num_points: int, period: Tensor | None) -> Tensor:
    # The count is the size of a tensor, so that it stays symbolic when traced. With a period that
    # has a row for each point: torch cannot pin an expanded one.
    if period is None or period.dim() == 2:
        return index.new_empty([num_points, 0])
    return period.repeat([num_points, 1])


def found_neighbors(
    found: tuple[Tensor, Tensor, Tensor],
    num_points: int,
    period: Tensor | None,
    points_row_splits: Tensor | None = None,
    queries_row_splits: Tensor | None = None,
    radius: Tensor | None = None,
    spare: bool = False,
    symmetric: bool = False,
) -> Neighbors:
    """From checked distances, index and row splits. It keeps copies of the other tensors."""
    distance, index, row_splits = found
    extents = boxes = clouds = index.new_empty([0])
    if radius is not None:
        extents = (radius + radius).double()
    if period is not None and period.dim() == 2:
        if points_row_splits is None or queries_row_splits is None:
            raise RuntimeError(
                f"period must be a vector, got invalid shape {list(period.shape)}. Only a search "
                "takes a period for each cloud"
            )
        boxes, clouds = period.clone(), torch.stack([points_row_splits, queries_row_splits])
    domain, marks = _domain(index, num_points, period), _marks(index, spare, symmetric, False)
    return Neighbors(index, row_splits, distance, domain, extents, boxes, clouds, marks)


def _masked(neighbors: Neighbors, keep: Tensor) -> Neighbors:
    index, splits, distance = neighbors.index, neighbors.row_splits, neighbors.distance
    size, spare = index.size(0), has_spare_room(neighbors)
    if keep.dtype != torch.bool or keep.shape != index.shape or keep.device != index.device:
        raise RuntimeError(
            f"keep must hold a bool for each of the {size} edges, on {index.device}, got "
            f"{keep.dtype} of shape {list(keep.shape)} on {keep.device}"
        )
    kept_before = torch.nn.functional.pad(keep.cumsum(0), (1, 0))
    if spare:
        # The sizes stay. A list that lacks edges gets its need as every split, which breaks them.
        inside = splits.clamp(0, size)
        splits = torch.where(inside[-1] == splits[-1], kept_before[inside], splits[-1])
        edges = torch.searchsorted(kept_before, torch.arange(1, size + 1, device=keep.device)) - 1
        edges = edges.clamp_max(size - 1)
        index, distance = (torch.ops.torch_ops._gather(x, edges, splits) for x in (index, distance))
    else:
        edges = keep.nonzero()[:, 0]
        index, splits, distance = index[edges], kept_before[splits], _picked(distance, edges)
    marks = _marks(index, spare, False, neighbors.marks.size(3) > 0)
    return Neighbors(index, splits, distance, *neighbors[3:7], marks)


def _picked(distance: Tensor, edges: Tensor) -> Tensor:
    # Slicing leaves no edges where there are no distances, with no branch on a traced size.
    return distance[edges[: distance.size(0)]]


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
    return found_neighbors(
        (distance, index, row_splits), num_points, as_period(period, index.device)
    )


def invert_neighbors(neighbors: Neighbors) -> tuple[Neighbors, Tensor]:
    """Lists the same edges by point instead of by query, with rising indices in each row.

    Returns:
        The new list, and the old position of each of its edges, with which `values[edges]` carries
        a per-edge tensor over.
    """
    spare = has_spare_room(neighbors)
    index, row_splits, edges = torch.ops.torch_ops.invert_neighbors(
        neighbors.index, neighbors.row_splits, neighbors.domain.size(0), False, spare
    )
    inverse = Neighbors(
        index,
        row_splits,
        _picked(neighbors.distance, edges),
        _domain(index, neighbors.row_splits.size(0) - 1, period_of(neighbors)),
        neighbors.extents,
        neighbors.boxes,
        neighbors.clouds.flip(0) if neighbors.boxes.dim() == 2 else neighbors.clouds,
        _marks(index, spare, is_symmetric(neighbors), neighbors.marks.size(3) == 0),
    )
    return inverse, edges
