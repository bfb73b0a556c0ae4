"""Searches beside brute force, and the conversions of neighbour lists."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from harness import Call
from torch import Tensor

import torch_ops
import torch_ops.open3d as ml3d
from cases.draw import TORCH, Case, Draw, case, rows_of, splits_of
from torch_ops import Neighbors

GRID = 1024
NORMS = {"L1": 1, "Linf": math.inf}
BRUTE_FORCE = "brute force"

Lists = tuple[Tensor, Tensor, Tensor]  # index, row splits, distance


def cloud(draw: Draw, count: int, axes: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """In the unit cube, on a grid on which any way to work out a distance is exact."""
    return draw.integers(0, GRID, count, axes).to(dtype) / GRID


def radius_for(neighbors: int, points: Tensor) -> float:
    """For about so many neighbours. In no metric does a point of the grid lie at this radius."""
    count, axes = points.shape
    steps = round(GRID * min(neighbors / count / (axes + 1), 1) ** (1 / axes))
    return math.sqrt(steps**2 + 0.5) / GRID


def all_distances(points: Tensor, queries: Tensor, metric: str) -> Tensor:
    """Squared for L2, where this is `cdist` without its root."""
    if metric != "L2":
        return torch.linalg.vector_norm(queries[:, None] - points, NORMS[metric], dim=2)
    squares = queries.square().sum(1, keepdim=True) + points.square().sum(1)
    return torch.addmm(squares, queries, points.T, alpha=-2)


def within(points: Tensor, queries: Tensor, radius: float, metric: str = "L2") -> Lists:
    distance = all_distances(points, queries, metric)
    rows, index = (distance <= (radius**2 if metric == "L2" else radius)).nonzero().T.contiguous()
    return index, splits_of(rows, len(queries)), distance[rows, index]


def nearest(points: Tensor, queries: Tensor, k: int, metric: str) -> Lists:
    distance, index = all_distances(points, queries, metric).topk(k, largest=False)
    splits = torch.arange(0, len(queries) * k + 1, k, device=points.device)
    return index.flatten(), splits, distance.flatten()


def by_index(lists: Any) -> Lists:
    index, splits, distance = lists[:3]
    order = (rows_of(splits, len(index)) * 2**31 + index).argsort()
    return index[order], splits, distance[order]


def search_inputs(draw: Draw) -> tuple[Tensor, Tensor, int, str]:
    """Brute force holds every pair, so the more points there are, the fewer queries."""
    pairs = 2 * draw.size
    count = draw.between(math.isqrt(pairs), min(pairs / 16, 10**6))
    axes = 3 if draw.name.startswith("open3d") else draw.pick(2, 3, 3)
    queries, wanted = pairs // count, min(draw.pick(1, 8, 16, 45), count // 2)
    draw.note(f"{queries:,} in {count:,} points", f"{axes}D", f"for {wanted} each")
    dtype = draw.noted(torch.float32, torch.float32, torch.float64)
    metric = draw.noted("L2", "L2", *NORMS)
    points = draw.laid_out(cloud(draw, count, axes, dtype))
    return points, cloud(draw, queries, axes, dtype).requires_grad_(), wanted, metric


def open3d_search(name: str, points: Tensor, queries: Tensor, bound: Any, metric: str) -> Call:
    _, module, attribute = name.split(".")
    options = {"metric": metric, "return_distances": True}
    if module == "layers":
        return partial(getattr(ml3d.layers, attribute)(**options), points, queries, bound)
    absent = [None] * (5 if attribute == "fixed_radius_search" else 2)  # row splits and hash table
    return partial(getattr(ml3d.ops, attribute), points, queries, bound, *absent, **options)


@case(
    "radius_search",
    "open3d.ops.fixed_radius_search",
    "open3d.ops.radius_search",
    "open3d.layers.FixedRadiusSearch",
    "open3d.layers.RadiusSearch",
)
def radius_search(draw: Draw) -> Case:
    points, queries, wanted, metric = search_inputs(draw)
    radius = radius_for(wanted, points)
    twins: dict[str, Call] = {BRUTE_FORCE: partial(within, points, queries, radius, metric)}
    if draw.name == "radius_search":
        ours = partial(torch_ops.radius_search, points, queries, radius, metric)
        return Case(ours, twins, (points, queries), view=by_index)
    bound = radius if "fixed" in draw.name.lower() else queries.new_full([len(queries)], radius)
    return Case(open3d_search(draw.name, points, queries, bound, metric), twins, view=by_index)


@case("knn_search", "open3d.ops.knn_search", "open3d.layers.KNNSearch")
def knn_search(draw: Draw) -> Case:
    def without_index(lists: Any) -> Any:
        return lists[1:3]  # topk breaks ties in its own way

    points, queries, k, metric = search_inputs(draw)
    twins: dict[str, Call] = {BRUTE_FORCE: partial(nearest, points, queries, k, metric)}
    if draw.name == "knn_search":
        ours = partial(torch_ops.knn_search, points, queries, k, metric)
        return Case(ours, twins, (points, queries), waits=True, view=without_index)
    call = open3d_search(draw.name, points, queries, k, metric)
    return Case(call, twins, waits=True, view=without_index)


@case("open3d.ops.build_spatial_hash_table")
def hash_table(draw: Draw) -> Case:
    points = cloud(draw, draw.size // 4, 3)
    draw.note(f"{len(points):,} points")
    splits = torch.tensor([0, len(points)], device="cpu")
    ours = partial(ml3d.ops.build_spatial_hash_table, points, 0.1, splits, 1 / 64)
    return Case(ours, {}, reads=(points,), waits=True)


def random_lists(draw: Draw) -> tuple[Tensor, Tensor, int]:
    """Index, row splits, and the number of points, which is that of the queries."""
    mean = draw.pick(4, 16, 45)
    count = max(2, draw.size // (4 * mean))
    draw.note(f"{count:,} rows of about {mean}")
    splits = draw.row_splits(count, mean)
    dtype = draw.noted(torch.int32, torch.int64)
    return draw.integers(0, count, int(splits[-1]), dtype=dtype), splits, count


def plain_lists(lists: Any) -> Any:
    return lists[:2]


def inverted(index: Tensor, splits: Tensor, count: int) -> Lists:
    """The third tensor is the old place of each edge."""
    points, edges = index.sort(stable=True)
    return rows_of(splits, len(index))[edges], splits_of(points, count), edges


@case("neighbors_from_lists", "Neighbors.from_lists")
def from_lists(draw: Draw) -> Case:
    index, splits, count = random_lists(draw)

    def twin() -> tuple[Tensor, Tensor]:
        low, high = index.aminmax()
        if (low < 0) | (high >= count) | (splits.diff() < 0).any() | (splits[-1] != len(index)):
            raise ValueError("the lists are broken")
        return index.to(torch.int32, copy=True), splits.clone()

    make = Neighbors.from_lists if "." in draw.name else torch_ops.neighbors_from_lists
    ours = partial(make, index, splits, count)
    return Case(ours, {TORCH: twin}, reads=(index, splits), waits=True, view=plain_lists)


@case("invert_neighbors")
def invert(draw: Draw) -> Case:
    index, splits, count = random_lists(draw)
    near = Neighbors.from_lists(index, splits, count)

    def ours() -> Lists:
        inverse, edges = torch_ops.invert_neighbors(near)
        return inverse.index, inverse.row_splits, edges

    return Case(ours, {TORCH: partial(inverted, near.index, splits, count)})


@case("open3d.ops.invert_neighbors_list")
def invert_with_attributes(draw: Draw) -> Case:
    index, splits, count = random_lists(draw)
    attributes = draw.normal(len(index))

    def twin() -> Lists:
        queries, row_splits, edges = inverted(index, splits, count)
        return queries, row_splits, attributes[edges]

    ours = partial(ml3d.ops.invert_neighbors_list, count, index, splits, attributes)
    return Case(ours, {TORCH: twin}, waits=True)


@case("Neighbors.to_edge_index")
def to_edge_index(draw: Draw) -> Case:
    near = Neighbors.from_lists(*random_lists(draw))

    def twin() -> Tensor:
        return torch.stack([near.index.long(), rows_of(near.row_splits, len(near.index))])

    return Case(near.to_edge_index, {TORCH: twin}, reads=near[:2])


@case("Neighbors.displacement")
def displacement(draw: Draw) -> Case:
    index, splits, count = random_lists(draw)
    period = 1.0 if draw.flag("periodic") else None
    near = Neighbors.from_lists(index, splits, count, period)
    axes = draw.pick(2, 3, 3)
    points, queries = (draw.laid_out(cloud(draw, count, axes)) for _ in range(2))

    def twin() -> Tensor:
        vectors = points[near.index] - queries[rows_of(splits, len(index))]
        return vectors if period is None else vectors - vectors.detach().round()

    return Case(partial(near.displacement, points, queries), {TORCH: twin}, (points, queries))


@case("Neighbors.masked", "Neighbors.cut")
def fewer_edges(draw: Draw) -> Case:
    near = Neighbors.from_lists(*random_lists(draw))
    index, splits = near[:2]
    is_cut, keep = draw.name.endswith("cut"), draw.normal(len(index)) > 0

    def twin() -> tuple[Tensor, Tensor]:
        rows = rows_of(splits, len(index))
        kept = draw.arange(len(index)) - splits[rows] < 8 if is_cut else keep
        return index[kept], splits_of(rows[kept], len(splits) - 1)

    ours = partial(near.cut, 8) if is_cut else partial(near.masked, keep)
    return Case(ours, {TORCH: twin}, waits=True, view=plain_lists)


@case("Neighbors.from_edge_index")
def from_edge_index(draw: Draw) -> Case:
    index, splits, count = random_lists(draw)
    edges = torch.stack([rows_of(splits, len(index)), index.long()])

    def twin() -> tuple[Tensor, Tensor]:
        rows, order = edges[1].sort(stable=True)
        return edges[0][order].int(), splits_of(rows, count)

    ours = partial(Neighbors.from_edge_index, edges, count)
    return Case(ours, {TORCH: twin}, waits=True, view=plain_lists)


@case("Neighbors.to")
def to_device(draw: Draw) -> Case:
    """From the CPU, so on the CPU it moves nothing."""
    near = Neighbors.from_lists(*random_lists(draw)).to("cpu")

    def twin() -> list[Tensor]:
        return [tensor.to(draw.device) for tensor in near]

    return Case(partial(near.to, draw.device), {TORCH: twin}, view=plain_lists)


@case("batch_to_row_splits")
def batch_to_row_splits(draw: Draw) -> Case:
    count = draw.size // 4
    clouds = draw.between(2, min(count, 4096))
    draw.note(f"{count:,} points in {clouds:,} clouds")
    batch = draw.arange(count) * clouds // count
    twins: dict[str, Call] = {
        "`bincount`": lambda: F.pad(batch.bincount(minlength=clouds).cumsum(0), (1, 0))
    }
    ours = partial(torch_ops.batch_to_row_splits, batch, clouds)
    return Case(ours, twins, reads=(batch,), waits=True)
