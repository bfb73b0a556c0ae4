"""Integral image and box filter layers. Neither has parameters."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_ops._arguments import sizes_of
from torch_ops.integral_image import box_filter, integral_image


class IntegralImage(torch.nn.Module):
    """`torch_ops.integral_image` with fixed options. `dtype` is that of the table."""

    def __init__(
        self, dtype: torch.dtype | None = None, pad: bool = False, squared: bool = False
    ) -> None:
        super().__init__()
        self.dtype = dtype
        self.pad = pad
        self.squared = squared

    def extra_repr(self) -> str:
        options = {"dtype": self.dtype, "pad": self.pad, "squared": self.squared}
        return ", ".join(f"{name}={value}" for name, value in options.items() if value)

    def forward(self, image: Tensor) -> Tensor:
        """`[..., H, W]` to its table."""
        return integral_image(image, self.dtype, self.pad, self.squared)


class BoxFilter(torch.nn.Module):
    """`torch_ops.box_filter` with a fixed `kernel_size`: one size, or height and width."""

    def __init__(self, kernel_size: int | Sequence[int]) -> None:
        super().__init__()
        size = sizes_of(kernel_size, "kernel_size", 2)
        if len(size) != 2 or min(size) < 1:
            raise ValueError(
                f"kernel_size must be one positive size, or a height and a width, got {kernel_size}"
            )
        self.kernel_size = (size[0], size[1])

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}"

    def forward(self, image: Tensor) -> Tensor:
        """`[..., H, W]` to the means of its windows."""
        return box_filter(image, self.kernel_size)
