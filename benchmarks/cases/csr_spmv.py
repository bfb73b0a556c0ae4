"""Sparse products beside torch's own, and the sparse layer beside the dense one."""

import math
from functools import partial

import torch
from bench_csr_spmv import parts
from harness import Call, dimensions, words
from torch import Tensor
from workloads import csr

import torch_ops
from cases.draw import FLOATS, HALVES, Case, Draw, case, rows_of
from torch_ops import CsrMatrix

SPARSE = "torch's CSR"
PRODUCTS = 32  # making a matrix buys nothing by itself, so it is timed with so many products


def operands(
    draw: Draw, size: int, types: tuple[torch.dtype, ...] = FLOATS
) -> tuple[Tensor, Tensor]:
    """A square matrix, and what it multiplies."""
    k = draw.pick(1, 1, 1, 8, 32, 128)
    entries = max(64, size // (2 + k // 2))
    n = max(8, entries // draw.between(4, min(200, math.isqrt(entries))))
    draw.note(f"{n:,} rows", f"about {entries:,} entries")
    rows, columns = draw.integers(0, n, 2, entries)
    pattern = draw.noted("banded", "scattered", "skewed")
    if pattern == "banded":
        columns = (rows + columns % (4 * entries // n)) % n
    elif pattern == "skewed":
        rows, columns = (index * draw.integers(0, n, entries) // n for index in (rows, columns))
    dtype = draw.noted(*types)
    draw.note("a vector" if k == 1 else f"{k} columns")
    x = draw.laid_out(draw.normal(n, k, dtype=dtype).squeeze(1), ("contiguous", "transposed"))
    return csr(rows, columns, n, n).to(dtype), x


def products(matrix: Tensor, x: Tensor) -> dict[str, Call]:
    twins: dict[str, Call] = {SPARSE: partial(matrix.matmul, x)}
    if x.dtype in HALVES:  # which torch has for few products
        wide = matrix.float()
        twins[f"{SPARSE} in float32"] = lambda: (wide @ x.float()).to(x.dtype)
    return twins


def gathering(matrix: Tensor, values: Tensor, x: Tensor) -> dict[str, Call]:
    """For the values' gradient, which torch's CSR tensors find far more slowly."""
    crow, col, _ = parts(matrix)
    rows, wide = rows_of(crow, len(col)), torch.promote_types(x.dtype, torch.float32)

    def twin() -> Tensor:
        terms = x.index_select(0, col).to(wide) * (values if x.dim() == 1 else values[:, None])
        return terms.new_zeros(x.shape).index_add_(0, rows, terms).to(x.dtype)

    return {"`index_add_`": twin}


@case("CsrMatrix.matmul", "CsrMatrix.__matmul__", "CsrMatrix.T", "nn.SparseMatrix")
def planned(draw: Draw) -> Case:
    matrix, x = operands(draw, draw.size)
    a = CsrMatrix(matrix)
    calls: dict[str, Call] = {
        "CsrMatrix.matmul": partial(a.matmul, x),
        "CsrMatrix.__matmul__": lambda: a @ x,
        "CsrMatrix.T": lambda: a.T @ x,
        "nn.SparseMatrix": partial(torch_ops.nn.SparseMatrix(a), x),
    }
    if draw.name.endswith("T"):  # as we keep the transposed structure, so may torch
        matrix = matrix.t().to_sparse_csr()
    twins = products(matrix, x)
    both = twins | gathering(matrix, matrix.values(), x)
    return Case(calls[draw.name], twins, (x,), backward_twins=both, dtype=x.dtype)


@case("CsrMatrix.rmatmul")
def from_the_left(draw: Draw) -> Case:
    matrix, x = operands(draw, draw.size, (torch.float32, torch.float64))
    rows = x.t().contiguous()
    return Case(partial(CsrMatrix(matrix).rmatmul, rows), {SPARSE: lambda: rows @ matrix})


@case(*(f"CsrMatrix.{name}" for name in ("crow_indices", "col_indices", "values", "diagonal")))
def contents(draw: Draw) -> Case:
    matrix, _ = operands(draw, draw.size, (torch.float32, torch.float64))
    name = draw.name.removeprefix("CsrMatrix.")
    crow, col, values = parts(matrix)

    def twin() -> Tensor:
        if name != "diagonal":
            part = getattr(matrix, name)()
            return part.clone() if name == "values" else part.to(torch.int64, copy=True)
        rows = rows_of(crow, len(col))
        return values.new_zeros(len(crow) - 1).index_add_(0, rows, values * (rows == col))

    return Case(getattr(CsrMatrix(matrix), name), {SPARSE: twin})


@case("CsrMatrix.to_linear_operator")
def for_scipy(draw: Draw) -> Case:
    matrix, x = operands(draw, draw.size, (torch.float32, torch.float64))
    operator, array = CsrMatrix(matrix).to_linear_operator(), x.detach().cpu().numpy()
    return Case(
        lambda: torch.from_numpy(operator @ array),
        {SPARSE: lambda: (matrix @ torch.from_numpy(array).to(x.device)).cpu()},
    )


@case("csr_spmv", "CsrMatrix.with_values")
def with_values(draw: Draw) -> Case:
    matrix, x = operands(draw, draw.size)
    crow, col, _ = parts(matrix)
    values = matrix.values().clone().requires_grad_()
    twins, trained = products(matrix, x), gathering(matrix, values, x)
    make = partial(Case, twins=twins, leaves=(values, x), backward_twins=trained, dtype=x.dtype)
    if draw.name == "csr_spmv":
        call = partial(torch_ops.csr_spmv, crow, col, values, x)
        return make(partial(call, check=False), checked=call)
    a = CsrMatrix(matrix)
    return make(lambda: a.with_values(values) @ x)


@case("CsrMatrix.matmul_into")
def matmul_into(draw: Draw) -> Case:
    matrix, x = operands(draw, draw.size, (torch.float32, torch.float64))
    a, y = CsrMatrix(matrix), draw.normal(*x.shape, dtype=x.dtype)
    z = y.clone()
    update = z.addmv_ if x.dim() == 1 else z.addmm_
    twins: dict[str, Call] = {SPARSE: partial(update, matrix, x, alpha=2.0, beta=0.5)}
    return Case(partial(a.matmul_into, y, x, 2.0, 0.5), twins)


@case("CsrMatrix.to")
def convert(draw: Draw) -> Case:
    matrix, x = operands(draw, draw.size, (torch.float32, torch.float64))
    other = torch.float64 if x.dtype == torch.float32 else torch.float32
    draw.note(f"from {words(other)}", "with one product")
    source = matrix.to(other)
    a = CsrMatrix(source)
    return Case(lambda: a.to(x.dtype) @ x, {SPARSE: lambda: source.to(x.dtype) @ x})


@case("CsrMatrix", "CsrMatrix.from_csr", "CsrMatrix.from_coo")
def making(draw: Draw) -> Case:
    matrix, x = operands(draw, draw.size // 4, (torch.float32, torch.float64))
    draw.note(f"with {PRODUCTS} products")
    crow, col, values = parts(matrix)
    shape = (len(x), len(x))
    order = torch.randperm(len(col), device=draw.device)
    places, shuffled = torch.stack([rows_of(crow, len(col)), col.long()])[:, order], values[order]

    def used(make: Call) -> Tensor:
        a = make()
        for _ in range(PRODUCTS):
            y = a @ x
        return y

    def by_torch() -> Tensor:
        if draw.name.endswith("coo"):
            return torch.sparse_coo_tensor(places, shuffled, shape, device=x.device).to_sparse_csr()
        return torch.sparse_csr_tensor(
            crow, col, values, shape, device=x.device, check_invariants=True
        )

    makers: dict[str, Call] = {
        "CsrMatrix": partial(CsrMatrix, matrix),
        "CsrMatrix.from_csr": lambda: CsrMatrix.from_csr(crow, col, values, shape),
        "CsrMatrix.from_coo": lambda: CsrMatrix.from_coo(places[0], places[1], shuffled, shape),
    }
    return Case(partial(used, makers[draw.name]), {SPARSE: partial(used, by_torch)})


def linear_layer(draw: Draw, dtype: torch.dtype) -> tuple[torch.nn.Linear, Tensor]:
    """A dense layer and its input."""
    weights, step = draw.size // 2, draw.pick(1, 8, 64) if draw.size > 10**4 else 1
    inputs = -(-draw.between(math.isqrt(weights) / 2, 2 * math.isqrt(weights)) // step) * step
    outputs = -(-weights // inputs // step) * step
    batch = draw.pick(1, 8, 32, 256, 2048 if draw.device == "cuda" else 128)
    draw.note(dimensions(batch, outputs, inputs))
    linear = torch.nn.Linear(inputs, outputs, device=draw.device, dtype=dtype)
    return linear, draw.laid_out(draw.normal(batch, inputs, dtype=dtype))


def pruned_layer(draw: Draw) -> tuple[torch.nn.Linear, Tensor]:
    linear, x = linear_layer(draw, draw.matmul_type())
    percent = draw.pick(1, 5, 5)
    draw.note(f"{percent}%")
    linear.weight.detach().mul_(draw.integers(0, 100, *linear.weight.shape) < percent)
    return linear, x


def layer_case(layer: torch.nn.Module, linear: torch.nn.Linear, x: Tensor) -> Case:
    return Case(
        partial(layer, x),
        {"`nn.Linear`": partial(linear, x)},
        (x, *layer.parameters()),
        twin_leaves=(x, *(p for p in linear.parameters() if p.requires_grad)),
        dtype=x.dtype,
    )


@case("nn.SparseLinear")
def layer(draw: Draw) -> Case:
    linear, x = pruned_layer(draw)
    return layer_case(torch_ops.nn.SparseLinear.from_dense(linear), linear, x)


@case("nn.SparseLinear.from_dense")
def from_dense(draw: Draw) -> Case:
    linear, _ = pruned_layer(draw)

    def ours() -> tuple[Tensor, ...]:
        sparse = torch_ops.nn.SparseLinear.from_dense(linear)
        return sparse.crow_indices, sparse.col_indices, sparse.values

    return Case(ours, {"`to_sparse_csr`": lambda: parts(linear.weight.to_sparse_csr())})
