"""Learns the potential between soft discs in a periodic 2D box from their forces alone.

The network gives an energy, and its forces are minus the gradient by the positions. So the loss's
backward is a second derivative of the convolution. It plots the total energy over a rollout, with a
smooth window and without one.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from momentum import PERIOD, REACH, TIME_STEP, rollout, start, true_accelerations
from torch import Tensor
from tqdm import trange

import torch_ops


class Potential(torch.nn.Module):
    def __init__(self, window: str | None) -> None:
        super().__init__()
        self.conv = torch_ops.nn.ContinuousConv(
            1, 16, (8, 8), coordinate_mapping="identity", window=window, ignore_query_point=True
        )
        self.readout = torch.nn.Sequential(torch.nn.SiLU(), torch.nn.Linear(16, 1, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        features = self.conv(x.new_ones(len(x), 1), x, x, 2 * REACH, period=PERIOD)
        return REACH * self.readout(features).sum()

    def forces(self, positions: Tensor) -> Tensor:
        """They carry a graph wherever gradients are on."""
        is_training = torch.is_grad_enabled()
        with torch.enable_grad():
            x = positions.detach().requires_grad_()
            return -torch.autograd.grad(self(x), x, create_graph=is_training)[0]


def train(window: str | None, frames: Tensor, steps: int) -> Potential:
    network = Potential(window).to(frames.device)
    optimiser = torch.optim.Adam(network.parameters(), 0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in trange(steps, desc=f"window {window}", unit="step"):
        positions = frames[int(torch.randint(len(frames), ()))]
        optimiser.zero_grad()
        (network.forces(positions) - true_accelerations(positions)).square().mean().backward()
        optimiser.step()
        schedule.step()
    return network


@torch.no_grad()
def energy_change(network: Potential, state: tuple[Tensor, Tensor], steps: int) -> Tensor:
    """Of the total energy over a rollout, as a share of the kinetic energy at the start."""
    positions, velocities = rollout(network.forces, state, steps)
    # The integrator's velocities lie between its positions in time.
    kinetic = ((velocities[:-1] + velocities[1:]) / 2).square().sum((1, 2)) / 2
    total = kinetic + torch.stack([network(x) for x in positions[:-1]])
    return (total - total[0]) / kinetic[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500, help="of training, for each network")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, default=Path("output/potential.png"))
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, got {args.steps}")

    torch.manual_seed(0)
    frames, _ = rollout(true_accelerations, start(args.device), 600)
    unseen = start(args.device)
    probe = rollout(true_accelerations, unseen, 200)[0][-1]
    figure, axes = plt.subplots(figsize=(6, 3.5), layout="constrained")
    for window in ("poly6", None):
        network = train(window, frames, args.steps)
        right = true_accelerations(probe)
        error = (network.forces(probe).detach() - right).norm() / right.norm()
        change = energy_change(network, unseen, 400).cpu()
        name = "no window" if window is None else f"{window} window"
        print(f"{name:13} force error {error:.1%}, energy drift {change.abs().max():.2%}")
        axes.plot(TIME_STEP * torch.arange(len(change)).numpy(), change.numpy(), label=name)
    axes.set(title="change in total energy", xlabel="t", ylabel="share of the first kinetic energy")
    axes.legend()
    args.output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.output, dpi=110)
    print(f"saved {args.output}")


if __name__ == "__main__":
    main()
