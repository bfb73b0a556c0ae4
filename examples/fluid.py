"""Simulates a dam break with a published network, and saves an animation.

The network is that of "Lagrangian Fluid Simulation with Continuous Convolutions" (Ummenhofer,
Prantl, Thuerey and Koltun, ICLR 2020). Its weights are pretrained_model_weights.pt in the
repository isl-org/DeepLagrangianFluids. On a GPU each step is one replay of a CUDA graph.
"""

import argparse
import time
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from matplotlib.animation import FuncAnimation
from torch import Tensor
from tqdm import trange

import torch_ops

# What the network was trained with, in seconds and metres.
TIME_STEP = 0.02
EXTENT = 0.225
FLUID_SPACING = 0.05
WALL_SPACING = 0.03215


def convolution(in_channels: int, out_channels: int) -> torch_ops.nn.ContinuousConv:
    return torch_ops.nn.ContinuousConv(
        in_channels,
        out_channels,
        kernel_size=4,
        coordinate_mapping="ball_to_cube_volume_preserving",
        window="poly6",
        ignore_query_point=True,
    )


def search(points: Tensor, queries: Tensor, capacity: int | None) -> torch_ops.Neighbors:
    return torch_ops.radius_search(
        points.detach(), queries.detach(), EXTENT / 2, ignore_query_point=True, capacity=capacity
    )


class FluidNetwork(torch.nn.Module):
    """One time step: the particles fall freely, and the network corrects their positions."""

    gravity: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("gravity", torch.tensor([0, -9.81, 0]))
        self.conv0_obstacle = convolution(3, 32)
        self.conv0_fluid, self.dense0_fluid = convolution(4, 32), torch.nn.Linear(4, 32)
        self.conv1, self.dense1 = convolution(96, 64), torch.nn.Linear(96, 64)
        self.conv2, self.dense2 = convolution(64, 64), torch.nn.Linear(64, 64)
        self.conv3, self.dense3 = convolution(64, 3), torch.nn.Linear(64, 3)

    @classmethod
    def published(cls, path: Path) -> "FluidNetwork":
        """The checkpoint calls filters "kernel", and holds offsets that have no effect."""
        state = torch.load(path, map_location="cpu")
        network = cls()
        network.load_state_dict(
            {k.replace(".kernel", ".weight"): v for k, v in state.items() if "offset" not in k}
        )
        return network

    def forward(
        self, positions: Tensor, velocities: Tensor, walls: Tensor, normals: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The new positions and velocities."""
        return self.step(positions, velocities, walls, normals)[:2]

    def step(
        self,
        positions: Tensor,
        velocities: Tensor,
        walls: Tensor,
        normals: Tensor,
        capacities: list[int] | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The same with a capacity for each search, and with the edges that they need."""
        falling = velocities + TIME_STEP * self.gravity
        x = positions + TIME_STEP * (velocities + falling) / 2
        # Four layers share the first search.
        near = search(x, x, None if capacities is None else capacities[0])
        near_walls = search(walls, x, None if capacities is None else capacities[1])

        features = torch.nn.functional.pad(falling, (1, 0), value=1)
        parts = [
            self.conv0_obstacle(normals, walls, x, EXTENT, near_walls),
            self.conv0_fluid(features, x, x, EXTENT, near),
            self.dense0_fluid(features),
        ]
        h0 = torch.cat(parts, 1).relu()
        h1 = self.conv1(h0, x, x, EXTENT, near) + self.dense1(h0)
        active = h1.relu()
        h2 = (self.conv2(active, x, x, EXTENT, near) + self.dense2(active) + h1).relu()
        moved = x + (self.conv3(h2, x, x, EXTENT, near) + self.dense3(h2)) / 128
        needed = torch.stack([near.row_splits[-1], near_walls.row_splits[-1]])
        return moved, (moved - positions) / TIME_STEP, needed


def lattice(size: Tensor, spacing: float) -> Tensor:
    """Slightly jittered points that fill a box, or a rectangle, with one corner at the origin."""
    points = torch.cartesian_prod(
        *(torch.arange(spacing / 2, side, spacing) for side in size.tolist())
    )
    return points + spacing * (torch.rand_like(points) - 0.5) / 5


def tank(size: Tensor) -> tuple[Tensor, Tensor]:
    """Points on the six faces of a box, and their inward normals."""
    points, normals = [], []
    for axis in range(3):
        across = size.roll(-axis)[1:]
        face = torch.nn.functional.pad(lattice(across, WALL_SPACING), (1, 0)).roll(axis, 1)
        normal = torch.eye(3)[axis].expand_as(face)
        points += [face, face + size * normal]
        normals += [normal, -normal]
    return torch.cat(points), torch.cat(normals)


def save_animation(frames: list[Tensor], size: Tensor, path: Path) -> None:
    """The view from the side, coloured by speed."""
    figure, axes = plt.subplots(figsize=(6.4, 3.9), layout="constrained")
    axes.set(xlim=(0, size[0]), ylim=(0, size[1]), aspect="equal", xlabel="x (m)", ylabel="y (m)")
    dots = axes.scatter([], [], c=[], s=5, cmap="cool", vmin=0, vmax=4, linewidths=0)
    figure.colorbar(dots, label="speed (m/s)", shrink=0.8)

    def draw(step: int) -> list[plt.Artist]:
        dots.set_offsets(frames[step][:, :2].numpy())
        dots.set_array(((frames[step] - frames[step - 1]).norm(dim=1) / TIME_STEP).numpy())
        axes.set_title(f"Dam break, {len(frames[0]):,} particles, t = {step * TIME_STEP:.2f} s")
        return [dots]

    path.parent.mkdir(parents=True, exist_ok=True)
    FuncAnimation(figure, draw, range(1, len(frames), 2)).save(path, writer="pillow", fps=25)


def main() -> None:
    from replay import Replay  # the network needs no file but this one

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path, help="the published checkpoint")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, default=Path("output/fluid.gif"))
    args = parser.parse_args()
    if not args.weights.is_file():
        parser.error(f"there is no file {args.weights}")
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, got {args.steps}")

    torch.manual_seed(0)
    size = torch.tensor([2.4, 1.5, 0.8])
    walls, normals = (x.to(args.device) for x in tank(size))
    positions = (lattice(torch.tensor([0.8, 0.9, 0.7]), FLUID_SPACING) + 0.05).to(args.device)
    velocities = torch.zeros_like(positions)
    network = FluidNetwork.published(args.weights).to(args.device)

    frames = [positions.cpu()]
    step = Replay(network.step) if positions.is_cuda else network
    with torch.no_grad():
        step(positions, velocities, walls, normals)[0].cpu()  # start-up stays out of the rate
        start = time.perf_counter()
        for _ in trange(args.steps, unit="step"):
            positions, velocities = step(positions, velocities, walls, normals)
            frames.append(positions.cpu())
        rate = args.steps / (time.perf_counter() - start)
    print(f"{rate:.1f} steps per second, {len(positions):,} particles, {args.device}")
    save_animation(frames, size, args.output)
    print(f"saved {args.output}")


if __name__ == "__main__":
    main()
