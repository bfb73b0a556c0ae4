"""Overflow and underflow give the right result or an error, and float64 stays float64."""

import numpy as np
import pytest
import references
import scipy.sparse
import torch
from references import assert_matches, sorted_rows, splits_of
from test_neighbors import METRICS, parts

import torch_ops
import torch_ops.open3d as ml3d
from torch_ops import (
    CsrMatrix,
    dequantize,
    knn_search,
    nn,
    quantize,
    quantized_inner_product,
    radius_search,
)


@pytest.mark.parametrize("scale", [1e21, 1e-25])
def test_each_of_three_points_finds_only_itself(scale, device):
    points = torch.tensor([[0.0], [3], [9]], device=device) * scale
    assert radius_search(points, points, scale).index.tolist() == [0, 1, 2]
    assert radius_search(points, points, 0).index.tolist() == [0, 1, 2]
    assert knn_search(points, points, 3).index.tolist() == [0, 1, 2, 1, 0, 2, 2, 1, 0]


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("scale", [1e-40, 1e-23, 1e19, 1e25, 3e38])
def test_float32_searches_find_what_float64_does(metric, scale, device):
    points = ((torch.rand(100, 3, dtype=torch.float64) * 2 - 1) * scale).float()
    exact, cloud = points.double(), points.to(device)
    radius = torch.tensor(scale / 2).item()
    found = sorted_rows(*parts(radius_search(cloud, cloud, radius, metric, True)))
    assert_matches(found[1], references.search(exact, exact, radius, None, metric, True)[1])
    nearest = knn_search(cloud, cloud, 60, metric).index.cpu()
    true_distance = references.norm(exact[nearest] - exact.repeat_interleave(60, 0), metric)
    assert_matches(true_distance, references.search(exact, exact, k=60, metric=metric)[0], 1e-6)


def test_an_outlier_changes_no_other_row(device):
    points = torch.rand(200, 3, device=device)
    with_outliers = torch.cat(
        [points, points.new_tensor([[1e30, 0, 0], [3e30, 0, 0], [4e30, 0, 0]])]
    )
    found = knn_search(with_outliers, with_outliers, 2)
    assert torch.equal(found.distance[:400], knn_search(points, points, 2).distance)
    assert found.index[402:].tolist() == [201, 202, 202, 201]


@pytest.mark.parametrize("scale", [1e160, 1e-170])
def test_float64_searches_raise(scale, device):
    points = torch.tensor([[0.0], [3], [9]], dtype=torch.float64, device=device) * scale
    for search in (
        lambda: radius_search(points, points, scale),
        lambda: knn_search(points, points, 2),
    ):
        with pytest.raises(RuntimeError, match="within the range of float64"):
            search()


@pytest.mark.parametrize("extent", [1e-45, 1e50])
def test_an_extent_beyond_float32_raises(extent):
    points = torch.zeros(2, 3)
    with pytest.raises(RuntimeError, match="extents must be within the range of float32"):
        nn.ContinuousConv(3, 1, 2)(points, points, points, extent)


def test_repeated_integers_add_up_without_wrapping(device):
    places = np.zeros(200, int)
    from_scipy = scipy.sparse.coo_array((np.ones(200, np.int8), (places, places)), (1, 1))
    assert (CsrMatrix(from_scipy) @ torch.ones(1)).item() == 200 and from_scipy.nnz == 200
    index = torch.zeros(2, 3000, dtype=torch.int64, device=device)
    for dtype in (torch.int8, torch.uint8, torch.float16):
        values, x = (
            torch.ones(3000, dtype=dtype, device=device),
            torch.ones(1, device=device).half(),
        )
        assert (CsrMatrix(torch.sparse_coo_tensor(index, values)) @ x).item() == 3000
        assert (CsrMatrix.from_coo(*index, values, (1, 1)) @ x).item() == 3000


def test_large_integers_beside_a_float16_vector(device):
    matrix = CsrMatrix(torch.tensor([[1_000_001, -1_000_000]], device=device))
    assert (matrix @ torch.ones(2, dtype=torch.float16, device=device)).item() == 1


def test_segments(device):
    splits = splits_of([3, 1]).to(device)
    assert_matches(
        torch_ops.segment_reduce(torch.full((4,), 3e38, device=device), splits, "mean"),
        torch.full((2,), 3e38),
    )
    large = torch.tensor([2**62, 2**62, -(2**62), 5], device=device)
    assert torch_ops.segment_reduce(large, splits).tolist() == [2**62, 5]
    with pytest.raises(RuntimeError, match="must fit in int64"):
        torch_ops.segment_reduce(large.abs(), splits)
    assert torch_ops.segment_reduce(large.abs(), splits, check=False).tolist() == [-(2**63), 5]


@pytest.mark.parametrize("pixels", [[2**63, 0], [2**62, 2**62], [2**64 - 1, 2]], ids=str)
def test_uint64_images(pixels, device):
    image = torch.tensor([pixels], dtype=torch.uint64, device=device)
    with pytest.raises(RuntimeError, match="must fit in int64") as error:
        torch_ops.integral_image(image)
    assert "wrap" not in str(error.value)
    assert torch_ops.integral_image(image, torch.float64)[0, 1].item() == float(sum(pixels))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
