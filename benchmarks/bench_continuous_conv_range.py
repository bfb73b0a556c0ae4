"""The convolution away from its usual workload, where a fast path could end."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from bench_continuous_conv import EXTENT, WORKLOADS, Convolution, search
from harness import SHARED, gpu_time, print_head, print_row
from torch import Tensor

import torch_ops

USUAL = (4, 64, 64)


def extent_for(points: Tensor, neighbors: int) -> float:
    """At which the median point has so many neighbours."""
    near = torch_ops.knn_search(points, points, neighbors, ignore_query_point=True)
    return 2 * near.distance.view(-1, neighbors)[:, -1].median().sqrt().item()


def cases(dtype: torch.dtype) -> Iterator[tuple[str, Convolution]]:
    block = WORKLOADS.fluid_block(50).cuda()
    yield "the usual: 4³, 64→64", Convolution(block, USUAL, dtype)
    for count in (8, 200):
        yield f"{count} neighbours", Convolution(block, USUAL, dtype, extent_for(block, count))
    for shape in ((3, 64, 64), (5, 64, 64), (6, 64, 64), (4, 3, 3), (4, 33, 33), (4, 256, 256)):
        yield "{}³, {}→{}".format(*shape), Convolution(block, shape, dtype)
    plane = torch.rand(len(block), 2, device="cuda")
    yield "8², in 2D", Convolution(plane, (8, 64, 64), dtype, extent_for(plane, 45))

    work = Convolution(block, USUAL, dtype)
    work.use(torch_ops.knn_search(block, block, 45, ignore_query_point=True))
    yield "45 nearest", work
    yield "with position gradients", Convolution(block.clone().requires_grad_(), USUAL, dtype)
    for path in sorted((SHARED / "data" / "clouds").glob("*.npz")):
        cloud = torch.from_numpy(np.load(path)["xyz"]).cuda()
        yield path.stem, Convolution(cloud, USUAL, dtype, extent_for(cloud, 45))
    for side in (100, 216):
        yield "the usual", Convolution(WORKLOADS.fluid_block(side).cuda(), USUAL, dtype)


def peak_megabytes(work: Convolution) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work.with_backward()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def other_workloads() -> None:
    columns = ("float32", "with backward", "its peak, MB", "bfloat16", "with backward")
    print_head("Convolution on other workloads, ms", "case", "points", "edges a point", *columns)
    for (name, wide), (_, narrow) in zip(cases(torch.float32), cases(torch.bfloat16), strict=True):
        count = len(wide.points)
        times = [
            gpu_time(f, 3) for work in (wide, narrow) for f in (work.forward, work.with_backward)
        ]
        print_row(
            name,
            f"{count:,}",
            len(wide.neighbors.index) / count,
            *times[:2],
            peak_megabytes(wide),
            *times[2:],
        )


def lists() -> None:
    """What a Neighbors keeps costs the difference between a new list and a used one."""
    print_head("Lists, ms", "points", "45 nearest", "order, once", "inverse and its order, once")
    for side in (50, 100):
        points = WORKLOADS.fluid_block(side).cuda()
        work = Convolution(points, (4, 4, 4), torch.float32, EXTENT)
        used = gpu_time(work.forward), gpu_time(work.with_backward)
        # Nothing is kept for copies of the tensors.
        work.use(torch_ops.Neighbors(*(tensor.clone() for tensor in search(points))))
        order = gpu_time(work.forward) - used[0]
        nearest = gpu_time(partial(torch_ops.knn_search, points, points, 45), 3)
        print_row(f"{side**3:,}", nearest, order, gpu_time(work.with_backward) - used[1] - order)


if __name__ == "__main__":
    if torch.cuda.is_available():
        other_workloads()
        lists()
