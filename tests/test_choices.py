"""Every kernel, forced onto the same small problems, and small chunks."""

import pytest
import references
import torch
from matrices import STRUCTURES, as_tensor, scattered
from references import assert_matches, unpacked
from test_continuous_conv import OPERANDS, assert_right, problem

import torch_ops
from torch_ops import CsrMatrix, kernel_choices, nn


def taken(choices, key="kernel"):
    return {
        word.split("=")[1]
        for line in choices
        for word in line.split()
        if word.startswith(key + "=")
    }


def skip_unless_built(kernel):
    """A probe on which the kernel is able, unless this build lacks it."""
    with kernel_choices(["wgmma_small", "one_cell"]) as choices:
        a = torch.ones(1, 16, dtype=torch.int8, device="cuda")
        torch_ops.quantized_inner_product(a, a)
        assert_right(problem(interpolation="nearest_neighbor"), "cuda", wanted=["filters"])
    needs = "wgmma_small" if kernel.startswith("wgmma") else kernel
    if needs in ("wgmma_small", "one_cell") and needs not in taken(choices):
        pytest.skip(f"{kernel} needs a build for {'sm_80' if needs == 'one_cell' else 'Hopper'}")


ROWS = (0, 1, 7, 64, 65, 129, 300, 2) * 5


