import random

import numpy as np
import pytest
import references
import scipy.sparse
import torch
from matrices import STRUCTURES, as_tensor, scattered
from references import assert_matches

from torch_ops import CsrMatrix, csr_spmv

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
REAL = (
    "wave",
    "bcsstk13",
    "bcsstk16",
    "cavity10",
    "rajat01",
    "ca-CondMat",
    "wiki-Vote",
    "p2p-Gnutella31",
    "osa_07",
    "fit2d",
)


def planned(crow, col, values, x):
    return CsrMatrix(as_tensor(crow, col, values.detach(), len(x))).with_values(values) @ x


both_ways = pytest.mark.parametrize("function", [csr_spmv, planned])


def with_gradients(function, crow, col, values, x, grad):
    leaves = values.detach().requires_grad_(), x.detach().requires_grad_()
    y = function(crow, col, *leaves)
    return y, *torch.autograd.grad(y, leaves, grad.to(y))


def assert_right(function, structure, trailing, dtype, device):
    crow, col, columns = structure
    shapes = (len(col),), (columns, *trailing), (len(crow) - 1, *trailing)
    arguments = (
        crow.to(device),
        col.to(device),
        *(torch.randn(s, device=device).to(dtype) for s in shapes),
    )
    torch.use_deterministic_algorithms(True)  # so that an output that is never written shows
    try:
        actual = with_gradients(function, *arguments)
    finally:
        torch.use_deterministic_algorithms(False)
    for ours, right in zip(actual, with_gradients(references.csr_spmv, *arguments), strict=True):
        assert ours.dtype == dtype
        # A lone sum can cancel by chance, so it is held to the usual size of so many terms.
        assert_matches(ours, right, least_scale=len(col) ** 0.5 if right.numel() == 1 else 0)


@both_ways
@pytest.mark.parametrize("name", STRUCTURES)
def test_structures(name, function, device):
    structure = STRUCTURES[name]()
    for dtype in FLOATS:
        assert_right(function, structure, (), dtype, device)
    assert_right(function, structure, (4,), torch.float32, device)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("k", [0, 1, 2, 3, 8, 33, 64, 132, 600])
def test_widths_of_x(k, dtype, device):
    assert_right(
        csr_spmv, scattered([5, 0, 0, 300, 1, 40, 14_000, 2] + [3] * 100, 77), (k,), dtype, device
    )


