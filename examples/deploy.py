"""A model that uses all five families, saved with TorchScript for the program in cpp/."""

import argparse
from pathlib import Path

import torch
from torch import Tensor

import torch_ops


class Model(torch.nn.Module):
    """Scores points, `[N, 3]`, in the light of a picture, `[8, H, W]`. N may be 0."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = torch_ops.nn.ContinuousConv(3, 8, 3, window="poly6")
        self.blur = torch_ops.nn.BoxFilter(3)
        self.table = torch_ops.nn.IntegralImage()
        self.sparse = torch_ops.nn.SparseLinear(torch.randn(16, 8).tril() / 3)
        self.quantized = torch_ops.nn.QuantizedLinear.from_float(torch.nn.Linear(16, 4))

    def forward(self, points: Tensor, picture: Tensor) -> Tensor:
        near = torch_ops.radius_search(points, points, 0.25)
        local = self.conv(points, points, points, 0.5, near)
        scene = self.table(self.blur(picture)).mean([1, 2]).to(local.dtype)
        return self.quantized(self.sparse((local + scene / 16).tanh()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output/model.pt"))
    args = parser.parse_args()
    if not hasattr(torch.jit, "script"):
        parser.error(f"torch {torch.__version__} cannot write TorchScript. Save with torch 2.11")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    torch.jit.script(Model()).save(str(args.output))
    print(f"saved {args.output}")


if __name__ == "__main__":
    main()
