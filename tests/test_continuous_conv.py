import random

import pytest
import references
import torch
from references import TOLERANCE, WINDOWS, assert_matches, splits_of
from torch.utils._python_dispatch import TorchDispatchMode

from torch_ops import (
    Neighbors,
    continuous_conv,
    continuous_conv_transpose,
    invert_neighbors,
    knn_search,
    radius_search,
)

MAPPINGS = ("identity", "ball_to_cube_radial", "ball_to_cube_volume_preserving")
INTERPOLATIONS = ("linear", "linear_border", "nearest_neighbor")
FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
OPERANDS = ("features", "filters")
both_directions = pytest.mark.parametrize("transposed", [False, True])


def problem(inputs=19, rows=(5, 0, 1, 9, 17, 3), filters=(3, 4, 2, 5, 6), **options):
    """The arguments of the reference, as float32 CPU tensors."""
    row_splits = splits_of(rows)
    return {
        "features": torch.randn(inputs, filters[3]),
        "filters": torch.randn(filters),
        "inp_positions": torch.rand(inputs, 3),
        "out_positions": torch.rand(len(rows), 3),
        "extents": 1.7,
        "index": torch.randint(inputs, (int(row_splits[-1]),)),
        "row_splits": row_splits,
        **options,
    }


def ours(
    features,
    filters,
    inp_positions,
    out_positions,
    extents,
    index,
    row_splits,
    offset=None,
    importance=None,
    transposed=False,
    **options,
):
    function = continuous_conv_transpose if transposed else continuous_conv
    neighbors = Neighbors.from_lists(index, row_splits, len(features))
    return function(
        features,
        filters,
        inp_positions,
        out_positions,
        extents,
        neighbors,
        offset,
        importance,
        **options,
    )


def is_real(value):
    return torch.is_tensor(value) and value.is_floating_point()


def placed(arguments, device, dtype=torch.float32):
    def place(name, value):
        if is_real(value):
            wanted = dtype if name in OPERANDS else torch.promote_types(dtype, torch.float32)
            return value.to(device, wanted)
        return value.to(device) if torch.is_tensor(value) else value

    return {name: place(name, value) for name, value in arguments.items()}


def results(function, arguments, wanted, grad):
    leaves = {name: arguments[name].detach().requires_grad_() for name in wanted}
    out = function(**{**arguments, **leaves})
    return out, *torch.autograd.grad(
        out, list(leaves.values()), grad.to(out), materialize_grads=True
    )


def assert_right(arguments, device, dtype=torch.float32, wanted=None):
    """The output and the gradients by `wanted`, which by default is everything."""
    arguments = placed(arguments, device, dtype)
    wanted = wanted or [name for name, value in arguments.items() if is_real(value)]
    grad = torch.randn(len(arguments["out_positions"]), arguments["filters"].size(4)).to(dtype)
    expected = results(
        references.continuous_conv, placed(arguments, device, torch.float64), wanted, grad
    )
    actual = results(ours, arguments, wanted, grad)
    for name, value, right in zip(("out", *wanted), actual, expected, strict=True):
        # Normalising can cancel the importances exactly, and the reference then holds only noise.
        cancels = name == "neighbors_importance" and arguments.get("normalize")
        is_noise = cancels and bool((right.abs() < 1e-13).all())
        assert_matches(value, right, TOLERANCE[dtype], least_scale=1 if is_noise else 0)


@pytest.mark.parametrize("number", range(72))
def test_open3d_case(number, data, device):
    case = torch.load(data / "open3d" / "conv_cases.pt")[number]
    given = {
        k: None if torch.is_tensor(v) and v.shape == (0,) else v
        for k, v in case["arguments"].items()
    }
    same = (
        "filters",
        "inp_positions",
        "out_positions",
        "extents",
        "offset",
        "neighbors_importance",
        "coordinate_mapping",
        "interpolation",
        "align_corners",
        "normalize",
    )
    arguments = {
        **{name: given[name] for name in same},
        "features": given["inp_features"],
        "index": given["neighbors_index"],
        "row_splits": given["neighbors_row_splits"],
        "importance": given.get("inp_importance", given.get("out_importance")),
        "transposed": case["op"] == "continuous_conv_transpose",
    }
    actual = results(ours, placed(arguments, device), OPERANDS, case["grad_output"])
    for value, name in zip(actual, ("output", "grad_inp_features", "grad_filters"), strict=True):
        assert_matches(value, case[name], 1e-5)


