"""The convolution on fluids, voxels and real clouds, and the fluid network."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from bench_neighbors import SIDES, search
from harness import Bench, Call, synchronize, table, words
from results import BACKWARD, Row
from torch import Tensor
from workloads import EXTENT, SPACING, fluid_block, tank, voxel_shell

import torch_ops
import torch_ops.open3d as ml3d

Shape = tuple[int, int, int]  # cells along an axis, and the channels in and out

USUAL = (4, 64, 64)
SHAPES = ((4, 4, 32), (4, 96, 64), USUAL, (4, 64, 3), (3, 128, 128))
TYPES = (torch.float32, torch.bfloat16)
ONE_CELL = {
    "coordinate_mapping": "identity",
    "interpolation": "nearest_neighbor",
    "align_corners": False,
    "neighbors_importance": None,
}


class Convolution:
    """Of a cloud with itself: by default volume-preserving, with an importance for each edge."""

    def __init__(
        self,
        points: Tensor,
        shape: Shape = USUAL,
        dtype: torch.dtype = torch.float32,
        extent: float = EXTENT,
        neighbors: torch_ops.Neighbors | None = None,
        **options: Any,
    ) -> None:
        size, inputs, outputs = shape
        randn = partial(torch.randn, device=points.device, dtype=dtype)
        self.points, self.extent = points, extent
        self.neighbors = search(points.detach(), extent) if neighbors is None else neighbors
        self.options: dict[str, Any] = {
            "coordinate_mapping": "ball_to_cube_volume_preserving",
            "neighbors_importance": (1 - self.neighbors.distance / (extent / 2) ** 2) ** 3,
            **options,
        }
        self.features = randn(len(points), inputs, requires_grad=True)
        self.filters = randn(*[size] * points.size(1), inputs, outputs, requires_grad=True)
        self.grad = randn(len(points), outputs)

    def forward(self) -> Tensor:
        geometry = self.points, self.points, self.extent, self.neighbors
        return torch_ops.continuous_conv(self.features, self.filters, *geometry, **self.options)

    def with_backward(self) -> None:
        wanted = [x for x in (self.features, self.filters, self.points) if x.requires_grad]
        torch.autograd.grad(self.forward(), wanted, self.grad)

    def train_on_forces(self) -> None:
        energy = (self.forward() * self.grad).sum()
        (forces,) = torch.autograd.grad(energy, self.points, create_graph=True)
        torch.autograd.grad(forces.square().sum(), [self.features, self.filters])

    def renew_lists(self) -> None:
        """Copies know nothing of the order and the inverse that the originals keep."""
        self.neighbors = torch_ops.Neighbors(*(tensor.clone() for tensor in self.neighbors))
        synchronize(self.points.device.type)

    def rows(self, bench: Bench, name: str, before: Call | None = None) -> Iterator[Row]:
        variant = words(self.features.dtype)
        yield Row(name, bench.time(self.forward, before), variant=variant)
        seconds = bench.time(self.with_backward, before)
        peak = bench.peak_megabytes(self.with_backward)
        yield Row(name + BACKWARD, seconds, variant=variant, megabytes=peak)


def named(shape: Shape, side: int) -> str:
    return "{}³, {}→{}, {:,} points".format(*shape, side**3)


def extent_for(points: Tensor, neighbors: int) -> float:
    """At which the median point has so many neighbours."""
    near = torch_ops.knn_search(points, points, neighbors, ignore_query_point=True)
    return 2 * near.distance.view(-1, neighbors)[:, -1].median().sqrt().item()


@table("cuda")
def fluids(bench: Bench) -> Iterator[Row]:
    for side in SIDES:
        points = fluid_block(side).to(bench.device)
        near = search(points)
        for shape in SHAPES:
            for dtype in TYPES:
                work = Convolution(points, shape, dtype, neighbors=near)
                yield from work.rows(bench, named(shape, side))


@table("cuda")
def precisions(bench: Bench) -> Iterator[Row]:
    """The usual workload in the other types, and with derivatives by positions."""
    points = fluid_block(SIDES[-1]).to(bench.device)
    near, name = search(points), named(USUAL, SIDES[-1])
    for variant in ("float32", "TF32", "float16", "bfloat16"):
        work = Convolution(points, USUAL, getattr(torch, variant, torch.float32), neighbors=near)
        torch.set_float32_matmul_precision("high" if variant == "TF32" else "highest")
        if variant in ("TF32", "float16"):
            yield Row(name, bench.time(work.forward), variant=variant)
            yield Row(name + BACKWARD, bench.time(work.with_backward), variant=variant)
        work.points = points.clone().requires_grad_()
        yield Row(f"{name}, also to positions", bench.time(work.with_backward), variant=variant)
        yield Row(f"{name}, training on forces", bench.time(work.train_on_forces), variant=variant)
    torch.set_float32_matmul_precision("highest")


@table("cuda")
def kernel_points(bench: Bench) -> Iterator[Row]:
    """The 40 nearest, 15 kernel points and 64→64."""
    points = fluid_block(50).to(bench.device)
    near = torch_ops.knn_search(points, points, 40)
    for dtype in TYPES:
        layer = torch_ops.nn.KPConv(64, 64, bias=False, device=bench.device, dtype=dtype)
        features = torch.randn(len(points), 64, device=bench.device, dtype=dtype).requires_grad_()
        basis = torch.rand(len(near.index), 15, device=bench.device)
        calls = {
            "basis_conv": partial(torch_ops.basis_conv, features, layer.weight, basis, near),
            "KPConv": partial(layer, features, points, points, EXTENT, near),
        }
        for kind, call in calls.items():
            name, variant = f"{kind}, {len(points):,} points", words(dtype)
            step = partial(backward_of, call, [features, layer.weight], features.detach())
            yield Row(name, bench.time(call), variant=variant)
            peak = bench.peak_megabytes(step)
            yield Row(name + BACKWARD, bench.time(step), variant=variant, megabytes=peak)


def backward_of(call: Call, wanted: list[Tensor], grad: Tensor) -> None:
    torch.autograd.grad(call(), wanted, grad)


@table("cuda")
def variations(bench: Bench) -> Iterator[Row]:
    """Each changes one thing in the usual workload, where a fast path could end."""
    block = fluid_block(50).to(bench.device)
    plane = torch.rand(len(block), 2, generator=torch.Generator().manual_seed(0), device="cpu")
    plane = plane.to(bench.device)
    normalized = partial(Convolution, block, normalize=True, neighbors_importance=None)
    changes: dict[str, Callable[..., Convolution]] = {
        "8 neighbours": partial(Convolution, block, extent=extent_for(block, 8)),
        "200 neighbours": partial(Convolution, block, extent=extent_for(block, 200)),
        "8², in 2D": partial(Convolution, plane, (8, 64, 64), extent=extent_for(plane, 45)),
        "position gradients": partial(Convolution, block.clone().requires_grad_()),
        "normalized": normalized,
        "normalized with a window": partial(normalized, window="poly6"),
    }
    for shape in ((3, 64, 64), (5, 64, 64), (6, 64, 64), (4, 3, 3), (4, 33, 33), (4, 256, 256)):
        changes[named(shape, 50)] = partial(Convolution, block, shape)
    for name, make in changes.items():
        for dtype in TYPES:
            yield from make(dtype=dtype).rows(bench, name)


@table("cuda")
def first_use(bench: Bench) -> Iterator[Row]:
    """What a list's order and inverse cost, beside so few channels that it shows."""
    for side in SIDES[1:]:
        work = Convolution(fluid_block(side).to(bench.device), (4, 4, 4))
        name = named((4, 4, 4), side)
        yield from work.rows(bench, name)
        yield from work.rows(bench, f"{name}, a new list", work.renew_lists)


