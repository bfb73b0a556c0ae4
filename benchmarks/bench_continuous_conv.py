"""Continuous convolution, radius search and the fluid network, beside Open3D."""

import sys
from functools import partial
from pathlib import Path

import torch
from harness import cpu_time, gpu_time, print_head, print_row, workloads
from torch import Tensor

import torch_ops

WORKLOADS = workloads()
EXTENT = WORKLOADS.EXTENT
SIDES = (20, 50, 100)

# Open3D does not install beside this torch, so these are its recorded milliseconds on an H100 80GB
# HBM3 (commit 22a6a30, float32, 4 GB of scratch), for each of SIDES: forward, and with backward.
OPEN3D_CONV = {
    (4, 4, 32): ((0.20, 1.62), (2.23, 22.9), (18.7, 191)),
    (4, 96, 64): ((1.46, 4.10), (18.4, 57.2), (151, 477)),
    (4, 64, 64): ((0.90, 3.18), (10.9, 43.4), (89.8, 366)),
    (4, 64, 3): ((0.88, 2.43), (10.7, 34.0), (88.2, 282)),
    (3, 128, 128): ((1.11, 3.87), (15.6, 58.5), (128, 490)),
}
OPEN3D_SEARCH = ((20, True, 0.62), (50, True, 3.67), (100, True, 39.1), (100, False, 10.0))
OPEN3D_NETWORK = ((9.57, 20.7), (109, 276), (927, 2297))


def search(points: Tensor, extent: float = EXTENT) -> torch_ops.Neighbors:
    return torch_ops.radius_search(points, points, extent / 2, ignore_query_point=True)


class Convolution:
    """The workload of one cell of a table."""

    def __init__(
        self,
        points: Tensor,
        shape: tuple[int, int, int],
        dtype: torch.dtype,
        extent: float = EXTENT,
    ) -> None:
        size, inputs, outputs = shape
        randn = partial(torch.randn, device=points.device, dtype=dtype)
        self.points = points
        self.extent = extent
        self.use(search(points, extent))
        self.features = randn(len(points), inputs, requires_grad=True)
        self.filters = randn(*[size] * points.size(1), inputs, outputs, requires_grad=True)
        self.grad = randn(len(points), outputs)

    def use(self, neighbors: torch_ops.Neighbors) -> None:
        self.neighbors = neighbors
        self.importance = (1 - neighbors.distance.detach() / (self.extent / 2) ** 2) ** 3

    def forward(self) -> Tensor:
        return torch_ops.continuous_conv(
            self.features,
            self.filters,
            self.points,
            self.points,
            self.extent,
            self.neighbors,
            neighbors_importance=self.importance,
            coordinate_mapping="ball_to_cube_volume_preserving",
        )

    def with_backward(self) -> None:
        wanted = [x for x in (self.features, self.filters, self.points) if x.requires_grad]
        torch.autograd.grad(self.forward(), wanted, self.grad)


def runs_for(side: int) -> int:
    """The smallest cloud waits for the host, whose times scatter."""
    return 51 if side == SIDES[0] else 7


def compared(ours: float, peer: float) -> tuple[float, float, float]:
    return ours, peer, peer / ours


def convolutions(dtype: torch.dtype) -> None:
    columns = ("forward", "Open3D", "ratio", "with backward", "Open3D", "ratio")
    print_head(
        f"Convolution, {str(dtype).removeprefix('torch.')}, ms",
        "filter, channels",
        "points",
        *columns,
    )
    for shape, peers in OPEN3D_CONV.items():
        for side, (forward, backward) in zip(SIDES, peers, strict=True):
            work = Convolution(WORKLOADS.fluid_block(side).cuda(), shape, dtype)
            print_row(
                "{}³, {}→{}".format(*shape),
                f"{side**3:,}",
                *compared(gpu_time(work.forward, runs_for(side)), forward),
                *compared(gpu_time(work.with_backward, runs_for(side)), backward),
            )


def searches() -> None:
    print_head("Radius search with distances, ms", "points", "order", "ours", "Open3D", "ratio")
    for side, shuffled, peer in OPEN3D_SEARCH:
        ours = gpu_time(
            partial(search, WORKLOADS.fluid_block(side, shuffled).cuda()), runs_for(side)
        )
        print_row(f"{side**3:,}", "shuffled" if shuffled else "lattice", *compared(ours, peer))


def fluid_state(side: int) -> list[Tensor]:
    positions, width = WORKLOADS.fluid_block(side) + 0.08, 2 * side * WORKLOADS.SPACING
    return [x.cuda() for x in (positions, 0 * positions, *WORKLOADS.tank(width, width))]


def train(network: torch.nn.Module, state: list[Tensor]) -> None:
    torch.autograd.grad(network(*state)[0].square().mean(), list(network.parameters()))


def fluid_network(network: torch.nn.Module, layers: str) -> None:
    network.cuda()  # the time does not depend on the weights
    columns = ("step", "Open3D", "ratio", "training step", "Open3D", "ratio")
    print_head(f"Fluid network in {layers}, searches included, ms", "particles", *columns)
    for side, (step, training) in zip(SIDES, OPEN3D_NETWORK, strict=True):
        state = fluid_state(side)
        with torch.no_grad():
            ours = gpu_time(partial(network, *state), runs_for(side))
        print_row(
            f"{side**3:,}",
            *compared(ours, step),
            *compared(gpu_time(partial(train, network, state), runs_for(side)), training),
        )


class NoConvolution(torch.nn.Linear):
    def forward(self, features: Tensor, *clouds: Tensor) -> Tensor:
        return super().forward(features[: len(clouds[1])])


def host_share(network: torch.nn.Module) -> None:
    """How much of the smallest training step is torch's own."""
    step = partial(gpu_time, partial(train, network.cuda(), fluid_state(SIDES[0])), 51)
    print_head("Training step at 8,000 points, ms", "the network", "time")
    print_row("as it is", step())
    with torch.autograd.set_multithreading_enabled(False):
        print_row("with backward on the calling thread", step())
    for name, layer in network.named_children():
        if isinstance(layer, torch_ops.nn.ContinuousConv):
            setattr(network, name, NoConvolution(layer.in_channels, layer.out_channels).cuda())
    print_row("with `nn.Linear` for each convolution", step())


def on_cpu() -> None:
    """Open3D's times were recorded on two cores, as multiples of one matrix product."""
    work = Convolution(WORKLOADS.fluid_block(20), (4, 64, 64), torch.float32)
    product = cpu_time(partial(torch.mm, torch.randn(8000, 4096), torch.randn(4096, 64)))
    title = f"CPU, {torch.get_num_threads()} threads, 8,000 points; mm takes {product:.1f} ms"
    print_head(title, "", "ms", "ours / mm", "Open3D / mm", "ratio")
    for name, ours, peer in (
        ("4³, 64→64 forward", cpu_time(work.forward), 6.7),
        ("radius search", cpu_time(partial(search, work.points)), 1.2),
    ):
        print_row(name, ours, *compared(ours / product, peer))


if __name__ == "__main__":
    if torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Ratios hold on an H100.")
        for dtype in (torch.float32, torch.bfloat16):
            convolutions(dtype)
        searches()
        sys.path.append(str(Path(__file__).parents[1] / "examples"))
        from fluid import FluidNetwork
        from fluid_open3d import Open3dNetwork

        fluid_network(FluidNetwork(), "our layers")
        fluid_network(Open3dNetwork(), "Open3D's layers")
        host_share(FluidNetwork())
    on_cpu()
