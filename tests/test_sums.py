"""Rows of any length, and windows up to their rim."""

import pytest
import references
import torch
from references import WINDOWS, assert_matches, splits_of
from test_continuous_conv import (
    OPERANDS,
    assert_right,
    both_directions,
    ours,
    placed,
    problem,
    results,
)

import torch_ops
from torch_ops import CsrMatrix, kernel_choices, nn

# For each kernel of the GPU, a filter that it takes.
FILTERS = {
    "narrow": (1, 1, 1, 1, 1),
    "fused": (2, 3, 2, 20, 5),
    "table": (2, 2, 2, 16, 2),
    "shared": (1, 7, 9, 2, 5),
}


@pytest.mark.parametrize("kernel", FILTERS)
@pytest.mark.parametrize("length", [100, 1000, 1025, 30_000, 1_000_000])
def test_the_mean_of_ones_is_one(length, kernel, device):
    """Equal terms, whose roundings all go one way."""
    arguments = problem(2, [3, length, 0, 2], FILTERS[kernel], normalize=True)
    for name in OPERANDS:
        arguments[name].fill_(1)
    with kernel_choices([kernel]) as choices:
        out = ours(**placed(arguments, device))
    assert device == "cpu" or f"kernel={kernel}" in choices[0]
    assert_matches(
        out / FILTERS[kernel][3], torch.tensor([1.0, 1, 0, 1])[:, None].expand(out.shape), 2e-6
    )


@both_directions
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16], ids=str
)
@pytest.mark.parametrize("filters", [*FILTERS.values(), (4, 4, 4, 40, 35)], ids=str)
@pytest.mark.parametrize("chunk", [None, 3])
def test_long_rows_among_short_ones(chunk, filters, dtype, transposed, device):
    """With three inputs, the rows of the inverse are long too. Small chunks make several rounds."""
    rows = [5, 1025, 1024, 0, 2047, 1300, 1, 4000]
    arguments = problem(3, rows, filters, transposed=transposed)
    arguments["neighbors_importance"] = torch.rand(sum(rows)) / 100
    with kernel_choices(chunk=chunk):
        assert_right(arguments, device, dtype, [*OPERANDS, "neighbors_importance"])
        assert_right(arguments, device, dtype, ["filters"])


def test_a_nan_stays_in_its_long_row(device):
    arguments = problem(3, [2000, 3000, 4], (2, 2, 2, 3, 2))
    arguments["index"] = torch.arange(3).repeat_interleave(arguments["row_splits"].diff())
    arguments["features"][1, 0] = torch.nan
    assert ours(**placed(arguments, device)).isnan().all(1).tolist() == [False, True, False]


def test_the_filters_gradient_over_a_million_rows(device):
    size = 1_000_000
    arguments = problem(1, torch.ones(size), (1, 1, 1, 1, 1))
    arguments["features"].fill_(0.7)
    _, grad = results(ours, placed(arguments, device), ["filters"], torch.full((size, 1), 0.1))
    assert_matches(grad.flatten(), torch.tensor([0.07 * size]))


@pytest.mark.parametrize("length", [64, 65, 700])
@pytest.mark.parametrize("tiny", ["features", "filters"])
def test_sums_below_the_least_normal_number(tiny, length, device):
    arguments = problem(4, [length, 3], (2, 2, 2, 12, 5))
    for name in ("features", "filters"):
        arguments[name] = (1 + torch.rand_like(arguments[name])) * (1e-40 if name == tiny else 1e30)
    assert_matches(ours(**placed(arguments, device)), references.continuous_conv(**arguments), 1e-4)


def at_the_rim(radii, **options):
    directions = torch.nn.functional.normalize(torch.randn(len(radii), 3), dim=1)
    arguments = problem(len(radii), [len(radii)], (1, 1, 1, 1, 1), extents=2.0, **options)
    positions = directions * torch.tensor(radii)[:, None]
    return arguments | {
        "inp_positions": positions,
        "out_positions": torch.zeros(1, 3),
        "index": torch.arange(len(radii)),
    }


