"""The fused kernels: every format and size of block, and inputs that defeat their scaling."""

import random

import pytest
import references
import torch
from references import TOLERANCE, assert_matches
from test_choices import taken
from test_continuous_conv import (
    INTERPOLATIONS,
    MAPPINGS,
    OPERANDS,
    assert_right,
    both_directions,
    ours,
    placed,
    problem,
    results,
)

from torch_ops import Neighbors, continuous_conv, kernel_choices

TYPES = (torch.float32, torch.float16, torch.bfloat16)
WIDE_TYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
GRADIENTS = (*OPERANDS, "inp_positions", "out_positions")
ROWS = (0, 1, 15, 16, 17, 33, 64, 65, 200, 3) * 14


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", TYPES[:2], ids=str)
@pytest.mark.parametrize("blocks", [[], ["full_blocks"]], ids=str)
@pytest.mark.parametrize(
    "filters",
    [
        (4, 4, 4, 3, 9),
        (3, 3, 3, 16, 17),
        (4, 4, 4, 32, 64),
        (5, 2, 6, 33, 130),
        (2, 3, 4, 70, 270),
        (1, 8, 8, 9, 5),
        (1, 14, 15, 5, 5),
        (1, 1, 30, 6, 6),
    ],
    ids=str,
)
def test_formats(filters, blocks, dtype):
    with kernel_choices(["fused", *blocks]) as choices:
        assert_right(problem(90, ROWS, filters), "cuda", dtype, GRADIENTS)
    assert taken(choices) == {"fused"}


@pytest.mark.cuda
@both_directions
@pytest.mark.parametrize("dtype", TYPES[:2], ids=str)
@pytest.mark.parametrize("channels", [(3, 20), (20, 2), (4, 4)], ids=str)
def test_few_channels_take_the_edges_gradients_from_a_table(channels, dtype, transposed):
    arguments = problem(90, (*ROWS, 2500), (3, 4, 2, *channels), transposed=transposed)
    with kernel_choices() as choices:
        assert_right(arguments, "cuda", dtype, ["inp_positions", "out_positions"])
    assert taken(choices[-1:]) == {"table"}


@pytest.mark.cuda
def test_many_rows_of_equal_terms_keep_float32s_digits():
    """With so many edges in all, each row is summed by one warp."""
    arguments = problem(1, [20_000] * 1100, (1, 1, 1, 8, 8))
    arguments["features"].fill_(0.7), arguments["filters"].fill_(0.3)
    out = ours(**placed(arguments, "cuda"))
    assert_matches(out, torch.full(out.shape, 20_000 * 8 * 0.21), 3e-6)


