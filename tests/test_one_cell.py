"""The kernels for convolutions in which each edge meets one cell."""

import random

import pytest
import references
import torch
from references import assert_matches
from test_choices import ROWS, skip_unless_built, taken
from test_continuous_conv import OPERANDS, assert_right, ours, placed, problem, results

import torch_ops
from torch_ops import kernel_choices

ONE_CELL = {"interpolation": "nearest_neighbor"}
TYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture
def one_cell(device):
    if device == "cuda":
        skip_unless_built("one_cell")
    with kernel_choices(["one_cell"], 50) as choices:
        yield
    assert taken(choices) == {"one_cell"}


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("wanted", [["features"], ["filters"], OPERANDS], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("rows", "shape"),
    [(ROWS, (3, 4, 2, 5, 43)), (ROWS, (1, 1, 1, 1, 1)), ((0,) * 300 + (400,) * 5, (3, 3, 3, 8, 2))],
)
def test_one_cell_matches_reference(rows, shape, transposed, wanted, dtype, device, one_cell):
    assert_right(problem(40, rows, shape, transposed=transposed, **ONE_CELL), device, dtype, wanted)


@pytest.mark.parametrize("device", ["cpu"])
def test_one_cell_in_float64(device, one_cell):
    assert_right(problem(40, ROWS, (3, 4, 2, 5, 43), **ONE_CELL), device, torch.float64, OPERANDS)


@pytest.mark.seeds(30)
def test_random_one_cell(seed, device, one_cell):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rows = torch.randint(rng.choice([3, 20, 90]), (rng.choice([1, 33, 193, 900]),))
    rows[0] += 1
    cells = rng.choice([(3, 3, 3), (2, 2, 2), (1, 5, 5), (5, 5, 5)])
    channels = [rng.choice([3, 16, 32, 40, 64, 100, 136]) for _ in range(2)]
    arguments = problem(700, rows, (*cells, *channels), transposed=rng.random() < 0.3, **ONE_CELL)
    if rng.random() < 0.5:
        arguments["neighbors_importance"] = torch.randn(len(arguments["index"]))
    assert_right(arguments, device, rng.choice(TYPES), OPERANDS)


@pytest.mark.cuda
@pytest.mark.parametrize("order", [[], ["ordered"]], ids=str)
@pytest.mark.parametrize("cells", [(3, 3, 3), (2, 4, 4), (1, 1, 1)], ids=str)
def test_one_cell_with_rows_sorted_by_their_cells(cells, order):
    skip_unless_built("one_cell")
    rows = torch.cat([torch.randint(9, (2100,)), torch.tensor([500, 600])])
    with kernel_choices(["one_cell", "by_cells", *order]) as choices:
        assert_right(problem(2300, rows, (*cells, 8, 4), **ONE_CELL), "cuda", wanted=OPERANDS)
    assert choices and all(line.endswith("by_cells") for line in choices)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_an_order_by_cells_that_is_out_of_date_changes_no_bit(dtype):
    skip_unless_built("one_cell")
    points, others = torch.rand(2, 3000, 3, device="cuda")
    near = torch_ops.knn_search(points, points, 6)
    layer = torch_ops.nn.ContinuousConv(
        16, 16, 3, device="cuda", dtype=dtype, interpolation="nearest_neighbor"
    )
    features = torch.randn(3000, 16, device="cuda", dtype=dtype, requires_grad=True)

    def results(positions, lists):
        out = layer(features, positions, positions, 0.2, lists)
        return out, *torch.autograd.grad(out, [features, layer.weight], features.detach())

    with kernel_choices(["one_cell", "by_cells"]):
        results(others, near)
        fresh = torch_ops.knn_search(points, points, 6)
        assert all(map(torch.equal, results(points, near), results(points, fresh)))


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_one_cell_beside_long_rows(dtype, device, one_cell):
    rows = (512, 513, 0, 3000, 5) * 3
    assert_right(problem(9, rows, (2, 2, 2, 12, 20), **ONE_CELL), device, dtype, OPERANDS)