@table("cuda")
def real_clouds(bench: Bench) -> Iterator[Row]:
    for path in bench.files("clouds/*.npz"):
        cloud = torch.from_numpy(np.load(path)["xyz"]).to(bench.device)
        extent = extent_for(cloud, 45)
        for dtype in TYPES:
            yield from Convolution(cloud, USUAL, dtype, extent).rows(bench, path.stem)


@table("cuda")
def one_cell(bench: Bench) -> Iterator[Row]:
    """Each edge takes one cell of a 3³ filter, as in a convolution on voxels."""
    shape = (3, 64, 64)
    voxels = voxel_shell(device=bench.device)
    near = torch_ops.radius_search(voxels, voxels, 1.5, "Linf")
    for dtype in (torch.float16, torch.bfloat16):
        work = Convolution(voxels, shape, dtype, 3.0, near, **ONE_CELL)
        yield from work.rows(bench, "voxel shell, lists given")
        layer = ml3d.layers.SparseConv(64, 64, [3, 3, 3], use_bias=False).to(bench.device, dtype)
        inputs = work.features, voxels, voxels, 1.0
        name, variant = "voxel shell, with the search", words(dtype)
        yield Row(name, bench.time(partial(layer, *inputs)), variant=variant)
        step = partial(
            backward_of, partial(layer, *inputs), [work.features, layer.kernel], work.grad
        )
        yield Row(name + BACKWARD, bench.time(step), variant=variant)
    work = Convolution(voxels, shape, torch.float32, 3.0, near, **ONE_CELL)
    yield from work.rows(bench, "voxel shell, lists given")
    points = fluid_block(SIDES[-1]).to(bench.device)
    work = Convolution(points, shape, torch.float16, EXTENT, None, **ONE_CELL)
    yield from work.rows(bench, f"nearest cell, {SIDES[-1] ** 3:,} points")


