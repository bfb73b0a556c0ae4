"""Integral images, sums over boxes, and the box filter."""

import torch
from torch import Tensor

from torch_ops._arguments import sizes_of


def integral_image(
    image: Tensor, dtype: torch.dtype | None = None, pad: bool = False, squared: bool = False
) -> Tensor:
    """The table whose entry `[..., y, x]` is the sum of `image[..., :y + 1, :x + 1]`.

    Args:
        image: `[..., H, W]`: bool, or of any integer or float type.
        dtype: of the table. By default int64 for integers, where overflow is an error, and float64
            for floats. It may also be float32, or for integers int32, which wraps modulo 2³².
        pad: puts a row and a column of zeros in front, as OpenCV does.
        squared: sums the squares of the pixels.

    Returns:
        `[..., H, W]`, or `[..., H + 1, W + 1]` with `pad`.
    """
    return torch.ops.torch_ops.integral_image(image, dtype, pad, squared)


def box_sum(table: Tensor, boxes: Tensor, check: bool = True, padded: bool = False) -> Tensor:
    """The sum of `image[..., y1:y2, x1:x2]` for each box, from the image's table.

    Args:
        table: `[..., H, W]`, from `integral_image`.
        boxes: integer rows of x1, y1, x2, y2: `[K, 4]` for all images, or `[..., K, 4]` with
            the table's leading axes, any of which may be 1. An empty box gives 0.
        check: whether a box outside the image raises, which waits for the GPU. If not, its sum is
            NaN, or an integer type's minimum.
        padded: whether the table is `[..., H + 1, W + 1]`, from `pad=True` or from OpenCV.

    Returns:
        `[..., K]`, of the table's type.
    """
    return torch.ops.torch_ops.box_sum(table, boxes, check, padded)


def box_filter(
    image: Tensor,
    kernel_size: int | tuple[int, int] | tuple[int, int, int] | list[int],
    border: str = "inside",
) -> Tensor:
    """The mean over a window centred on each pixel.

    Args:
        image: `[..., H, W]` or `[..., D, H, W]`, of any type that `integral_image` takes.
        kernel_size: one size, or height and width, or for a volume depth, height and width. An even
            one reaches further toward index 0.
        border: "inside" counts only the image's pixels. "zeros", "reflect", "replicate" and
            "circular" pad as `F.pad` does, and "symmetric" as `numpy.pad`.

    Returns:
        The image's shape, of its type if that is a float, and otherwise float32.
    """
    if not torch.jit.is_scripting():
        sizes = sizes_of(kernel_size, "kernel_size", 2)
    elif isinstance(kernel_size, int):
        sizes = [kernel_size, kernel_size]
    elif isinstance(kernel_size, list):
        sizes = kernel_size
    else:
        sizes = _listed(kernel_size)
    return torch.ops.torch_ops.box_filter(image, sizes, border)


def _listed(sizes: tuple[int, int] | tuple[int, int, int]) -> list[int]:
    """For TorchScript, which has to know a tuple's length."""
    if torch.jit.isinstance(sizes, tuple[int, int]):
        return list(sizes)
    if torch.jit.isinstance(sizes, tuple[int, int, int]):
        return list(sizes)
    return []
