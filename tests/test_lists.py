"""What is made from a list, and what a layer takes from it."""

import numpy as np
import pytest
import references
import torch
from conversions import compiled, exported, pickled, scripted
from references import assert_matches, rows_of, splits_of

from torch_ops import Neighbors, invert_neighbors, knn_search, nn, radius_search, segment_reduce

each_capacity = pytest.mark.parametrize("capacity", [None, 3000])


def clouds(device):
    return [torch.rand(n, 2, device=device, dtype=torch.float64) for n in (80, 50)]


def assert_holds(near, whole, keep):
    """`near` has the edges `keep` of `whole`, a list without a capacity."""
    count = int(keep.sum())
    assert torch.equal(near.to_edge_index(), whole.to_edge_index()[:, keep])
    assert torch.equal(near.distance[:count], whole.distance[keep])
    assert not (near.index[count:].any() or near.distance[count:].any() or near.overflowed)
    assert torch.equal(near.period, whole.period) and near.num_points == whole.num_points


@each_capacity
@pytest.mark.parametrize("share", [0, 0.4, 1])
def test_masked(share, capacity, device):
    points, queries = clouds(device)
    points.requires_grad_()
    whole = radius_search(points, queries, 0.3, period=1)
    near = radius_search(points, queries, 0.3, period=1, capacity=capacity)
    keep = torch.rand(len(near.index), device=device) < share
    masked, keep = near.masked(keep), keep[: len(whole.index)]
    assert_holds(masked, whole, keep)
    assert_matches(
        *(torch.autograd.grad(x.sum(), points)[0] for x in (masked.distance, whole.distance[keep]))
    )


@each_capacity
@pytest.mark.parametrize("count", [0, 5, 1000])
def test_cutting_a_sorted_list_keeps_the_nearest(count, capacity, device):
    points, queries = clouds(device)
    near = radius_search(points, queries, 0.3, period=1, sort=True, capacity=capacity)
    nearest = radius_search(points, queries, 0.3, period=1, max_neighbors=count)
    assert_holds(near.cut(count), nearest, torch.ones_like(nearest.index, dtype=torch.bool))


def test_own_lists_have_no_distances_to_mask(device):
    index, row_splits = torch.tensor([2, 0, 1], device=device), splits_of([2, 1]).to(device)
    near = Neighbors.from_lists(index, row_splits, 3).masked(index > 0)
    assert [x.tolist() for x in near[:3]] == [[2, 1], [0, 1, 2], []]
    with pytest.raises(RuntimeError, match="keep must hold a bool for each of the 2 edges"):
        near.masked(near.index)
    with pytest.raises(RuntimeError, match="count must be at least 0, got -1"):
        near.cut(-1)


@pytest.mark.parametrize("period", [None, 1, (0.8, None)])
def test_displacements_have_the_distances(period, device):
    points, queries = clouds(device)
    near = radius_search(3 * points, queries, 0.3, period=period)
    assert_matches(near.displacement(3 * points, queries).square().sum(1), near.distance)
    with pytest.raises(RuntimeError, match="must list the 50 points of points"):
        near.displacement(queries, points)


@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
@each_capacity
def test_segment_reduce_takes_a_list(reduce, capacity, device):
    near = radius_search(*clouds(device), 0.1, capacity=capacity)
    used = int(near.row_splits[-1])
    values = torch.randn(len(near.index), 3, device=device, dtype=torch.float64)
    values[used:] = float("nan")
    values.requires_grad_()
    ours = segment_reduce(values, near, reduce)
    theirs = references.segment_reduce(values[:used], near.row_splits, reduce)
    assert_matches(ours, theirs)
    assert_matches(*(torch.autograd.grad(x.square().sum(), values)[0] for x in (ours, theirs)))
    with pytest.raises(RuntimeError, match="a row for each of the list's"):
        segment_reduce(values[1:], near)
    with pytest.raises(RuntimeError, match="a tensor or a Neighbors, got a list"):
        segment_reduce(values, [0, len(values)])


class Layers(torch.nn.Module):
    """All three on one search, with no extent."""

    def __init__(self, capacity):
        super().__init__()
        self.capacity = capacity
        self.there = nn.ContinuousConv(2, 3, (3, 3))
        self.back = nn.ContinuousConvTranspose(3, 2, (3, 3))
        self.forces = nn.MomentumConservingConv(2, 2, (4, 4))

    def forward(self, features, points):
        near = radius_search(points, points, 0.2, capacity=self.capacity)
        hidden = self.there(features, points, points, neighbors=near)
        hidden = self.back(hidden, points, points, neighbors=near)
        out = self.forces(hidden, points, neighbors=near)
        return out + segment_reduce(near.distance, near, "max").unsqueeze(1)