@both_directions
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
@pytest.mark.parametrize("mapping", MAPPINGS)
def test_filter_options(mapping, interpolation, align_corners, transposed, device):
    arguments = problem(
        extents=1 + torch.rand(1, 3),
        offset=torch.rand(3) - 0.5,
        coordinate_mapping=mapping,
        interpolation=interpolation,
        align_corners=align_corners,
        transposed=transposed,
    )
    assert_right(arguments, device, torch.float64)
    assert_right(arguments, device)


@both_directions
@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (1, 3), ("P",), ("P", 1), ("P", 3)], ids=str)
def test_extents_shapes(shape, transposed, device):
    extents = 1 + torch.rand([(19 if transposed else 6) if n == "P" else n for n in shape])
    assert_right(problem(extents=extents, transposed=transposed), device, torch.float64)


@both_directions
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("window", WINDOWS)
def test_windows(window, normalize, transposed, device):
    arguments = problem(
        inputs=6,
        extents=torch.tensor(1.9),
        window=window,
        normalize=normalize,
        transposed=transposed,
    )
    assert_right(arguments, device, torch.float64)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "filters",
    [
        (1, 1, 1, 1, 1),
        (4, 4, 4, 64, 64),
        (4, 4, 4, 96, 3),
        (3, 3, 3, 8, 33),
        (5, 6, 7, 9, 12),
        (1, 1, 40, 36, 2),
        (9, 1, 2, 130, 7),
        (4, 4, 4, 4, 32),
        (2, 3, 4, 7, 100),
        (5, 5, 5, 40, 70),
        (3, 3, 3, 20, 300),
        (1, 8, 8, 16, 16),
        (3, 6, 6, 70, 9),
    ],
    ids=str,
)
def test_filter_shapes(filters, dtype, device):
    arguments = problem(rows=(0, 1, 7, 8, 9, 64, 65, 128, 129, 300), filters=filters)
    assert_right(arguments, device, dtype, OPERANDS)
    assert_right(arguments, device, dtype, ["features"])


@pytest.mark.parametrize("channels", [5, 64, 104])
def test_bfloat16_with_few_outputs(channels, device):
    arguments = placed(
        problem(rows=(0, 1, 45, 200), filters=(5, 4, 4, channels, 3)), device, torch.bfloat16
    )
    assert_matches(ours(**arguments), references.continuous_conv(**arguments))


