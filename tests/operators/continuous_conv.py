from functools import partial

import references
import torch
from torch import Tensor

import torch_ops
from operators.entry import BROKEN_SPLITS, Operator, changed, ops, ragged, rand, randn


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


def one_long_row(length, transposed):
    sample = conv_sample(2, transposed)
    return sample | {
        "features": sample["features"].abs(),
        "filters": sample["filters"].abs(),
        "index": torch.arange(length) % 2,
        "row_splits": torch.tensor([0, 5, length]),
        "neighbors_importance": torch.full((length,), 0.1),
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
        long_sum=partial(one_long_row, transposed=transposed),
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


def periodic_sample(size):
    inputs, row_splits = size + size // 2, ragged(size)
    return {
        "features": randn(inputs, 3),
        "filters": randn(3, 4, 3, 2),
        "inp_positions": 3 * rand(inputs, 2),
        "out_positions": rand(size, 2),
        "index": torch.randint(max(1, inputs), (int(row_splits[-1]),)),
        "row_splits": row_splits,
        "period": 1 + rand(2),
    }


def periodic_conv(
    features: Tensor,
    filters: Tensor,
    inp_positions: Tensor,
    out_positions: Tensor,
    index: Tensor,
    row_splits: Tensor,
    period: Tensor,
):
    neighbors = torch_ops.neighbors_from_lists(index, row_splits, features.size(0), period)
    return torch_ops.continuous_conv(features, filters, inp_positions, out_positions, 2, neighbors)


def raw_periodic_conv(*x):
    options = (None, None, None, "ball_to_cube_radial", "linear", True, False, None, True)
    return ops.continuous_conv.default, (*x[:4], torch.tensor(2.0), *x[4:6], *options, x[6])


def boxed_sample(size):
    """Two clouds in boxes of their own, and a list with spare room."""
    sample = periodic_sample(size)
    return sample | {
        "index": torch.nn.functional.pad(sample["index"], (0, size)),
        "period": 1 + rand(2, 2),
        "out_row_splits": torch.tensor([0, size // 3, size]),
    }


def boxed_conv(
    features: Tensor,
    filters: Tensor,
    inp_positions: Tensor,
    out_positions: Tensor,
    index: Tensor,
    row_splits: Tensor,
    period: Tensor,
    out_row_splits: Tensor,
):
    return torch.ops.torch_ops.continuous_conv(
        features,
        filters,
        inp_positions,
        out_positions,
        torch.full([], 2.0, device=features.device),
        index,
        row_splits,
        period=period,
        out_row_splits=out_row_splits,
        spare=True,
    )


def raw_boxed_conv(*x):
    op, arguments = raw_periodic_conv(*x[:7])
    return op, (*arguments, x[7], True)


def boxed_reference(*x):
    index, row_splits, period, out_row_splits = x[4:]
    by_edge = period[references.rows_of(out_row_splits)][references.rows_of(row_splits)]
    return references.continuous_conv(*x[:4], 2, index[: len(by_edge)], row_splits, period=by_edge)


def basis_sample(size):
    inputs, row_splits = size + size // 2, ragged(size)
    return {
        "features": randn(inputs, 3),
        "filters": randn(5, 3, 2),
        "basis": randn(int(row_splits[-1]), 5),
        "index": torch.randint(max(1, inputs), (int(row_splits[-1]),)),
        "row_splits": row_splits,
    }


def long_basis_row(length):
    sample = basis_sample(2)
    return {
        "features": sample["features"].abs(),
        "filters": sample["filters"].abs(),
        "basis": torch.full((length, 5), 1 / length),
        "index": torch.arange(length) % 2,
        "row_splits": torch.tensor([0, 5, length]),
    }


def basis_conv(features: Tensor, filters: Tensor, basis: Tensor, index: Tensor, row_splits: Tensor):
    neighbors = torch_ops.neighbors_from_lists(index, row_splits, features.size(0))
    return torch_ops.basis_conv(features, filters, basis, neighbors)


OPERATORS = [
    Operator(
        name="basis_conv",
        sample=basis_sample,
        call=basis_conv,
        reference=references.basis_conv,
        raw=lambda *inputs: (ops.basis_conv.default, inputs),
        payload=("features", "filters"),
        long_sum=long_basis_row,
        autocasts=True,
        bad={
            **BROKEN_LISTS,
            r"features must have shape \[N, 3\]": lambda x: {"features": x["features"][:, :2]},
            r"filters must have shape \[K, Cin, Cout\]": lambda x: {"filters": x["filters"][0]},
            "filters must have from 1 to 1024 cells": lambda x: {"filters": x["filters"][:0]},
            r"basis must have shape \[\d+, 5\]": lambda x: {"basis": x["basis"][1:]},
            "basis must have dtype float32, got float16": lambda x: {"basis": x["basis"].half()},
        },
        unchecked=list(BROKEN_LISTS.values()),
    ),
    Operator(
        name="conv_in_boxes_with_spare_room",
        sample=boxed_sample,
        call=boxed_conv,
        reference=boxed_reference,
        raw=raw_boxed_conv,
        payload=("features", "filters"),
        autocasts=True,
        bad={
            r"period must have shape \[2, 2\]": lambda x: {"period": x["period"][:1]},
            r"out_row_splits\[1\] is -1": changed("out_row_splits", 1, -1),
        },
    ),
    Operator(
        name="periodic_conv_in_2d",
        sample=periodic_sample,
        call=periodic_conv,
        reference=lambda *x: references.continuous_conv(*x[:4], 2, *x[4:6], period=x[6]),
        raw=raw_periodic_conv,
        payload=("features", "filters"),
        autocasts=True,
        bad={
            r"filters must have shape \[Ky, Kx, Cin, Cout\]": lambda x: {
                "filters": x["filters"][None]
            },
            r"out_positions must have shape \[M, 2\]": lambda x: {
                "out_positions": x["out_positions"][:, :1]
            },
            r"period must have shape \[2\]": lambda x: {"period": x["period"].repeat(2)},
        },
    ),
    conv_entry(conv, ops.continuous_conv.default, transposed=False),
    conv_entry(conv_transpose, ops.continuous_conv_transpose.default, transposed=True),
]
