"""Convolutions beside gathering, `index_add` and one matrix product."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from harness import Call
from torch import Tensor

import torch_ops
import torch_ops.open3d as ml3d
from cases.draw import TORCH, Case, Draw, case, rows_of
from cases.neighbors import cloud, radius_for, within

CHANNELS = ((3, 32), (4, 4), (16, 32), (33, 17), (64, 64), (64, 3), (128, 128))


@dataclass
class Work:
    """A cloud that is convolved with itself, with `align_corners`."""

    features: Tensor
    filters: Tensor
    points: Tensor
    radius: float
    near: torch_ops.Neighbors | None  # without it, both sides search at each call
    options: dict[str, Any]
    transposed: bool
    pairwise: bool = False  # an edge carries the sum of its ends' features, as for momentum
    longest: int = 0  # row, for the twins that pad

    def plain(self) -> Tensor:
        points, options, filters = self.points, self.options, self.filters
        fixed = points.detach()
        j, splits = (self.near or within(fixed, fixed, self.radius))[:2]
        i = rows_of(splits, len(j))
        q = (points[j] - points[i]) / (-self.radius if self.transposed else self.radius)

        weight = q.new_ones(len(j))
        if options.get("window"):
            weight = (1 - q.square().sum(1)).relu() ** 3
        if options.get("normalize"):
            centre = j if self.transposed else i
            weight = weight / q.new_zeros(len(points)).index_add(0, centre, weight)[centre]
        if options["coordinate_mapping"] == "ball_to_cube_radial":
            q = q * q.norm(dim=1, keepdim=True) / q.abs().amax(1, keepdim=True).clamp_min(1e-8)

        size = filters.size(0)
        t = ((q + 1) * ((size - 1) / 2)).clamp(0, size - 1)
        cells, weights = i[:, None], weight[:, None]
        for along in t.unbind(1)[::-1]:
            if options.get("interpolation") == "nearest_neighbor":
                cells = cells * size + (along[:, None] + 0.5).long()
                continue
            low = along.detach().floor().clamp_max(size - 2)[:, None]
            cells, part = cells * size + low.long(), along[:, None] - low
            cells = torch.cat([cells, cells + 1], 1)
            weights = torch.cat([weights * (1 - part), weights * part], 1)

        carried = self.features[j]
        if self.pairwise:
            carried = carried + self.features[i]
            filters = (filters - filters.flip(list(range(points.size(1))))) / 2
        terms = weights.to(carried.dtype)[:, :, None] * carried[:, None]
        patches = carried.new_zeros(len(points) * size ** points.size(1), carried.size(1))
        patches.index_add_(0, cells.flatten(), terms.flatten(0, 1))
        return patches.view(len(points), -1) @ filters.flatten(0, -2)

    def case(self, ours: Call, bias: Tensor | None = None, checked: Call | None = None) -> Case:
        inputs = self.features, self.filters, self.points, bias
        # An edge on the face between two cells may round into either.
        is_nearest = self.options.get("interpolation") == "nearest_neighbor"
        return Case(
            ours,
            {TORCH: self.plain if bias is None else lambda: self.plain() + bias},
            tuple(x for x in inputs if x is not None and x.requires_grad),
            checked=checked,
            dtype=self.features.dtype,
            tolerance=0.05 if is_nearest else 0,
        )


def draw_channels(draw: Draw) -> tuple[int, int]:
    inputs, outputs = draw.pick(*(pair for pair in CHANNELS if pair[0] * 64 <= draw.size))
    draw.note(f"{inputs}→{outputs}")
    return inputs, outputs


def draw_work(draw: Draw, searches: bool, *options: str) -> Work:
    """Of the options, the mapping and those that are named are drawn."""
    axes = 3 if draw.name.startswith("open3d") else draw.pick(2, 3, 3)
    size, neighbors = draw.pick(3, 4, 4, 5), draw.pick(8, 20, 45)
    draw.note(f"{size}{'²³'[axes - 2]}")
    inputs, outputs = draw_channels(draw)
    # The twin holds terms for each edge and each cell, and to search it holds every pair.
    count = max(16, draw.size // (max(neighbors, size**axes // 4) * max(inputs, 8)))
    count = min(count, math.isqrt(2 * draw.size)) if searches else count
    draw.note(f"{count:,} points with about {neighbors} each")
    dtype = draw.matmul_type()
    points = cloud(draw, count, axes, torch.promote_types(dtype, torch.float32))
    radius = radius_for(neighbors, points)
    near = None if searches else torch_ops.radius_search(points, points, radius)

    chosen: dict[str, Any] = {
        "coordinate_mapping": "identity" if draw.flag("identity") else "ball_to_cube_radial"
    }
    for key, value, note in (
        ("interpolation", "nearest_neighbor", "nearest cell"),
        ("normalize", True, "normalized"),
        ("window", "poly6", "a window"),
    ):
        if key in options and draw.flag(note):
            chosen[key] = value
    if "positions" in options and "interpolation" not in chosen:
        points.requires_grad_(draw.flag("position gradients"))
    features = draw.laid_out(draw.normal(count, inputs, dtype=dtype))
    filters = draw.normal(*[size] * axes, inputs, outputs, dtype=dtype).requires_grad_()
    return Work(features, filters, points, radius, near, chosen, "transpose" in draw.name.lower())


ALL_OPTIONS = ("interpolation", "normalize", "window", "positions")


@case("continuous_conv", "continuous_conv_transpose")
def function(draw: Draw) -> Case:
    work = draw_work(draw, False, *ALL_OPTIONS)
    arguments = work.features, work.filters, work.points, work.points, 2 * work.radius, work.near
    return work.case(partial(getattr(torch_ops, draw.name), *arguments, **work.options))


def make_layer(kind: Any, work: Work, **options: Any) -> Any:
    *sizes, inputs, outputs = work.filters.shape
    layer = kind(inputs, outputs, sizes, **{**options, **work.options})
    layer.to(work.filters.device, work.filters.dtype)
    work.filters = layer.kernel if hasattr(layer, "kernel") else layer.weight
    return layer


@case("nn.ContinuousConv", "nn.ContinuousConvTranspose")
def layer(draw: Draw) -> Case:
    work = draw_work(draw, draw.flag("own search"), *ALL_OPTIONS)
    conv = make_layer(getattr(torch_ops.nn, draw.name.removeprefix("nn.")), work)
    ours = partial(conv, work.features, work.points, work.points, 2 * work.radius, work.near)
    return work.case(ours, conv.bias)


def by_basis(work: Work, filters: Tensor, basis: Tensor) -> Tensor:
    """As KPConv's own code does it: rows padded to one length, and a batched product."""
    assert work.near is not None
    index, splits = work.near[:2]
    rows = rows_of(splits, len(index))
    places = rows, torch.arange(len(index), device=index.device) - splits[rows]
    shape = len(splits) - 1, work.longest
    sources = index.new_zeros(shape).index_put(places, index)
    weights = work.features.new_zeros(*shape, len(filters))
    weights = weights.index_put(places, basis.to(weights.dtype))
    return (weights.mT @ work.features[sources]).flatten(1) @ filters.flatten(0, 1)