@pytest.mark.parametrize(
    ("dtype", "features", "filters", "grad", "weights"),
    [
        (torch.float16, 3e4, 1e-4, 1e-4, 1),  # a cell's sum overflows float16
        (torch.float16, 1e-4, 1e3, 1e3, 1e-3),  # a weighted feature underflows it
        (torch.float16, 1e-2, 1e-3, 1e-3, 1e5),  # a weight overflows it
        (torch.float32, 1e-37, 1e30, 1e5, 1),
        (torch.float32, 1e30, 1e-37, 1e-37, 1),
        (torch.float32, 1.7e38, 1e-6, 1e-6, 1e-3),
    ],
)
def test_one_cell_at_the_ends_of_the_range(
    dtype, features, filters, grad, weights, device, one_cell
):
    arguments = problem(30, [20] * 40, (2, 1, 1, 24, 8), **ONE_CELL)
    for name, scale in (("features", features), ("filters", filters)):
        arguments[name] = scale * (1 + torch.rand_like(arguments[name]))
    arguments["neighbors_importance"] = weights * (1 + torch.rand(800))
    arguments, grad = placed(arguments, device, dtype), (grad * (1 + torch.rand(40, 8))).to(dtype)
    wide = placed(arguments, device, torch.float64)
    expected = results(references.continuous_conv, wide, ["filters"], grad)
    for value, right in zip(results(ours, arguments, ["filters"], grad), expected, strict=True):
        assert_matches(value, right)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_a_nan_feature_reaches_only_its_rows(dtype, device, one_cell):
    arguments = placed(problem(200, [4] * 300, (3, 3, 3, 16, 16), **ONE_CELL), device, dtype)
    arguments["features"][0, 5] = torch.nan
    meets = (arguments["index"].view(300, 4) == 0).any(1)
    assert meets.any() and torch.equal(ours(**arguments).isnan(), meets[:, None].expand(-1, 16))


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("damage", ["index", "overlapping rows"])
def test_one_cell_with_bad_input_behind_its_back(damage, device, one_cell):
    points = torch.rand(400, 3, device=device)
    near = torch_ops.Neighbors.from_lists(
        torch.randint(400, (400,), device=device), torch.arange(401, device=device), 400
    )
    if damage == "index":
        near.index.data[7] = 400
    else:
        near.row_splits.data[:] = torch.arange(401) % 2 * 400
    filters = torch.randn(3, 3, 3, 8, 8, device=device, requires_grad=True)
    out = torch_ops.continuous_conv(
        points.new_ones(400, 8), filters, points, points, 1, near, **ONE_CELL
    )
    bad = [7] if damage == "index" else list(range(1, 400, 2))
    assert out.isnan().any(1).nonzero().flatten().tolist() == bad
    assert torch.autograd.grad(out, filters, torch.ones_like(out))[0].isnan().any()


def test_one_cell_takes_voxels_and_leaves_long_and_broken_rows():
    voxels = torch.randint(20, (3000, 3)).unique(dim=0).float()
    features, filters = torch.randn(len(voxels), 16), torch.randn(3, 3, 3, 16, 16)

    def convolve(radius, capacity=None, damage=lambda near: None):
        near = torch_ops.radius_search(voxels, voxels, radius, "Linf", capacity=capacity)
        damage(near)
        with kernel_choices() as choices:
            out = torch_ops.continuous_conv(features, filters, voxels, voxels, 3, near, **ONE_CELL)
        return out, *taken(choices)

    with_room, kernel = convolve(1, 10**5)
    assert kernel == "one_cell" and torch.equal(with_room, convolve(1)[0])
    assert convolve(8)[1] == convolve(1, 100)[1] == "cpu"
    out, kernel = convolve(1, damage=lambda near: near.index[:1].fill_(-1))
    assert kernel == "one_cell" and out[0].isnan().all() and torch.equal(out[1:], with_room[1:])
