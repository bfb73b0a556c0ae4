import random

import cv2
import numpy as np
import pytest
import references
import torch
from conversions import scripted
from references import assert_matches

from torch_ops import box_sum, integral_image, nn

INTEGERS = (
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.uint16,
    torch.int16,
    torch.int32,
    torch.int64,
)
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def random_image(shape, dtype, device="cpu"):
    """Floats are not negative, and integers fill their type up to 20 bits."""
    if dtype.is_floating_point:
        return torch.rand(shape, dtype=dtype, device=device)
    if dtype == torch.bool:
        return torch.rand(shape, device=device) < 0.5
    info = torch.iinfo(dtype)
    return torch.randint(
        max(info.min, -(2**19)), min(info.max, 2**19) + 1, shape, device=device
    ).to(dtype)


def assert_table(image, dtype=None, pad=False, squared=False):
    torch.use_deterministic_algorithms(True)  # so that an entry that is never written shows
    try:
        table = integral_image(image, dtype, pad, squared)
    finally:
        torch.use_deterministic_algorithms(False)
    expected = references.integral_image(image, pad, squared)
    assert table.dtype == (dtype or expected.dtype) and table.is_contiguous()
    if image.is_floating_point():
        rtol = 1e-6 if dtype == torch.float32 else 1e-11
        torch.testing.assert_close(table.double(), expected, rtol=rtol, atol=0)
    elif table.is_floating_point():
        assert_matches(table, expected.double())
    else:
        assert torch.equal(table, expected.to(table.dtype))


@pytest.mark.parametrize("shape", [(1, 1), (7, 130), (300, 5), (481, 643), (1080, 1920)], ids=str)
def test_equals_opencv(shape, device):
    image = random_image(shape, torch.uint8)
    sums, squares = cv2.integral2(image.numpy())
    table = integral_image(image.to(device), torch.int32, pad=True).cpu().numpy()
    assert np.array_equal(table, cv2.integral(image.numpy())) and np.array_equal(table, sums)
    assert np.array_equal(integral_image(image.to(device), pad=True, squared=True).cpu(), squares)


@pytest.mark.parametrize("shape", [(2, 150, 531), (3, 1100)], ids=str)
@pytest.mark.parametrize("pixels", INTEGERS + FLOATS, ids=str)
def test_every_pair_of_types(pixels, shape, device):
    image = random_image(shape, pixels, device)
    tables = [None, torch.float32, torch.float64]
    for dtype in tables + ([] if pixels.is_floating_point else [torch.int32, torch.int64]):
        assert_table(image, dtype)
        assert_table(image, dtype, pad=True, squared=True)


