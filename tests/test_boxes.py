"""A periodic box for each cloud, against one search and one convolution for each."""

import random

import pytest
import torch
from references import assert_matches, splits_of

from torch_ops import Neighbors, invert_neighbors, knn_search, nn, radius_search

POINTS, QUERIES = [70, 0, 40, 1, 90], [50, 3, 0, 20, 90]


def batch(device, axes=3, dtype=torch.float64):
    period = 0.7 + torch.rand(len(POINTS), axes, dtype=dtype)
    period[0, 0], period[3, -1] = 0, float("inf")
    clouds = [3 * torch.rand(sum(sizes), axes, dtype=dtype) - 1 for sizes in (POINTS, QUERIES)]
    return [x.to(device) for x in (*clouds, period, splits_of(POINTS), splits_of(QUERIES))]


def each_cloud(points, queries, period):
    return zip(points.split(POINTS), queries.split(QUERIES), period, strict=True)


@pytest.mark.seeds(12)
def test_searches(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    axes, dtype = rng.choice([1, 2, 3]), rng.choice([torch.float32, torch.float64])
    points, queries, period, *splits = batch(device, axes, dtype)
    leaves = [x.requires_grad_() for x in (points, queries, period)]
    search, bound = rng.choice([(radius_search, 0.3), (knn_search, 6)])
    metric = rng.choice(["L1", "L2", "Linf"])
    found = search(points, queries, bound, metric, False, *splits, period)
    alone = [search(p, q, bound, metric, period=box) for p, q, box in each_cloud(*leaves)]

    assert torch.equal(found.period, period)
    index = [near.index + first for near, first in zip(alone, splits[0], strict=False)]
    assert torch.equal(found.index, torch.cat(index))
    assert torch.equal(found.row_splits.diff(), torch.cat([x.row_splits.diff() for x in alone]))
    assert torch.equal(found.distance, torch.cat([near.distance for near in alone]))
    vectors = [
        x.displacement(p, q) for x, (p, q, _) in zip(alone, each_cloud(*leaves), strict=True)
    ]
    assert torch.equal(found.displacement(points, queries), torch.cat(vectors))
    inverse, edges = invert_neighbors(found)
    assert torch.equal(inverse.displacement(queries, points), -torch.cat(vectors)[edges])
    expected = torch.autograd.grad(sum(near.distance.sum() for near in alone), leaves)
    for ours, theirs in zip(
        torch.autograd.grad(found.distance.sum(), leaves), expected, strict=True
    ):
        assert_matches(ours, theirs)


@pytest.mark.parametrize("kind", [nn.ContinuousConv, nn.ContinuousConvTranspose])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("capacity", [None, 5000])
def test_layers(kind, dtype, capacity, device):
    points, queries, period, inp_splits, out_splits = batch(device)
    layer = kind(2, 3, 3, normalize=True, window="poly6", device=device, dtype=dtype)
    features = torch.randn(len(points), 2, device=device, dtype=dtype)
    leaves = [x.requires_grad_() for x in (features, points, queries, period)]
    out = layer(
        features, points, queries, 0.6, None, None, None, inp_splits, out_splits, period, capacity
    )
    parts = zip(features.split(POINTS), each_cloud(points, queries, period), strict=True)
    expected = torch.cat([layer(f, p, q, 0.6, period=box) for f, (p, q, box) in parts])
    results = [[x, *torch.autograd.grad(x.square().sum(), leaves)] for x in (out, expected)]
    for ours, theirs in zip(*results, strict=True):
        assert_matches(ours, theirs, 1e-5 if dtype == torch.float32 else None)


def test_nested_sequences(device):
    points = torch.tensor([[0.0, 0], [0.9, 0]] * 2, device=device)
    splits = torch.tensor([0, 2, 4], device=device)
    found = radius_search(points, points, 0.2, "L2", True, splits, splits, [(1, None), (2, 2)])
    assert found.row_splits.tolist() == [0, 1, 2, 2, 2]


def test_refusals(device):
    points, queries, period, *splits = batch(device)

    def search(period):
        return radius_search(points, queries, 0.3, "L2", False, *splits, period)

    with pytest.raises(RuntimeError, match=r"period must have shape \[5, 3\]"):
        search(period[:4])
    with pytest.raises(RuntimeError, match="as many lengths for each cloud"):
        search([[1, 1, 1], [1, 1]])
    with pytest.raises(RuntimeError, match="Only a search takes a period for each cloud"):
        Neighbors.from_lists(splits[0][:1], splits[0].new_tensor([0, 1]), 1, period)
    period[4, 1] = 0.5
    with pytest.raises(RuntimeError, match=r"less than half the period, 0\.5, got 0\.3"):
        search(period)
    period[4, 1] = -1
    with pytest.raises(RuntimeError, match=r"period\[4, 1\] is -1"):
        search(period)
