"""From a cloud to a coarser one, and features back from that."""

import torch
from torch import Tensor

from torch_ops._arguments import Period, as_tensor, real, whole
from torch_ops.neighbors import Neighbors, displacement_of, found_neighbors
from torch_ops.search import knn_search


def _by_cloud(value: Tensor | int, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.full([], whole(value, name), dtype=torch.int64, device="cpu")


def farthest_point_sample(
    points: Tensor,
    count: Tensor | int | None = None,
    ratio: float | None = None,
    row_splits: Tensor | None = None,
    start: Tensor | int = 0,
) -> tuple[Tensor, Tensor]:
    """Picks points one by one, each the farthest from those before, ties to the lower index.

    No point comes twice, and a cloud that has too few gives all of them.

    Args:
        points: `[N, D]`, with D of 1, 2 or 3; float32 or float64, finite.
        count: how many from each cloud: a number, or `[B]`.
        ratio: in its place, the share of each cloud, rounded up.
        row_splits: `[B + 1]`, cuts the points into B independent clouds.
        start: the first sample's place within its cloud: a number, or `[B]`.

    Returns:
        The samples' indices into the whole of `points`, int64, and their row splits, `[B + 1]`.
    """
    counts: Tensor | None = None
    if count is not None:
        counts = _by_cloud(count, "count")
    if not torch.jit.is_scripting() and ratio is not None:
        ratio = real(ratio, "ratio")
    return torch.ops.torch_ops.farthest_point_sample(
        points, counts, ratio, row_splits, _by_cloud(start, "start")
    )


def voxel_downsample(
    points: Tensor, voxel_size: Tensor | float | int, row_splits: Tensor | None = None
) -> tuple[Tensor, Tensor, Neighbors]:
    """Replaces the points of each voxel, floor(x / voxel_size) in float64, by their centroid.

    Args:
        points: `[N, D]`, with D of 1, 2 or 3; float32 or float64, finite.
        voxel_size: a number, or `[D]`.
        row_splits: `[B + 1]`, cuts the points into B independent clouds.

    Returns:
        The centroids, `[V, D]`, their row splits, `[B + 1]`, and a list with a row of members for
        each. `segment_reduce(features[members.index], members, "max")` pools features.
    """
    centroids, splits, index, member_splits = torch.ops.torch_ops.voxel_downsample(
        points, as_tensor(voxel_size, "voxel_size", points), row_splits
    )
    found = index.new_empty([0], dtype=torch.float32), index, member_splits
    return centroids, splits, found_neighbors(found, points.size(0), None)


def knn_interpolate(
    features: Tensor,
    points: Tensor,
    queries: Tensor,
    k: int = 3,
    points_row_splits: Tensor | None = None,
    queries_row_splits: Tensor | None = None,
    period: Period = None,
) -> Tensor:
    """Each query's mean of its `k` nearest points' features, by inverse squared distance.

    A query that lies on some of them gets their plain mean, and one with an empty cloud gets zeros.

    Args:
        features: `[N, ...]`, of a float type. For the others, see `knn_search`.

    Returns:
        `[M, ...]`
    """
    if whole(k, "k") < 1:
        raise RuntimeError(f"k must be at least 1, got {k}")
    near = knn_search(
        points.detach(),
        queries.detach(),
        k,
        "L2",
        False,
        points_row_splits,
        queries_row_splits,
        period,
    )
    if (
        features.dim() == 0
        or features.size(0) != points.size(0)
        or not features.is_floating_point()
    ):
        raise RuntimeError(
            f"features must be floats with a row for each of the {points.size(0)} points, got "
            f"{features.dtype} of shape {list(features.shape)}"
        )
    if features.device != points.device:
        raise RuntimeError(
            f"features must be on the device of points, {points.device}, got {features.device}"
        )
    # In float64, float32's distances and their slopes neither overflow nor underflow.
    weights = _shares(
        near, displacement_of(near, points.double(), queries.double()).square().sum(1)
    )
    columns = (
        features.unsqueeze(-1).flatten(1).to(torch.promote_types(features.dtype, torch.float32))
    )
    out = torch.ops.torch_ops.csr_spmv(
        near.row_splits, near.index, weights.to(columns.dtype), columns, False
    )
    return out.to(features.dtype).view([queries.size(0)] + list(features.shape[1:]))  # noqa: RUF005


def _shares(near: Neighbors, distance: Tensor) -> Tensor:
    """Weights are relative to the nearest point's, so they are finite where it is at the query."""
    splits, size = near.row_splits, near.index.size(0)
    first = torch.ops.torch_ops._segment_expand(splits[:-1], splits, size)
    is_one = (first == torch.arange(size, device=first.device)) | (distance == 0)
    nearest = torch.ops.torch_ops._gather(distance, first)
    weights = torch.where(is_one, 1, nearest / distance.masked_fill(is_one, 1))
    sums = torch.ops.torch_ops.segment_reduce(weights, splits, "sum", False)
    return weights / torch.ops.torch_ops._segment_expand(sums, splits, size)


def _splits_like(points: Tensor, row_splits: Tensor | None) -> Tensor:
    return points.new_empty([2 if row_splits is None else row_splits.size(0)], dtype=torch.int64)


@torch.library.register_fake("torch_ops::_farthest_points")
def _fake_farthest(
    points: Tensor,
    count: Tensor | None = None,
    ratio: float | None = None,
    row_splits: Tensor | None = None,
    start: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    samples = torch.library.get_ctx().new_dynamic_size()
    return points.new_empty([samples], dtype=torch.int64), _splits_like(points, row_splits)


@torch.library.register_fake("torch_ops::_voxels")
def _fake_voxels(
    points: Tensor, voxel_size: Tensor, row_splits: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    splits = torch.library.get_ctx().new_dynamic_size(min=1)
    return (
        points.new_empty([points.size(0)], dtype=torch.int32),
        points.new_empty([splits], dtype=torch.int64),
        _splits_like(points, row_splits),
    )