def draw_basis_work(draw: Draw) -> Work:
    work = draw_work(draw, False, *(["positions"] if draw.name.startswith("nn") else []))
    assert work.near is not None
    work.longest = int(work.near.row_splits.diff().max())
    return work


@case("basis_conv")
def basis_function(draw: Draw) -> Case:
    work, count = draw_basis_work(draw), draw.pick(1, 8, 15, 64)
    assert work.near is not None
    draw.note(f"K = {count}")
    dtype = work.features.dtype
    filters = draw.normal(count, *work.filters.shape[-2:], dtype=dtype).requires_grad_()
    basis = draw.normal(len(work.near.index), count, dtype=dtype)
    basis.requires_grad_(draw.flag("basis gradients"))
    return Case(
        partial(torch_ops.basis_conv, work.features, filters, basis, work.near),
        {TORCH: partial(by_basis, work, filters, basis)},
        tuple(x for x in (work.features, filters, basis) if x.requires_grad),
        dtype=dtype,
    )


@case("nn.KPConv", "nn.FourierConv")
def basis_layer(draw: Draw) -> Case:
    work = draw_basis_work(draw)
    near, points = work.near, work.points
    assert near is not None
    kind = getattr(torch_ops.nn, draw.name.removeprefix("nn."))
    conv = kind(*work.filters.shape[-2:], bias=False, dimensions=points.size(1))
    conv.to(work.filters.device, work.filters.dtype)

    def plain() -> Tensor:
        q = (points[near.index] - points[rows_of(near.row_splits, len(near.index))]) / work.radius
        if kind is torch_ops.nn.KPConv:
            basis = (1 - (q[:, None] - conv.kernel_points).norm(dim=2) / conv.influence).relu()
        else:
            basis = conv._basis(q)  # it is plain torch
        return by_basis(work, conv.weight.flatten(0, -3), basis)

    return Case(
        partial(conv, work.features, points, points, 2 * work.radius, near),
        {TORCH: plain},
        tuple(x for x in (work.features, conv.weight, points) if x.requires_grad),
        dtype=work.features.dtype,
    )