@each_capacity
@pytest.mark.parametrize("convert", [pickled, scripted, compiled, exported])
def test_extents_default_to_twice_the_radius(convert, capacity, device):
    torch.compiler.reset()
    model = Layers(capacity).to(device)
    features, points = torch.rand(2, 80, 2, device=device).unbind()
    hidden = model.back(model.there(features, points, points, 0.4), points, points, 0.4)
    near = radius_search(points, points, 0.2)
    farthest = segment_reduce(near.distance, near.row_splits, "max")
    expected = model.forces(hidden, points, 0.4) + farthest[:, None]
    assert_matches(convert(model, (features, points))(features, points), expected)


def test_a_radius_for_each_query_goes_with_it(device):
    points, queries = clouds(device)
    radius = (0.1 + torch.rand(50, device=device) / 5).requires_grad_()
    near = pickled(radius_search(points, queries, radius.detach())).to("cpu").to(device)
    there = nn.ContinuousConv(2, 2, (3, 3), device=device, dtype=torch.float64)
    back = nn.ContinuousConvTranspose(2, 2, (3, 3), device=device, dtype=torch.float64)
    extents, inverse = 2 * radius.double(), invert_neighbors(near.cut(99))[0]
    assert_matches(
        there(points, points, queries, None, near), there(points, points, queries, extents)
    )
    assert_matches(
        back(queries, queries, points, None, inverse), back(queries, queries, points, extents)
    )
    with pytest.raises(RuntimeError, match="belong to the other cloud"):
        back(points, points, queries, None, near)
    with pytest.raises(RuntimeError, match="belong to the other cloud"):
        there(queries, queries, points, None, inverse)

    near = radius_search(points, queries, radius)
    outputs = [there(points, points, queries, given, near) for given in (None, extents)]
    assert_matches(*(torch.autograd.grad(out.sum(), radius)[0] for out in outputs))


def test_a_list_keeps_the_radius_that_it_was_made_with(device):
    points, radius = torch.rand(30, 3, device=device), torch.tensor(0.25, device=device)
    near, layer = radius_search(points, points, radius), nn.ContinuousConv(3, 2, 3, device=device)
    radius.zero_()
    assert_matches(
        layer(points, points, points, None, near), layer(points, points, points, np.float32(0.5))
    )


def test_extents_need_a_radius():
    points, layer = torch.rand(9, 3), nn.ContinuousConv(3, 2, 3)
    with pytest.raises(RuntimeError, match="come from no radius search"):
        layer(points, points, points, neighbors=knn_search(points, points, 2))
    with pytest.raises(RuntimeError, match="got neither"):
        layer(points, points, points)


@pytest.mark.parametrize("options", [{}, {"exclude_self": True}, {"period": 1, "capacity": 9000}])
def test_momentum_is_conserved_on_a_shared_search(options, device):
    points = torch.rand(200, 2, device=device, dtype=torch.float64)
    points[1] = points[0]
    layer = nn.MomentumConservingConv(2, 2, (4, 4), device=device, dtype=torch.float64)
    features = torch.randn_like(points)
    out = layer(features, points, neighbors=radius_search(points, points, 0.2, **options))
    assert_matches(out, layer(features, points, 0.4, period=options.get("period")))
    assert out.sum(0).abs().max() < 1e-12 * out.abs().sum()


def test_momentum_refuses_lists_that_may_be_lopsided():
    points, layer = torch.rand(20, 3), nn.MomentumConservingConv(3, 3, 4)
    near = radius_search(points, points, 0.5)
    for other in (
        knn_search(points, points, 3),
        radius_search(points, points.flip(0), 0.5),
        radius_search(points, points, torch.rand(20)),
        radius_search(points, points, 0.5, max_neighbors=3),
        radius_search(points, points, 0.5, "L2", False, splits_of([5, 15]), splits_of([9, 11])),
        near.masked(near.index < rows_of(near.row_splits)),
        near.cut(3),
    ):
        with pytest.raises(RuntimeError, match="known to be symmetric"):
            layer(points, points, 1.0, neighbors=other)
