"""Trains a small network to tell, point by point, which solid a point lies on, and saves a picture.

The points carry no features, so all that the network learns comes from where their neighbours are.
"""

import argparse
import math
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize
from tqdm import trange

import torch_ops

POINTS = 400  # on each solid
EXTENT = 1.0


def sphere() -> Tensor:
    return normalize(torch.randn(POINTS, 3))


def cube() -> Tensor:
    points = 2 * torch.rand(POINTS, 3) - 1
    return 0.72 * points / points.abs().amax(1, keepdim=True)


def torus() -> Tensor:
    around, across = 2 * math.pi * torch.rand(2, POINTS)
    reach = 0.85 + 0.35 * across.cos()
    return torch.stack([reach * around.cos(), reach * around.sin(), 0.35 * across.sin()], 1)


SOLIDS = {sphere: "tab:blue", cube: "tab:orange", torus: "tab:green"}


def scene(columns: int, rows: int) -> tuple[Tensor, Tensor]:
    """A grid of solids, each turned and scaled at random: points [N, 3] and labels [N]."""
    labels = torch.randperm(columns * rows) % len(SOLIDS)
    clouds = []
    for place, label in enumerate(labels.tolist()):
        turn = torch.linalg.qr(torch.randn(3, 3)).Q * (0.9 + 0.2 * torch.rand(()))
        centre = 2.8 * torch.tensor([place % columns, place // columns, 0])
        clouds.append(list(SOLIDS)[label]() @ turn + centre)
    points = torch.cat(clouds)
    return points + 0.005 * torch.randn_like(points), labels.repeat_interleave(POINTS)


class Network(torch.nn.Module):
    def __init__(self, width: int = 24) -> None:
        super().__init__()
        self.convolutions = torch.nn.ModuleList(
            torch_ops.nn.ContinuousConv(channels, width, size, bias=False, normalize=True)
            for channels, size in ((1, 5), (width, 3), (width, 3))
        )
        self.norms = torch.nn.ModuleList(torch.nn.BatchNorm1d(width) for _ in range(3))
        self.head = torch.nn.Linear(width, len(SOLIDS))

    def forward(self, points: Tensor) -> Tensor:
        neighbors = torch_ops.radius_search(points, points, EXTENT / 2)
        features = points.new_ones(len(points), 1)
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            features = norm(convolution(features, points, points, EXTENT, neighbors)).relu()
        return self.head(features)


def train(steps: int, device: str) -> tuple[Network, list[float]]:
    network = Network().to(device)
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=steps)
    losses = []
    for _ in (progress := trange(steps, desc="training", unit="step")):
        points, labels = (x.to(device) for x in scene(3, 3))
        loss = cross_entropy(network(points), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return network.eval(), losses


def save_picture(
    points: Tensor, predicted: Tensor, title: str, losses: list[float], path: Path
) -> None:
    figure, (left, right) = plt.subplots(
        1, 2, figsize=(12, 5.4), width_ratios=(2, 1), layout="constrained"
    )
    order = points[:, 2].argsort()  # nearer points are larger, and drawn last
    x, y, z = points[order].T
    colours = ListedColormap(list(SOLIDS.values()))
    left.scatter(x, y, s=9 + 6 * z, c=predicted[order], cmap=colours, vmin=0, vmax=2, linewidths=0)
    left.set(title=title, aspect="equal", xticks=[], yticks=[])
    keys = [Patch(color=colour, label=solid.__name__) for solid, colour in SOLIDS.items()]
    left.legend(handles=keys, ncols=3, loc="upper center", bbox_to_anchor=(0.5, 0), frameon=False)
    right.semilogy(losses, linewidth=0.8)
    right.set(title="Training loss", xlabel="step", ylabel="cross entropy")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=900)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, default=Path("output/demo.png"))
    args = parser.parse_args()

    torch.manual_seed(0)
    network, losses = train(args.steps, args.device)
    points, labels = scene(5, 3)
    with torch.inference_mode():
        predicted = network(points.to(args.device)).argmax(1).cpu()
    accuracy = (predicted == labels).float().mean()
    title = f"A new scene: {accuracy:.1%} of {len(points):,} points are right"
    save_picture(points, predicted, title, losses, args.output)
    print(f"{title}\nsaved {args.output}")


if __name__ == "__main__":
    main()