@pytest.mark.seeds(40)
def test_random_problems(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    inputs, transposed = rng.randint(1, 60), rng.random() < 0.5
    rows = [rng.choice([0, 1, 5, 45, 140]) for _ in range(rng.randint(1, 20))] + [8]
    optional = {
        "offset": torch.randn(3),
        "importance": torch.randn(len(rows) if transposed else inputs),
        "neighbors_importance": torch.rand(sum(rows)) + 0.1,
    }
    arguments = problem(
        inputs,
        rows,
        [rng.randint(1, 6) for _ in range(3)] + [rng.randint(1, 40) for _ in range(2)],
        coordinate_mapping=rng.choice(MAPPINGS),
        interpolation=rng.choice(INTERPOLATIONS),
        align_corners=rng.random() < 0.5,
        normalize=rng.random() < 0.5,
        transposed=transposed,
        **{name: value for name, value in optional.items() if rng.random() < 0.5},
    )
    assert_right(arguments, device, torch.float64)
    assert_right(arguments, device, rng.choice(FLOATS), rng.sample(OPERANDS, rng.randint(1, 2)))


@pytest.mark.parametrize("channels", [(0, 3), (3, 0)])
def test_no_channels(channels, device):
    assert_right(problem(filters=(2, 2, 2, *channels)), device)


@both_directions
def test_no_edges_give_zeros(transposed, device):
    out = ours(**placed(problem(rows=(0, 0), normalize=True, transposed=transposed), device))
    assert out.tolist() == [[0] * 6] * 2


@both_directions
def test_importances_that_sum_to_zero_or_less(transposed, device):
    arguments = problem(2, (2, 2), normalize=True, transposed=transposed)
    arguments["index"] = torch.tensor([0, 1, 0, 1])
    arguments["neighbors_importance"] = torch.tensor([1.0, -1, -1, -3])
    assert_right(arguments, device)


@pytest.mark.parametrize("mapping", MAPPINGS)
def test_the_tie_at_the_centre_goes_up(mapping, device):
    arguments = problem(
        1, (1,), (4, 4, 4, 1, 1), coordinate_mapping=mapping, interpolation="nearest_neighbor"
    )
    arguments["out_positions"] = arguments["inp_positions"]
    out = ours(**placed(arguments, device))
    assert_matches(out, arguments["features"] * arguments["filters"][2, 2, 2])


@pytest.mark.parametrize("window", [None, *WINDOWS])
@pytest.mark.parametrize("mapping", MAPPINGS)
def test_gradients_are_finite_at_zero_displacement_and_on_the_axes(mapping, window, device):
    points = torch.cartesian_prod(*[torch.tensor([-0.3, 0, 1e-20, 1e-7, 0.3])] * 3)
    arguments = problem(
        125, (125,), extents=torch.tensor(1.0), coordinate_mapping=mapping, window=window
    )
    arguments.update(inp_positions=points, out_positions=torch.zeros(1, 3), index=torch.arange(125))
    wanted = ("inp_positions", "out_positions", "extents")
    for value in results(ours, placed(arguments, device), wanted, torch.ones(1, 6)):
        assert value.isfinite().all()
    assert_right(arguments, device, wanted=OPERANDS)


def test_float16_sums_may_pass_its_range(device):
    arguments = problem(rows=(300,), filters=(1, 1, 1, 16, 2))
    arguments["features"].fill_(1000)
    arguments["filters"] *= 1e-3
    assert_right(arguments, device, torch.float16, ["features"])


def test_map_coordinates(device):
    arguments = problem(extents=20.0)
    for name in ("inp_positions", "out_positions"):
        arguments[name] = arguments[name] * 10 + 5.4e6
    assert_right(arguments, device, wanted=OPERANDS)


@both_directions
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("filters", [(4, 4, 4, 3, 5), (3, 4, 2, 40, 6), (2, 7, 3, 16, 2)], ids=str)
@pytest.mark.parametrize("options", [{}, {"window": "poly6", "normalize": True}], ids=str)
def test_float64_positions_beside_narrower_features(options, filters, dtype, transposed, device):
    arguments = problem(6, filters=filters, transposed=transposed, **options)
    arguments["neighbors_importance"] = torch.rand(35) + 0.5
    far = placed(arguments, device, dtype)
    for name in ("inp_positions", "out_positions"):
        far[name] = far[name].double() + 5e6
    wanted, grad = (
        [*OPERANDS, "inp_positions", "out_positions"],
        torch.randn(6, filters[4]).to(dtype),
    )
    expected = results(references.continuous_conv, placed(far, device, torch.float64), wanted, grad)
    for value, right in zip(results(ours, far, wanted, grad), expected, strict=True):
        assert_matches(value, right, TOLERANCE[dtype])


def test_transpose_is_the_adjoint(device):
    x, y, f, g, p, e, filters = (
        torch.rand(shape, dtype=torch.float64, device=device)
        for shape in ((50, 3), (30, 3), (50, 4), (30, 5), (50,), (30,), (3, 2, 4, 4, 5))
    )
    neighbors = radius_search(x, y, 0.5)
    options = {"normalize": True, "window": "linear"}
    out = continuous_conv(f, filters, x, y, e + 1, neighbors, None, p, **options)
    back = continuous_conv_transpose(
        g, filters.mT, y, x, e + 1, invert_neighbors(neighbors)[0], None, p, **options
    )
    assert_matches((back * f).sum(), (out * g).sum())


def test_third_order(device):
    def third(function):
        arguments = placed(problem(), device, torch.float64)
        leaves = [arguments[name].requires_grad_() for name in OPERANDS]
        value = function(**arguments).sin().sum()
        for _ in range(3):
            grads = torch.autograd.grad(value, leaves, create_graph=True)
            value = sum(grad.square().mean() for grad in grads)
        return grads

    actual = third(ours)
    torch.manual_seed(0)
    for value, expected in zip(actual, third(references.continuous_conv), strict=True):
        assert_matches(value, expected, 1e-9)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("features", ("_convolve", [False, True, False])),
        ("filters", ("_convolve", [False, False, True])),
        ("inp_positions", ("_convolve_edge_gradients", [True, False, False, False])),
    ],
)
def test_only_wanted_gradients_are_computed(name, call):
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if "_convolve" in function.name():
                calls.append((function.name().removeprefix("torch_ops::"), args[-1]))
            return function(*args, **(kwargs or {}))

    arguments = problem()
    arguments[name].requires_grad_()
    out = ours(**arguments)
    with Record():
        out.sum().backward()
    assert calls == [call]


