"""Searches of a cloud against itself, building included."""

from collections.abc import Iterator
from functools import partial

import torch
from harness import Bench, table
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
    lattice = fluid_block(side, shuffled=False).to(bench.device)
    yield Row(f"radius search, {cloud} in lattice order", bench.time(partial(search, lattice)))


@table("cpu")
def beside_scipy(bench: Bench) -> Iterator[Row]:
    from scipy.spatial import cKDTree

    def pairs(points: Tensor) -> object:
        tree = cKDTree(points.numpy())
        return tree.sparse_distance_matrix(tree, EXTENT / 2, output_type="ndarray")

    def nearest(points: Tensor, k: int) -> object:
        return cKDTree(points.numpy()).query(points.numpy(), k, workers=torch.get_num_threads())

    peer = "SciPy's `cKDTree`"
    few, many = fluid_block(20), fluid_block(50)
    yield bench.row(
        f"radius search, {len(few):,} points", partial(search, few), {peer: partial(pairs, few)}
    )
    for k in COUNTS[:2]:
        ours = partial(torch_ops.knn_search, many, many, k)
        yield bench.row(
            f"{k} nearest, {len(many):,} points", ours, {peer: partial(nearest, many, k)}
        )
