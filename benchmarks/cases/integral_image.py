"""Integral images, box sums and box filters."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from bench_integral_image import pooling, two_cumsums
from harness import Call, words
from torch import Tensor

import torch_ops
from cases.draw import FLOATS, LAYOUTS, TORCH, Case, Draw, case, floats_of


def images(draw: Draw, size: int) -> Tensor:
    """`[N, C, H, W]`: many tiny maps, a few frames, or anything between."""
    side = draw.between(7, min(math.isqrt(size), 8192))
    height, width = side, draw.pick(side, draw.between(side / 2, 2 * side))
    count = max(1, size // (height * width))
    channels = min(count, draw.pick(1, 3, 64))
    shape = draw.shape(count // channels, channels, height, width)
    dtype = draw.noted(torch.uint8, torch.uint8, *FLOATS)
    if dtype == torch.uint8:
        return draw.integers(0, 256, *shape, dtype=dtype)
    return draw.normal(*shape, dtype=dtype)


def laid_out_images(draw: Draw, size: int) -> Tensor:
    return draw.laid_out(images(draw, size), (*LAYOUTS, "channels last"))


@case("integral_image", "nn.IntegralImage")
def integral(draw: Draw) -> Case:
    image = laid_out_images(draw, draw.size)
    types = (torch.float32, torch.float64) if image.requires_grad else (torch.int32, torch.int64)
    dtype = draw.pick(*types)
    draw.note(f"to {words(dtype)}")
    pad, squared = draw.flag("padded"), draw.flag("squared")

    def twin() -> Tensor:
        table = two_cumsums(image.to(dtype).square() if squared else image, dtype)
        return F.pad(table, (1, 0, 1, 0)) if pad else table

    ours = partial(torch_ops.integral_image, image, dtype, pad, squared)
    if draw.name.startswith("nn."):
        ours = partial(torch_ops.nn.IntegralImage(dtype, pad, squared), image)
    return Case(ours, {"two `cumsum`s": twin}, floats_of(image), reads=(image,))


@case("box_filter", "nn.BoxFilter")
def box_filter(draw: Draw) -> Case:
    window = draw.pick(3, 3, 5, 9, 31)
    image = laid_out_images(draw, 3 * draw.size // window)
    draw.note(f"window {window}")
    ours = partial(torch_ops.box_filter, image, window)
    if draw.name.startswith("nn."):
        ours = partial(torch_ops.nn.BoxFilter(window), image)

    def twin(pool: Callable[[Tensor], Tensor]) -> Tensor:
        return pool(image if image.requires_grad else image.float())

    twins: dict[str, Call] = {name: partial(twin, pool) for name, pool in pooling(window).items()}
    return Case(ours, twins, floats_of(image), reads=(image,), dtype=image.dtype)


@case("box_sum", "box_sum padded")
def box_sum(draw: Draw) -> Case:
    padded = draw.name.endswith("padded")
    image = images(draw, draw.size)
    height, width = image.shape[-2:]
    table = draw.laid_out(torch_ops.integral_image(image, pad=padded))
    count = draw.between(4, height * width / 8)
    draw.note(f"{count:,} boxes")
    xs, ys = (draw.integers(0, side + 1, count, 2).sort().values for side in (width, height))
    boxes = torch.stack([xs, ys], 2).flatten(1)

    def corner(y: Tensor, x: Tensor) -> Tensor:
        return table[..., y, x] if padded else table[..., y - 1, x - 1] * (x * y > 0)

    def twin() -> Tensor:
        x1, y1, x2, y2 = boxes.unbind(1)
        return corner(y2, x2) - corner(y1, x2) - (corner(y2, x1) - corner(y1, x1))

    options = {"padded": True} if padded else {}
    call = partial(torch_ops.box_sum, table, boxes, **options)
    return Case(partial(call, check=False), {TORCH: twin}, floats_of(table), checked=call)
