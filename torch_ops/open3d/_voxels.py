"""Open3D's voxel grids."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_ops._arguments import real, whole
from torch_ops.open3d._arguments import check_shape, constant, refuse_options, result_type
from torch_ops.open3d._lists import checked_rows
from torch_ops.segments import segment_reduce

_Voxels = result_type(
    "voxelize",
    "voxel_coords",
    "voxel_point_indices",
    "voxel_point_row_splits",
    "voxel_batch_splits",
)
_Pooled = result_type("voxel_pooling", "pooled_positions", "pooled_features")
_NO_LIMIT = 2**63 - 1


def _splits_of(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def _first_of_rows(starts: Tensor, lengths: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The places of the first few entries of each row, and their row splits."""
    splits = _splits_of(lengths.clamp_max(most))
    count = int(splits[-1])
    shifts = torch.ops.torch_ops._segment_expand(starts - splits[:-1], splits, count)
    return shifts + torch.arange(count, device=starts.device), splits


def voxelize(
    points: Tensor,
    row_splits: Tensor,
    voxel_size: Tensor,
    points_range_min: Tensor,
    points_range_max: Tensor,
    max_points_per_voxel: int = _NO_LIMIT,
    max_voxels: int = _NO_LIMIT,
) -> Any:
    """Each cloud's voxels in the range, with the last axis slowest, and their points by index."""
    check_shape("points", points, "N", "D")
    if points.dtype not in (torch.float32, torch.float64):
        raise RuntimeError(f"points must have dtype float32 or float64, got {points.dtype}")
    grid = {
        "voxel_size": voxel_size,
        "points_range_min": points_range_min,
        "points_range_max": points_range_max,
    }
    for name, tensor in grid.items():
        check_shape(name, tensor, points.size(1))
    limits = whole(max_points_per_voxel, "max_points_per_voxel"), whole(max_voxels, "max_voxels")
    if min(limits) < 0:
        raise RuntimeError(f"max_points_per_voxel and max_voxels must be at least 0, got {limits}")
    points, row_splits = constant(points), row_splits.to(points.device)
    clouds = checked_rows(row_splits, len(points))
    size, low, high = (constant(tensor).to("cpu", points.dtype) for tensor in grid.values())
    if not (low <= high).all():
        raise RuntimeError(
            f"points_range_min must be at most points_range_max, got {low} and {high}"
        )
    # A point on the upper bound may begin a voxel of its own.
    scale = 1 / size
    spans = (((high - low) * scale).floor() + 1).tolist()
    if not (
        (size > 0).all()
        and all(span <= 2**31 for span in spans)
        and len(row_splits) * math.prod(spans) < 2**63
    ):
        raise RuntimeError(
            "voxel_size must be positive, and cut the range into at most 2^31 voxels along an axis "
            f"and 2^63 in all, got {size.tolist()} for {low.tolist()} to {high.tolist()}"
        )
    scale, low, high = torch.stack([scale, low, high]).to(points.device)

    coords = ((points - low) * scale).int()
    keys, cells = clouds, math.prod(map(int, spans))
    for axis in reversed(range(len(spans))):
        keys = coords[:, axis].add(keys, alpha=int(spans[axis]))
    # The points outside the range go into one voxel past the last cloud.
    bounds = torch.arange(len(row_splits), device=points.device) * cells
    keys.masked_fill_((points.clamp(low, high) != points).any(1), (len(row_splits) - 1) * cells)
    keys, order = keys.sort(stable=True)
    voxels, lengths = keys.unique_consecutive(return_counts=True)
    by_cloud, splits = torch.searchsorted(voxels, bounds), _splits_of(lengths)
    if min(limits) >= len(points):
        splits = splits[: int(by_cloud[-1]) + 1]
        return _Voxels(
            coords.index_select(0, order[splits[:-1]]), order[: int(splits[-1])], splits, by_cloud
        )

    kept, batch_splits = _first_of_rows(by_cloud[:-1], by_cloud.diff(), limits[1])
    firsts = splits[kept]
    places, splits = _first_of_rows(firsts, lengths[kept], limits[0])
    return _Voxels(coords.index_select(0, order[firsts]), order[places], splits, batch_splits)


def _first_extremes(values: Tensor, splits: Tensor, reduce: str) -> Tensor:
    """Where each row of [E, C] first has its min or max, [rows, C]. A NaN is one."""
    values, size = constant(values), len(values)
    extremes = torch.ops.torch_ops._segment_expand(
        segment_reduce(values, splits, reduce, False), splits, size
    )
    places = torch.arange(size, dtype=torch.int32, device=values.device).unsqueeze(1)
    places = torch.where((values == extremes) | values.isnan(), places, size)
    return segment_reduce(places, splits, "min", False).long()


def voxel_pooling(
    positions: Tensor,
    features: Tensor,
    voxel_size: float | Tensor,
    position_fn: str = "average",
    feature_fn: str = "average",
    debug: bool = False,
) -> Any:
    """One point for each voxel. "nearest_neighbor" takes the one nearest to its centre."""
    check_shape("positions", positions, "N", 3)
    check_shape("features", features, len(positions), "C")
    for name, choice, own in (
        ("position_fn", position_fn, "center"),
        ("feature_fn", feature_fn, "max"),
    ):
        if choice not in ("average", "nearest_neighbor", own):
            raise RuntimeError(
                f'{name} must be "average", "nearest_neighbor" or "{own}", got "{choice}"'
            )
    if not 0 < (length := real(voxel_size, "voxel_size")) < math.inf:
        raise RuntimeError(f"voxel_size must be positive and finite, got {length}")
    positions, size = constant(positions), positions.new_full([], length)
    cells = (positions * (1 / size)).floor()  # Open3D's rounding
    index, splits, _ = torch.ops.torch_ops._voxels(cells, torch.ones([], device="cpu"), None)
    positions, features, centres = (
        torch.ops.torch_ops._gather(x, index)
        for x in (positions, features, cells * size + size / 2)
    )
    if "nearest_neighbor" in (position_fn, feature_fn):
        nearest = _first_extremes(
            (positions - centres).square().sum(1, keepdim=True), splits, "min"
        )

    def pooled(values: Tensor, choice: str) -> Tensor:
        if choice == "center":
            return centres[splits[:-1]]
        if choice == "nearest_neighbor":
            return values[nearest[:, 0]]
        if choice == "max":
            return values.gather(0, _first_extremes(values, splits, "max"))
        if values.is_floating_point():
            return segment_reduce(values, splits, "mean", False)
        sums = segment_reduce(values, splits)
        return sums.div(splits.diff().unsqueeze(1), rounding_mode="trunc").to(values.dtype)

    return _Pooled(pooled(positions, position_fn), pooled(features, feature_fn))


class VoxelPooling(torch.nn.Module):
    """`ops.voxel_pooling` as a layer."""

    def __init__(
        self, position_fn: str = "center", feature_fn: str = "max", **further: Any
    ) -> None:
        super().__init__()
        refuse_options(self, further)
        self.position_fn = position_fn
        self.feature_fn = feature_fn

    def forward(self, positions: Tensor, features: Tensor, voxel_size: float | Tensor) -> Any:
        """The pooled positions and features."""
        return voxel_pooling(positions, features, voxel_size, self.position_fn, self.feature_fn)