@pytest.mark.cuda
@pytest.mark.parametrize("chunk", [None, 7])
@pytest.mark.parametrize("product", ["split", "library"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kernel", ["table", "fused", "narrow", "shared"])
def test_convolution_kernels(kernel, dtype, product, chunk):
    arguments = problem(30, ROWS, (3, 4, 2, 4, 3), transposed=chunk is None)
    with kernel_choices([kernel, product, "ordered"], chunk) as choices:
        assert_right(arguments, "cuda", dtype, ["features"])
    assert taken(choices) == {kernel} and all(line.endswith("ordered") for line in choices)
    with kernel_choices([kernel, product], chunk):
        assert_right(arguments, "cuda", dtype, OPERANDS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("wanted", [["filters"], OPERANDS, ["inp_positions"]], ids=str)
@pytest.mark.parametrize("product", ["split", "library"])
@pytest.mark.parametrize("chunk", [1, 16])
def test_gradients_across_chunks(chunk, product, wanted, dtype, device):
    with kernel_choices([product, "shared"], chunk) as choices:
        assert_right(problem(40, ROWS, (3, 4, 2, 24, 10)), device, dtype, wanted)
    assert taken(choices[-1:], "chunks") == {str(-(-40 // chunk))}


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", [name for name in STRUCTURES if name != "no_rows"])
@pytest.mark.parametrize("kernel", ["rows", "tiles", "slabs"])
def test_sparse_kernels_for_any_structure(kernel, name, dtype):
    crow, col, columns = STRUCTURES[name]()
    layer = nn.SparseLinear(
        as_tensor(crow, col, torch.randn(len(col)), columns), False, "cuda", dtype
    )
    x = torch.randn(columns, dtype=dtype)
    with kernel_choices([kernel]) as choices:
        out = layer(x.cuda())
    assert taken(choices) == {kernel}
    assert_matches(out, references.csr_spmv(crow, col, layer.values.cpu(), x))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize(
    ("lengths", "columns"),
    [
        ([1], 1),
        ([3, 0, 40, 32, 1, 0] * 9, 50),
        ([400] * 3001, 4099),
        ([2, 0, 700_000, 1, 150_000], 1000),
        ([5] + [0] * 100_000 + [9] * 70 + [0] * 5000, 7000),
        ([1000] * 10_000, 3000),
    ],
    ids=lambda x: f"{len(x)}_rows" if isinstance(x, list) else None,
)
def test_the_transpose_without_a_copy(lengths, columns, ordered, dtype):
    crow, col, _ = scattered(lengths, columns, ordered)
    values, grad = torch.randn(len(col), dtype=dtype), torch.randn(len(lengths), dtype=dtype)
    terms = values.double() * grad.double().repeat_interleave(crow.diff())
    expected = torch.zeros(columns, dtype=torch.float64).index_add(0, col.long(), terms)
    x = torch.zeros(columns, dtype=dtype, device="cuda", requires_grad=True)
    for index in (torch.int32, torch.int64):
        y = torch_ops.csr_spmv(crow.to("cuda", index), col.to("cuda", index), values.cuda(), x)
        with kernel_choices(["columns"]) as choices:
            assert_matches(torch.autograd.grad(y, x, grad.cuda())[0], expected)
        assert taken(choices) == {"columns"}


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("broken", "at", "value"),
    [("col", 70, 40), ("col", 70, -1), ("crow", 2, 9999), ("crow", 0, 5), ("crow", 50, 1990)],
)
def test_the_transpose_without_a_copy_shows_a_broken_structure(broken, at, value):
    index = {"crow": torch.arange(51) * 40, "col": torch.arange(40).repeat(50)}
    index[broken][at] = value
    x = torch.ones(40, device="cuda", requires_grad=True)
    y = torch_ops.csr_spmv(*(i.cuda() for i in index.values()), x.new_ones(2000), x, check=False)
    with kernel_choices() as choices:
        (grad,) = torch.autograd.grad(y, x, torch.ones_like(y))
    assert taken(choices) == {"columns"} and grad.isnan().any()


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("stencil", "slices"),
        ("mesh", "slices"),
        ("pruned", "panels"),
        ("wide", "panels"),
        ("one_huge_row", "tiles"),
    ],
)
def test_a_matrix_takes_its_encoding(name, kernel):
    crow, col, columns = STRUCTURES[name]()
    values, x = torch.randn(len(col)), torch.randn(columns)
    matrix = CsrMatrix(as_tensor(crow, col, values, columns)).to("cuda")
    for force, expected in (([], kernel), (["tiles"], "tiles")):
        with kernel_choices(force) as choices:
            assert_matches(matrix @ x.cuda(), references.csr_spmv(crow, col, values, x))
        assert taken(choices) == {expected}


@pytest.mark.cuda
@pytest.mark.parametrize("rows", [3, 150])
@pytest.mark.parametrize(
    ("kernel", "bits", "grouped"),
    [
        *((k, bits, False) for k in ("wgmma_small", "wgmma_large") for bits in (8, 4, 1)),
        *((k, bits, False) for k in ("mma_few", "mma_medium", "mma_large") for bits in (8, 4, 1)),
        *(
            (k, 4, True)
            for k in ("wgmma_grouped", "mma_few", "mma_medium", "mma_large", "mma_general")
        ),
    ],
)
def test_quantized_kernels(kernel, bits, grouped, rows):
    skip_unless_built(kernel)
    a, b = (
        torch.randint(-128, 128, (n, 384 * k // 8), dtype=torch.int8)
        for n, k in ((rows, 1 if bits == 1 else 8), (301, bits))
    )
    scale = torch.rand(
        301, 3 if grouped else 1, dtype=torch.float64 if kernel == "mma_general" else torch.float32
    )
    with kernel_choices([kernel]) as choices:
        out = torch_ops.quantized_inner_product(
            a.cuda(),
            b.cuda(),
            bits=bits,
            a_bits=1 if bits == 1 else 8,
            b_scale=scale.cuda(),
            group_size=128 if grouped else None,
        )
    assert taken(choices) == {kernel}
    weights = unpacked(b, bits) * scale.double().repeat_interleave(384 // scale.size(1), 1)
    assert_matches(out, references.hamming(a, b) * scale.T if bits == 1 else a.double() @ weights.T)


@pytest.mark.parametrize("scale", [None, 0.5])
@pytest.mark.parametrize(
    "shape", [(1, 48, 80), (17, 16, 32768), (300, 32, 16), (33, 1, 5)], ids=str
)
def test_the_librarys_integer_product_is_exact_wherever_it_is_taken(shape, scale, device):
    a, b = (torch.randint(2, (n, shape[2])).mul(255).sub(128).char() for n in shape[:2])
    with kernel_choices(["library"]):
        out = torch_ops.quantized_inner_product(a.to(device), b.to(device), a_scale=scale)
    assert_matches(out, a.double() @ b.double().T * (scale or 1))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("kernel", "shape"),
    [("thin", (2, 8, 700)), ("tiles", (2, 8, 700)), ("tiles", (300, 3)), ("tiles", (100, 600))],
)
def test_table_kernels(kernel, shape, dtype):
    image = torch.randint(256, shape).to(dtype)
    with kernel_choices([kernel], chunk=8) as choices:
        assert_matches(
            torch_ops.integral_image(image.cuda(), pad=True), references.integral_image(image, True)
        )
    assert taken(choices) == {kernel} and all(
        tile.startswith("8x") for tile in taken(choices, "tile")
    )


def test_choices_are_reported_only_inside_the_block():
    image = torch.ones(3, 3)
    with kernel_choices(["tiles"]) as choices:
        torch_ops.integral_image(image)
    torch_ops.integral_image(image)
    with kernel_choices() as none:
        pass
    assert choices == ["integral_image: kernel=cpu"] and none == []
    with pytest.raises(ValueError, match=r"got \['quick'\]"), kernel_choices(["quick"]):
        pass
