"""Binarises a generated, unevenly lit page by Sauvola's method, and saves a picture.

Each pixel's threshold is mean (1 + k (deviation / 128 - 1)) over the window around it (Sauvola and
Pietikäinen, 2000). Two integral images give those exactly, at one cost for any window.
"""

import argparse
import textwrap
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from torch import Tensor

import torch_ops

TEXT = (
    "An integral image holds, at each pixel, the sum of all pixels above it and to its left. The "
    "sum over any box is then four lookups, however large the box. A second table, of squares, "
    "gives the variance. With both, each pixel can have a threshold of its own, which follows the "
    "light across the page: ink is what is darker than its surroundings, whether under the lamp or "
    "in the shadow of the reader's hand. No single threshold separates the two."
)


def ink() -> Tensor:
    """[H, W], from 0 on paper to 1 on the text."""
    canvas = FigureCanvasAgg(Figure(figsize=(6.4, 6.4), dpi=100))
    lines = textwrap.fill(TEXT, 38)
    canvas.figure.text(0.05, 0.5, lines, size=19, family="serif", va="center", linespacing=1.6)
    canvas.draw()
    return 1 - torch.from_numpy(np.array(canvas.buffer_rgba()))[..., 0] / 255


def photograph(page: Tensor) -> Tensor:
    """As uint8, with a lamp at the top left, a shadow lower down, and noise."""
    y, x = torch.meshgrid([torch.linspace(0, 1, size) for size in page.shape], indexing="ij")
    lamp = 0.3 + 0.7 * torch.exp(-1.8 * (x**2 + y**2))
    shadow = 1 - 0.5 * torch.exp(-25 * ((x - 0.3) ** 2 + (y - 0.65) ** 2))
    return (
        (245 * lamp * shadow * (1 - 0.7 * page) + 2 * torch.randn_like(page)).clamp(0, 255).byte()
    )


def sauvola(image: Tensor, reach: int = 15, k: float = 0.25) -> Tensor:
    """True where there is ink."""
    height, width = image.shape
    centres = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1)
    low = (centres - reach).clamp_min(0)
    high = (centres + reach + 1).minimum(torch.tensor([width, height]))
    boxes, areas = (x.to(image.device) for x in (torch.cat([low, high], 1), (high - low).prod(1)))

    sums = torch_ops.box_sum(torch_ops.integral_image(image), boxes)
    squares = torch_ops.box_sum(torch_ops.integral_image(image, squared=True), boxes)
    deviation = (areas * squares - sums**2).sqrt() / areas
    return image < (sums / areas * (1 + k * (deviation / 128 - 1))).view(height, width)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, default=Path("output/sauvola.png"))
    args = parser.parse_args()

    torch.manual_seed(0)
    page = ink()
    image = photograph(page)
    figure, panels = plt.subplots(1, 3, figsize=(13, 4.7), layout="constrained")
    panels[0].imshow(image, cmap="gray", vmin=0, vmax=255)
    panels[0].set_title("The page")
    results = {
        "One threshold, at the mean": image < image.float().mean(),
        "Sauvola": sauvola(image.to(args.device)).cpu(),
    }
    for panel, (name, found) in zip(panels[1:], results.items(), strict=True):
        title = f"{name}: {(found != (page > 0.5)).float().mean():.1%} of pixels wrong"
        panel.imshow(found, cmap="gray_r")
        panel.set_title(title)
        print(title)
    plt.setp(panels, xticks=[], yticks=[])
    args.output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.output, dpi=110)
    print(f"saved {args.output}")


if __name__ == "__main__":
    main()
