"""A model that uses all five families, compiled or scripted for the programs in cpp/."""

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


def compile_package(model: Model, device: str, path: Path) -> None:
    inputs = torch.rand(60, 3, device=device), torch.rand(8, 9, 12, device=device)
    free = torch.export.Dim.DYNAMIC
    with torch.no_grad():
        program = torch.export.export(
            model.to(device), inputs, dynamic_shapes=({0: free}, {1: free, 2: free})
        )
        torch._inductor.aoti_compile_and_package(program, package_path=str(path))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("output/model.pt2"),
        help="NAME.pt2 for AOTInductor, or another name for TorchScript",
    )
    parser.add_argument("--device", default="cpu", help="for which a package is compiled")
    args = parser.parse_args()
    args.output.parent.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    if args.output.suffix == ".pt2":
        compile_package(Model(), args.device, args.output)
    elif hasattr(torch.jit, "script"):
        torch.jit.script(Model()).save(str(args.output))
    else:
        parser.error(f"torch {torch.__version__} cannot write TorchScript. End --output in .pt2")
    print(f"saved {args.output}")


if __name__ == "__main__":
    main()
