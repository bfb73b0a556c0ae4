"""Ordinary input is taken, nothing is guessed or ignored, and messages name the cause."""

import numpy as np
import pytest
import references
import scipy.sparse
import torch
from references import assert_matches
from test_contract import assert_same_bits

import torch_ops
import torch_ops.open3d as ml3d
from torch_ops import CsrMatrix, Neighbors, dequantize, nn, quantize, quantized_inner_product

INTEGERS = [getattr(torch, f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)]
each_integer_type = pytest.mark.parametrize("dtype", INTEGERS, ids=str)


def seeded_layer(make, *inputs):
    torch.manual_seed(1)
    return make().to(inputs[0].device)(*inputs)


def calls_with_numbers(device):
    """Each takes what turns a float and an integer into the kind of number under test."""
    p, x = torch.rand(12, 3, device=device), torch.randn(12, 16, device=device)
    near, filters = torch_ops.knn_search(p, p, 3), torch.randn(2, 2, 2, 16, 2, device=device)
    codes, matrix = (9 * x).to(torch.int8), CsrMatrix(x)
    index = torch.arange(12, device=device)
    return {
        "radius": lambda f, i: torch_ops.radius_search(p, p, f(0.5)),
        "k": lambda f, i: torch_ops.knn_search(p, p, i(2)),
        "period": lambda f, i: torch_ops.knn_search(p, p, 2, period=f(10)),
        "periods": lambda f, i: torch_ops.knn_search(p, p, 2, period=[i(1), None, f(0.5)]),
        "extents": lambda f, i: torch_ops.continuous_conv(x, filters, p, p, f(0.5), near),
        "num_points": lambda f, i: Neighbors.from_lists(*near[:2], i(12)),
        "num_queries": lambda f, i: Neighbors.from_edge_index(near.to_edge_index(), 12, i(13)),
        "num_clouds": lambda f, i: torch_ops.batch_to_row_splits(index // 6, i(3)),
        "box_filter": lambda f, i: torch_ops.box_filter(x, i(3)),
        "box_filter_sizes": lambda f, i: torch_ops.box_filter(x, (i(3), i(2))),
        "BoxFilter": lambda f, i: nn.BoxFilter(i(3))(x),
        "quantize": lambda f, i: quantize(x, f(0.5), i(3), bits=i(4)),
        "group_size": lambda f, i: quantize(x, group_size=i(6)),
        "dequantize": lambda f, i: dequantize(codes, f(0.5), i(3)),
        "product": lambda f, i: quantized_inner_product(
            codes, codes, a_scale=f(0.5), b_zero_point=i(3), length=i(16)
        ),
        "hamming_topk": lambda f, i: torch_ops.hamming_topk(codes, codes, i(2)),
        "unpack_bits": lambda f, i: torch_ops.unpack_bits(codes[:, :1].byte(), i(5)),
        "unpack_int4": lambda f, i: torch_ops.unpack_int4(codes, i(31)),
        "matmul_into": lambda f, i: matrix.matmul_into(x[:, 0].clone(), x[0], f(0.5), i(2)),
        "shape": lambda f, i: CsrMatrix.from_coo(index, index, x[:, 0], (i(12), i(12))) @ x,
        "ContinuousConv": lambda f, i: seeded_layer(
            lambda: nn.ContinuousConv(i(16), i(2), i(3), dimensions=i(3)), x, p, p, f(0.5)
        ),
        "MomentumConservingConv": lambda f, i: seeded_layer(
            lambda: nn.MomentumConservingConv(i(16), i(2), (i(2),) * 3), x, p, f(0.5)
        ),
        "QuantizedLinear": lambda f, i: nn.QuantizedLinear(i(16), i(2), bits=i(4), device=device)(
            x
        ),
        "open3d.ContinuousConv": lambda f, i: seeded_layer(
            lambda: ml3d.layers.ContinuousConv(i(16), i(2), [i(3)] * 3), x, p, p, f(0.5)
        ),
        "open3d.FixedRadiusSearch": lambda f, i: ml3d.layers.FixedRadiusSearch()(p, p, f(0.5)),
        "open3d.KNNSearch": lambda f, i: ml3d.layers.KNNSearch()(p, p, i(2)),
    }


each_call = pytest.mark.parametrize("name", calls_with_numbers("cpu"))


@each_call
def test_numpy_scalars(name, device):
    call = calls_with_numbers(device)[name]
    for kinds in (
        (np.float32, np.int64),
        (np.float64, np.uint8),
        (np.float16, np.int32),
        (np.array, np.array),
    ):
        assert_same_bits(call(*kinds), call(float, int))


@each_call
@pytest.mark.parametrize("flag", [bool, np.bool_])
def test_a_flag_is_no_number(name, flag):
    with pytest.raises((TypeError, RuntimeError), match=r"must .* got (the bool|flags)"):
        calls_with_numbers("cpu")[name](flag, flag)


@pytest.mark.parametrize(
    "period", [[True, True, False], np.array([True] * 3), torch.ones(3) > 0], ids=repr
)
def test_flags_are_no_period(period):
    points = torch.rand(5, 3)
    with pytest.raises(RuntimeError, match="period must hold the box's lengths"):
        torch_ops.radius_search(points, points, 0.1, period=period)
    with pytest.raises(RuntimeError, match="period must hold the box's lengths"):
        Neighbors.from_lists(*torch_ops.knn_search(points, points, 1)[:2], 5, period)


def test_a_fraction_is_no_integer():
    with pytest.raises(TypeError, match=r"zero_point must be an integer, got the float 3\.7"):
        quantize(torch.ones(3), 0.5, 3.7)
    with pytest.raises(TypeError, match=r"k must be an integer, got the float 2\.5"):
        ml3d.layers.KNNSearch()(torch.rand(4, 3), torch.rand(4, 3), 2.5)


def test_messages_name_the_cause():
    flat, batch = torch.rand(6, 2), torch.tensor([0, 0, 0, 1, 1, 1])
    with pytest.raises(RuntimeError, match=r"inp_positions are in 2D, .* pass dimensions=2"):
        nn.ContinuousConv(2, 2, 3)(flat, flat, flat, 0.5)
    with pytest.raises(
        TypeError, match=r"radius must be .* got a NumPy array .* torch\.from_numpy"
    ):
        torch_ops.radius_search(flat, flat, np.ones(6))
    splits = [torch_ops.batch_to_row_splits(x) for x in (batch, batch[:3])]
    with pytest.raises(RuntimeError, match=r"2 clouds and the queries 1\. .* pass num_clouds"):
        torch_ops.knn_search(flat, flat[:3], 1, "L2", False, *splits)


@pytest.mark.parametrize("dtype", INTEGERS[::4], ids=str)
@pytest.mark.parametrize(
    ("length", "size"), [(192, 128), (192, 96), (256, 200), (64, 48), (10, 6), (10, 7), (4096, 130)]
)
def test_what_quantize_returns_is_enough_to_undo_it(length, size, dtype, device):
    x = torch.tensor([1.0, 100], device=device)[torch.arange(length) // size % 2].expand(2, -1)
    assert_matches(dequantize(*quantize(x, dtype=dtype, group_size=size)), x)
    values, scale, zero_point = quantize(x, dtype=dtype, bits=4, group_size=size)
    assert torch.equal(quantize(x, scale, zero_point, dtype, 4)[0], values)
    ones = torch.ones(length, dtype=torch.int8, device=device)
    options = {"bits": 4, "a_bits": 8, "b_scale": scale, "b_zero_point": zero_point}
    assert_matches(quantized_inner_product(ones, torch_ops.pack_int4(values), **options), x.sum(1))


def test_a_group_size_is_not_guessed():
    values, scale = torch.ones(3, 192, dtype=torch.int8), torch.ones(3, 2)
    for call in (
        lambda: dequantize(values, scale),
        lambda: dequantize(values, 1.0, scale.char()),
        lambda: quantize(values.float(), scale),
        lambda: quantized_inner_product(values, values[:, :96], bits=4, a_bits=8, b_scale=scale),
    ):
        with pytest.raises(
            RuntimeError, match=r"2 groups for 192 elements, .* Pass the group_size"
        ):
            call()
    with pytest.raises(RuntimeError, match='per must be "row" beside a group_size'):
        quantize(values.float(), per="tensor", group_size=4)


@pytest.mark.parametrize(("length", "size"), [(128, 96), (256, 128), (64, 20)])
def test_a_copied_scale_needs_its_group_size(length, size):
    x = torch.arange(length).float()
    values, scale, _ = quantize(x, group_size=size)
    with pytest.raises(RuntimeError, match="Pass the group_size"):
        dequantize(values, scale.clone())
    assert_matches(dequantize(values, scale.clone(), group_size=size), x, 1 / 127)


def test_signed_codes_are_not_guessed(device):
    codes = torch_ops.pack_bits(torch.randn(20, 64, device=device))
    shifted = (codes.int() - 128).char()
    for call in (
        lambda: torch_ops.hamming_topk(codes, shifted, 1),
        lambda: torch_ops.hamming_topk(shifted, codes, 1),
        lambda: quantized_inner_product(codes, shifted, bits=1),
        lambda: torch_ops.unpack_bits(shifted),
    ):
        with pytest.raises(
            RuntimeError, match=r"\(codes\.int\(\) \+ 128\)\.byte\(\) if they are bytes less 128"
        ):
            call()
    assert torch.equal((shifted.int() + 128).byte(), codes)


@pytest.mark.parametrize("bitorder", ["big", "little"])
def test_bitorder(bitorder, device):
    x = torch.randn(3, 21, device=device)
    packed = torch_ops.pack_bits(x, bitorder)
    assert np.array_equal(packed.cpu(), np.packbits(x.cpu().numpy() > 0, -1, bitorder))
    assert torch.equal(torch_ops.unpack_bits(packed, 21, bitorder), x > 0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float64], ids=str)
def test_box_sum_of_a_padded_table(dtype, device):
    image = torch.randint(9, (2, 5, 7), device=device).to(dtype)
    table = torch_ops.integral_image(image, pad=True)
    boxes = torch.tensor([[0, 0, 7, 5], [2, 1, 4, 5], [0, 3, 1, 4], [3, 3, 3, 4]], device=device)
    expected = torch.stack([image[:, y1:y2, x1:x2].sum((1, 2)) for x1, y1, x2, y2 in boxes], 1)
    assert_matches(torch_ops.box_sum(table, boxes, padded=True), expected)
    with pytest.raises(RuntimeError, match="x from 0 to 7 and y from 0 to 5"):
        torch_ops.box_sum(table, boxes + 1, padded=True)
    assert torch.autograd.gradcheck(
        lambda t: torch_ops.box_sum(t, boxes, padded=True), table.double().requires_grad_()
    )


@pytest.mark.parametrize("kind", [nn.ContinuousConv, nn.ContinuousConvTranspose])
def test_row_splits_are_not_ignored_beside_neighbors(kind):
    points, splits = torch.rand(8, 3), torch.tensor([0, 4, 8])
    near = torch_ops.knn_search(points, points, 3)
    with pytest.raises(RuntimeError, match="Pass them to the search that makes neighbors"):
        kind(3, 2, 3)(points, points, points, 1, near, inp_row_splits=splits, out_row_splits=splits)


def test_open3d_layers_ignore_nothing_that_counts():
    points = torch.rand(8, 3)
    with pytest.raises(TypeError, match="ContinuousConv has no option bias"):
        ml3d.layers.ContinuousConv(3, 2, [3] * 3, bias=False)
    with pytest.raises(TypeError, match="FixedRadiusSearch has no option normalize_distances"):
        ml3d.layers.FixedRadiusSearch(normalize_distances=True)
    layer = ml3d.layers.ContinuousConv(3, 2, [3] * 3, name="harmless")
    for name in ("index", "row_splits", "importance"):
        with pytest.raises(RuntimeError, match="must be given together"):
            layer(points, points, points, 1, **{f"user_neighbors_{name}": torch.zeros(9).long()})
    ragged = ml3d.classes.RaggedTensor.from_row_splits(points, [0, 4, 8])
    with pytest.raises(RuntimeError, match="brings its own row splits"):
        ml3d.layers.FixedRadiusSearch()(ragged, ragged, 0.5, torch.tensor([0, 3, 8]))


def test_an_extent_of_zero_raises_in_a_layer_that_searches(device):
    points, extents = torch.rand(8, 3, device=device), torch.ones(8, device=device)
    extents[3] = 0
    for layer in (
        nn.ContinuousConv(3, 2, 3),
        nn.ContinuousConvTranspose(3, 2, 3),
        ml3d.layers.ContinuousConv(3, 2, [3] * 3),
    ):
        with pytest.raises(RuntimeError, match="extents must be positive, got 0"):
            layer.to(device)(points, points, points, extents)
    with pytest.raises(RuntimeError, match="extents must be positive, got 0"):
        nn.MomentumConservingConv(3, 2, 2, device=device)(points, points, extents[3])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("period", [None, (2.0, None, 3.0)], ids=str)
def test_a_layer_at_map_coordinates(period, dtype, device):
    near_origin = torch.randint(1024, (200, 3), device=device) / 512
    far, features = near_origin.double() + 6e6, torch.randn(200, 8, device=device).to(dtype)
    layer = nn.ContinuousConv(8, 5, 4, window="poly6", device=device, dtype=dtype)
    extents = torch.full((200,), 0.9, device=device)
    expected = layer(features, near_origin, near_origin, extents, period=period)
    assert_matches(layer(features, far, far, extents, period=period), expected)


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc", "hybrid"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int16, torch.bool], ids=str)
def test_every_sparse_layout(layout, dtype, device):
    dense = torch.randint(-3, 4, (6, 4), device=device).triu().to(dtype)
    blocks = {"blocksize": (3, 2)} if layout[0] == "b" else {}
    sparse = (
        dense.to_sparse(1)
        if layout == "hybrid"
        else dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"), **blocks)
    )
    x = torch.randn(4, device=device).to(dtype if dtype.is_floating_point else torch.float32)
    assert_matches(CsrMatrix(sparse) @ x, dense.double() @ x.double())
    assert_matches(nn.SparseLinear(sparse)(x), dense.double() @ x.double())


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "bsr", "dia", "dok", "lil", "numpy"])
@pytest.mark.parametrize("dtype", ["float32", "uint8", "uint64", "bool"])
def test_every_scipy_format(kind, dtype):
    dense, x = np.triu(np.arange(12).reshape(3, 4)).astype(dtype), torch.randn(4)
    matrix = CsrMatrix(dense if kind == "numpy" else scipy.sparse.coo_array(dense).asformat(kind))
    assert_matches(matrix @ x, torch.from_numpy(dense.astype(float)) @ x.double())