def test_quantize_divides_as_numpy_does(dtype, device):
    x = (torch.arange(-12_700, 12_701, dtype=torch.float64) / 1000).to(dtype)
    real = x.to(torch.promote_types(dtype, torch.float32)).numpy()
    for scale in (0.1, torch.tensor(0.1, dtype=torch.float64, device=device)):
        assert np.array_equal(
            quantize(x.to(device), scale)[0].cpu(), np.rint(real / real.dtype.type(0.1))
        )
    rows = np.resize(real, (50, 503))
    values, scale, _ = quantize(torch.from_numpy(rows).to(device, dtype))
    expected = abs(rows).max(1) / rows.dtype.type(127)
    assert np.array_equal(scale.cpu(), expected) and np.array_equal(
        values.cpu(), np.rint(rows / expected[:, None])
    )


@pytest.mark.cuda
@pytest.mark.parametrize(
    "options", [{"per": "tensor"}, {"bits": 4, "group_size": 7}, {"dtype": torch.uint8}], ids=str
)
def test_both_devices_quantize_alike(options):
    x = torch.randint(-500, 500, (3000, 30)) / 10
    for on_gpu, on_cpu in zip(quantize(x.cuda(), **options), quantize(x, **options), strict=True):
        assert torch.equal(on_gpu.cpu(), on_cpu)


@pytest.mark.parametrize("bad", [0.0, float("nan"), float("inf"), 1e-60])
def test_a_scale_that_cannot_divide_raises(bad, device):
    x = torch.ones(2, 4, device=device)
    for scale in (
        bad,
        torch.tensor([1, bad], device=device),
        torch.tensor([[1, 1], [1, bad]], device=device),
    ):
        with pytest.raises(RuntimeError, match="scale must be finite and not 0"):
            quantize(x, scale, group_size=2)


@pytest.mark.cuda
def test_a_graph_marks_what_it_cannot_refuse():
    x = torch.tensor([[1, 2, 3, 4], [1, 9, 3, 4]], device="cuda")
    scale, zero = torch.tensor([1.0, 0], device="cuda"), torch.tensor([0, 300], device="cuda")
    far = torch.tensor([[0.0], [1e30]], device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        packed, (values, _, _) = torch_ops.pack_int4(x), quantize(x.float(), scale)
        product = quantized_inner_product(x.char(), x.char(), b_zero_point=zero)
        distance = knn_search(far, far, 2).distance
    graph.replay()
    assert packed.tolist() == [[0x21, 0x43], [-128, 0x43]]
    assert values.tolist() == [[1, 2, 3, 4], [-128] * 4]
    assert (product == -(2**31)).all() and distance.isnan().tolist() == [False, True] * 2


def test_float64_stays_float64(device):
    x = torch.randn(3, 8, dtype=torch.float64, device=device) * 1e100
    for options in ({"per": "tensor"}, {}, {"scale": 1e99}):
        values, scale, zero_point = quantize(x, **options)
        restored = dequantize(values, scale, zero_point)
        assert restored.dtype == torch.float64 and (restored - x).abs().max() <= 0.501 * scale.max()
        out = quantized_inner_product(values, values, a_scale=scale, b_scale=scale)
        assert out.dtype == torch.float64
        assert_matches(out, restored @ restored.T)
    assert dequantize(*quantize(x.clamp(-1, 1).float(), 0.1)).dtype == torch.float32


def test_scales_that_cancel(device):
    a = torch.full((1, 1000), 100, dtype=torch.int8, device=device)
    for a_scale, b_scale in ((1e-50, 1e50), (1e-37, 1e37)):
        assert_matches(
            quantized_inner_product(a, a, a_scale=a_scale, b_scale=b_scale), torch.tensor([[1e7]])
        )


def test_wide_integers_keep_their_difference(device):
    values = torch.tensor([2**30 + 1, 2**30 + 3], dtype=torch.int32, device=device)
    assert dequantize(values, 0.5, 2**30).tolist() == [0.5, 1.5]


@pytest.mark.parametrize("size", [1e60, 1e-60])
def test_float64_weights_beyond_the_scales_range_raise(size):
    linear = torch.nn.Linear(4, 4, dtype=torch.float64)
    linear.weight.data *= size
    with pytest.raises(RuntimeError, match="within the range of float32"):
        nn.QuantizedLinear.from_float(linear)


@pytest.mark.parametrize("scale", [1e-25, 3e21])
@pytest.mark.parametrize("shape", [(), (3,)], ids=str)
def test_open3d_at_extreme_scales(shape, scale, device):
    points = torch.tensor([[0.0, 0, 0], [3, 0, 0], [1, 0, 0]], device=device)
    radii = torch.full(shape, 1.5, device=device)
    found = ml3d.layers.RadiusSearch()(scale * points, scale * points, scale * radii.expand(3))
    assert found.neighbors_row_splits.tolist() == [0, 2, 3, 5]
    layer = ml3d.layers.ContinuousConv(3, 2, [3, 3, 3], window_function=lambda r: 1 - r).to(device)
    assert_matches(*(layer(points, s * points, s * points, 2 * s * radii) for s in (scale, 1)))


def test_repeated_floats_keep_their_digits(device):
    places, values = np.zeros(100_000, int), np.full(100_000, 0.1, np.float32)
    index = torch.zeros(2, len(places), dtype=torch.int64)
    for matrix in (
        scipy.sparse.coo_array((values, (places, places)), (1, 1)),
        torch.sparse_coo_tensor(index, values, (1, 1), device=device),
    ):
        product = CsrMatrix(matrix).to(device) @ torch.ones(1, device=device)
        assert product.dtype == torch.float32 and product.item() == pytest.approx(1e4, rel=1e-6)
