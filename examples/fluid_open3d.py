"""The network of fluid.py as an Open3D user writes it. It loads the checkpoint as it is."""

import argparse
from pathlib import Path

import torch
from fluid import EXTENT, FLUID_SPACING, TIME_STEP, lattice, tank
from torch import Tensor

import torch_ops.open3d as ml3d  # in place of open3d.ml.torch


def poly6(squared_distance: Tensor) -> Tensor:
    return ((1 - squared_distance) ** 3).clamp(0, 1)


def convolution(in_channels: int, out_channels: int) -> torch.nn.Module:
    return ml3d.layers.ContinuousConv(
        in_channels,
        out_channels,
        kernel_size=[4, 4, 4],
        coordinate_mapping="ball_to_cube_volume_preserving",
        normalize=False,
        window_function=poly6,
        radius_search_ignore_query_points=True,
    )


class Open3dNetwork(torch.nn.Module):
    """Each layer makes its own search."""

    gravity: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("gravity", torch.tensor([0, -9.81, 0]))
        self.conv0_obstacle = convolution(3, 32)
        for name, sizes in {"0_fluid": (4, 32), "1": (96, 64), "2": (64, 64), "3": (64, 3)}.items():
            self.add_module(f"conv{name}", convolution(*sizes))
            self.add_module(f"dense{name}", torch.nn.Linear(*sizes))

    def forward(
        self, positions: Tensor, velocities: Tensor, walls: Tensor, normals: Tensor
    ) -> tuple[Tensor, Tensor]:
        falling = velocities + TIME_STEP * self.gravity
        x = positions + TIME_STEP * (velocities + falling) / 2

        def both(name: str, features: Tensor) -> list[Tensor]:
            conv, dense = (self.get_submodule(kind + name) for kind in ("conv", "dense"))
            return [conv(features, x, x, EXTENT), dense(features)]

        first = both("0_fluid", torch.nn.functional.pad(falling, (1, 0), value=1))
        h0 = torch.cat([self.conv0_obstacle(normals, walls, x, EXTENT), *first], 1)
        h1 = torch.add(*both("1", h0.relu()))
        h2 = torch.add(*both("2", h1.relu())) + h1
        moved = x + torch.add(*both("3", h2.relu())) / 128
        return moved, (moved - positions) / TIME_STEP


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path, help="the published checkpoint")
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    if not args.weights.is_file():
        parser.error(f"there is no file {args.weights}")

    with torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.no_grad():
        network = Open3dNetwork()
        network.load_state_dict(torch.load(args.weights, map_location="cpu"))
        walls = tank(torch.tensor([1.6, 1.2, 0.8]))
        positions = lattice(torch.tensor([0.6, 0.8, 0.7]), FLUID_SPACING) + 0.05
        velocities = torch.zeros_like(positions)
        for step in range(1, args.steps + 1):
            positions, velocities = network(positions, velocities, *walls)
            print(f"t = {step * TIME_STEP:.2f} s: mean height {positions[:, 1].mean():.3f} m")


if __name__ == "__main__":
    main()
