"""CSR products beside cuSPARSE, torch and SciPy, all measured in the same run."""

from collections.abc import Iterator
from functools import cache, partial

import cusparse
import numpy as np
import torch
from harness import Bench, Call, table, words
from results import BACKWARD, Row
from torch import Tensor
from workloads import MATRICES, sparse_matrix

from torch_ops import CsrMatrix, csr_spmv, nn

generated = cache(sparse_matrix)


def parts(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return matrix.crow_indices(), matrix.col_indices(), matrix.values()


def dense(matrix: Tensor, axis: int, *trailing: int) -> Tensor:
    return torch.randn(matrix.size(axis), *trailing, dtype=matrix.dtype, device=matrix.device)


def real_matrices(bench: Bench, entries: int) -> Iterator[tuple[str, Tensor]]:
    """SciPy's saved CSR matrices, each repeated along the diagonal up to so many entries."""
    for path in bench.files("matrices/*_csr.npz"):
        one = np.load(path)
        crow, col, values = (
            torch.from_numpy(one[key]).to(bench.device) for key in ("indptr", "indices", "data")
        )
        height, width = one["shape"].tolist()
        count = max(1, entries // len(values))
        copies = torch.arange(count, device=bench.device)[:, None]
        crow = torch.cat([crow[:1], (crow[1:] + copies * len(values)).flatten()]).int()
        col = (col + copies * width).flatten().int()
        values, shape = values.float().repeat(count), (count * height, count * width)
        matrix = torch.sparse_csr_tensor(crow, col, values, shape, device=bench.device)
        yield path.name.removesuffix("_csr.npz"), matrix


def cusparse_time(bench: Bench, matrix: Tensor, x: Tensor, expected: Tensor) -> dict[str, float]:
    """The better of its two preprocessed algorithms."""
    peers = [cusparse.prepare(matrix, x, algorithm) for algorithm in cusparse.CSR_ALGORITHMS]
    for peer in peers:
        torch.testing.assert_close(
            peer(), expected, rtol=0, atol=1e-4 * float(expected.abs().max())
        )
    return {"cuSPARSE": min(map(bench.cold, peers))}


def product_rows(bench: Bench, kind: str, name: str, matrix: Tensor) -> Iterator[Row]:
    x = dense(matrix, 1)
    planned = partial(CsrMatrix(matrix).matmul, x)
    by_torch = {"torch": bench.cold(partial(matrix.matmul, x))}
    peers = cusparse_time(bench, matrix, x, planned()) | by_torch
    yield Row(f"planned, {kind}", bench.cold(planned), peers, name)
    unchecked, checked = (
        bench.cold(partial(csr_spmv, *parts(matrix), x, c)) for c in (False, True)
    )
    yield Row(f"unplanned, {kind}", unchecked, by_torch, name, {"with its check": checked})


@table("cuda")
def products(bench: Bench) -> Iterator[Row]:
    for dtype in (torch.float32, torch.float64):
        for name in MATRICES:
            matrix = generated(name, bench.device).to(dtype)
            yield from product_rows(bench, words(dtype), name, matrix)


@table("cuda")
def real(bench: Bench) -> Iterator[Row]:
    for name, matrix in real_matrices(bench, 30_000_000):
        yield from product_rows(bench, "real matrices", name, matrix)


def gradient_row(bench: Bench, name: str, matrix: Tensor, planned: CsrMatrix) -> Row:
    x, grad = dense(matrix, 1, 1).requires_grad_(), dense(matrix, 0, 1)
    values, leaf = matrix.values().clone().requires_grad_(), matrix.detach().requires_grad_()
    return bench.row(
        "with both gradients",
        lambda: torch.autograd.grad(planned.with_values(values) @ x, (values, x), grad),
        {
            "`torch.sparse.mm`": lambda: torch.autograd.grad(
                torch.sparse.mm(leaf, x), (leaf, x), grad
            )
        },
        name,
    )


@table("cuda")
def columns_and_gradients(bench: Bench) -> Iterator[Row]:
    for name in MATRICES:
        matrix = generated(name, bench.device)
        planned = CsrMatrix(matrix)
        yield gradient_row(bench, name, matrix, planned)
        for k in (8, 64):
            x = dense(matrix, 1, k)
            peers: dict[str, Call] = {"torch": partial(matrix.matmul, x)}
            yield bench.row(f"{k} columns", partial(planned.matmul, x), peers, name)


def transpose_rows(bench: Bench, name: str, matrix: Tensor) -> Iterator[Row]:
    y = dense(matrix, 0)
    yield Row("making a plan", bench.time(partial(CsrMatrix, matrix)), variant=name)
    yield Row("a plan and its transpose", bench.time(lambda: CsrMatrix(matrix).T @ y), variant=name)
    planned = CsrMatrix(matrix)
    seconds = bench.cold(lambda: planned.T @ y)
    crow, col, values = parts(matrix.t().to_sparse_csr())
    flipped = torch.sparse_csr_tensor(
        crow.int(), col.int(), values, matrix.shape[::-1], device=bench.device
    )
    yield Row("`A.T @ y`", seconds, cusparse_time(bench, flipped, y, planned.T @ y), name)


@table("cuda")
def plans(bench: Bench) -> Iterator[Row]:
    """cuSPARSE is given the transpose as a CSR matrix of its own."""
    for name in MATRICES:
        yield from transpose_rows(bench, name, generated(name, bench.device))


@table("cuda")
def layer(bench: Bench) -> Iterator[Row]:
    def infer(model: torch.nn.Module, x: Tensor) -> None:
        with torch.no_grad():
            model(x)

    def train(model: torch.nn.Module, x: Tensor, grad: Tensor) -> None:
        torch.autograd.grad(model(x), [x, *model.parameters()], grad)

    matrix = generated("pruned", bench.device)
    outputs, inputs = matrix.shape
    sparse = nn.SparseLinear(matrix, device=bench.device)
    full = torch.nn.Linear(inputs, outputs, device=bench.device)
    for batch in (1, 32):
        x = torch.randn(batch, inputs, device=bench.device, requires_grad=True)
        grad = torch.randn(batch, outputs, device=bench.device)
        name = f"`SparseLinear`, {outputs} x {inputs} at 10%, batch {batch}"
        for suffix, step in (("", partial(infer, x=x)), (BACKWARD, partial(train, x=x, grad=grad))):
            yield bench.row(
                name + suffix, partial(step, sparse), {"`nn.Linear`": partial(step, full)}
            )


def cpu_rows(bench: Bench, kind: str, name: str, matrix: Tensor) -> Iterator[Row]:
    from scipy.sparse import csr_array

    x = dense(matrix, 1)
    array = csr_array(tuple(part.numpy() for part in parts(matrix)[::-1]), matrix.shape)
    peers: dict[str, Call] = {
        "SciPy": partial(array.dot, x.numpy()),
        "torch": partial(matrix.matmul, x),
    }
    planned = bench.row(
        f"`CsrMatrix @ x`, {kind}", partial(CsrMatrix(matrix).matmul, x), peers, name
    )
    yield planned
    checked = bench.time(partial(csr_spmv, *parts(matrix), x))
    yield Row(f"`csr_spmv` with its check, {kind}", checked, planned.peers, name)


@table("cpu")
def beside_scipy(bench: Bench) -> Iterator[Row]:
    maker = "cuda" if torch.cuda.is_available() else "cpu"
    for name in ("stencil27", "rmat", "pruned", "small"):
        yield from cpu_rows(bench, "generated matrices", name, generated(name, maker).cpu())


@table("cpu")
def real_beside_scipy(bench: Bench) -> Iterator[Row]:
    for name, matrix in real_matrices(bench, 5_000_000):
        yield from cpu_rows(bench, "real matrices", name, matrix)
