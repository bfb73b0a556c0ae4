"""Second derivatives of the convolution by its geometry, beside those of the reference."""

import pytest
import references
import torch
from references import TOLERANCE, WINDOWS, assert_matches
from test_continuous_conv import (
    INTERPOLATIONS,
    MAPPINGS,
    both_directions,
    is_real,
    ours,
    placed,
    problem,
)
from torch import func

from torch_ops import kernel_choices


def second_derivatives(function, arguments, seed=0):
    """Of a random sum of all first derivatives, by all inputs."""
    leaves = {name: x.detach().requires_grad_() for name, x in arguments.items() if is_real(x)}
    generator = torch.Generator().manual_seed(seed)

    def mixed(x):
        return (x * torch.randn(x.shape, generator=generator).bfloat16().to(x)).double().sum()

    def grads(value, **options):
        return torch.autograd.grad(value, list(leaves.values()), materialize_grads=True, **options)

    firsts = grads(mixed(function(**arguments | leaves)), create_graph=True)
    return grads(sum(map(mixed, firsts)))


def assert_right(arguments, device, dtype):
    arguments = placed(arguments, device, dtype)
    expected = second_derivatives(
        references.continuous_conv, placed(arguments, device, torch.float64)
    )
    tolerance = 1e-9 if dtype == torch.float64 else max(5e-5, 2 * TOLERANCE[dtype])
    for value, right in zip(second_derivatives(ours, arguments), expected, strict=True):
        assert_matches(value, right, tolerance, least_scale=1e-3)


def moving_problem(inputs=19, rows=(5, 0, 1, 9, 17, 3), filters=(3, 4, 2, 5, 6), **options):
    given = {
        "extents": 1.5 + torch.rand(1, 3),
        "offset": torch.rand(3) - 0.5,
        "neighbors_importance": 0.5 + torch.rand(sum(rows)),
        "align_corners": False,
    }
    return problem(inputs, rows, filters, **given | options)


@both_directions
@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
@pytest.mark.parametrize("mapping", MAPPINGS)
def test_mappings(mapping, interpolation, transposed, device):
    options = {"coordinate_mapping": mapping, "interpolation": interpolation}
    assert_right(moving_problem(transposed=transposed, **options), device, torch.float64)


@both_directions
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("window", WINDOWS)
def test_windows(window, normalize, transposed, device):
    extents = 1.5 + torch.rand(19 if transposed else 6)
    arguments = moving_problem(
        window=window, normalize=normalize, transposed=transposed, extents=extents
    )
    assert_right(arguments, device, torch.float64)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kernel", ["fused", "table", "shared"])
@pytest.mark.parametrize(
    "filters", [(4, 4, 4, 64, 20), (3, 5, 3, 20, 70), (1, 8, 8, 3, 9), (2, 2, 4, 9, 2)], ids=str
)
def test_narrow_types(filters, kernel, dtype, device):
    rows = (0, 1, 17, 45, 70, 1100) + (9,) * 50
    arguments = moving_problem(60, rows, filters, window="poly6", transposed=filters[0] == 3)
    arguments["filters"] /= 64
    with kernel_choices([kernel, "full_blocks"]):
        assert_right(arguments, device, dtype)


@both_directions
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("outer", [func.jacfwd, func.jacrev])
@pytest.mark.parametrize("inner", [func.jacfwd, func.jacrev])
def test_all_four_orders_of_the_modes(inner, outer, normalize, transposed, device):
    options = {"coordinate_mapping": MAPPINGS[2], "window": "wendland", "normalize": normalize}
    arguments = moving_problem(3, (2, 3), (2, 3, 2, 2, 1), transposed=transposed, **options)
    arguments = placed(arguments, device, torch.float64)
    names = [name for name, x in arguments.items() if is_real(x)]
    sizes = [arguments[name].numel() for name in names]

    def energy(function):
        def of(x):
            parts = zip(names, x.split(sizes), strict=True)
            return (
                function(**arguments | {n: y.view_as(arguments[n]) for n, y in parts}).sin().sum()
            )

        return of

    at = torch.cat([arguments[name].flatten() for name in names])
    expected = torch.autograd.functional.hessian(energy(references.continuous_conv), at)
    assert_matches(outer(inner(energy(ours)))(at), expected, 1e-9)


@pytest.mark.parametrize("window", [None, *WINDOWS])
@pytest.mark.parametrize("mapping", MAPPINGS)
def test_they_are_finite_at_zero_displacement_and_on_the_axes(mapping, window, device):
    points = torch.cartesian_prod(*[torch.tensor([-0.3, 0, 1e-20, 1e-11, 1e-7, 0.3])] * 3)
    arguments = moving_problem(216, (216,), coordinate_mapping=mapping, window=window)
    arguments.update(inp_positions=points, out_positions=torch.zeros(1, 3), index=torch.arange(216))
    for value in second_derivatives(ours, placed(arguments, device)):
        assert value.isfinite().all()


def test_a_loss_on_a_hessian_trains_the_filter_and_a_third_derivative_raises(device):
    arguments = placed(moving_problem(window="poly6"), device, torch.float64)
    x, filters = (arguments[name].requires_grad_() for name in ("inp_positions", "filters"))

    def curvature(function):
        value = function(**arguments).square().sum()
        for _ in range(2):
            value = torch.autograd.grad(value, x, create_graph=True)[0].square().sum()
        return value

    expected = torch.autograd.grad(curvature(references.continuous_conv), filters)[0]
    assert_matches(torch.autograd.grad(curvature(ours), filters)[0], expected, 1e-9)
    with pytest.raises(RuntimeError, match=r"third derivative .* not implemented"):
        torch.autograd.grad(curvature(ours), x)
