import copy

import pytest
import references
import torch
from conversions import compiled, exported, pickled, scripted
from references import assert_matches

from torch_ops import Neighbors, nn, radius_search

each_layer = pytest.mark.parametrize("kind", [nn.ContinuousConv, nn.ContinuousConvTranspose])


def cloud(device, inputs=40, outputs=25):
    return (
        torch.randn(inputs, 4, device=device),
        torch.rand(inputs, 3, device=device),
        torch.rand(outputs, 3, device=device),
    )


@each_layer
@pytest.mark.parametrize("by_point", [False, True])
def test_searches_within_half_the_extent(kind, by_point, device):
    options = {"normalize": True, "window": "linear", "align_corners": False}
    layer = kind(4, 5, (2, 3, 4), offset=(0.1, 0.2, 0.3), device=device, **options)
    features, inputs, outputs = cloud(device)
    transposed = kind is nn.ContinuousConvTranspose
    extents = 0.8 + torch.rand(40 if transposed else 25, device=device) if by_point else 0.9
    # The window is 0 outside the ball, so a list of all pairs gives the same sums.
    index, row_splits = (
        torch.arange(40, device=device).repeat(25),
        torch.arange(26, device=device) * 40,
    )
    expected = references.continuous_conv(
        features,
        layer.weight,
        inputs,
        outputs,
        extents,
        index,
        row_splits,
        layer.offset,
        transposed=transposed,
        **options,
    )
    assert_matches(layer(features, inputs, outputs, extents), expected + layer.bias)


@each_layer
def test_takes_shared_neighbors(kind, device):
    layer = kind(4, 5, 3, ignore_query_point=True, metric="Linf", device=device)
    features, points, _ = cloud(device)
    neighbors = radius_search(points, points, 0.3, "Linf", True)
    assert torch.equal(
        layer(features, points, points, 0.6, neighbors), layer(features, points, points, 0.6)
    )


@each_layer
def test_a_batch_is_its_clouds_one_by_one(kind, device):
    layer = kind(4, 5, 3, device=device)
    sizes = [(30, 10), (0, 4), (7, 0), (20, 20)]
    clouds = [cloud(device, *size) for size in sizes]
    inp_splits, out_splits = (
        references.splits_of(column).to(device) for column in zip(*sizes, strict=True)
    )
    batch = [torch.cat(parts) for parts in zip(*clouds, strict=True)]
    out = layer(*batch, 0.8, inp_row_splits=inp_splits, out_row_splits=out_splits)
    assert_matches(out, torch.cat([layer(*one, 0.8) for one in clouds]))


class Network(torch.nn.Module):
    """One layer that searches, and one that is given its neighbours."""

    def __init__(self):
        super().__init__()
        self.down = nn.ContinuousConv(4, 6, 3, window="poly6")
        self.up = nn.ContinuousConvTranspose(6, 2, 2, bias=False, normalize=True)

    def forward(self, features: torch.Tensor, fine: torch.Tensor, coarse: torch.Tensor):
        neighbors: Neighbors = radius_search(coarse, fine, 0.5)
        return self.up(self.down(features, fine, coarse, 0.8).relu(), coarse, fine, 1, neighbors)


def from_state_dict(network, inputs):
    fresh = Network().to(inputs[0].device)
    fresh.load_state_dict(network.state_dict())
    return fresh


@pytest.mark.parametrize("convert", [scripted, pickled, from_state_dict, compiled, exported])
def test_a_converted_network_trains_alike(convert, device):
    network, inputs = Network().to(device), cloud(device)
    other = convert(copy.deepcopy(network), cloud(device))
    outputs = [model(*inputs) for model in (other, network)]
    assert_matches(*outputs)
    for out in outputs:
        out.square().sum().backward()
    for actual, expected in zip(other.parameters(), network.parameters(), strict=True):
        assert_matches(actual.grad, expected.grad)


@each_layer
def test_half_precision(kind, device):
    layer, (features, inputs, outputs) = kind(4, 5, 3, device=device), cloud(device)
    expected = layer(features, inputs, outputs, 0.9)
    with torch.autocast(device, torch.bfloat16):
        out = layer(features, inputs, outputs, 0.9)
    assert out.dtype == torch.bfloat16
    assert_matches(out, expected)
    assert_matches(layer.half()(features.half(), inputs, outputs, 0.9), expected)


def test_parameters():
    layer = nn.ContinuousConv(4, 50, (1, 2, 8), dtype=torch.float64, device="meta").to_empty(
        device="cpu"
    )
    layer.reset_parameters()
    shapes = {name: (x.shape, x.dtype) for name, x in layer.state_dict().items()}
    assert shapes == {"weight": ((1, 2, 8, 4, 50), torch.float64), "bias": ((50,), torch.float64)}
    assert 0.12 < layer.weight.abs().max() <= 0.125


def test_repr():
    assert repr(nn.ContinuousConv(4, 5, 3, bias=False, window="poly6")) == (
        "ContinuousConv(4, 5, kernel_size=(3, 3, 3), bias=False, window='poly6')"
    )


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("kernel_size must be", {"kernel_size": (3, 3, 3, 3)}),
        ("kernel_size must be", {"kernel_size": (3, 3), "dimensions": 3}),
        ("window must be one of .* got 'gauss'", {"window": "gauss"}),
        ("needs align_corners=False", {"offset": (0, 0, 1)}),
    ],
)
def test_bad_options(message, options):
    with pytest.raises(ValueError, match=message):
        nn.ContinuousConv(4, 5, **{"kernel_size": 3, **options})
