"""basis_conv, and the layers on it beside the formulas of their papers."""

import math
import random

import pytest
import references
import torch
from references import TOLERANCE, assert_matches, splits_of

from torch_ops import Neighbors, basis_conv, kernel_choices, nn, radius_search

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
ROWS = (0, 1, 15, 16, 17, 64, 65, 200, 3) * 8


def assert_right(count, inputs, outputs, rows, points, dtype, device, scale=1):
    splits = splits_of(rows).to(device)
    index = torch.randint(points, (int(splits[-1]),), device=device)
    shapes = (points, inputs), (count, inputs, outputs), (len(index), count), (len(rows), outputs)
    features, filters, basis, grad = (torch.randn(s, device=device).to(dtype) for s in shapes)
    given = [x.requires_grad_() for x in (features, filters / scale, basis * scale)]
    wide = [x.detach().double().requires_grad_() for x in given]
    out = basis_conv(*given, Neighbors.from_lists(index, splits, points))
    right = references.basis_conv(*wide, index, splits)
    actual = out, *torch.autograd.grad(out, given, grad)
    expected = right, *torch.autograd.grad(right, wide, grad.double())
    for value, other in zip(actual, expected, strict=True):
        assert value.dtype == dtype
        assert_matches(value, other, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (7, 3, 9), (15, 64, 64), (16, 20, 130), (33, 40, 5), (300, 9, 6)], ids=str
)
def test_shapes(shape, dtype, device):
    assert_right(*shape, ROWS, 70, dtype, device)


