"""Coarser clouds, and Open3D's and PyG's operators for whole networks."""

from functools import partial
from typing import Any

import torch
from harness import Call
from torch import Tensor

import torch_ops
import torch_ops.open3d as ml3d
from cases.draw import TORCH, Case, Draw, case, rows_of
from cases.neighbors import BRUTE_FORCE, all_distances, cloud, nearest, radius_for, within
from torch_ops import pyg


def farthest(points: Tensor, count: int) -> Tensor:
    """`[B, count]` from `[B, N, D]`."""
    picked = [points.new_zeros(len(points), dtype=torch.int64)]
    distance = points.new_full(points.shape[:2], torch.inf)
    for _ in range(count - 1):
        last = points.take_along_dim(picked[-1].view(-1, 1, 1), 1)
        distance = torch.minimum(distance, (points - last).square().sum(2))
        picked.append(distance.argmax(1))
    return torch.stack(picked, 1)


@case("farthest_point_sample", "pyg.fps", "open3d.ops.furthest_point_sampling")
def farthest_points(draw: Draw) -> Case:
    clouds = draw.pick(1, 1, 8)
    size = 4 * max(2, int((draw.size / clouds) ** 0.5))
    draw.note(f"a quarter of {clouds} x {size:,} points")
    points, splits = cloud(draw, clouds * size, 3), draw.arange(clouds + 1) * size
    batch = points.view(clouds, size, 3)
    calls: dict[str, Call] = {
        "farthest_point_sample": lambda: torch_ops.farthest_point_sample(
            points, None, 0.25, splits
        )[0],
        "pyg.fps": partial(pyg.fps, points, None, 0.25, False, ptr=splits),
    }
    ours = calls.get(draw.name, partial(ml3d.ops.furthest_point_sampling, batch, size // 4))
    twin = partial(farthest, batch, size // 4)
    return Case(ours, {TORCH: twin}, waits=True, view=lambda index: index.flatten().long() % size)


def voxel_keys(points: Tensor, cells: int) -> Tensor:
    x, y, z = (points * cells).long().unbind(1)
    return (z * cells + y) * cells + x


@case(
    "voxel_downsample",
    "open3d.ops.voxel_pooling",
    "open3d.layers.VoxelPooling",
    "open3d.ops.voxelize",
)
def voxels(draw: Draw) -> Case:
    count, cells = max(2, draw.size // 4), draw.pick(4, 16, 64)
    draw.note(f"{count:,} points in {cells}³ voxels")
    points = draw.laid_out(cloud(draw, count, 3))
    if draw.name.endswith("voxelize"):
        size, low, high = (torch.full([3], x, device="cpu") for x in (1 / cells, 0.0, 1.0))

        def lists() -> tuple[Any, ...]:
            keys, order = voxel_keys(points, cells).sort(stable=True)
            return None, order, keys.unique_consecutive(return_counts=True)

        ours: Call = partial(ml3d.ops.voxelize, points, draw.arange(2) * count, size, low, high)
        return Case(ours, {TORCH: lists}, waits=True, view=lambda result: result[1])

    def twin() -> tuple[Tensor]:
        _, voxel, sizes = voxel_keys(points, cells).unique(return_inverse=True, return_counts=True)
        return (points.new_zeros(len(sizes), 3).index_add(0, voxel, points) / sizes[:, None],)

    def in_order(result: Any) -> Tensor:
        return result[0][voxel_keys(result[0], cells).argsort()]

    if draw.name == "voxel_downsample":
        ours = partial(torch_ops.voxel_downsample, points, 1 / cells)
        return Case(ours, {TORCH: twin}, (points,), waits=True, view=in_order)
    pool = (
        ml3d.ops.voxel_pooling
        if "ops" in draw.name
        else ml3d.layers.VoxelPooling("average", "average")
    )
    return Case(
        partial(pool, points, points[:, :0], 1 / cells), {TORCH: twin}, waits=True, view=in_order
    )


def two_clouds(draw: Draw) -> tuple[Tensor, Tensor]:
    """Off any grid, so that no distances tie."""
    count = max(8, int((2 * draw.size) ** 0.5))
    draw.note(f"{count:,} points")
    points, queries = torch.rand(2, count, 3, dtype=torch.float64, device=draw.device)
    return points, queries


@case("knn_interpolate")
def interpolation(draw: Draw) -> Case:
    points, queries = two_clouds(draw)
    features = draw.laid_out(draw.normal(len(points), draw.noted(3, 32, 128), dtype=points.dtype))

    def twin() -> Tensor:
        distance, index = all_distances(points, queries, "L2").topk(3, largest=False)
        weights = distance.reciprocal().unsqueeze(2)
        return (weights * features[index]).sum(1) / weights.sum(1)

    ours = partial(torch_ops.knn_interpolate, features, points, queries)
    return Case(ours, {BRUTE_FORCE: twin}, (features,), waits=True)


@case("pyg.knn", "pyg.knn_graph", "pyg.radius", "pyg.radius_graph")
def graphs(draw: Draw) -> Case:
    points, queries = two_clouds(draw)
    is_graph, is_knn = draw.name.endswith("graph"), "knn" in draw.name
    queries, bound = points if is_graph else queries, 6 if is_knn else radius_for(6, points)

    def twin() -> Tensor:
        index, splits, _ = (
            nearest(points, queries, 6, "L2") if is_knn else within(points, queries, bound)
        )
        return torch.stack([rows_of(splits, len(index)), index])

    function = getattr(pyg, draw.name.removeprefix("pyg."))
    clouds = (points,) if is_graph else (points, queries)
    options = {"loop": True, "flow": "target_to_source"} if is_graph else {}
    ours = partial(function, *clouds, bound, **options)
    return Case(
        ours, {BRUTE_FORCE: twin}, waits=True, view=lambda e: (e[0] * 2**31 + e[1]).sort()[0]
    )


@case("open3d.ops.ball_query", "open3d.ops.three_nn")
def pointnet_searches(draw: Draw) -> Case:
    points, queries = two_clouds(draw)
    radius, size = radius_for(8, points), len(points)

    def balls() -> Tensor:
        places = torch.where(
            all_distances(points, queries, "L2") < radius**2, draw.arange(size), size
        )
        first = places.topk(8, largest=False).values
        return (torch.where(first == size, first[:, :1], first) % size).int().unsqueeze(0)

    def three() -> Any:
        return all_distances(points, queries, "L2").unsqueeze(0).topk(3, largest=False)

    if draw.name.endswith("three_nn"):
        ours = partial(ml3d.ops.three_nn, queries[None], points[None])
        return Case(ours, {BRUTE_FORCE: three}, waits=True, view=lambda result: result[0])
    return Case(
        partial(ml3d.ops.ball_query, points[None], queries[None], radius, 8),
        {BRUTE_FORCE: balls},
        waits=True,
    )


@case("open3d.ops.three_interpolate", "open3d.ops.three_interpolate_grad")
def three_points(draw: Draw) -> Case:
    channels = draw.pick(16, 128)
    clouds, _, size = draw.shape(4, channels, max(4, draw.size // (4 * channels)))
    values, weights = draw.normal(clouds, channels, size), draw.normal(clouds, size, 3)
    index = draw.integers(0, size, clouds, size, 3, dtype=torch.int32)

    def places() -> Tensor:
        return index.long().view(clouds, 1, -1).expand(-1, channels, -1)

    def gathered() -> Tensor:
        return (values.gather(2, places()).unflatten(2, (size, 3)) * weights.unsqueeze(1)).sum(3)

    def scattered() -> Tensor:
        terms = (values.unsqueeze(3) * weights.unsqueeze(1)).flatten(2)
        return torch.zeros_like(values).scatter_add_(2, places(), terms)

    if draw.name.endswith("grad"):
        ours = partial(ml3d.ops.three_interpolate_grad, values, index, weights, size)
        return Case(ours, {TORCH: scattered}, waits=True)
    return Case(
        partial(ml3d.ops.three_interpolate, values, index, weights), {TORCH: gathered}, waits=True
    )


@case("open3d.ops.ragged_to_dense")
def ragged_to_dense(draw: Draw) -> Case:
    rows, width = draw.shape(max(1, draw.size // 32), 32)
    splits = draw.row_splits(rows, width)
    values = draw.normal(int(splits[-1]))

    def twin() -> Tensor:
        places = splits[:-1, None] + draw.arange(width)
        return values[places.clamp_max(len(values) - 1)].masked_fill_(places >= splits[1:, None], 0)

    ours = partial(ml3d.ops.ragged_to_dense, values, splits, width, values.new_zeros([]))
    return Case(ours, {TORCH: twin}, waits=True)


@case("open3d.ops.sparse_conv", "open3d.ops.sparse_conv_transpose")
def named_cells(draw: Draw) -> Case:
    channels = draw.pick(8, 32)
    count, _ = draw.shape(max(2, draw.size // (27 * channels)), channels)
    splits, absent = draw.row_splits(count, 12), draw.normal(0)
    index, cells = (draw.integers(0, high, int(splits[-1])) for high in (count, 27))
    filters = draw.laid_out(draw.normal(27, channels, channels))
    features = draw.laid_out(draw.normal(count, channels))

    def twin() -> Tensor:
        places = 27 * rows_of(splits, len(index)) + cells
        patches = features.new_zeros(27 * count, channels).index_add(0, places, features[index])
        return patches.view(count, -1) @ filters.flatten(0, 1)

    is_transpose = draw.name.endswith("transpose")
    first = (absent, features, index, absent, splits) if is_transpose else (features, absent)
    function = getattr(ml3d.ops, draw.name.rpartition(".")[2])
    ours = partial(function, filters, *first, index, cells, absent, splits)
    return Case(ours, {TORCH: twin}, (features, filters), waits=True)
