"""Trains a small U-Net to tell, point by point, which kind of ring a point lies on.

Most of a ring looks the same in all three kinds, so a point has to learn of a gap or a stone on the
far side. The same layers on one level do not see that far. It saves a picture of both.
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
from torch_ops.nn import ContinuousConv, ContinuousConvTranspose

POINTS = 240  # on a whole ring, whose radius is 1
RADIUS = 0.18  # of the finest level's filters
KINDS = {"whole": "tab:blue", "with a gap": "tab:orange", "with a stone": "tab:green"}


def ring(kind: int) -> Tensor:
    """All are equally dense, which would otherwise give their kind away."""
    around = torch.linspace(0, 2 * math.pi, POINTS + 1)[: POINTS * 5 // 6 if kind == 1 else POINTS]
    points = torch.stack([around.cos(), around.sin(), 0 * around], 1)
    points += 0.06 * normalize(torch.randn_like(points))
    stone = torch.tensor([1.0, 0, 0]) + 0.22 * normalize(torch.randn(POINTS // 5, 3))
    return torch.cat([points, stone]) if kind == 2 else points


def scene(columns: int, rows: int) -> tuple[Tensor, Tensor]:
    """A grid of rings, each turned and tilted at random: points [N, 3] and labels [N]."""
    labels = torch.randperm(columns * rows) % len(KINDS)
    clouds = []
    for place, label in enumerate(labels.tolist()):
        axis = torch.cat([0.3 * torch.randn(2), math.pi * (2 * torch.rand(1) - 1)])
        turn = torch.linalg.cross(torch.eye(3), axis.expand(3, 3)).matrix_exp()
        centre = 3.4 * torch.tensor([place % columns, place // columns, 0])
        clouds.append(ring(label) @ turn + centre + 0.2 * torch.rand(3))
    return torch.cat(clouds), labels.repeat_interleave(torch.tensor([len(x) for x in clouds]))


class Block(torch.nn.Module):
    """A convolution from one cloud to another, whose extent is twice the search's radius."""

    def __init__(self, kind: type[torch.nn.Module], inputs: int, outputs: int) -> None:
        super().__init__()
        self.convolution = kind(inputs, outputs, 3, bias=False, normalize=True)
        self.norm = torch.nn.BatchNorm1d(outputs)

    def forward(self, features: Tensor, source: Tensor, target: Tensor, radius: float) -> Tensor:
        near = torch_ops.radius_search(source, target, radius)
        return self.norm(self.convolution(features, source, target, neighbors=near)).relu()


class Network(torch.nn.Module):
    """Each level's voxels and filters are `growth` times the last one's. With 1 it is flat."""

    def __init__(self, growth: float = 2, levels: int = 3, width: int = 16) -> None:
        super().__init__()
        self.growth = growth
        self.first = Block(ContinuousConv, 1, width)
        self.down = torch.nn.ModuleList(Block(ContinuousConv, width, width) for _ in range(levels))
        self.across = torch.nn.ModuleList(Block(ContinuousConv, width, width) for _ in range(2))
        self.up = torch.nn.ModuleList(
            Block(ContinuousConvTranspose, width, width) for _ in range(levels)
        )
        self.head = torch.nn.Linear(width, len(KINDS))

    def forward(self, points: Tensor) -> Tensor:
        features = self.first(points.new_ones(len(points), 1), points, points, RADIUS)
        radius, finer = RADIUS, []
        for block in self.down:
            radius *= self.growth
            finer.append((features, points, radius))
            coarse = (
                torch_ops.voxel_downsample(points, radius / 2)[0] if self.growth > 1 else points
            )
            features, points = block(features, points, coarse, radius), coarse
        for block in self.across:
            features = features + block(features, points, points, radius)
        for block, (skipped, fine, radius) in zip(self.up, reversed(finer), strict=True):
            features, points = block(features, points, fine, radius) + skipped, fine
        return self.head(features)


def train(steps: int, device: str, growth: float = 2) -> tuple[Network, list[float]]:
    network = Network(growth).to(device)
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=steps)
    losses = []
    for _ in (progress := trange(steps, desc="U-Net" if growth > 1 else "flat", unit="step")):
        points, labels = (x.to(device) for x in scene(3, 3))
        loss = cross_entropy(network(points), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return network.eval(), losses


def save_picture(points: Tensor, predictions: dict[str, Tensor], path: Path) -> None:
    figure, panels = plt.subplots(1, len(predictions), figsize=(12, 5), layout="constrained")
    colours = ListedColormap(list(KINDS.values()))
    x, y, _ = points.T
    for axes, (title, predicted) in zip(panels, predictions.items(), strict=True):
        axes.scatter(x, y, s=7, c=predicted, cmap=colours, vmin=0, vmax=2, linewidths=0)
        axes.set(title=title, aspect="equal", xticks=[], yticks=[])
    keys = [Patch(color=colour, label=kind) for kind, colour in KINDS.items()]
    figure.legend(handles=keys, ncols=3, loc="outside lower center", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800, help="for each network")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, default=Path("output/demo.png"))
    args = parser.parse_args()

    torch.manual_seed(0)
    points, labels = scene(4, 3)
    predictions = {}
    for name, growth in (("Flat", 1), ("U-Net", 2)):
        network, _ = train(args.steps, args.device, growth)
        with torch.inference_mode():
            predicted = network(points.to(args.device)).argmax(1).cpu()
        accuracy = (predicted == labels).float().mean()
        predictions[f"{name}: {accuracy:.1%} of {len(points):,} new points are right"] = predicted
    save_picture(points, predictions, args.output)
    print(*predictions, f"saved {args.output}", sep="\n")


if __name__ == "__main__":
    main()