@each_integer_type
@pytest.mark.parametrize("real", [torch.float32, torch.float64, torch.float16], ids=str)
def test_integer_matrices(real, dtype, device):
    dense, x = (
        torch.randint(1, 100, (5, 4), device=device).tril(),
        torch.randn(4, device=device).to(real),
    )
    csr, expected = dense.to_sparse_csr(), dense.double() @ x.double()
    parts = [part.to(dtype) for part in (csr.crow_indices(), csr.col_indices(), csr.values())]
    for out in (
        CsrMatrix(dense.to(dtype)).T.T @ x,
        CsrMatrix(dense.to(dtype).cpu()).to(device).matmul_into(x.new_empty(5), x),
        CsrMatrix.from_csr(*parts, (5, 4)) @ x,
        torch_ops.csr_spmv(*parts, x),
        nn.SparseLinear(dense.to(dtype))(x),
    ):
        assert out.dtype == real
        assert_matches(out, expected)


@each_integer_type
def test_integer_images_and_boxes(dtype, device):
    image = torch.randint(100, (2, 9, 40), device=device)
    for table_type in (None, torch.int32, torch.float32):
        table = torch_ops.integral_image(image.to(dtype), table_type, squared=True)
        assert_matches(table, references.integral_image(image, squared=True))
    assert_matches(torch_ops.box_filter(image.to(dtype), 3), references.box_filter(image, 3, 3))
    box = torch.tensor([[1, 2, 30, 8]], device=device).to(dtype)
    assert_matches(
        torch_ops.box_sum(torch_ops.integral_image(image), box)[:, 0],
        image[:, 2:8, 1:30].sum((1, 2)),
    )


