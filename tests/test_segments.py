import pytest
import references
import torch
from references import assert_matches, splits_of

from torch_ops import segment_reduce

REDUCTIONS = ("sum", "mean", "min", "max")


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("trailing", [(), (1,), (3,), (2, 35), (0,)])
@pytest.mark.parametrize("longest", [2, 40, 3000])
def test_random_rows(reduce, trailing, longest, device):
    sizes = torch.randint(longest, (23,)) * (torch.rand(23) < 0.8)
    row_splits = splits_of(sizes)
    values = torch.randn(int(row_splits[-1]), *trailing, dtype=torch.float64, requires_grad=True)
    actual = segment_reduce(values.to(device), row_splits.to(device), reduce)
    expected = references.segment_reduce(values, row_splits, reduce)
    assert_matches(actual, expected)
    grad = torch.randn_like(expected)
    assert_matches(
        *torch.autograd.grad(actual, values, grad.to(device)),
        *torch.autograd.grad(expected, values, grad),
    )


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_empty_rows_give_zero(reduce, device):
    values = torch.tensor([-2.0], device=device)
    out = segment_reduce(values, torch.tensor([0, 0, 1, 1], device=device), reduce)
    assert out.tolist() == [0, -2, 0]


@pytest.mark.parametrize("reduce", ["sum", "min", "max"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integers_are_exact(reduce, dtype, device):
    bound = 2**31 if dtype == torch.int32 else 2**54
    row_splits = splits_of([5, 0, 400, 1])
    values = torch.randint(-bound, bound, (406,), dtype=dtype)
    actual = segment_reduce(values.to(device), row_splits.to(device), reduce)
    rows = [row.tolist() for row in values.split([5, 0, 400, 1])]
    function = {"sum": sum, "min": min, "max": max}[reduce]
    assert actual.tolist() == [function(row or [0]) for row in rows]


@pytest.mark.parametrize("reduce", ["min", "max"])
def test_ties_share_the_gradient(reduce, device):
    values = torch.tensor([2.0, 2.0, 7.0], device=device, requires_grad=True)
    segment_reduce(values, torch.tensor([0, 2, 3], device=device), reduce).sum().backward()
    assert values.grad.tolist() == [0.5, 0.5, 1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_long_row_keeps_its_digits(dtype, device):
    values = torch.full((5_000_000,), 0.1, dtype=dtype, device=device)
    mean = segment_reduce(values, torch.tensor([0, len(values)], device=device), "mean")
    assert_matches(mean, values[:1])


def test_unknown_reduction():
    with pytest.raises(RuntimeError, match=r'reduce must be one of .* got "prod"'):
        segment_reduce(torch.ones(1), torch.tensor([0, 1]), "prod")


@pytest.mark.cuda
@pytest.mark.large
def test_past_2_to_the_31_elements():
    values = torch.zeros(2**31 + 64, dtype=torch.float16, device="cuda")
    values[-1] = 3
    row_splits = torch.arange(0, len(values) + 1, 64, device="cuda")
    out = segment_reduce(values, row_splits)
    assert out[-1] == 3 and out.count_nonzero() == 1