@pytest.mark.seeds(20)
def test_random_problems(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rows = [rng.choice([0, 1, 5, 45, 140, 1100]) for _ in range(rng.randint(1, 20))] + [8]
    sizes = [rng.randint(1, 50) for _ in range(3)]
    forced = rng.sample(["shared", "full_blocks", "ordered"], rng.randint(0, 2))
    with kernel_choices(forced, rng.choice([None, 5])):
        assert_right(*sizes, rows, rng.choice([2, 90, 9000]), rng.choice(FLOATS), device)


@pytest.mark.parametrize("scale", [1e-33, 1e-20, 1e20])
def test_a_basis_of_any_magnitude(scale, device):
    assert_right(15, 12, 10, ROWS, 70, torch.float32, device, scale)


def test_a_nan_in_the_basis_stays_in_its_row(device):
    near = Neighbors.from_lists(torch.arange(6, device=device), splits_of([2, 1, 3]).to(device), 6)
    basis = torch.rand(6, 5, device=device)
    basis[0, 0] = torch.nan
    out = basis_conv(
        torch.rand(6, 8, device=device), torch.rand(5, 8, 8, device=device), basis, near
    )
    assert out.isnan().any(1).tolist() == [True, False, False]


def kernel_point_influences(layer, d, radius):
    """Equation 3 of Thomas et al., with the influence in the cloud's units."""
    distances = (d[:, :, None] - radius * layer.kernel_points).norm(dim=3)
    return (1 - distances / (layer.influence * radius)).relu()


def fourier_terms(layer, d, radius):
    def term(n, x):
        if n == 0:
            return torch.ones_like(x) / math.sqrt(2 * math.pi)
        wave = torch.cos if n % 2 else torch.sin
        return wave((n + 1) // 2 * math.pi * x) / math.sqrt(math.pi)

    # The first axis of the weight is the last of the positions.
    orders = torch.cartesian_prod(*map(torch.arange, layer.kernel_size)).view(-1, d.size(2))
    q = (d / radius).flip(2).unbind(2)
    return torch.stack([math.prod(map(term, row, q)) for row in orders.tolist()], 2)


def over_all_pairs(layer, features, points, queries, radius, period):
    d = points - queries[:, None]
    d = d if period is None else references.nearest_image(d, torch.tensor(period))
    basis = (kernel_point_influences if isinstance(layer, nn.KPConv) else fourier_terms)(
        layer, d, radius
    )
    square = d.square().sum(2, keepdim=True) / radius**2
    weight = (square <= 1) * ((1 - square) ** 3 if layer.window else 1)
    filters = layer.weight.flatten(0, -3)
    return torch.einsum("ijk,ja,kab->ib", weight * basis, features, filters) + layer.bias


@pytest.mark.parametrize("period", [None, 1.0])
@pytest.mark.parametrize("window", [None, "poly6"])
@pytest.mark.parametrize("dimensions", [1, 2, 3])
@pytest.mark.parametrize("kind", ["KPConv", "FourierConv"])
def test_layers_and_their_forces(kind, dimensions, window, period, device):
    size = 7 if kind == "KPConv" else (5, 2, 4)[:dimensions]
    like = {"device": device, "dtype": torch.float64}
    layer = getattr(nn, kind)(3, 4, size, window=window, dimensions=dimensions, **like)
    features, radius = torch.randn(40, 3, **like), torch.tensor(0.35, **like).requires_grad_()
    points, queries = (torch.rand(n, dimensions, **like).requires_grad_() for n in (40, 25))

    def derivatives(out):
        firsts = torch.autograd.grad(out.sin().sum(), (points, queries, radius), create_graph=True)
        loss = sum(x.square().sum() for x in firsts)
        return out, *firsts, *torch.autograd.grad(loss, (layer.weight, points, radius))

    actual = derivatives(layer(features, points, queries, 2 * radius, period=period))
    expected = derivatives(over_all_pairs(layer, features, points, queries, radius, period))
    for value, right in zip(actual, expected, strict=True):
        assert_matches(value, right, 1e-9)


@pytest.mark.parametrize("kind", [nn.KPConv, nn.FourierConv])
def test_layers_take_what_continuous_conv_does(kind, device):
    layer = kind(3, 4, 3, device=device)
    features, points = torch.randn(60, 3, device=device), torch.rand(60, 3, device=device)
    points = (points * 1024).round() / 1024
    out, near = layer(features, points, points, 0.6), radius_search(points, points, 0.3)
    far, each = points.double() + 2**22, torch.full((60,), 0.6, device=device)
    assert_matches(layer(features, points, points, neighbors=near), out)
    assert_matches(layer(features, points, points, each), out)
    assert_matches(layer(features, points, points, each[:, None].expand(60, 3), near), out)
    assert_matches(layer(features, points, points, 0.6, capacity=3000), out)
    assert_matches(layer(features, far, far, 0.6), out)
    doubled = layer(features, points, points, 0.6, near, torch.full_like(near.distance, 2))
    assert_matches(doubled + layer.bias, 2 * out)
    with torch.autocast(device, torch.bfloat16):
        narrow = layer(features, points, points, 0.6)
    assert narrow.dtype == torch.bfloat16
    assert_matches(narrow, out)

    leaf = points.clone().requires_grad_()
    (forces,) = torch.autograd.grad(layer(features, leaf, leaf, 0.6).sum(), leaf, create_graph=True)
    assert torch.autograd.grad(forces.square().sum(), leaf)[0].isfinite().all()
    with pytest.raises(RuntimeError, match=r"inp_positions must have shape \[N, 3\]"):
        layer(features, points[:, :2], points[:, :2], 0.6)
    with pytest.raises(RuntimeError, match=r"extents must be a number or .* \[7\]"):
        layer(features, points, points, each[:7], near)
    with pytest.raises(RuntimeError, match="must be positive"):
        layer(features, points, points, 0 * each)


def test_generated_kernel_points():
    """Twelve charges around a thirteenth settle on an icosahedron."""
    state = torch.get_rng_state()
    points = nn.KPConv(1, 1, 13, influence=0.5, seed=3, bias=False, device="meta")
    assert torch.equal(state, torch.get_rng_state())
    points.to_empty(device="cpu").reset_parameters()
    centre, *_ = points = points.kernel_points
    assert not centre.any()
    assert_matches(points[1:].norm(dim=1), torch.full((12,), 0.75), 1e-3)
    nearest = torch.cdist(points[1:], points[1:]).sort().values[:, 1:6]
    assert_matches(nearest, torch.full((12, 5), 0.75 / math.sin(2 * math.pi / 5)), 1e-2)
    assert torch.equal(nn.KPConv(1, 1, 13, influence=0.5, seed=3).kernel_points, points)
    assert not torch.equal(nn.KPConv(1, 1, 13, influence=0.5, seed=4).kernel_points, points)


def test_given_kernel_points_are_kept_in_the_state_dict():
    layer, other = nn.KPConv(2, 3, [[0.0, 0.1], [0.5, 0.2]]), nn.KPConv(2, 3, 2, dimensions=2)
    other.load_state_dict(layer.state_dict())
    assert other.kernel_points.tolist() == torch.tensor([[0.0, 0.1], [0.5, 0.2]]).tolist()
    for bad in (0, 2000, [[0.0] * 4], [[math.nan, 0]], torch.zeros(3)):
        with pytest.raises(ValueError, match="kernel_points must"):
            nn.KPConv(2, 3, bad)
