"""Integral images and the box filter, beside OpenCV, plain torch and a copy."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from harness import Bench, Call, dimensions, table, words
from results import COPY, Row
from torch import Tensor, float32, float64, int32, int64, uint8

import torch_ops

FRAME = (1, 2160, 3840)
BYTES = ((1, 1080, 1920), FRAME, (1, 8192, 8192), (1, 16384, 16384), (2048, 128, 128))
FLOATS = (FRAME, (1, 8192, 8192), (96, 512, 512))
AWKWARD = ((1, 8191, 8191), (1, 1, 10**7), (1, 10**7, 1))
TABLE_TYPES = {uint8: (int32, int64), float32: (float32, float64)}


def random_image(shape: tuple[int, ...], dtype: torch.dtype, device: str) -> Tensor:
    return (255 * torch.rand(shape, device=device)).to(dtype)


def named(image: Tensor, dtype: torch.dtype) -> str:
    return f"integral, {dimensions(*image.shape)}, {words(image.dtype, dtype, between=' → ')}"


def two_cumsums(image: Tensor, dtype: torch.dtype) -> Tensor:
    return image.cumsum(-1, dtype=dtype).cumsum(-2, dtype=dtype)


def table_row(
    bench: Bench, image: Tensor, dtype: torch.dtype, note: str = "", pad: bool = False
) -> Row:
    # torch scans a single line of millions with one thread or block, which takes seconds.
    is_line = min(image.shape[1:]) == 1
    peers: dict[str, Call] = {"two `cumsum`s": partial(two_cumsums, image, dtype)}
    ours = partial(torch_ops.integral_image, image, dtype, pad)
    row = bench.row(named(image, dtype) + note, ours, {} if is_line else peers)
    # torch copies a crop slowly, so the measure is always the copy of a contiguous image.
    out = torch.empty(image.shape, dtype=dtype, device=image.device)
    row.beside[COPY] = bench.cold(partial(out.copy_, image.contiguous()))
    return row


@table("cuda")
def tables(bench: Bench) -> Iterator[Row]:
    for pixels, shapes in ((uint8, BYTES), (float32, FLOATS)):
        for shape in (*shapes, *AWKWARD):
            image = random_image(shape, pixels, bench.device)
            for dtype in TABLE_TYPES[pixels]:
                yield table_row(bench, image, dtype)
    image = random_image((1, 8200, 8203), uint8, bench.device)[:, 3:8195, 5:8197]
    yield table_row(bench, image, int32, ", a crop")
    yield table_row(bench, image.contiguous(), int32, ", padded", pad=True)


def filter_row(bench: Bench, image: Tensor, size: int, peers: dict[str, Call]) -> Row:
    name = f"box filter, {dimensions(*image.shape)}, window {size}"
    return bench.row(name, partial(torch_ops.box_filter, image, size), peers)


def pooling(size: int) -> dict[str, Callable[[Tensor], Tensor]]:
    """One pass for each axis, and while the window is small also a single one."""
    pool = partial(torch.nn.functional.avg_pool2d, stride=1, count_include_pad=False)

    def separable(image: Tensor) -> Tensor:
        across = pool(image, (1, size), padding=(0, size // 2))
        return pool(across, (size, 1), padding=(size // 2, 0))

    single = partial(pool, kernel_size=size, padding=size // 2)
    return {"two `avg_pool2d`s": separable, **({"`avg_pool2d`": single} if size < 8 else {})}


@table("cuda")
def filters(bench: Bench) -> Iterator[Row]:
    image = random_image(FRAME, float32, bench.device)
    for size in (3, 5, 7, 15, 31, 101, 1001):
        peers: dict[str, Call] = {k: partial(pool, image) for k, pool in pooling(size).items()}
        yield filter_row(bench, image, size, peers)


@table("cpu")
def beside_opencv(bench: Bench) -> Iterator[Row]:
    import cv2

    def opencv(images: Tensor, depth: int) -> list[object]:
        return [cv2.integral(image, sdepth=depth) for image in images.numpy()]

    for shape, pixels, dtype, depth in (
        (FRAME, uint8, int32, cv2.CV_32S),
        (FRAME, uint8, int64, cv2.CV_64F),  # OpenCV's only 8-byte table
        (FRAME, float32, float32, cv2.CV_32F),
        (FRAME, float32, float64, cv2.CV_64F),
        ((96, 512, 512), uint8, int32, cv2.CV_32S),
    ):
        image = random_image(shape, pixels, bench.device)
        ours = partial(torch_ops.integral_image, image, dtype, True)
        yield bench.row(
            named(image, dtype), ours, {"`cv2.integral`": partial(opencv, image, depth)}
        )
    image = random_image(FRAME, float32, bench.device)
    for size in (5, 31):
        blur = partial(cv2.blur, image[0].numpy(), (size, size))
        yield filter_row(bench, image, size, {"`cv2.blur`": blur})