@pytest.mark.cuda
@pytest.mark.seeds(30)
def test_random_problems(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rows = [rng.choice([0, 1, 5, 45, 140]) for _ in range(rng.randint(1, 150))] + [1100, 8]
    arguments = problem(
        rng.randint(2, 200),
        rows,
        [rng.randint(1, 6) for _ in range(3)] + [rng.randint(1, 80) for _ in range(2)],
        extents=torch.tensor(1.6),
        offset=torch.randn(3) / 2,
        neighbors_importance=torch.randn(sum(rows)),
        coordinate_mapping=rng.choice(MAPPINGS),
        interpolation=rng.choice(INTERPOLATIONS),
        align_corners=rng.random() < 0.5,
        window=rng.choice([None, "poly6"]),
        transposed=rng.random() < 0.5,
    )
    forced = ["fused", *rng.sample(["ordered", "full_blocks"], rng.randint(0, 2))]
    with kernel_choices(forced, rng.choice([None, 40])):
        assert_right(arguments, "cuda", rng.choice(TYPES), [*GRADIENTS, "neighbors_importance"])


def both_results(arguments, grad, device, dtype):
    """Ours and the reference's: the output, and its gradients."""
    arguments, grad = placed(arguments, device, dtype), grad.to(dtype)
    wide = placed(arguments, device, torch.float64)
    return (
        results(ours, arguments, GRADIENTS, grad),
        results(references.continuous_conv, wide, GRADIENTS, grad),
    )


def assert_each_matches(value, right, dtype, along):
    """Each part along an axis is held to its own size."""
    value, right = (x.double().cpu().movedim(along, 0).flatten(1) for x in (value, right))
    size = right.abs().amax(1, keepdim=True).clamp_min(1e-300)
    assert_matches(value / size, right / size, 3 * TOLERANCE[dtype])


def wide_problem(edges=30):
    return problem(700, [edges] * 600, (4, 4, 4, 24, 20)), torch.randn(600, 20)


@WIDE_TYPES
def test_channels_and_outputs_of_any_magnitude(dtype, device):
    arguments, grad = wide_problem()
    channels, outputs = 10 ** torch.linspace(-14, 14, 24), 10 ** torch.linspace(9, -9, 20)
    arguments["features"] *= channels
    arguments["features"][:, 5] = 0
    arguments["filters"] *= outputs / channels[:, None]
    actual, expected = both_results(arguments, grad / outputs, device, dtype)
    for n, along in ((0, 1), (1, 1), (3, 1), (4, 1)):
        assert_each_matches(actual[n], expected[n], dtype, along)
    by_entry = (x[2].flatten(0, 2).flatten(1) for x in (actual, expected))
    assert_each_matches(*by_entry, dtype, 1)


@WIDE_TYPES
def test_points_of_any_magnitude(dtype, device):
    arguments, grad = wide_problem(edges=3)
    arguments["features"] *= 10 ** (30 * torch.rand(700, 1) - 15)
    actual, expected = both_results(
        arguments, grad * 10 ** (30 * torch.rand(600, 1) - 15), device, dtype
    )
    for n in (0, 1):
        assert_each_matches(actual[n], expected[n], dtype, 0)
    for n in (2, 3, 4):
        assert_matches(actual[n], expected[n], TOLERANCE[dtype])


@WIDE_TYPES
@pytest.mark.parametrize("outliers", [1, 60])
@pytest.mark.parametrize("where", ["features", "grad"])
def test_outliers_that_the_filter_ignores(where, outliers, dtype, device):
    arguments, grad = wide_problem()
    values = grad if where == "grad" else arguments["features"]
    values[torch.randperm(600)[:outliers], 3] = 1e25
    arguments["filters"].select(4 if where == "grad" else 3, 3).zero_()
    actual, expected = both_results(arguments, grad, device, dtype)
    for n in (0, 1, 3, 4):
        assert_matches(actual[n], expected[n], TOLERANCE[dtype])
    assert_each_matches(actual[2], expected[2], dtype, 4 if where == "grad" else 3)


@WIDE_TYPES
def test_a_huge_neighbour_in_a_cell_of_zeros(dtype, device):
    arguments = problem(2, [2] * 40, (1, 1, 4, 20, 20), extents=2.0, coordinate_mapping="identity")
    arguments["inp_positions"] = torch.tensor([[-0.9, 0, 0], [0.9, 0, 0]])
    arguments["out_positions"] = torch.rand(40, 3) / 20
    arguments["index"] = torch.arange(80) % 2
    arguments["features"][0] *= 1e20
    arguments["filters"][0, 0, :2] = 0
    actual, expected = both_results(arguments, torch.randn(40, 20), device, dtype)
    for value, right in zip(actual, expected, strict=True):
        assert_matches(value, right, TOLERANCE[dtype])


@pytest.mark.parametrize("size", [1e-6, 2e4])
def test_float16_at_the_ends_of_its_range(size, device):
    arguments, _ = wide_problem()
    arguments["features"] = size * (1 + torch.rand(700, 24))
    arguments["filters"] *= 0.01 / size
    arguments["filters"].clamp_(-6e4, 6e4)
    arguments = placed(arguments, device, torch.float16)
    assert_matches(ours(**arguments), references.continuous_conv(**arguments))


@pytest.mark.parametrize("zero", ["features", "filters", "grad"])
def test_an_operand_of_zeros(zero, device):
    arguments, grad = wide_problem()
    (grad if zero == "grad" else arguments[zero]).zero_()
    for value, right in zip(*both_results(arguments, grad, device, torch.float32), strict=True):
        assert_matches(value, right)


@both_directions
@pytest.mark.parametrize("dtype", TYPES[:2], ids=str)
@pytest.mark.parametrize("few", ["inputs", "outputs"])
def test_most_points_have_no_edge(few, dtype, transposed, device):
    rows = [5, 0, 40, 1100, 1] if few == "inputs" else [0] * 6000 + [3, 0, 70, 1100] + [0] * 900
    inputs = 9000 if few == "inputs" else 50
    arguments = problem(inputs, rows, (3, 3, 4, 20, 10), transposed=transposed)
    assert_right(arguments, device, dtype, GRADIENTS)


@pytest.mark.cuda
@pytest.mark.parametrize("bad", [-5, 0, 10**6])
def test_a_broken_split_among_mostly_empty_rows(bad):
    arguments = placed(problem(50, [4, 3, 6, 2] + [0] * 5000, (2, 2, 2, 20, 10)), "cuda")
    expected = references.continuous_conv(**arguments)
    near = Neighbors.from_lists(arguments.pop("index"), arguments.pop("row_splits"), 50)
    near.row_splits[2] = bad
    out = continuous_conv(*arguments.values(), near)
    assert out[1].isnan().all()
    assert_matches(out[[0, 3]], expected[[0, 3]])
    assert not out[4:].any()


@pytest.mark.cuda
@pytest.mark.parametrize("filters", [(4, 4, 4, 64, 64), (3, 3, 3, 10, 17)], ids=str)
def test_tf32_is_used_only_where_torch_allows_it(filters):
    arguments, grad = problem(90, ROWS, filters), torch.randn(len(ROWS), filters[4])
    exact, expected = both_results(arguments, grad, "cuda", torch.float32)
    torch.set_float32_matmul_precision("high")
    try:
        quick = results(ours, placed(arguments, "cuda"), GRADIENTS, grad)
    finally:
        torch.set_float32_matmul_precision("highest")
    for slow, fast, right in zip(exact, quick, expected, strict=True):
        assert_matches(slow, right, 3e-6)
        assert_matches(fast, right, 2e-3)
        assert not torch.equal(slow, fast)
