import random

import numpy as np
import pytest
import references
import torch
from references import assert_matches
from scipy.ndimage import correlate1d

from torch_ops import box_filter, nn


@pytest.mark.parametrize("size", [1, 3, 5, 17])
def test_equals_average_pooling(size, device):
    image = torch.randn(2, 3, 40, 70, dtype=torch.float64, device=device)
    expected = torch.nn.functional.avg_pool2d(image, size, 1, size // 2, count_include_pad=False)
    assert_matches(box_filter(image, size), expected)


def test_an_even_window_reaches_further_left(device):
    row = torch.tensor([[1.0, 3, 7]], device=device)
    assert box_filter(row, [1, 2]).tolist() == [[1, 2, 5]]


@pytest.mark.seeds(60)
def test_random_windows(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = [rng.randint(1, rng.choice([3, 40, 300])) for _ in range(2)]
    size = [rng.randint(1, rng.choice([4, 20, 140, 700])) for _ in range(2)]
    dtype = rng.choice([torch.float16, torch.bfloat16, torch.float32, torch.float64])
    image = torch.rand(rng.randint(1, 3), *shape, dtype=dtype, device=device, requires_grad=True)
    actual, expected = box_filter(image, size), references.box_filter(image, *size)
    assert actual.dtype == dtype
    assert_matches(actual, expected)
    grad = torch.rand_like(actual)
    assert_matches(
        *torch.autograd.grad(actual, image, grad),
        *torch.autograd.grad(expected, image, grad.double()),
    )


@pytest.mark.parametrize("size", [2500, 5001, 2**62])
def test_very_long_windows(size, device):
    image = torch.rand(2, 4000, dtype=torch.float64, device=device)
    expected = references.box_filter(image, 1, size)
    assert_matches(box_filter(image, (1, size)), expected)
    assert_matches(box_filter(image.T, (size, 1)), expected.T)


@pytest.mark.parametrize("size", [3, 5, 31, 151])
def test_float32_keeps_its_digits_beside_huge_pixels(size, device):
    image = (10 * torch.randn(600, 700, device=device)).clamp(-60, 60).exp()
    image[:9, :9], image[300:, 400:] = 3e38, 0
    expected = references.box_filter(image, size, size)
    torch.testing.assert_close(box_filter(image, size).double(), expected, rtol=5e-7, atol=0)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("size", [5, 31, 151])
def test_nan_stays_in_its_windows(size, value, device):
    image = torch.rand(400, 300, device=device)
    image[170, 130] = value
    out = box_filter(image, size)
    assert out.isfinite().logical_not().sum() == size**2
    assert_matches(out, references.box_filter(image, size, size))


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int64], ids=str
)
def test_integers_give_float32(dtype, device):
    image = torch.randint(-200, 200, (50, 60), device=device).to(dtype)
    out = box_filter(image, 7)
    assert out.dtype == torch.float32
    assert_matches(out, references.box_filter(image, 7, 7))


@pytest.mark.parametrize("size", [0, (3, -1), (3, 3, 3, 3), ()], ids=str)
def test_bad_sizes(size):
    with pytest.raises(RuntimeError, match="kernel_size must be one positive size"):
        box_filter(torch.ones(4, 4), size)
    with pytest.raises(ValueError, match="kernel_size must be one positive size"):
        nn.BoxFilter(size)


@pytest.mark.cuda
@pytest.mark.large
def test_past_2_to_the_31_elements():
    image = torch.zeros(46_500, 46_500, dtype=torch.float16, device="cuda")
    image[-10:, -10:] = torch.rand(10, 10)
    out = box_filter(image, 5)
    assert_matches(out[-20:, -20:], references.box_filter(image[-20:, -20:], 5, 5))
    assert not out[:-20].any()


MODES = {
    "zeros": "constant",
    "reflect": "mirror",
    "symmetric": "reflect",
    "replicate": "nearest",
    "circular": "wrap",
}


@pytest.mark.seeds(12)
@pytest.mark.parametrize("border", ["inside", *MODES])
def test_random_borders_and_volumes(border, seed, device):
    rng = random.Random(seed)
    shape = [rng.randint(1, rng.choice([2, 6, 30])) for _ in range(3)]
    size = [rng.randint(1, rng.choice([3, 9, 70])) for _ in range(rng.choice([2, 3]))]
    image = torch.rand(shape, device=device).pow(8).requires_grad_()

    # Along each axis, SciPy's filter as a matrix.
    expected = wide = image.detach().cpu().double().requires_grad_()
    for axis, length in enumerate(size, -len(size)):
        mode = MODES.get(border, "constant")
        matrix = torch.tensor(correlate1d(np.eye(shape[axis]), np.ones(length), 0, mode=mode))
        matrix /= matrix.sum(1, keepdim=True) if border == "inside" else length
        expected = (expected.movedim(axis, -1) @ matrix.T).movedim(-1, axis)
    actual, grad = box_filter(image, size, border), torch.randn(shape)
    assert actual.is_contiguous()
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=5e-7, atol=0)
    actual.backward(grad.to(device)), expected.backward(grad.double())
    assert_matches(image.grad, wide.grad, least_scale=0.1)


@pytest.mark.parametrize(
    ("border", "flag"),
    [
        ("zeros", "CONSTANT"),
        ("reflect", "DEFAULT"),
        ("symmetric", "REFLECT"),
        ("replicate", "REPLICATE"),
    ],
)
def test_borders_equal_opencvs(border, flag, device):
    cv2 = pytest.importorskip("cv2", reason="needs OpenCV")
    image = torch.randint(256, (20, 31), dtype=torch.uint8)
    expected = cv2.blur(image.float().numpy(), (4, 7), borderType=getattr(cv2, f"BORDER_{flag}"))
    assert_matches(nn.BoxFilter((7, 4), border)(image.to(device)), torch.tensor(expected))


@pytest.mark.parametrize("border", MODES)
def test_a_border_costs_no_more_under_a_huge_window(border, device):
    row = torch.tensor([[1.0, 2, 9]], device=device)
    limit = {"zeros": 0, "reflect": 3.5, "replicate": 5}.get(border, 4)
    assert_matches(box_filter(row, (1, 2**62), border), torch.full((1, 3), limit), least_scale=1)
