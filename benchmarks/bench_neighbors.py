"""Searches of a cloud against itself, building included, and sampling."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
from harness import Bench, Call, table
from results import Row
from torch import Tensor
from workloads import EXTENT, fluid_block

import torch_ops

SIDES = (20, 50, 100)
COUNTS = (1, 16, 45)


def search(points: Tensor, extent: float = EXTENT) -> torch_ops.Neighbors:
    return torch_ops.radius_search(points, points, extent / 2, ignore_query_point=True)


@table("cuda")
def searches(bench: Bench) -> Iterator[Row]:
    for side in SIDES:
        points, cloud = fluid_block(side).to(bench.device), f"{side**3:,} points"
        yield Row(f"radius search, {cloud}", bench.time(partial(search, points)))
        for k in COUNTS:
            nearest = partial(torch_ops.knn_search, points, points, k)
            yield Row(f"{k} nearest, {cloud}", bench.time(nearest))
        capped = partial(torch_ops.radius_search, points, points, EXTENT / 2, max_neighbors=32)
        yield Row(f"32 nearest within the radius, {cloud}", bench.time(capped))
    lattice = fluid_block(side, shuffled=False).to(bench.device)
    yield Row(f"radius search, {cloud} in lattice order", bench.time(partial(search, lattice)))


@table("cuda")
def real_clouds(bench: Bench) -> Iterator[Row]:
    for path in bench.files("clouds/*.npz"):
        points = torch.from_numpy(np.load(path)["xyz"]).to(bench.device)
        yield Row(
            f"16 nearest, {path.stem}",
            bench.time(partial(torch_ops.knn_search, points, points, 16)),
        )


def plain_voxels(points: Tensor, size: float) -> Tensor:
    """For coordinates that fit in 21 bits."""
    x, y, z = ((points / size).floor().long() + (1 << 20)).unbind(1)
    _, voxel, counts = (x << 42 | y << 21 | z).unique(return_inverse=True, return_counts=True)
    return points.new_zeros(len(counts), 3).index_add_(0, voxel, points) / counts[:, None]


@table("cuda", "cpu")
def coarser_clouds(bench: Bench) -> Iterator[Row]:
    for side, count in ((20, 2000), (50, 4096), (50, 31_250), (100, 4096)):
        sample = partial(torch_ops.farthest_point_sample, fluid_block(side).to(bench.device), count)
        yield Row(f"farthest {count:,} of {side**3:,} points", bench.time(sample))
    points = fluid_block(100).to(bench.device)
    ours = bench.time(partial(torch_ops.voxel_downsample, points, 0.1))
    peer = {"`unique` and `index_add_`": bench.time(partial(plain_voxels, points, 0.1))}
    yield Row("voxels of 1,000,000 points", ours, peer)


@table("cpu")
def beside_trees(bench: Bench) -> Iterator[Row]:
    from scipy.spatial import cKDTree

    def pairs(points: Tensor) -> object:
        tree = cKDTree(points.numpy())
        return tree.sparse_distance_matrix(tree, EXTENT / 2, output_type="ndarray")

    def nearest(points: Tensor, k: int) -> object:
        return cKDTree(points.numpy()).query(points.numpy(), k, workers=torch.get_num_threads())

    def nearest_by_pykdtree(points: Tensor, k: int) -> object:
        from pykdtree.kdtree import KDTree

        return KDTree(points.numpy()).query(points.numpy(), k, sqr_dists=True)

    peer = "SciPy's `cKDTree`"
    few, many = fluid_block(20), fluid_block(50)
    yield bench.row(
        f"radius search, {len(few):,} points", partial(search, few), {peer: partial(pairs, few)}
    )
    for k in COUNTS:
        peers: dict[str, Call] = {peer: partial(nearest, many, k)}
        if find_spec("pykdtree"):
            peers["pykdtree"] = partial(nearest_by_pykdtree, many, k)
        ours = partial(torch_ops.knn_search, many, many, k)
        yield bench.row(f"{k} nearest, {len(many):,} points", ours, peers)
