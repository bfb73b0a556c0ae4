"""Integral image and box filter layers. Neither has parameters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ops._arguments import sizes_of
from torch_ops.integral_image import box_filter, integral_image

_BORDERS = ("inside", "zeros", "reflect", "replicate", "circular", "symmetric")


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
    """`torch_ops.box_filter` with fixed options."""

    def __init__(self, kernel_size: int | Sequence[int], border: str = "inside") -> None:
        super().__init__()
        size = sizes_of(kernel_size, "kernel_size", 2)
        if len(size) not in (2, 3) or min(size) < 1:
            raise ValueError(
                "kernel_size must be one positive size, or a height and a width, with or without "
                f"a depth before them, got {kernel_size}"
            )
        if border not in _BORDERS:
            raise ValueError(f"border must be one of {', '.join(_BORDERS)}, got {border!r}")
        self.kernel_size = tuple(size)
        self.border = border

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"border": "inside", **state})  # format version 1 has none

    def extra_repr(self) -> str:
        border = "" if self.border == "inside" else f", border={self.border!r}"
        return f"kernel_size={self.kernel_size}{border}"

    def forward(self, image: Tensor) -> Tensor:
        """The means of its windows."""
        return box_filter(image, list(self.kernel_size), self.border)