@each_integer_type
def test_integer_zero_points(dtype, device):
    x, zero = torch.randn(4, 10, device=device), torch.tensor([0, 3, 100, 127], device=device)
    values, _, _ = quantize(x, 0.25, zero.to(dtype), torch.uint8)
    assert_matches(values, ((4 * x).round() + zero[:, None]).clamp(0, 255))
    steps = values.double() - zero[:, None]
    assert_matches(dequantize(values, 0.25, zero.to(dtype)), steps / 4)
    out = quantized_inner_product(
        values, values, a_zero_point=zero.to(dtype), b_zero_point=zero.to(dtype)
    )
    assert_matches(out, steps @ steps.T)
    assert torch.equal(torch_ops.saturate_cast(zero.to(dtype), torch.int8), zero.char())
    assert torch.equal(torch_ops.pack_bits(zero.to(dtype)), torch_ops.pack_bits(zero))


def test_a_zero_point_out_of_range_raises(device):
    a = torch.ones(2, 16, dtype=torch.int8, device=device)
    with pytest.raises(RuntimeError, match=r"b_zero_point must be from -128 to 127 .* got 128"):
        quantized_inner_product(a, a, b_zero_point=torch.tensor([0, 128], device=device))


def test_ragged_features_need_ragged_positions():
    points = torch.rand(4, 3)
    features = ml3d.classes.RaggedTensor.from_row_splits(points, torch.tensor([0, 2, 4]))
    with pytest.raises(RuntimeError, match="inp_positions must be ragged"):
        ml3d.layers.SparseConv(3, 1, [3, 3, 3])(features, points, points, 1.0)
