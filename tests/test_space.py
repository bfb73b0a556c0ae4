"""Clouds of one and two dimensions, and periodic boxes."""

import itertools
import math
import random

import pytest
import references
import torch
from conversions import scripted
from references import assert_matches, sorted_rows, splits_of

import torch_ops
from torch_ops import Neighbors, continuous_conv, invert_neighbors, knn_search, radius_search

each_dimension = pytest.mark.parametrize("dimensions", [1, 2, 3])


def as_lists(found):
    return found.distance.cpu(), found.index.cpu(), found.row_splits.cpu()


def assert_same_lists(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=0, atol=0)


@pytest.mark.seeds(24)
def test_random_periodic_search(seed, device):
    """Multiples of 1/64 are exact in float32, so ties and points on the radius are common."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dimensions, metric = rng.randint(1, 3), rng.choice(["L1", "L2", "Linf"])
    reach, dtype = rng.choice([64, 640]), rng.choice([torch.float32, torch.float64])
    points, queries = (
        torch.randint(-reach, reach, (n, dimensions)).to(dtype) / 64
        for n in (rng.choice([1, 40, 1500]), 50)
    )
    period = [rng.choice([0, math.inf, 0.75, 1, 1.5]) for _ in range(dimensions)]
    clouds = points.to(device), queries.to(device)
    reference = (points, queries, torch.tensor(period))
    assert_same_lists(
        sorted_rows(*as_lists(radius_search(*clouds, 0.25, metric, period=period))),
        references.periodic_search(*reference, 0.25, metric=metric),
    )
    k = rng.choice([3, 40, 128, 150])
    assert_same_lists(
        as_lists(knn_search(*clouds, k, metric, period=period)),
        references.periodic_search(*reference, k=k, metric=metric),
    )


@pytest.mark.cuda
@pytest.mark.parametrize("period", [None, (1, None, 1)])
@pytest.mark.parametrize("size", [20_000, 150_000])
def test_groups_of_queries_find_what_the_cpu_does(size, period):
    points, radius = torch.rand(size, 3), torch.rand(size) / 20
    points[:3000] = points[0]
    splits = splits_of([5, 0, size // 2, 70, size // 2 - 75])

    def search(device):
        x, r, s = (tensor.to(device) for tensor in (points, radius, splits))
        return sorted_rows(*as_lists(radius_search(x, x, r, "L2", True, s, s, period)))

    assert_same_lists(search("cuda"), search("cpu"))


def test_an_image_of_the_query_is_ignored(device):
    points = torch.tensor([[0.5], [-0.5], [2.5], [0.625]], device=device)
    assert radius_search(points, points[:1], 0.25, "L1", True, period=1).index.tolist() == [3]


@pytest.mark.parametrize("radius", [0.5, 0.7, math.inf, [0.1, 0.5]])
def test_half_a_period_is_too_far(radius, device):
    points = torch.rand(2, 2, device=device)
    radius = torch.tensor(radius, device=device) if isinstance(radius, list) else radius
    with pytest.raises(RuntimeError, match="radius must be less than half the period, 1, got"):
        radius_search(points, points, radius, period=(None, 1))


@pytest.mark.parametrize("period", [-1, math.nan, (1, -1), (), (1, 1, 1)], ids=str)
def test_bad_periods(period):
    with pytest.raises(RuntimeError, match="period must"):
        radius_search(torch.rand(2, 2), torch.rand(2, 2), 0.1, period=period)


def test_neighbors_carry_their_period(device):
    points, period = torch.rand(9, 2, device=device), torch.tensor([1.0, 2.0])
    near = radius_search(points, points[:4], 0.3, period=period)
    period.fill_(7)
    for same in (near, near.to("cpu"), invert_neighbors(near)[0]):
        assert same.period.tolist() == [1, 2]
    assert near.num_points == 9
    assert radius_search(points, points, 0.3).period is None


@each_dimension
@pytest.mark.parametrize(
    "layer", [torch_ops.nn.ContinuousConv, torch_ops.nn.ContinuousConvTranspose]
)
def test_a_periodic_layer_sees_a_tiled_cloud(layer, dimensions, device):
    options = {"device": device, "dtype": torch.float64}
    layer = layer(3, 2, 4, window="poly6", dimensions=dimensions, **options)
    period = [1.0, 0.0, 1.5][:dimensions]
    points, features = torch.rand(200, dimensions, **options), torch.randn(200, 3, **options)
    out = layer(features, points, points, 0.8, period=period)

    shifts = torch.tensor(list(itertools.product(*({-x, 0, x} for x in period))), **options)
    tiled = (points + shifts[:, None]).flatten(0, 1)
    assert_matches(out, layer(features.repeat(len(shifts), 1), tiled, points, 0.8))
    moved = points + 17.3 + 3 * shifts[torch.randint(len(shifts), (200,))]
    assert_matches(layer(features, moved, moved, 0.8, period=period), out)
    assert_matches(scripted(layer)(features, points, points, 0.8, period=period), out)


def test_a_period_beside_neighbors_is_refused():
    x = torch.rand(5, 3)
    with pytest.raises(RuntimeError, match="pass the period to the search"):
        torch_ops.nn.ContinuousConv(3, 1, 2)(x, x, x, 0.5, radius_search(x, x, 0.25), period=1)


@pytest.mark.parametrize("dimensions", [1, 2])
@pytest.mark.parametrize(
    "mapping", ["identity", "ball_to_cube_radial", "ball_to_cube_volume_preserving"]
)
def test_fewer_dimensions_with_every_gradient(mapping, dimensions, device):
    shapes = (
        (30, 2),
        (*(3, 5)[:dimensions], 2, 3),
        (30, dimensions),
        (7, dimensions),
        (7, dimensions),
        (dimensions,),
    )
    inputs = [torch.rand(shape, dtype=torch.float64, device=device) for shape in shapes]
    inputs[4] += 1
    *first, offset = (x.requires_grad_() for x in inputs)
    near = knn_search(inputs[2].detach(), inputs[3].detach(), 5)
    options = {
        "coordinate_mapping": mapping,
        "interpolation": "linear_border",
        "align_corners": False,
    }
    actual = continuous_conv(*first, near, offset, **options)
    expected = references.continuous_conv(*first, *near[:2], offset, **options)
    assert_matches(actual, expected)
    grads = (torch.autograd.grad(out.square().sum(), inputs) for out in (actual, expected))
    for ours, theirs in zip(*grads, strict=True):
        assert_matches(ours, theirs)


def test_each_cell_gets_an_equal_part_of_the_disc(device):
    axis = (torch.arange(400, device=device) + 0.5) / 200 - 1
    points = torch.cartesian_prod(axis, axis)
    centre = points.new_zeros(1, 2)
    counts = continuous_conv(
        points.new_ones(len(points), 1),
        torch.eye(16, device=device).view(4, 4, 1, 16),
        points,
        centre,
        2,
        radius_search(points, centre, 1),
        coordinate_mapping="ball_to_cube_volume_preserving",
        interpolation="nearest_neighbor",
        align_corners=False,
    )
    assert_matches(counts, torch.full((1, 16), math.pi * 200**2 / 16), 0.01)


# Momentum


@each_dimension
@pytest.mark.parametrize("period", [None, 1])
@pytest.mark.parametrize("mapping", ["identity", "ball_to_cube_volume_preserving"])
def test_momentum_is_conserved_before_and_after_training(mapping, period, dimensions, device):
    layer = torch_ops.nn.MomentumConservingConv(
        3, 2, (4, 3, 2)[:dimensions], mapping, period is None, "poly6", device
    )
    points, features = (
        torch.rand(300, dimensions, device=device),
        torch.randn(300, 3, device=device),
    )
    points[1] = points[0]
    splits = splits_of([100, 0, 200]).to(device)
    optimiser = torch.optim.Adam(layer.parameters(), 0.05)
    before = layer.weight.detach().clone()
    for _ in range(5):
        out = layer(features, points, 0.6, splits, period)
        assert out.abs().max() > 0.01
        for cloud in out.split([100, 200]):
            assert cloud.sum(0).abs().max() < 1e-6 * cloud.abs().sum()
        optimiser.zero_grad()
        (out - 1).square().mean().backward()  # asks for what it must not give
        optimiser.step()
    assert not torch.equal(layer.weight, before)


def test_the_momentum_layers_formula(device):
    layer = torch_ops.nn.MomentumConservingConv(3, 2, (4, 3), device=device, dtype=torch.float64)
    points, features = (torch.rand(40, n, device=device, dtype=torch.float64) for n in (2, 3))
    near = radius_search(points, points, 0.3)
    j, i = near.to_edge_index()
    filters = (layer.weight - layer.weight.flip(0, 1)) / 2
    edges = torch.arange(len(j), device=device)
    expected = references.continuous_conv(
        features[i] + features[j], filters, points[j], points, 0.6, edges, near.row_splits
    )
    assert_matches(layer(features, points, 0.6), expected)
    assert_matches(scripted(layer)(features, points, 0.6), expected)


# PyG's conventions


def test_batch_vectors(device):
    batch = torch.tensor([0, 0, 2, 2, 2], device=device)
    assert torch_ops.batch_to_row_splits(batch).tolist() == [0, 2, 2, 5]
    assert torch_ops.batch_to_row_splits(batch.int(), 4).tolist() == [0, 2, 2, 5, 5]
    assert torch_ops.batch_to_row_splits(batch[:0]).tolist() == [0]
    assert torch_ops.batch_to_row_splits(batch[:0], 2).tolist() == [0, 0, 0]
    for bad in ((batch.flip(0),), (batch - 1,), (batch, 2), (batch.float(),), (batch[None],)):
        with pytest.raises(RuntimeError, match="batch must be"):
            torch_ops.batch_to_row_splits(*bad)


def test_edge_index(device):
    edge_index = torch.tensor([[4, 1, 0, 3], [2, 0, 2, 0]], device=device)
    near = Neighbors.from_edge_index(edge_index, 5, 4)
    assert (near.index.tolist(), near.row_splits.tolist()) == ([1, 3, 4, 0], [0, 2, 2, 4, 4])
    assert near.to_edge_index().tolist() == [[1, 3, 4, 0], [0, 0, 2, 2]]
    assert len(Neighbors.from_edge_index(edge_index, 5).row_splits) == 6
    for bad in ((edge_index, 4, 4), (edge_index, 5, 2), (edge_index.T, 5), (-edge_index, 5)):
        with pytest.raises(RuntimeError, match="index"):
            Neighbors.from_edge_index(*bad)