@both_directions
@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("radius", [0.999, 0.99999, 0.9999995])
def test_one_neighbour_at_the_rim_has_the_whole_share(radius, window, transposed, device):
    arguments = at_the_rim([radius], window=window, normalize=True, transposed=transposed)
    for name in OPERANDS:
        arguments[name].fill_(1)
    out, *grads = results(
        ours, placed(arguments, device), ["inp_positions", "out_positions"], torch.ones(1, 1)
    )
    assert_matches(out, torch.ones(1, 1), 1e-6)
    assert all(grad.abs().max() < 1e-6 for grad in grads)


@pytest.mark.parametrize("window", WINDOWS)
def test_neighbours_at_the_rim_share_by_their_windows(window, device):
    assert_right(at_the_rim([0.9999, 0.99993, 0.99995], window=window, normalize=True), device)


@pytest.mark.parametrize("window", WINDOWS)
def test_a_window_keeps_its_digits_at_the_rim(window, device):
    """The position is exact, so only the formula can lose them."""
    arguments = at_the_rim([1.0], window=window)
    arguments["inp_positions"] = torch.tensor([[1 - 2.0**-10, 0, 0]])
    assert_matches(ours(**placed(arguments, device)), references.continuous_conv(**arguments), 1e-3)


@both_directions
@pytest.mark.parametrize("size", [1e-42, 3e38])
def test_importances_of_any_size_are_normalised(size, transposed, device):
    arguments = problem(3, [9, 4], normalize=True, transposed=transposed)
    arguments["neighbors_importance"] = size * (0.5 + torch.rand(13) / 2)
    assert_right(arguments, device, wanted=OPERANDS)


@pytest.mark.parametrize("channels", [1, 3, 40])
@pytest.mark.parametrize("length", [1000, 400_000])
def test_segments(length, channels, device):
    values = torch.full((length + 2, channels), 0.1, device=device)
    sums = torch_ops.segment_reduce(values, splits_of([2, length]).to(device))
    assert_matches(sums[1], torch.full((channels,), 0.1 * length), 2e-7)


@pytest.mark.parametrize("kind", [CsrMatrix, lambda dense: nn.SparseLinear(dense, bias=False)])
@pytest.mark.parametrize("shape", [(2, 1300), (3000, 2000), (300, 60_000), (1, 2_000_000)], ids=str)
def test_sparse_rows(shape, kind, device):
    dense = torch.zeros(shape, device=device)
    dense[:: max(1, shape[0] // 3)] = 0.1
    product, x = kind(dense), torch.full(shape[1:], 0.7, device=device)
    assert_matches(
        product(x) if callable(product) else product @ x, dense.double() @ x.double(), 3e-6
    )


@pytest.mark.parametrize("batch", [513, 500_000])
def test_the_values_gradient_over_a_large_batch(batch, device):
    layer = nn.SparseLinear(torch.eye(2), bias=False, device=device)
    layer(torch.full((batch, 2), 0.7, device=device)).backward(
        torch.full((batch, 2), 0.1, device=device)
    )
    assert_matches(layer.values.grad, torch.full((2,), 0.07 * batch), 2e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_quantized_layers_backward_sums_in_float32(dtype, device):
    """The weights would underflow in float16, and the sum's halves cancel."""
    linear = torch.nn.Linear(8, 16_384, device=device)
    linear.weight.data.fill_(2.0**-30)
    grad = torch.full((2, 16_384), 4096.0, dtype=dtype, device=device)
    grad[:, 8200:] *= -1
    x = torch.ones(2, 8, dtype=dtype, device=device, requires_grad=True)
    nn.QuantizedLinear.from_float(linear)(x).backward(grad)
    assert_matches(x.grad, torch.full((2, 8), 16 * 4096 * 2.0**-30))


@pytest.mark.parametrize("outputs", [16_000, 300_000])
def test_the_quantized_layers_backward_over_many_outputs(outputs, device):
    layer = nn.QuantizedLinear(8, outputs, device=device)
    layer.weight.fill_(100), layer.scale.fill_(0.001)
    x = torch.ones(1, 8, device=device, requires_grad=True)
    layer(x).sum().backward()
    assert_matches(x.grad, torch.full((1, 8), 0.1 * outputs), 1e-5)