@case("nn.MomentumConservingConv")
def momentum(draw: Draw) -> Case:
    work = draw_work(draw, True, "window", "positions")
    work.pairwise = True
    conv = make_layer(torch_ops.nn.MomentumConservingConv, work)
    return work.case(partial(conv, work.features, work.points, 2 * work.radius))


@case("open3d.layers.ContinuousConv")
def open3d_layer(draw: Draw) -> Case:
    work = draw_work(draw, True, "interpolation", "normalize")
    conv = make_layer(ml3d.layers.ContinuousConv, work, normalize=False)
    ours = partial(conv, work.features, work.points, work.points, 2 * work.radius)
    return work.case(ours, conv.bias)


@case("open3d.ops.continuous_conv", "open3d.ops.continuous_conv_transpose")
def open3d_function(draw: Draw) -> Case:
    work = draw_work(draw, False, "interpolation", "normalize")
    assert work.near is not None
    absent = work.points.new_empty(0)
    lists = {"neighbors_index": work.near.index, "neighbors_row_splits": work.near.row_splits}
    more = {"inp_importance": absent}
    if work.transposed:  # the search of a cloud in itself is its own inverse
        more = {f"inp_{key}": tensor for key, tensor in lists.items()}
        more |= {"out_importance": absent, "inp_neighbors_importance_sum": absent}
    call = partial(
        getattr(ml3d.ops, draw.name.rpartition(".")[2]),
        filters=work.filters,
        out_positions=work.points,
        extents=torch.tensor([[2 * work.radius]], dtype=work.points.dtype, device="cpu"),
        offset=work.points.new_zeros(3),
        inp_positions=work.points,
        inp_features=work.features,
        neighbors_importance=absent,
        align_corners=True,
        **lists,
        **more,
        **work.options,
    )
    return work.case(partial(call, check=False), checked=call)


@case("open3d.layers.SparseConv", "open3d.layers.SparseConvTranspose")
def voxels(draw: Draw) -> Case:
    inputs, outputs = draw_channels(draw)
    side = max(4, round((draw.size / max(inputs, 8) / 3) ** (1 / 3)))
    cells = (draw.normal(side, side, side) > 0.4).nonzero()  # a third of them
    draw.note(f"{len(cells):,} voxels")
    dtype = draw.matmul_type()
    features = draw.laid_out(draw.normal(len(cells), inputs, dtype=dtype))
    points = (cells + 0.5).to(torch.promote_types(dtype, torch.float32))
    kind = getattr(ml3d.layers, draw.name.rpartition(".")[2])
    conv = kind(inputs, outputs, [3, 3, 3]).to(draw.device, dtype)

    strides = (side + 2) ** draw.arange(3)
    steps = (torch.cartesian_prod(*[draw.arange(-1, 2)] * 3).flip(1) * strides).sum(1)
    steps = -steps if draw.name.endswith("Transpose") else steps

    def twin() -> Tensor:
        keys = (points.long() * strides).sum(1)
        ordered, order = keys.sort()
        wanted = keys[:, None] + steps
        places = torch.searchsorted(ordered, wanted).clamp_max(len(keys) - 1)
        found = torch.where(ordered[places] == wanted, order[places], len(keys))
        patches = F.embedding(found, F.pad(features, (0, 0, 0, 1)), padding_idx=len(keys))
        return torch.addmm(conv.bias, patches.flatten(1), conv.kernel.flatten(0, -2))

    ours = partial(conv, features, points, points, 1.0)
    return Case(ours, {TORCH: twin}, (features, conv.kernel, conv.bias), dtype=dtype)