@pytest.mark.seeds(80)
def test_random_crops(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    height, width = (rng.randint(1, rng.choice([10, 40, 300, 700])) for _ in range(2))
    top, left, right = (rng.choice([0, rng.randint(0, 17)]) for _ in range(3))
    batch = rng.choice([(), (1,), (3,), (2, 2)])
    pixels = rng.choice(INTEGERS + FLOATS + (torch.uint8,) * 4)
    whole = random_image((*batch, top + height, left + width + right), pixels, device)
    dtype = rng.choice([None, torch.float32 if pixels.is_floating_point else torch.int32])
    assert_table(
        whole[..., top:, left : left + width], dtype, rng.random() < 0.5, rng.random() < 0.3
    )


@pytest.mark.parametrize("pixels", [torch.uint8, torch.float32], ids=str)
@pytest.mark.parametrize(
    "shape",
    [
        (1, 300_000),
        (300_000, 1),
        (2, 70_000, 3),
        (9, 20_000),
        (20_000, 9),
        (9000, 260),
        (5000, 3, 2),
        (700, 10, 12),
    ],
    ids=str,
)
def test_extreme_shapes(shape, pixels, device):
    image = random_image(shape, pixels, device)
    assert_table(image)
    assert_table(image, torch.int32 if pixels == torch.uint8 else torch.float32, pad=True)


def test_rows_that_overlap_in_memory(device):
    line = random_image((400,), torch.uint8, device)[3:]
    assert_table(line.expand(2, 50, -1))
    assert_table(line.unfold(0, 300, 1))


@pytest.mark.parametrize("shape", [(0, 4, 5), (2, 0, 5), (2, 4, 0), (0, 0)], ids=str)
def test_empty(shape, device):
    assert_table(torch.ones(shape, dtype=torch.uint8, device=device))
    assert_table(torch.ones(shape, device=device), pad=True)


@pytest.mark.parametrize("height", [3, 20])
def test_ones_at_every_width(height, device):
    for width in range(1, 131):
        table = integral_image(torch.ones(height, width, dtype=torch.uint8, device=device))
        assert torch.equal(
            table.cpu(), torch.outer(torch.arange(height) + 1, torch.arange(width) + 1)
        )


def test_the_default_is_wide(device):
    white = torch.full((2902, 2902), 255, dtype=torch.uint8, device=device)
    assert integral_image(white)[-1, -1] == 2_147_509_020
    assert integral_image(white[:512, :512], squared=True)[-1, -1] == 17_045_913_600
    assert integral_image(torch.ones(1, 4096, dtype=torch.float16, device=device))[0, -1] == 4096
    large = torch.full((9, 9), 1e30, device=device)
    assert_matches(
        integral_image(large, squared=True), references.integral_image(large, squared=True)
    )


def test_int32_wraps_and_boxes_stay_exact(device):
    table = integral_image(
        torch.full((2902, 2902), 255, dtype=torch.uint8, device=device), torch.int32
    )
    assert table[-1, -1] == 2_147_509_020 - 2**32
    assert box_sum(table, torch.tensor([[2, 2, 2902, 2902]], device=device)).item() == 255 * 2900**2


@pytest.mark.parametrize(
    ("pixels", "side"), [(torch.uint16, 46_342), (torch.int16, 92_682), (torch.uint8, 12_000_000)]
)
def test_an_image_whose_squares_could_overflow_is_refused(pixels, side, device):
    image = torch.zeros(1, 1, dtype=pixels, device=device).expand(side, side)
    with pytest.raises(RuntimeError, match=f"could overflow, got {side**2}"):
        integral_image(image, squared=True)


def test_wide_integers_raise_only_if_they_overflow(device):
    fitting = torch.tensor([[2**62, 2**62 - 1], [-(2**63), 0]], device=device)
    assert integral_image(fitting).tolist() == [[2**62, 2**63 - 1], [-(2**62), -1]]
    too_large = torch.tensor([[2**62, 2**62]], device=device)
    squares = torch.full((2, 1), -(2**31), dtype=torch.int32, device=device)
    for image, squared in ((too_large, False), (squares, True), (too_large, True)):
        with pytest.raises(RuntimeError, match="must fit in int64"):
            integral_image(image, squared=squared)
    assert integral_image(too_large, torch.int64).tolist() == [[2**62, -(2**63)]]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_sums_with_the_bits_that_mark_an_empty_slot(dtype, device):
    """Blocks on the GPU wait for each other's sums to differ from this pattern."""
    image = torch.zeros(3000, 600, dtype=dtype, device=device)
    image[0, 0] = int.from_bytes(b"\xfb" * dtype.itemsize, "little", signed=True)
    assert (integral_image(image, dtype) == image[0, 0]).all()


@pytest.mark.parametrize("shape", [(3000, 3000), (1, 9_000_000)], ids=str)
def test_a_large_float32_table_keeps_its_digits(shape, device):
    assert_table(torch.full(shape, 0.1, device=device), torch.float32)
    assert_table((8 * torch.randn(shape, device=device)).exp(), torch.float32)


def test_same_bits_with_many_tiles_and_any_threads(device):
    image, threads = (
        torch.randn(1500, 9000, dtype=torch.float64, device=device),
        torch.get_num_threads(),
    )
    first = integral_image(image)
    try:
        for count in (1, 2, 3, 5):
            torch.set_num_threads(count)
            assert torch.equal(integral_image(image), first)
    finally:
        torch.set_num_threads(threads)


def test_nan_reaches_only_what_lies_below_and_right(device):
    image = torch.rand(400, 610, device=device)
    image[:, 600:] = image[150, 300] = float("nan")
    assert_matches(integral_image(image[:, :597]), references.integral_image(image[:, :597]))


@pytest.mark.parametrize(
    ("pixels", "dtype"),
    [(torch.float32, torch.int64), (torch.uint8, torch.uint8), (torch.float16, torch.float16)],
)
def test_a_table_type_that_loses_the_sums_is_refused(pixels, dtype):
    with pytest.raises(RuntimeError, match=r"dtype must be .*float32 or float64, got"):
        integral_image(torch.ones(2, 2, dtype=pixels), dtype)


def test_after_a_compiled_matmul(device):
    def function(a, b):
        return integral_image(a @ b)

    a, b = torch.randn(2, 2, 3, 7, 7, device=device)
    assert_matches(torch.compile(function, fullgraph=True)(a, b), function(a, b), 1e-5)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64], ids=str)
