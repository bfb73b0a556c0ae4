"""CSR products beside cuSPARSE, torch and SciPy, all measured in the same run."""

import statistics
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import cusparse
import scipy.sparse
import torch
from harness import SHARED, cpu_time, gpu_time, microseconds, print_head, print_row, workloads
from torch import Tensor

from torch_ops import CsrMatrix, csr_spmv

WORKLOADS = workloads()
Matrices = Iterable[tuple[str, Tensor]]


def parts(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return matrix.crow_indices(), matrix.col_indices(), matrix.values()


def dense(matrix: Tensor, axis: int, *trailing: int) -> Tensor:
    return torch.randn(matrix.size(axis), *trailing, dtype=matrix.dtype, device=matrix.device)


def real_matrices(entries: int, device: str) -> Iterator[tuple[str, Tensor]]:
    """Each is repeated along the diagonal up to so many entries."""
    for path in sorted((SHARED / "data" / "matrices").glob("*_csr.npz")):
        one = scipy.sparse.load_npz(path)
        crow, col, values = (
            torch.from_numpy(a).to(device) for a in (one.indptr, one.indices, one.data)
        )
        copies = torch.arange(max(1, entries // one.nnz), dtype=torch.int32, device=device)[:, None]
        crow = torch.cat([crow[:1], (crow[1:] + copies * one.nnz).flatten()])
        col = (col + copies * one.shape[1]).flatten()
        shape = [len(copies) * size for size in one.shape]
        yield (
            path.name.removesuffix("_csr.npz"),
            torch.sparse_csr_tensor(crow, col, values.float().repeat(len(copies)), shape),
        )


def table(
    title: str,
    columns: tuple[str, ...],
    matrices: Matrices,
    measure: Callable[[Tensor], tuple[float, ...]],
) -> None:
    print_head(title, "matrix", *columns)
    rows = []
    for name, matrix in matrices:
        rows.append(measure(matrix))
        print_row(name, *rows[-1])
    print_row(
        "geometric mean",
        *(
            statistics.geometric_mean(column) if "ratio" in name else ""
            for name, column in zip(columns, zip(*rows, strict=True), strict=True)
        ),
    )


PRODUCTS = ("planned", "cuSPARSE", "ratio", "unplanned", "torch", "ratio", "with check")


def products(matrix: Tensor) -> tuple[float, ...]:
    x = dense(matrix, 1)
    ours = partial(CsrMatrix(matrix).matmul, x)
    peers = [cusparse.prepare(matrix, x, algorithm) for algorithm in cusparse.CSR_ALGORITHMS]
    for peer in peers:
        torch.testing.assert_close(peer(), ours(), rtol=0, atol=1e-4 * float(ours().abs().max()))
    planned, best = microseconds(ours), min(map(microseconds, peers))
    unplanned, checked = (
        microseconds(partial(csr_spmv, *parts(matrix), x, c)) for c in (False, True)
    )
    theirs = microseconds(partial(matrix.matmul, x))
    return planned, best, best / planned, unplanned, theirs, theirs / unplanned, checked


def gradients(matrix: Tensor) -> tuple[float, ...]:
    planned, x, grad = CsrMatrix(matrix), dense(matrix, 1, 1).requires_grad_(), dense(matrix, 0, 1)
    values, leaf = matrix.values().clone().requires_grad_(), matrix.detach().requires_grad_()
    ours = microseconds(
        lambda: torch.autograd.grad(planned.with_values(values) @ x, (values, x), grad)
    )
    theirs = microseconds(lambda: torch.autograd.grad(torch.sparse.mm(leaf, x), (leaf, x), grad), 3)
    return ours, theirs, theirs / ours


def several_columns(matrix: Tensor) -> tuple[float, ...]:
    results: list[float] = []
    for k in (8, 64):
        x = dense(matrix, 1, k)
        ours, theirs = (microseconds(partial(a.matmul, x), 3) for a in (CsrMatrix(matrix), matrix))
        results += [ours, theirs, theirs / ours]
    return tuple(results)


def plan_costs(matrix: Tensor) -> tuple[float, ...]:
    x, y = dense(matrix, 1), dense(matrix, 0)
    before = torch.cuda.memory_allocated()
    planned = CsrMatrix(matrix)
    extra = torch.cuda.memory_allocated() - before - sum(part.nbytes for part in parts(matrix))
    product = microseconds(partial(planned.matmul, x))
    making = 1000 * gpu_time(partial(CsrMatrix, matrix), 3)
    with_transpose = 1000 * gpu_time(lambda: CsrMatrix(matrix).T @ y, 3)
    transposed = microseconds(partial(planned.T.matmul, y))
    return extra / planned.nnz, making / product, (with_transpose - making) / product, transposed


def on_cpu(matrix: Tensor) -> tuple[float, ...]:
    x = dense(matrix, 1)
    array = scipy.sparse.csr_array(
        tuple(part.numpy() for part in parts(matrix)[::-1]), matrix.shape
    )
    ours = cpu_time(partial(csr_spmv, *parts(matrix), x), 7)
    peers = cpu_time(partial(array.dot, x.numpy()), 7), cpu_time(partial(matrix.matmul, x), 7)
    return ours, peers[0], peers[0] / ours, peers[1], peers[1] / ours


def on_gpu(matrices: Matrices) -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    table("Sparse products, float32, µs", PRODUCTS, matrices, products)
    table(
        "Sparse products, float64, µs",
        PRODUCTS,
        ((name, a.double()) for name, a in matrices),
        products,
    )
    table("Real matrices at 30M entries, µs", PRODUCTS, real_matrices(30_000_000, "cuda"), products)
    table("Forward and both gradients, µs", ("planned", "torch", "ratio"), matrices, gradients)
    columns = ("k = 8", "torch", "ratio", "k = 64", "torch", "ratio")
    table("Several columns, µs", columns, matrices, several_columns)
    costs = ("bytes an entry", "making it", "its transpose", "A.T @ y, µs")
    table("A plan's memory, and its cost in products", costs, matrices, plan_costs)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Sparse")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    matrices = [(name, WORKLOADS.sparse_matrix(name, device)) for name in WORKLOADS.MATRICES]
    if device == "cuda":
        on_gpu(matrices)
    title = f"CPU, {torch.get_num_threads()} threads, float32, checked, ms"
    table(
        title,
        ("ours", "SciPy", "ratio", "torch", "ratio"),
        ((name, a.cpu()) for name, a in matrices),
        on_cpu,
    )