@table("cuda")
def fluid_network(bench: Bench) -> Iterator[Row]:
    """One time step, searches included. The time does not depend on the weights."""
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    from fluid import FluidNetwork
    from fluid_open3d import Open3dNetwork
    from replay import Replay

    def step(network: torch.nn.Module, state: list[Tensor]) -> None:
        torch.autograd.grad(network(*state)[0].square().mean(), list(network.parameters()))

    def gradients(*arguments: Any) -> tuple[Tensor, ...]:
        moved, _, needed = ours.step(*arguments)
        return *torch.autograd.grad(moved.square().mean(), list(ours.parameters())), needed

    def unrolled(*arguments: Any) -> tuple[Tensor, ...]:
        *first, needed = ours.step(*arguments)
        second, _, more = ours.step(first[0], first[1], *arguments[2:])
        loss = first[0].square().mean() + second.square().mean()
        return *torch.autograd.grad(loss, list(ours.parameters())), needed.maximum(more)

    torch.manual_seed(0)
    ours = FluidNetwork()
    networks = {"our layers": ours, "Open3D's layers": Open3dNetwork()}
    for side in SIDES:
        positions, width = fluid_block(side) + 0.08, 2 * side * SPACING
        state = [x.to(bench.device) for x in (positions, 0 * positions, *tank(width, width))]
        name = f"fluid network, {side**3:,} particles"
        for variant, network in networks.items():
            network.to(bench.device)
            with torch.no_grad():
                forward = bench.time(partial(network, *state))
            yield Row(name, forward, variant=variant)
            yield Row(name + BACKWARD, bench.time(partial(step, network, state)), variant=variant)
        with torch.no_grad():
            forward = bench.time(partial(Replay(ours.step), *state))
        yield Row(name, forward, variant="one CUDA graph")
        training = bench.time(partial(Replay(gradients), *state))
        yield Row(name + BACKWARD, training, variant="one CUDA graph")
        two = bench.time(partial(Replay(unrolled), *state))
        yield Row(f"{name}, two steps{BACKWARD}", two, variant="one CUDA graph")


@table("cpu")
def beside_mm(bench: Bench) -> Iterator[Row]:
    work = Convolution(fluid_block(20))
    filters = work.filters.detach().flatten(0, -2)
    product = partial(torch.mm, torch.randn(len(work.points), len(filters)), filters)
    name = f"convolution, {named(USUAL, 20)}"
    yield bench.row(name, work.forward, {"`mm` of its patches alone": product})
    yield Row(name + BACKWARD, bench.time(work.with_backward))


@table("cpu")
def one_cell_beside_torch(bench: Bench) -> Iterator[Row]:
    voxels = voxel_shell(128)
    near = torch_ops.radius_search(voxels, voxels, 1.5, "Linf")
    work = Convolution(voxels, (3, 64, 64), torch.float32, 3.0, near, **ONE_CELL)
    edges = near.to_edge_index()
    cells = (near.displacement(voxels, voxels) + 1) @ voxels.new_tensor([1, 3, 9])
    by_cell = [edges[:, cells == cell] for cell in range(27)]

    @torch.no_grad()
    def plain() -> None:
        out = torch.zeros_like(work.features)
        for (source, target), matrix in zip(by_cell, work.filters.flatten(0, 2), strict=True):
            out.index_add_(0, target, work.features.index_select(0, source) @ matrix)

    name = f"convolution on {len(voxels):,} voxels, 3³, 64→64"
    yield bench.row(name, work.forward, {"gather, `mm` and `index_add_` by cell": plain})
    yield Row(name + BACKWARD, bench.time(work.with_backward))
