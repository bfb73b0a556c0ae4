"""Compiling the public functions that are not in operators/, and numbers that change."""

import numpy as np
import pytest
import torch
from test_contract import Module, as_tuple, assert_all_match

import torch_ops
from torch_ops import CsrMatrix, Neighbors, dequantize, nn, quantize


def lists(p, batch):
    near = torch_ops.knn_search(p, p, 3, period=2.0).to(p.device)
    inverse, edges = torch_ops.invert_neighbors(near)
    again = Neighbors.from_edge_index(
        inverse.to_edge_index().flip(1), near.num_points, period=near.period
    )
    return again.index, again.row_splits, edges, inverse.distance, again.period


def batched_search(p, batch):
    splits = torch_ops.batch_to_row_splits(batch, 2)
    return splits, torch_ops.radius_search(p, p, 0.5, "L2", False, splits, splits).row_splits


def matrices(p, batch):
    size, x = p.size(0), p[:, 0].clone()
    index = torch.arange(size + 1, device=p.device)
    coo = CsrMatrix.from_coo(index[:-1].flip(0), batch, p[:, 1], (size, size))
    csr = CsrMatrix.from_csr(index, batch, p[:, 2], (size, size)).with_values(p[:, 0])
    return (
        coo.T.matmul(p),
        csr.to(torch.float64).matmul(p.double()),
        coo.matmul_into(x, x, 2.0, 0.5),
    )


def conversions(p, batch):
    x = p.repeat(1, 4) - 0.5
    values, scale, zero_point = quantize(x, dtype=torch.uint8, bits=4, group_size=8)
    restored = dequantize(torch_ops.unpack_int4(torch_ops.pack_int4(values)), scale, zero_point)
    bits = torch_ops.unpack_bits(torch_ops.pack_bits(x, "little"), x.size(1), "little")
    return values, restored, bits, torch_ops.saturate_cast(999 * x, torch.int8)


def boxes(p, batch):
    corners = torch.stack([0 * batch, batch, batch + 2, batch + 3], 1)
    return torch_ops.box_sum(torch_ops.integral_image(p, pad=True), corners, padded=True)


HELPERS = [
    lists,
    batched_search,
    lambda p, batch: torch_ops.batch_to_row_splits(batch),
    matrices,
    conversions,
    boxes,
]


def cloud(size, device):
    return torch.rand(size, 3, device=device), (torch.arange(size, device=device) > 3).long()


@pytest.mark.parametrize("function", HELPERS)
def test_compile(function, device):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for size, stance in ((13, "default"), (29, "fail_on_recompile")):
        inputs = cloud(size, device)
        with torch.compiler.set_stance(stance):
            assert_all_match(compiled(*inputs), function(*inputs))


@pytest.mark.parametrize("function", HELPERS)
def test_export(function, device):
    shapes = (({0: torch.export.Dim.DYNAMIC},) * 2,)
    program = torch.export.export(Module(function), (cloud(13, device),), dynamic_shapes=shapes)
    inputs = cloud(29, device)
    assert_all_match(program.module()(inputs), function(*inputs))


def functions_of_a_number(device):
    p, x = torch.rand(30, 3, device=device), torch.randn(30, 16, device=device)
    codes, matrix = (9 * x).to(torch.int8), CsrMatrix(x[:16])
    near = torch_ops.knn_search(p, p, 4)
    conv = nn.ContinuousConv(16, 2, 3, window="poly6", normalize=True, device=device)
    transpose = nn.ContinuousConvTranspose(16, 2, 3, device=device)
    momentum = nn.MomentumConservingConv(16, 2, 2, device=device)

    def in_place(alpha):
        y = x[0].clone()
        return matrix.matmul_into(y, y, alpha, alpha + 1)

    return {
        "radius": lambda r: torch_ops.radius_search(p, p, r).row_splits,
        "extent": lambda e: torch_ops.continuous_conv(x, conv.weight, p, p, e, near),
        "layers": lambda e: (conv(x, p, p, e), transpose(x, p, p, e), momentum(x, p, e)),
        "period": lambda size: torch_ops.knn_search(p, p, 2, period=size).distance,
        "periods": lambda size: conv(x, p, p, 0.2, period=(size, None, 2 * size)),
        "scale": lambda s: (
            quantize(x, s)[0],
            dequantize(codes, s),
            torch_ops.quantized_inner_product(codes, codes, a_scale=s, b_scale=s),
        ),
        "alpha": in_place,
    }


@pytest.mark.parametrize("name", functions_of_a_number("cpu"))
def test_a_new_number_makes_no_new_graph(name, device):
    torch.compiler.reset()
    function = functions_of_a_number(device)[name]
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for n in range(9):
        with torch.compiler.set_stance("fail_on_recompile" if n else "default"):
            actual = as_tuple(compiled(0.3 + n / 17))
        assert_all_match(actual, function(0.3 + n / 17))


def test_a_compiled_call_still_refuses_a_bad_number(device):
    torch.compiler.reset()
    for name, message in (
        ("extent", "extents must be positive"),
        ("radius", "radius must be at least 0"),
    ):
        compiled = torch.compile(
            functions_of_a_number(device)[name], dynamic=True, backend="aot_eager"
        )
        compiled(0.5)
        with pytest.raises(RuntimeError, match=message):
            compiled(-0.5)


def test_numpy_scalars_compile():
    torch.compiler.reset()
    radius, extent = np.float64(0.5), np.float32(0.75)
    layer, points = nn.ContinuousConv(3, 2, 3), torch.rand(20, 3)

    def function(p):

        return layer(p, p, p, extent), torch_ops.radius_search(p, p, radius).row_splits

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_all_match(compiled(points), function(points))
