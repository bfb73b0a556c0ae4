"""Lists with room for a given number of edges, against those that fit exactly."""

import itertools

import pytest
import torch
from references import assert_matches, splits_of, with_capacity
from test_contract import assert_same_bits

import torch_ops
from torch_ops import invert_neighbors, nn, radius_search, segment_reduce

RADIUS = 0.25
CONVOLUTIONS = (torch_ops.continuous_conv, torch_ops.continuous_conv_transpose)


def clouds(device, sizes=(90, 60)):
    return [torch.rand(n, 3, device=device, dtype=torch.float64) for n in sizes]


def parts(near):
    return near.distance, near.index, near.row_splits


@pytest.mark.parametrize("spare", [0, 1, 5000])
@pytest.mark.parametrize("sizes", [(90, 60), (0, 5), (5, 0), (1, 1)])
@pytest.mark.parametrize("options", [{}, {"sort": True}, {"max_neighbors": 3, "period": 1}])
def test_the_edges_come_first(options, sizes, spare, device):
    points, queries = clouds(device, sizes)
    exact = radius_search(points, queries, RADIUS, **options)
    count = len(exact.index)
    near = radius_search(points, queries, RADIUS, **options, capacity=count + spare)
    assert not near.overflowed and not exact.overflowed
    assert_same_bits(parts(near), with_capacity(*parts(exact), count + spare))
    assert torch.equal(near.to_edge_index(), exact.to_edge_index())

    (inverse, edges), (expected, places) = invert_neighbors(near), invert_neighbors(exact)
    assert_same_bits(parts(inverse), with_capacity(*parts(expected), count + spare))
    assert edges.tolist() == [*places.tolist(), *range(count, count + spare)]


def convolve(convolution, points, queries, capacity, fixed, **options):
    """The output, and every gradient and tangent. The spare room's importance is NaN."""
    near = radius_search(points, queries, RADIUS, period=1.0, capacity=capacity)
    by_edge = torch.arange(len(near.index), device=points.device)
    others = queries if convolution is CONVOLUTIONS[1] else points
    leaves = {
        "features": points.cos(),
        "filters": fixed,
        "inp_positions": points,
        "out_positions": queries,
        "extents": points.new_full([1, 3], 2 * RADIUS),
        "offset": points.new_full([3], 0.1),
        "importance": 1 + others[:, 0],
        "by_edge": torch.where(
            by_edge < near.row_splits[-1], 1.0 + by_edge % 3, torch.nan
        ).double(),
    }

    def function(*x):
        return convolution(*x[:5], near, *x[5:], align_corners=False, **options)

    at = tuple(leaves.values())
    out, pull = torch.func.vjp(function, *at)
    *grads, by_edge = pull(torch.ones_like(out))
    tangent = torch.func.jvp(function, at, tuple(x.detach().sin() for x in at))[1]
    return [out, tangent, *grads], by_edge


each_convolution = pytest.mark.parametrize(
    ("convolution", "options"),
    list(
        itertools.product(
            CONVOLUTIONS, [{}, {"normalize": True}, {"normalize": True, "window": "cosine"}]
        )
    ),
)


@each_convolution
@pytest.mark.parametrize("sizes", [(90, 60), (0, 5), (5, 0)])
def test_convolutions_pass_over_spare_room(convolution, options, sizes, device):
    inputs, filters = clouds(device, sizes), torch.randn(3, 3, 3, 3, 2, device=device).double()
    expected, by_edge = convolve(convolution, *inputs, None, filters, **options)
    actual, padded = convolve(convolution, *inputs, len(by_edge) + 700, filters, **options)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_matches(ours, theirs, least_scale=1)
    assert_matches(padded, torch.nn.functional.pad(by_edge, (0, 700)))


def test_spare_room_gives_the_period_no_gradient(device):
    """The root's slope is infinite there."""
    points, period = clouds(device)[0], torch.ones(3, device=device).double().requires_grad_()

    def gradient(capacity):
        near = radius_search(
            points, points, RADIUS, period=period, exclude_self=True, capacity=capacity
        )
        lengths = near.displacement(points, points).square().sum(1).sqrt() + near.distance.sqrt()
        return torch.autograd.grad(segment_reduce(lengths, near).sum(), period)[0]

    assert_matches(gradient(9000), gradient(None))


def short_capacities(exact):
    """Ending inside a row, between two rows, and with no room at all."""
    return [len(exact.index) - 1, int(exact.row_splits[30]), int(exact.row_splits[30]) + 1, 1, 0]


def assert_right_or_nan(actual, expected):
    is_nan = actual.isnan()
    assert is_nan.any()
    assert_matches(torch.where(is_nan, expected, actual), expected, least_scale=1)


