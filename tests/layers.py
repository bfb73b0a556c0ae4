"""A small one of each layer: how to make it, and how to make its inputs."""

import torch

import torch_ops.open3d as ml3d
from torch_ops import nn


def two_clouds():
    return torch.randn(20, 3), torch.rand(20, 3), torch.rand(9, 3), torch.tensor(0.9)


def sparse_linear():
    return nn.SparseLinear(
        torch.randn(5, 7, device="cpu").tril(), device=torch.get_default_device()
    )


def quantized_linear(*options, **named):
    return lambda: nn.QuantizedLinear.from_float(torch.nn.Linear(130, 3), *options, **named)


LAYERS = {
    "ContinuousConv": (
        lambda: nn.ContinuousConv(3, 2, (2, 3, 4), align_corners=False, offset=(0.1, 0, 0.2)),
        two_clouds,
    ),
    "ContinuousConvTranspose": (
        lambda: nn.ContinuousConvTranspose(3, 2, 3, normalize=True, window="spiky"),
        two_clouds,
    ),
    "MomentumConservingConv": (
        lambda: nn.MomentumConservingConv(3, 2, (4, 4)),
        lambda: (torch.randn(20, 3), torch.rand(20, 2), torch.tensor(0.9)),
    ),
    "KPConv": (lambda: nn.KPConv(3, 2, 5), two_clouds),
    "FourierConv": (lambda: nn.FourierConv(3, 2, (2, 3, 4), window="poly6"), two_clouds),
    "IntegralImage": (lambda: nn.IntegralImage(pad=True), lambda: (torch.rand(2, 5, 6),)),
    "BoxFilter": (lambda: nn.BoxFilter((3, 2)), lambda: (torch.rand(2, 5, 6),)),
    "SparseLinear": (sparse_linear, lambda: (torch.randn(4, 7),)),
    "QuantizedLinear8": (quantized_linear(8, activations="int8"), lambda: (torch.randn(4, 130),)),
    "QuantizedLinear4": (quantized_linear(4, activations="int8"), lambda: (torch.randn(4, 130),)),
    "QuantizedLinear": (quantized_linear(4, 32, zero_points=True), lambda: (torch.randn(4, 130),)),
    "open3d.ContinuousConv": (lambda: ml3d.layers.ContinuousConv(3, 2, [3, 3, 3]), two_clouds),
    "open3d.SparseConv": (lambda: ml3d.layers.SparseConv(3, 2, [2, 2, 2]), two_clouds),
    "open3d.SparseConvTranspose": (
        lambda: ml3d.layers.SparseConvTranspose(3, 2, [3, 3, 3]),
        two_clouds,
    ),
}
