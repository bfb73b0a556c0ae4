"""Solves a Poisson problem by conjugate gradients, and saves a plot.

On a GPU an iteration is a dozen short kernels, so it is captured once in a CUDA graph and replayed.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import matplotlib.pyplot as plt
import scipy.sparse
import torch
from torch import Tensor

import torch_ops

CHECK_EVERY = 25  # iterations between two looks at the residual, each of which waits for the GPU


def laplacian(side: int) -> torch_ops.CsrMatrix:
    """-Δ on the unit square, which is 0 on its border, at side x side points."""
    line = scipy.sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (side, side)) * (side + 1) ** 2
    return torch_ops.CsrMatrix(scipy.sparse.kronsum(line, line, format="csr"))


def charges(side: int) -> Tensor:
    """A ring of charge, and three opposite charges within it and beside it."""
    points = torch.cartesian_prod(*[torch.linspace(0, 1, side, dtype=torch.float64)] * 2)
    centres = torch.tensor([[0.45, 0.4], [0.45, 0.4], [0.8, 0.8], [0.2, 0.85]]).double()
    distances = torch.cdist(points, centres) - torch.tensor([0.25, 0, 0, 0])
    return torch.exp(-((distances / 0.025) ** 2)) @ torch.tensor([100, -2500, -1200, -800]).double()


def captured(step: Callable[[], None]) -> Callable[[], None]:
    step()  # cuBLAS sets itself up outside the graph
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def solve(
    matrix: torch_ops.CsrMatrix, b: Tensor, tolerance: float = 1e-8
) -> tuple[Tensor, list[float]]:
    """The solution, and the relative residual after each CHECK_EVERY iterations."""
    x, product, residual, direction = torch.zeros_like(b), torch.empty_like(b), b.clone(), b.clone()
    squared = residual.dot(residual)

    def step() -> None:
        # Everything stays on the device and in place, so that the graph can be replayed.
        alpha = squared / direction.dot(matrix.matmul_into(product, direction))
        x.addcmul_(direction, alpha)
        residual.addcmul_(product, alpha, value=-1)
        new = residual.dot(residual)
        torch.addcmul(residual, direction, new / squared, out=direction)
        squared.copy_(new)

    iterate = captured(step) if b.is_cuda else step
    history = [1.0]
    while history[-1] > tolerance:
        for _ in range(CHECK_EVERY):
            iterate()
        history.append(float(squared.sqrt() / b.norm()))
    return x, history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=512)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, default=Path("output/poisson.png"))
    args = parser.parse_args()

    matrix, b = laplacian(args.side).to(args.device), charges(args.side).to(args.device)
    start = time.perf_counter()
    x, history = solve(matrix, b)
    seconds = time.perf_counter() - start
    error = (matrix @ x - b).norm() / b.norm()
    print(f"{len(b):,} unknowns in {seconds:.2f} s on {args.device}; true residual {error:.1e}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.6), layout="constrained")
    potential, limit = x.view(args.side, args.side).cpu(), float(x.abs().max())
    picture = left.imshow(
        potential, cmap="RdBu_r", vmin=-limit, vmax=limit, extent=(0, 1, 0, 1), origin="lower"
    )
    left.contour(potential, 16, colors="black", linewidths=0.4, extent=(0, 1, 0, 1))
    left.set_title(f"Potential, {args.side} x {args.side} points")
    figure.colorbar(picture)
    right.semilogy(range(0, CHECK_EVERY * len(history), CHECK_EVERY), history)
    right.set(title="Conjugate gradients", xlabel="iteration", ylabel="relative residual")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.output, dpi=110)
    print(f"saved {args.output}")


if __name__ == "__main__":
    main()
