from functools import partial

import references
import torch
from torch import Tensor

import torch_ops
from operators.entry import FLOATS, Operator, changed, ops, ragged, rand


def clouds_sample(size):
    return {"points": rand(size + size // 2, 3), "queries": rand(size, 3)}


def radius_search(points: Tensor, queries: Tensor, radius: Tensor):
    found = torch_ops.radius_search(points, queries, radius)
    return found.distance, found.index, found.row_splits


def knn_search(points: Tensor, queries: Tensor):
    found = torch_ops.knn_search(points, queries, 4)
    return found.distance, found.index, found.row_splits


def periodic_search(points: Tensor, queries: Tensor, period: Tensor):
    found = torch_ops.radius_search(points, queries, 0.3, period=period)
    return found.distance, found.index, found.row_splits


def search_with_capacity(points: Tensor, queries: Tensor, radius: Tensor):
    found = torch_ops.radius_search(
        points, queries, radius, max_neighbors=4, exclude_self=True, capacity=5 * points.size(0)
    )
    return found.distance, found.index, found.row_splits


def displacement_sample(size):
    row_splits, count = ragged(size), size + size // 2
    return {
        "points": 3 * rand(count, 2),
        "queries": rand(size, 2),
        "index": torch.randint(max(1, count), (int(row_splits[-1]),)),
        "row_splits": row_splits,
        "period": 1 + rand(2),
    }


def displacement(
    points: Tensor, queries: Tensor, index: Tensor, row_splits: Tensor, period: Tensor
):
    near = torch_ops.neighbors_from_lists(index, row_splits, points.size(0), period)
    return torch_ops.neighbors.displacement_of(near, points, queries)


BAD_CLOUDS = {
    r"points must be finite, but points\[2\]": changed("points", (2, 1), float("nan")),
    r"queries must be finite, but queries\[0\]": changed("queries", (0, 2), float("-inf")),
    r"points must have shape \[N, 3\], .* got invalid shape \[\d+, 0\]": lambda x: {
        "points": x["points"][:, :0]
    },
    "queries must have dtype float32, got float64": lambda x: {"queries": x["queries"].double()},
}


OPERATORS = [
    Operator(
        name="radius_search",
        sample=lambda size: {**clouds_sample(size), "radius": 0.4 + rand(size) / 4},
        call=radius_search,
        reference=references.search,
        raw=lambda *inputs: (ops.radius_search.default, inputs),
        dtypes=FLOATS[:2],
        static=False,
        canonical=references.sorted_rows,
        bad={
            **BAD_CLOUDS,
            r"radius must be at least 0, but radius\[3\] is -1": changed("radius", 3, -1),
            r"radius must be at least 0, but radius\[1\] is nan": changed(
                "radius", 1, float("nan")
            ),
            r"radius must have shape \[\d+\]": lambda x: {"radius": x["radius"][:2]},
        },
    ),
    Operator(
        name="knn_search",
        sample=clouds_sample,
        call=knn_search,
        reference=partial(references.search, k=4),
        raw=lambda *inputs: (ops.knn_search.default, (*inputs, 4)),
        dtypes=FLOATS[:2],
        bad=BAD_CLOUDS,
    ),
    Operator(
        name="periodic_search_in_2d",
        sample=lambda size: {
            "points": 3 * rand(size + size // 2, 2),
            "queries": rand(size, 2),
            "period": 0.7 + rand(2) / 4,
        },
        call=periodic_search,
        reference=lambda points, queries, period: references.periodic_search(
            points, queries, period, 0.3
        ),
        raw=lambda points, queries, period: (
            ops.radius_search.default,
            (
                points,
                queries,
                torch.tensor(0.3, dtype=torch.float64),
                "L2",
                False,
                None,
                None,
                period,
            ),
        ),
        dtypes=FLOATS[:2],
        static=False,
        canonical=references.sorted_rows,
        bad={
            r"queries must have shape \[M, 2\]": lambda x: {"queries": x["queries"][:, :1]},
            r"period must have shape \[2\]": lambda x: {"period": x["period"].repeat(2)},
            r"period must be positive, .* but period\[1\] is -1": changed("period", 1, -1),
            r"period must be positive, .* but period\[0\] is nan": changed(
                "period", 0, float("nan")
            ),
            "radius must be less than half the period, 0.5, got 0.3": changed("period", 1, 0.5),
        },
    ),
    Operator(
        name="search_with_capacity",
        sample=lambda size: {
            "points": rand(size, 3),
            "queries": rand(size, 3),
            "radius": 0.4 + rand(size) / 4,
        },
        call=search_with_capacity,
        reference=lambda *x: references.with_capacity(
            *references.search(*x, k=4, exclude_self=True), 5 * len(x[0])
        ),
        raw=lambda *x: (
            ops.radius_search.default,
            (*x, "L2", False, None, None, None, 4, False, True, 5 * len(x[0])),
        ),
        dtypes=FLOATS[:2],
        bad={
            "exclude_self must have as many queries as points": lambda x: {
                "points": x["points"][1:]
            }
        },
    ),
    Operator(
        name="displacement",
        sample=displacement_sample,
        call=displacement,
        reference=lambda points, queries, index, row_splits, period: references.nearest_image(
            points[index] - queries[references.rows_of(row_splits)], period
        ),
        raw=lambda *x: (ops._displacement.default, (*x, None, False)),
        dtypes=FLOATS[:2],
        bad={
            r"queries must have shape \[\d+, 2\]": lambda x: {"queries": x["queries"][1:]},
            r"period must have shape \[2\]": lambda x: {"period": x["period"].repeat(2)},
        },
    ),
]