def test_neighbors_of_another_cloud():
    points = torch.rand(5, 3)
    with pytest.raises(
        RuntimeError, match="must list the 4 points of inp_positions, but was made for 5"
    ):
        continuous_conv(
            torch.ones(4, 1),
            torch.ones(1, 1, 1, 1, 1),
            points[:4],
            points,
            1,
            knn_search(points, points, 2),
        )


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", FLOATS[::2] + FLOATS[3:], ids=str)
@pytest.mark.parametrize("filters", [(4, 4, 4, 64, 6), (4, 4, 4, 3, 17), (3, 3, 3, 32, 2)], ids=str)
def test_enough_rows_to_fill_the_gpu(filters, dtype):
    assert_right(problem(70_000, [2, 0, 5, 1] * 17_500, filters), "cuda", dtype, OPERANDS)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_channels_of_any_magnitude(scale, device):
    arguments = problem(rows=[45] * 9, filters=(4, 4, 4, 64, 64))
    arguments["features"][:, ::2] *= scale
    arguments["filters"][..., ::2, :] /= scale
    assert_matches(ours(**placed(arguments, device)), references.continuous_conv(**arguments), 2e-6)


@pytest.mark.cuda
def test_float32_follows_torchs_tf32_setting():
    arguments = placed(problem(rows=[40] * 300, filters=(4, 4, 4, 64, 64)), "cuda")
    expected = references.continuous_conv(**arguments)
    assert_matches(ours(**arguments), expected, 2e-6)
    torch.set_float32_matmul_precision("high")
    try:
        assert_matches(ours(**arguments), expected, 2e-3)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.cuda
@pytest.mark.large
def test_scratch_stays_under_a_gigabyte():
    """All patches at once would take 16 GB."""
    points = torch.rand(1_000_000, 3, device="cuda", requires_grad=True)
    features = torch.randn(len(points), 64, device="cuda", requires_grad=True)
    filters = torch.randn(4, 4, 4, 64, 64, device="cuda", requires_grad=True)
    neighbors, grad = knn_search(points.detach(), points.detach(), 2), torch.ones_like(features)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    continuous_conv(features, filters, points, points, 0.05, neighbors).backward(grad)
    results_size = 2 * features.nbytes + 2 * points.nbytes
    assert torch.cuda.max_memory_allocated() - before - results_size < 1e9


@pytest.mark.cuda
@pytest.mark.large
def test_past_2_to_the_31_elements():
    size, channels = 2**23 + 8, 256
    arguments = placed(problem(8, [1] * 8, (1, 1, 2, channels, channels)), "cuda", torch.bfloat16)
    arguments["index"] = torch.arange(8, device="cuda")
    grad = torch.randn(8, channels).bfloat16()
    expected = results(references.continuous_conv, arguments, OPERANDS, grad)

    def padded(x):
        return torch.nn.functional.pad(x.cuda(), (0, 0, size - 8, 0))

    arguments.update(
        {name: padded(arguments[name]) for name in ("features", "inp_positions", "out_positions")}
    )
    arguments.update(
        index=torch.arange(size, device="cuda"), row_splits=torch.arange(size + 1, device="cuda")
    )
    out, by_features, by_filters = results(ours, arguments, OPERANDS, padded(grad))
    for value, right in zip((out[-8:], by_features[-8:], by_filters), expected, strict=True):
        assert_matches(value, right)
    assert not out[:-8].any() and not by_features[:-8].any()