@pytest.mark.seeds(40)
def test_random_matrices(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    choices = rng.sample([0, 0, 1, 2, 7, 31, 33, 255, 2047, 2048], rng.randint(1, 3))
    lengths = [rng.choice(choices) for _ in range(rng.choice([1, 33, 300]))]
    crow, col, columns = scattered(lengths, rng.choice([1, 40, 70_000]))
    index_type = rng.choice([torch.int32, torch.int64])
    structure = crow.to(index_type), col.to(index_type), columns
    for function in (csr_spmv, planned):
        assert_right(
            function, structure, rng.choice([(), (), (5,), (16,)]), rng.choice(FLOATS), device
        )


@both_ways
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@pytest.mark.parametrize("name", REAL)
def test_real_matrices_agree_with_scipy(name, dtype, function, data, device):
    matrix = scipy.sparse.load_npz(data / "matrices" / f"{name}_csr.npz")
    x, y = (torch.randn(size, dtype=torch.float64).numpy() for size in matrix.shape[::-1])
    crow, col, *floats = (
        torch.from_numpy(a).to(device) for a in (matrix.indptr, matrix.indices, matrix.data, x, y)
    )
    actual = with_gradients(function, crow, col, *(a.to(dtype) for a in floats))
    actual += (CsrMatrix(matrix).to(device, dtype).T @ floats[2].to(dtype),)
    by_values = np.repeat(y, np.diff(matrix.indptr)) * x[matrix.indices]
    expected = matrix @ x, by_values, matrix.T @ y, matrix.T @ y
    # Each result is held to the size of its own terms, since rows differ by many orders.
    scales = abs(matrix) @ abs(x), abs(by_values), *[abs(matrix.T) @ abs(y)] * 2
    for ours, right, scale in zip(actual, expected, scales, strict=True):
        assert (
            abs(ours.detach().cpu().numpy() - right) <= 20 * torch.finfo(dtype).eps * scale
        ).all()


def tensors(device, *lists):
    return [torch.tensor(values, device=device) for values in lists]


@both_ways
def test_repeated_and_unsorted_columns(function, device):
    assert function(*tensors(device, [0, 3], [1, 0, 1], [1.0, 2, 3], [10.0, 100])).tolist() == [420]


@both_ways
def test_one_based_indices(function, device):
    with pytest.raises(RuntimeError, match=r"must start at 0.* crow_indices\[0\] is 1"):
        function(*tensors(device, [1, 2, 3], [1, 2], [1.0, 2], [1.0, 2]))


@both_ways
@pytest.mark.parametrize("crow", [[0], [0, 0]])
def test_entries_in_no_row(crow, function, device):
    with pytest.raises(RuntimeError, match="end at 1"):
        function(*tensors(device, crow, [0], [1.0], [1.0]))


@pytest.mark.parametrize("trailing", [(), (4,)], ids=str)
@pytest.mark.seeds(20)
def test_random_damage_is_found(seed, trailing, device):
    rng = random.Random(seed)
    crow, col, columns = scattered([rng.choice([0, 1, 9, 700]) for _ in range(200)], 50)
    values, x = torch.randn(len(col), device=device), torch.randn(columns, *trailing, device=device)
    for _ in range(rng.choice([1, 1, 50])):
        position = rng.randrange(2, len(crow))
        crow[position] = rng.choice([crow[position - 1] - 1, len(col) + 1, -(2**62), 2**62])
    first = int(((crow.diff() < 0) | (crow[1:] > len(col))).nonzero()[0]) + 1
    arguments = crow.to(device), col.to(device), values, x
    with pytest.raises(RuntimeError, match=rf"crow_indices\[{first}\]"):
        csr_spmv(*arguments)
    y, by_values, _ = with_gradients(
        lambda *a: csr_spmv(*a, False), *arguments, torch.ones(200, *trailing)
    )
    assert y.isnan().all() and by_values.isnan().all()


def test_an_unchecked_bad_column_spoils_only_its_row(device):
    y = csr_spmv(*tensors(device, [0, 1, 2], [-1, 0], [0.0, 2], [3.0]), check=False)
    assert y[0].isnan() and y[1] == 6


@both_ways
@pytest.mark.parametrize("name", ["stencil", "mesh", "pruned", "wide", "power_law"])
def test_nan_reaches_only_its_rows(name, function, device):
    crow, col, columns = STRUCTURES[name]()
    values, x = torch.randn(len(col)), torch.randn(columns)
    x[0] = x[columns // 2] = x[-1] = values[len(col) // 3] = float("nan")
    arguments = [a.to(device) for a in (crow, col, values, x)]
    assert_matches(function(*arguments), references.csr_spmv(*arguments))


@both_ways
def test_same_bits_when_sums_cancel(function, device):
    crow, col, columns = scattered([9000, 3, 30_000], 10)
    values = torch.tensor([1e8, 1, -1e8]).repeat(len(col) // 3)
    arguments = [a.to(device) for a in (crow, col, values, torch.rand(columns), torch.rand(3))]
    first = with_gradients(function, *arguments)
    for _ in range(100):
        torch.testing.assert_close(with_gradients(function, *arguments), first, rtol=0, atol=0)


def test_a_long_row_keeps_its_digits(device):
    crow, col, _ = scattered([20_000_000], 1)
    values = torch.full((len(col),), 0.1, device=device)
    y = csr_spmv(crow.to(device), col.to(device), values, torch.ones(1, device=device))
    assert_matches(y, values[:1].double() * len(col))


@pytest.mark.cuda
@pytest.mark.large
@both_ways
def test_past_2_to_the_31_entries(function):
    entries = 2**31 + 4096
    crow, col = (
        torch.arange(0, entries + 1, 2048, device="cuda"),
        torch.zeros(entries, dtype=torch.int64, device="cuda"),
    )
    values = torch.ones(entries, dtype=torch.float16, device="cuda")
    col[-1] = 1
    x = torch.tensor([0.25, 100.25], dtype=torch.float16, device="cuda")
    y = function(crow, col, values, x)
    assert y[-1] == 612 and (y[:-1] == 512).all()
