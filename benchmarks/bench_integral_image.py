"""Integral images beside a copy and OpenCV, and the box filter beside average pooling."""

from functools import partial

import cv2
import torch
from harness import cpu_time, gpu_time, print_head, print_row
from torch import Tensor, float32, float64, int32, int64, uint8

import torch_ops

cold_time = partial(gpu_time, runs=15, cold=True)

# OpenCV's wheels have no CUDA, so these are its recorded microseconds on an H100 80GB HBM3.
OPENCV = {
    ((1, 1080, 1920), uint8, int32): 59.9,
    ((1, 2160, 3840), uint8, int32): 164,
    ((1, 8192, 8192), uint8, int32): 827,
    ((1, 16384, 16384), uint8, int32): 2149,
    ((2048, 128, 128), uint8, int32): 20727,
    ((1, 2160, 3840), float32, float32): 212,
    ((1, 8192, 8192), float32, float32): 973,
    ((96, 512, 512), float32, float32): 2768,
}
DEFAULTS = [(shape, pixels, int64 if pixels == uint8 else float64) for shape, pixels, _ in OPENCV]
AWKWARD = [
    (shape, *types)
    for shape in ((1, 8191, 8191), (1, 1, 10**7), (1, 10**7, 1))
    for types in ((uint8, int32), (uint8, int64), (float32, float32), (float32, float64))
]


def random_image(shape: tuple[int, ...], dtype: torch.dtype, device: str = "cuda") -> Tensor:
    return (255 * torch.rand(shape, device=device)).to(dtype)


def describe(image: Tensor, dtype: torch.dtype) -> tuple[str, str]:
    return " x ".join(map(str, image.shape)), f"{image.dtype} → {dtype}".replace("torch.", "")


def table_row(image: Tensor, dtype: torch.dtype, pad: bool = False, note: str = "") -> None:
    ours = 1000 * cold_time(partial(torch_ops.integral_image, image, dtype, pad))
    # torch copies a crop slowly, so the measure is always the copy of a contiguous image.
    out = torch.empty(image.shape, dtype=dtype, device="cuda")
    copy = 1000 * cold_time(partial(out.copy_, image.contiguous()))
    peer = None if note else OPENCV.get((tuple(image.shape), image.dtype, dtype))  # type: ignore[arg-type]
    shape, types = describe(image, dtype)
    print_row(shape + note, types, ours, copy, ours / copy, peer or "", peer / ours if peer else "")


def tables() -> None:
    columns = ("ours", "copy", "ours / copy", "OpenCV", "OpenCV / ours")
    print_head("Integral tables, µs", "batch x H x W", "types", *columns)
    for shape, pixels, dtype in [*OPENCV, *DEFAULTS, *AWKWARD]:
        table_row(random_image(shape, pixels), dtype)
    image = random_image((1, 8200, 8203), uint8)
    table_row(image[:, 3:8195, 5:8197], int32, note=", a crop")
    table_row(image[:, :8192, :8192].contiguous(), int32, pad=True, note=", padded")


def filters(device: str) -> None:
    timer = cold_time if device == "cuda" else partial(cpu_time, runs=3)
    image = random_image((1, 2160, 3840), float32, device)
    print_head(
        f"Box filter, 2160 x 3840, float32, {device}, ms", "window", "ours", "avg_pool2d", "ratio"
    )
    for size in (3, 5, 7, 15, 31, 101, 1001):
        ours = timer(partial(torch_ops.box_filter, image, size))
        if size > (101 if device == "cuda" else 7):
            print_row(str(size), ours, "", "")
            continue
        peer = timer(
            partial(torch.nn.functional.avg_pool2d, image, size, 1, size // 2, False, False)
        )
        print_row(str(size), ours, peer, peer / ours)


def tables_on_cpu() -> None:
    def opencv(images: Tensor, depth: int) -> list[object]:
        return [cv2.integral(image, sdepth=depth) for image in images.numpy()]

    title = f"Padded integral image, CPU, {torch.get_num_threads()} threads, ms"
    print_head(title, "batch x H x W", "types", "ours", "cv2.integral", "ratio")
    for shape, pixels, dtype, depth in (
        ((1, 2160, 3840), uint8, int32, cv2.CV_32S),
        ((1, 2160, 3840), float32, float32, cv2.CV_32F),
        ((1, 2160, 3840), float32, float64, cv2.CV_64F),
        ((96, 512, 512), uint8, int32, cv2.CV_32S),
    ):
        image = random_image(shape, pixels, "cpu")
        ours = cpu_time(partial(torch_ops.integral_image, image, dtype, True))
        peer = cpu_time(partial(opencv, image, depth))
        print_row(*describe(image, dtype), ours, peer, peer / ours)


if __name__ == "__main__":
    if torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. OpenCV's are an H100's.")
        tables()
        filters("cuda")
    tables_on_cpu()
    filters("cpu")
