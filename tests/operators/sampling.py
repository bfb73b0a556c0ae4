import references
import torch
from torch import Tensor

import torch_ops
from operators.entry import FLOATS, Operator, changed, ops, rand


def clouds_sample(size):
    return {
        "points": 2 * rand(size, 3) - 1,
        "row_splits": torch.tensor([0, size // 3, size // 3, size]),
    }


def farthest(points: Tensor, row_splits: Tensor):
    return torch_ops.farthest_point_sample(points, 6, None, row_splits)


def voxel_downsample(points: Tensor, row_splits: Tensor):
    centroids, splits, members = torch_ops.voxel_downsample(points, 0.7, row_splits)
    return centroids, splits, members.index, members.row_splits


BAD_CLOUDS = {
    r"points must be finite, but points\[8\]": changed("points", (8, 1), float("nan")),
    r"row_splits\[1\] is -1": changed("row_splits", 1, -1),
    r"points must have shape \[N, 3\]": lambda x: {"points": x["points"].repeat(1, 2)},
    "points must have dtype float32 or float64": lambda x: {"points": x["points"].half()},
}

OPERATORS = [
    Operator(
        name="farthest_point_sample",
        sample=clouds_sample,
        call=farthest,
        reference=lambda points, splits: references.farthest_points(
            points, [6] * 3, splits, [0] * 3
        ),
        raw=lambda points, splits: (
            ops.farthest_point_sample.default,
            (points, torch.tensor(6), None, splits),
        ),
        dtypes=FLOATS[:2],
        static=False,
        differentiable=False,
        bad=BAD_CLOUDS,
    ),
    Operator(
        name="voxel_downsample",
        sample=clouds_sample,
        call=voxel_downsample,
        reference=lambda points, splits: references.voxels(points, 0.7, splits),
        raw=lambda points, splits: (
            ops.voxel_downsample.default,
            (points, torch.tensor(0.7, dtype=torch.float64), splits),
        ),
        dtypes=FLOATS[:2],
        static=False,
        canonical=references.voxels_by_first_member,
        bad=BAD_CLOUDS,
    ),
]