@each_convolution
def test_no_edge_is_dropped_silently(convolution, options, device):
    inputs, filters = clouds(device), torch.randn(3, 3, 3, 3, 2, device=device).double()
    expected, _ = convolve(convolution, *inputs, None, filters, **options)
    for capacity in short_capacities(radius_search(*inputs, RADIUS, period=1.0)):
        actual, _ = convolve(convolution, *inputs, capacity, filters, **options)
        for ours, theirs in zip(actual, expected, strict=True):
            assert_right_or_nan(ours, theirs)


def test_an_overflow_reaches_all_that_is_made_from_the_list(device):
    points, queries = (x.requires_grad_() for x in clouds(device))

    def results(near):
        made = [near, near.cut(2), near.masked(near.index % 2 == 0), invert_neighbors(near)[0]]
        sums = [segment_reduce(x.index.double() + 1, x, "max") for x in made]
        sums.append(segment_reduce(near.displacement(points, queries), near))
        values = near.index.double().requires_grad_()
        by_value = torch.autograd.grad(segment_reduce(values, near, "max")[:9].sum(), values)[0]
        sums.append(segment_reduce(by_value, near))
        sums.append(
            torch.func.jvp(lambda x: segment_reduce(x, near, "min"), (values,), (values,))[1]
        )
        return made, [*sums, *torch.autograd.grad(near.distance.sum(), (points, queries))]

    exact = radius_search(points, queries, RADIUS)
    _, expected = results(exact)
    for capacity in short_capacities(exact):
        near = radius_search(points, queries, RADIUS, capacity=capacity)
        assert near.row_splits[-1] == len(exact.index) and near.distance.isnan().all()
        made, actual = results(near)
        assert all(x.overflowed for x in made)
        for ours, theirs in zip(actual, expected, strict=True):
            assert_right_or_nan(ours, theirs)
        with pytest.raises(RuntimeError, match=f"capacity of {capacity} overflowed"):
            near.to_edge_index()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("channels", [(4, 32), (64, 64), (64, 3)])
def test_layers_take_a_capacity(channels, dtype, device):
    points = torch.rand(700, 3, device=device)
    features = torch.randn(700, channels[0], device=device, dtype=dtype, requires_grad=True)
    extents = 0.2 + torch.rand(700, device=device) / 10
    for kind, geometry in (
        (nn.ContinuousConv, (points, points, 0.3)),
        (nn.ContinuousConvTranspose, (points, points, extents)),
        (nn.MomentumConservingConv, (points, 0.3)),
    ):
        layer = kind(*channels, 4, device=device, dtype=dtype)
        exact, roomy, short = (
            [out, *torch.autograd.grad(out.sum(), (features, layer.weight))]
            for out in (layer(features, *geometry, capacity=c) for c in (None, 50_000, 1000))
        )
        for ours, theirs, spoilt in zip(roomy, exact, short, strict=True):
            assert_matches(ours, theirs)
            assert_right_or_nan(spoilt, theirs)
    with pytest.raises(RuntimeError, match="pass the capacity to the search"):
        layer(features, points, neighbors=radius_search(points, points, 0.1), capacity=9)


BAD_INPUT = {
    "points must be finite": lambda x: {"points": x["points"] / 0},
    "queries must be finite": lambda x: {"queries": x["queries"] * torch.nan},
    "radius must be at least 0": lambda x: {"radius": -x["radius"]},
    "less than half the period": lambda x: {"period": x["period"] / 4},
    "period must be positive": lambda x: {"period": -x["period"]},
    r"points_row_splits\[1\]": lambda x: {"points_row_splits": x["points_row_splits"] * 10**6},
    r"queries_row_splits\[0\]": lambda x: {"queries_row_splits": x["queries_row_splits"] - 9},
}


@pytest.mark.parametrize("sort", [False, True])
@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input(message, sort, device):
    """The CPU raises. The GPU does not wait, and so gives NaN."""
    points, queries = clouds(device)
    inputs = {
        "points": points,
        "queries": queries,
        "radius": points.new_full([60], RADIUS),
        "period": points.new_ones(2, 3),
        "points_row_splits": splits_of([40, 50]).to(device),
        "queries_row_splits": splits_of([30, 30]).to(device),
    }
    inputs |= BAD_INPUT[message](inputs)
    if device == "cpu":
        with pytest.raises(RuntimeError, match=message):
            radius_search(**inputs, sort=sort, capacity=5000)
    else:
        near = radius_search(**inputs, sort=sort, capacity=5000)
        assert near.distance.isnan().all() and not near.index.any() and not near.overflowed
        assert segment_reduce(near.index.float(), near).isnan().all()


@pytest.mark.cuda
def test_the_host_never_waits():
    points = torch.rand(3000, 3, device="cuda", requires_grad=True)
    splits, layer = splits_of([1000, 2000]).cuda(), nn.ContinuousConv(3, 8, 4, device="cuda")

    def step():
        near = radius_search(points, points, 0.1, "L2", True, splits, splits, capacity=10**5)
        out = layer(points, points, points, neighbors=near.cut(9))
        torch.autograd.grad(out.sum() + segment_reduce(near.distance, near).sum(), points)

    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