@pytest.mark.parametrize("side", [8, 700])
def test_graph_replay(side, dtype):
    image, graph = torch.ones(side, side, dtype=dtype, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        table = integral_image(image)
    for value in (2, 3):
        image.fill_(value)
        graph.replay()
        assert table[-1, -1] == value * side**2
    if dtype == torch.int64:
        image.fill_(2**62)
        graph.replay()
        assert table[0, :3].tolist() == [2**62, -(2**63), -(2**63)]


@pytest.mark.cuda
@pytest.mark.large
@pytest.mark.parametrize(
    "shape", [(4097, 1024, 1024), (1, 46_500, 46_500), (1, 1, 2**31 + 9)], ids=str
)
def test_past_2_to_the_31_elements(shape):
    table = integral_image(torch.ones(shape, dtype=torch.uint8, device="cuda"))
    assert (table[:, -1, -1] == shape[1] * shape[2]).all()
    box = torch.tensor([[shape[2] - 3, 0, shape[2], shape[1]]], device="cuda")
    assert (box_sum(table, box) == 3 * shape[1]).all()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float64], ids=str)
@pytest.mark.parametrize("leading", [(), (2, 3), (2, 1), (1, 3)], ids=str)
def test_random_boxes(leading, dtype, device):
    image = random_image((2, 3, 9, 11), torch.int8, device)
    boxes = torch.randint(2**20, (*leading, 60, 4), device=device) % torch.tensor(
        [12, 10] * 2, device=device
    )
    expected = [
        [int(one[y1:y2, x1:x2].sum()) for x1, y1, x2, y2 in own.tolist()]
        for one, own in zip(
            image.flatten(0, 1).cpu(), boxes.expand(2, 3, 60, 4).flatten(0, 1), strict=True
        )
    ]
    sums = box_sum(integral_image(image, dtype), boxes)
    assert sums.dtype == dtype and sums.flatten(0, 1).tolist() == expected


def test_an_empty_box_is_zero_among_nans(device):
    table = torch.full((4, 4), float("nan"), device=device)
    assert box_sum(table, torch.tensor([[2, 1, 2, 3], [4, 4, 4, 4]], device=device)).tolist() == [
        0,
        0,
    ]


def test_the_gradient_of_a_box_is_its_mask(device):
    image = torch.rand(300, 400, device=device, requires_grad=True)
    (
        0.3 * box_sum(integral_image(image), torch.tensor([[10, 20, 390, 200]], device=device))
    ).backward()
    mask = torch.zeros_like(image)
    mask[20:200, 10:390] = 0.3
    assert torch.equal(image.grad, mask)


def test_layers(device):
    layers = torch.nn.Sequential(
        nn.BoxFilter((3, 5)), nn.IntegralImage(torch.float32, pad=True), nn.IntegralImage()
    )
    assert [repr(layer) for layer in layers] == [
        "BoxFilter(kernel_size=(3, 5))",
        "IntegralImage(dtype=torch.float32, pad=True)",
        "IntegralImage()",
    ]
    image = torch.rand(2, 20, 30, device=device)
    expected = references.integral_image(
        references.integral_image(references.box_filter(image, 3, 5), pad=True)
    )
    assert_matches(layers(image), expected, 1e-6)
    assert_matches(scripted(layers)(image), expected, 1e-6)
