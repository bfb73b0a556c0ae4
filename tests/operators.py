"""The operators that test_contract.py holds to the library's promises. A new one adds an entry."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import references
import torch
from torch import Tensor

import torch_ops

ops = torch.ops.torch_ops
FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


@dataclass
class Operator:
    name: str
    # size -> the inputs by name, as float64 or integer CPU tensors. Sizes 0 and 1 are used.
    sample: Callable
    # Inputs -> outputs, of which the first is the differentiable one. TorchScript must compile it.
    call: Callable
    reference: Callable
    # Inputs -> a torch.ops operator and its arguments.
    raw: Callable
    # An expected message -> the inputs to replace, given the good ones. raw and call must raise.
    bad: dict[str, Callable]
    # The inputs whose type may be 16 bits beside float32 ones; they have gradients of any order,
    # and a NaN in the first one must stay with its own outputs.
    payload: tuple[str, ...] = ()
    dtypes: tuple[torch.dtype, ...] = FLOATS
    # Inputs that have a first derivative only.
    first_order: tuple[str, ...] = ()
    # Whether the outputs' sizes follow from the inputs' sizes.
    static: bool = True
    # Whether autocast runs it in 16 bits. Otherwise float32 stays float32.
    autocasts: bool = False
    # Puts outputs whose order is unspecified into the reference's order.
    canonical: Callable = lambda *outputs: outputs
    # Ways to break the inputs' data that, with check=False, give NaN and do no harm.
    unchecked: list[Callable] = field(default_factory=list)


def rand(*shape):
    return torch.rand(shape, dtype=torch.float64)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def changed(name, position, value):
    def change(inputs):
        tensor = inputs[name].clone()
        tensor[position] = value
        return {name: tensor}

    return change


def ragged(rows):
    """Row splits with short, long and empty rows."""
    return references.splits_of([(3, 0, 1, 11, 2)[i % 5] for i in range(rows)])


BROKEN_SPLITS = {
    r"row_splits\[0\] is 1": changed("row_splits", 0, 1),
    r"row_splits\[2\] is -7": changed("row_splits", 2, -7),
    r"row_splits\[3\] is 1000000000": changed("row_splits", 3, 10**9),
}


def segments_sample(size):
    row_splits = ragged(size)
    return {"values": randn(int(row_splits[-1]), 3), "row_splits": row_splits}


def segment_mean(values: Tensor, row_splits: Tensor):
    return torch_ops.segment_reduce(values, row_splits, "mean")


def segment_max(values: Tensor, row_splits: Tensor):
    return torch_ops.segment_reduce(values, row_splits, "max")


def segments_entry(call, reduce):
    return Operator(
        name=f"segment_reduce_{reduce}",
        sample=segments_sample,
        call=call,
        reference=partial(references.segment_reduce, reduce=reduce),
        raw=lambda *inputs: (ops.segment_reduce.default, (*inputs, reduce)),
        payload=("values",),
        bad={
            **BROKEN_SPLITS,
            "row_splits must have dtype int32 or int64, got float32": lambda x: {
                "row_splits": x["row_splits"].float()
            },
            "values must have dtype .* got bool": lambda x: {"values": x["values"] > 0},
        },
        unchecked=list(BROKEN_SPLITS.values()),
    )


def clouds_sample(size):
    return {"points": rand(size + size // 2, 3), "queries": rand(size, 3)}


def radius_search(points: Tensor, queries: Tensor, radius: Tensor):
    found = torch_ops.radius_search(points, queries, radius)
    return found.distance, found.index, found.row_splits


def knn_search(points: Tensor, queries: Tensor):
    found = torch_ops.knn_search(points, queries, 4)
    return found.distance, found.index, found.row_splits


BAD_CLOUDS = {
    r"points must be finite, but points\[2\]": changed("points", (2, 1), float("nan")),
    r"queries must be finite, but queries\[0\]": changed("queries", (0, 2), float("-inf")),
    r"points must have shape \[N, 3\], got invalid shape \[\d+, 2\]": lambda x: {
        "points": x["points"][:, :2]
    },
    "queries must have dtype float32, got float64": lambda x: {"queries": x["queries"].double()},
}


def conv_sample(size, transposed):
    inputs, row_splits = size + size // 2, ragged(size)
    edges = int(row_splits[-1])
    centres, others = (inputs, size) if transposed else (size, inputs)
    return {
        "features": randn(inputs, 3),
        "filters": randn(2, 3, 4, 3, 2),
        "inp_positions": rand(inputs, 3),
        "out_positions": rand(size, 3),
        "extents": 2 + rand(centres, 3),
        "index": torch.randint(max(1, inputs), (edges,)),
        "row_splits": row_splits,
        "offset": rand(3) / 4,
        "importance": 0.5 + rand(others),
        "neighbors_importance": 0.5 + rand(edges),
    }


CONV_OPTIONS = ("ball_to_cube_volume_preserving", "linear", False, True, "poly6")


def conv(
    features: Tensor,
    filters: Tensor,
    inp_positions: Tensor,
    out_positions: Tensor,
    extents: Tensor,
    index: Tensor,
    row_splits: Tensor,
    offset: Tensor,
    importance: Tensor,
    neighbors_importance: Tensor,
):
    neighbors = torch_ops.neighbors_from_lists(index, row_splits, features.size(0))
    return torch_ops.continuous_conv(
        features,
        filters,
        inp_positions,
        out_positions,
        extents,
        neighbors,
        offset,
        importance,
        neighbors_importance,
        "ball_to_cube_volume_preserving",
        "linear",
        False,
        True,
        "poly6",
    )


def conv_transpose(
    features: Tensor,
    filters: Tensor,
    inp_positions: Tensor,
    out_positions: Tensor,
    extents: Tensor,
    index: Tensor,
    row_splits: Tensor,
    offset: Tensor,
    importance: Tensor,
    neighbors_importance: Tensor,
):
    neighbors = torch_ops.neighbors_from_lists(index, row_splits, features.size(0))
    return torch_ops.continuous_conv_transpose(
        features,
        filters,
        inp_positions,
        out_positions,
        extents,
        neighbors,
        offset,
        importance,
        neighbors_importance,
        "ball_to_cube_volume_preserving",
        "linear",
        False,
        True,
        "poly6",
    )


BROKEN_LISTS = {
    **BROKEN_SPLITS,
    r"index\[1\] is -1": changed("index", 1, -1),
    r"index\[4\] is 4294967296": changed("index", 4, 2**32),
}


def conv_entry(call, op, transposed):
    return Operator(
        name=op.__name__.split(".")[0],
        sample=partial(conv_sample, transposed=transposed),
        call=call,
        reference=lambda *inputs: references.continuous_conv(*inputs, *CONV_OPTIONS, transposed),
        raw=lambda *inputs: (op, (*inputs, *CONV_OPTIONS)),
        payload=("features", "filters"),
        first_order=(
            "inp_positions",
            "out_positions",
            "extents",
            "offset",
            "importance",
            "neighbors_importance",
        ),
        autocasts=True,
        bad={
            **BROKEN_LISTS,
            r"features must have shape \[N, 3\]": lambda x: {"features": x["features"][:, :2]},
            r"filters must have shape \[Kz, Ky, Kx, Cin, Cout\]": lambda x: {
                "filters": x["filters"][0]
            },
            "filters must have from 1 to 1024 cells": lambda x: {"filters": x["filters"][:0]},
            "filters must have dtype float32, got float64": lambda x: {
                "filters": x["filters"].double()
            },
            "out_positions must have dtype float32, got float16": lambda x: {
                "out_positions": x["out_positions"].half()
            },
            r"row_splits must have shape \[\d+\]": lambda x: {
                "out_positions": x["out_positions"][1:]
            },
            r"extents must be a number or .* got invalid shape \[2, 3\]": lambda x: {
                "extents": x["extents"][:2]
            },
            "extents must be positive, got -1": lambda x: {"extents": torch.tensor(-1.0)},
            r"offset must have shape \[3\]": lambda x: {"offset": x["offset"][:2]},
            "(inp|out)_importance must have shape": lambda x: {"importance": x["importance"][1:]},
            "neighbors_importance must have shape": lambda x: {
                "neighbors_importance": x["neighbors_importance"][1:]
            },
        },
        unchecked=[*BROKEN_LISTS.values(), changed("out_positions", (0, 1), float("inf"))],
    )


def images_sample(size):
    return {"image": randn(2, size, 2 * size + size // 3)}


def integral_image(image: Tensor):
    return torch_ops.integral_image(image)


def padded_squares(image: Tensor):
    return torch_ops.integral_image(image, None, True, True)


def box_filter(image: Tensor):
    return torch_ops.box_filter(image, (3, 6))


BAD_IMAGES = {
    r"image must have shape \[..., H, W\]": lambda x: {"image": x["image"].flatten()},
    "image must have dtype .* got complex64": lambda x: {"image": x["image"].cfloat()},
}


def images_entry(call, reference, op, *options):
    return Operator(
        name=call.__name__,
        sample=images_sample,
        call=call,
        reference=reference,
        raw=lambda image: (op, (image, *options)),
        payload=("image",),
        bad=BAD_IMAGES,
    )


def boxes_sample(size):
    x, y = (torch.randint(side + 1, (2, 3 * size, 2)).sort().values for side in (size + 2, size))
    return {"table": randn(2, size, size + 2), "boxes": torch.stack([x, y], -1).flatten(-2)}


def box_sum(table: Tensor, boxes: Tensor):
    return torch_ops.box_sum(table, boxes)


BOXES_OUTSIDE = {
    r"x from 0 to 15 and y from 0 to 13, but box 2 of image 0 is \[-1, ": changed(
        "boxes", (0, 2, 0), -1
    ),
    r"box 0 of image 1 is .*, 14\]": changed("boxes", (1, 0, 3), 14),
    r"box 1 of image 1 is .* 4294967297,": changed("boxes", (1, 1, 2), 2**32 + 1),
}


def csr_sample(size, trailing):
    crow_indices, columns = ragged(size), size + size // 2
    entries = int(crow_indices[-1])
    return {
        "crow_indices": crow_indices,
        "col_indices": torch.randint(max(1, columns), (entries,)),
        "values": randn(entries),
        "x": randn(columns, *trailing),
    }


def csr_spmv(crow_indices: Tensor, col_indices: Tensor, values: Tensor, x: Tensor):
    return torch_ops.csr_spmv(crow_indices, col_indices, values, x)


BROKEN_MATRICES = {
    r"crow_indices\[0\] is 1": changed("crow_indices", 0, 1),
    r"crow_indices\[2\] is -7": changed("crow_indices", 2, -7),
    r"crow_indices\[3\] is 1000000000": changed("crow_indices", 3, 10**9),
    r"end at 38, but crow_indices\[13\] is 39": changed("crow_indices", -1, 39),
    r"col_indices\[1\] is -1": changed("col_indices", 1, -1),
    r"columns, 19, but col_indices\[9\] is 19": changed("col_indices", 9, 19),
    r"col_indices\[4\] is 4294967296": changed("col_indices", 4, 2**32),
}


def csr_entry(name, trailing):
    return Operator(
        name=name,
        sample=partial(csr_sample, trailing=trailing),
        call=csr_spmv,
        reference=references.csr_spmv,
        raw=lambda *inputs: (ops.csr_spmv.default, inputs),
        payload=("x", "values"),
        bad={
            **BROKEN_MATRICES,
            r"values must have shape \[38\]": lambda x: {"values": x["values"][1:]},
            "x must have dtype float32, got float64": lambda x: {"x": x["x"].double()},
            r"x must have shape \[n\] or \[n, k\]": lambda x: {"x": x["x"][None, None]},
            "col_indices must have dtype int32 or int64": lambda x: {"col_indices": x["values"]},
        },
        unchecked=list(BROKEN_MATRICES.values()),
    )


OPERATORS = [
    segments_entry(segment_mean, "mean"),
    segments_entry(segment_max, "max"),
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
    conv_entry(conv, ops.continuous_conv.default, transposed=False),
    conv_entry(conv_transpose, ops.continuous_conv_transpose.default, transposed=True),
    images_entry(integral_image, references.integral_image, ops.integral_image.default),
    images_entry(
        padded_squares,
        partial(references.integral_image, pad=True, squared=True),
        ops.integral_image.default,
        None,
        True,
        True,
    ),
    images_entry(
        box_filter,
        partial(references.box_filter, height=3, width=6),
        ops.box_filter.default,
        [3, 6],
    ),
    Operator(
        name="box_sum",
        sample=boxes_sample,
        call=box_sum,
        reference=references.box_sum,
        raw=lambda *inputs: (ops.box_sum.default, inputs),
        payload=("table",),
        dtypes=FLOATS[:2],
        bad={
            **BOXES_OUTSIDE,
            "boxes must have dtype int32 or int64, got float32": lambda x: {
                "boxes": x["boxes"].float()
            },
            r"boxes must have shape \[K, 4\]": lambda x: {"boxes": x["boxes"][..., :3]},
            r"leading axes \[1\]": lambda x: {"table": x["table"][:1]},
            "table must have dtype .* got float16": lambda x: {"table": x["table"].half()},
        },
        unchecked=list(BOXES_OUTSIDE.values()),
    ),
    csr_entry("csr_spmv", ()),
    csr_entry("csr_spmv_matrix", (4,)),
]
