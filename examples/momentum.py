"""Learns the forces between soft discs in a periodic 2D box, with and without conserving momentum.

It generates the motion itself, trains on the accelerations, and plots both networks' rollouts.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import Tensor
from tqdm import trange

import torch_ops

PERIOD = 1.0
REACH = 0.09  # discs closer than this repel each other
STIFFNESS = 10.0
TIME_STEP = 0.005
SIDE = 16


def true_accelerations(positions: Tensor) -> Tensor:
    apart = positions[:, None] - positions
    apart = apart - PERIOD * (apart / PERIOD).round()
    overlap = (1 - apart.norm(dim=2, keepdim=True) / REACH).relu()
    return (STIFFNESS * overlap.square() * apart / REACH).sum(1)


def start(device: str) -> tuple[Tensor, Tensor]:
    """A jittered lattice whose upper half flows against the lower, with no momentum in all."""
    axis = (torch.arange(SIDE, device=device) + 0.5) / SIDE * PERIOD
    positions = torch.cartesian_prod(axis, axis)
    velocities = 0.05 * torch.randn_like(positions)
    velocities[:, 0] += 0.25 * (positions[:, 1] - PERIOD / 2).sign()
    return positions + 0.005 * torch.randn_like(positions), velocities - velocities.mean(0)


@torch.no_grad()
def rollout(
    accelerations: Callable[[Tensor], Tensor], state: tuple[Tensor, Tensor], steps: int
) -> tuple[Tensor, Tensor]:
    """Positions and velocities, `[steps, N, 2]`. Points leave the box, which the layers allow."""
    states = [state]
    for _ in range(steps):
        positions, velocities = states[-1]
        velocities = velocities + TIME_STEP * accelerations(positions)
        states.append((positions + TIME_STEP * velocities, velocities))
    return torch.stack([s[0] for s in states]), torch.stack([s[1] for s in states])


class Network(torch.nn.Module):
    """The last layer alone decides whether momentum is conserved."""

    def __init__(self, conserving: bool) -> None:
        super().__init__()
        self.conserving = conserving
        self.first = torch_ops.nn.ContinuousConv(1, 8, (4, 4), window="poly6")
        last = torch_ops.nn.MomentumConservingConv if conserving else torch_ops.nn.ContinuousConv
        self.last = last(8, 2, (8, 8), window="linear")

    def forward(self, x: Tensor) -> Tensor:
        features = self.first(x.new_ones(len(x), 1), x, x, 2 * REACH, period=PERIOD).sigmoid()
        clouds = (x,) if self.conserving else (x, x)
        return self.last(features, *clouds, 2 * REACH, period=PERIOD)


def train(conserving: bool, frames: Tensor, steps: int) -> Network:
    network = Network(conserving).to(frames.device)
    optimiser = torch.optim.Adam(network.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in trange(steps, desc="conserving" if conserving else "plain", unit="step"):
        positions = frames[int(torch.randint(len(frames), ()))]
        optimiser.zero_grad()
        (network(positions) - true_accelerations(positions)).square().mean().backward()
        optimiser.step()
        schedule.step()
    return network


def drift(velocities: Tensor) -> Tensor:
    """The change of the total momentum, as a share of the sum of all speeds at the start."""
    total = velocities.double().sum(1)
    return (total - total[0]).norm(dim=1) / velocities[0].norm(dim=1).sum()


def plot(runs: dict[str, tuple[Tensor, Tensor]], path: Path) -> None:
    figure, (*views, curves) = plt.subplots(1, 4, figsize=(13, 3.5), layout="constrained")
    for axes, (name, (positions, velocities)) in zip(views, runs.items(), strict=True):
        times = TIME_STEP * torch.arange(len(positions))
        colours = ["C0" if upper else "C1" for upper in (positions[0, :, 1] > PERIOD / 2).tolist()]
        axes.scatter(*(positions[-1] % PERIOD).T.cpu().numpy(), c=colours, s=24)
        axes.set(
            title=f"{name}, t = {times[-1]:.1f}", xlim=(0, PERIOD), ylim=(0, PERIOD), aspect="equal"
        )
        curves.semilogy(
            times[1:].numpy(), drift(velocities)[1:].clamp_min(1e-12).cpu().numpy(), label=name
        )
    curves.set(title="drift in momentum", xlabel="t", ylabel="share of the summed speeds")
    curves.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="of training, for each network")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, default=Path("output/momentum.png"))
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, got {args.steps}")

    torch.manual_seed(0)
    frames, _ = rollout(true_accelerations, start(args.device), 600)
    models: dict[str, Callable[[Tensor], Tensor]] = {
        "truth": true_accelerations,
        "conserving": train(True, frames, args.steps),
        "plain": train(False, frames, args.steps),
    }
    unseen = start(args.device)
    runs = {name: rollout(model, unseen, 200) for name, model in models.items()}
    for name, (positions, velocities) in runs.items():
        error = (positions[-1] - runs["truth"][0][-1]).norm(dim=1).mean()
        print(f"{name:10}  position error {error:.4f}, momentum drift {drift(velocities)[-1]:.1e}")
    plot(runs, args.output)
    print(f"saved {args.output}")


if __name__ == "__main__":
    main()
