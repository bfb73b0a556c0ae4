import math
import random

import numpy as np
import pytest
import torch
from conversions import compiled, scripted
from references import assert_matches, unpacked

from torch_ops import (
    dequantize,
    pack_bits,
    pack_int4,
    quantize,
    saturate_cast,
    unpack_bits,
    unpack_int4,
)

INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.int64)
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@pytest.mark.parametrize("source", FLOATS + INTEGERS, ids=str)
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_saturate_cast(dtype, source, device):
    edges = [
        sign * 2**bits + step
        for sign in (1, -1)
        for bits in (0, 7, 8, 15, 16, 31, 63)
        for step in (-1, 0, 1)
    ]
    if source.is_floating_point:
        x = torch.tensor(
            [*map(float, edges), math.inf, -math.inf, math.nan, 1e10, 1.9, -1.9],
            dtype=torch.float64,
        ).to(source)
    else:
        x = torch.tensor(
            [v for v in edges if torch.iinfo(source).min <= v <= torch.iinfo(source).max],
            dtype=source,
        )
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    out = saturate_cast(x.to(device), dtype)
    assert out.dtype == dtype
    assert out.tolist() == [0 if math.isnan(v) else int(min(max(v, low), high)) for v in x.tolist()]


def test_quantize_rounds_halves_to_even_and_clamps(device):
    x = torch.tensor([0.25, 0.75, 1.25, -0.75, 1e9, -math.inf, math.nan], device=device)
    assert quantize(x, 0.5)[0].tolist() == [0, 2, 2, -2, 127, -128, 0]
    assert quantize(x, 0.5, 3, torch.uint8, bits=4)[0].tolist() == [3, 5, 5, 1, 15, 0, 3]


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("dtype", INTEGERS[:2], ids=str)
@pytest.mark.parametrize(
    ("options", "shape"),
    [({"per": "tensor"}, ()), ({}, (2, 3)), ({"group_size": 16}, (2, 3, 4))],
    ids=str,
)
def test_derived_scales_use_the_range(options, shape, dtype, bits, device):
    x = torch.randn(2, 3, 50, device=device) * 10 ** torch.randn(2, 3, 1, device=device)
    x[0, 0] = 0
    values, scale, zero_point = quantize(x, dtype=dtype, bits=bits, **options)
    assert values.dtype == zero_point.dtype == dtype and scale.shape == zero_point.shape == shape
    assert values.long().abs().max() == (2 ** (bits - 1) if dtype == torch.int8 else 2**bits) - 1
    size = options.get("group_size")
    step = scale.repeat_interleave(16, -1)[..., :50] if size else scale[..., None]
    assert ((dequantize(values, scale, zero_point, size) - x).abs() <= 0.501 * step).all()
    assert torch.equal(quantize(x, scale, zero_point, dtype, bits, group_size=size)[0], values)


@pytest.mark.parametrize("dtype", INTEGERS[:2], ids=str)
def test_scales_have_their_gradients(dtype, device):
    x = torch.randn(3, 10, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda x: dequantize(*quantize(x, dtype=dtype, group_size=5)), [x]
    )


@pytest.mark.parametrize("shape", [(0,), (1,), (8,), (3, 9), (2, 0, 5), (2, 3, 130)], ids=str)
def test_packing(shape, device):
    x = torch.randint(-8, 8, shape, device=device)
    assert np.array_equal(pack_bits(x.float()).cpu(), np.packbits(x.cpu().numpy() > 0, axis=-1))
    assert torch.equal(unpack_bits(pack_bits(x), shape[-1]), x > 0)
    for values in (x.char(), (x + 8).byte()):
        packed = pack_int4(values)
        assert_matches(values, unpacked(packed, 4, shape[-1]))
        torch.testing.assert_close(unpack_int4(packed, shape[-1]), values)
    assert quantize(x.float())[0].shape == shape


def test_the_first_value_is_the_low_nibble():
    assert pack_int4(torch.tensor([1, 2, 15], dtype=torch.uint8)).tolist() == [0x21, 0x0F]


def test_pack_int4_refuses_values_out_of_range(device):
    with pytest.raises(RuntimeError, match=r"from -8 to 7, but x\[1, 0\] is 256"):
        pack_int4(torch.tensor([[0, 7], [256, 8]], device=device))


def round_trip(x: torch.Tensor):
    values, scale, zero_point = quantize(x, bits=4, group_size=8)
    restored = dequantize(unpack_int4(pack_int4(values), x.size(1)), scale, zero_point, 8)
    return restored, unpack_bits(pack_bits(x), x.size(1)), saturate_cast(100 * x, torch.int8)


@pytest.mark.parametrize("convert", [scripted, compiled])
def test_converted_functions(convert, device):
    x = torch.randn(5, 21, device=device)
    torch.testing.assert_close(convert(round_trip)(x), round_trip(x))


@pytest.mark.parametrize("group_size", [11, 2**40, 2**63 - 1])
def test_a_group_longer_than_the_row_is_the_row(group_size, device):
    x = torch.randn(3, 10, device=device)
    values, scale, _ = quantize(x, group_size=group_size)
    assert_matches(scale.flatten(), x.abs().amax(1) / 127)
    assert torch.equal(values, quantize(x, per="row")[0])
    assert_matches(dequantize(values, scale, group_size=group_size), values * scale)


@pytest.mark.parametrize("seed", range(40))
def test_random_conversions(seed, device):
    """Rows of any length and alignment, against NumPy."""
    draw = random.Random(seed)
    rows, length = draw.choice(
        [(draw.randint(1, 9), draw.randint(1, 300)), (3, 256), (2, 70_001), (1, 40_000)]
    )
    dtype = draw.choice([torch.float32, torch.float64, torch.float16, torch.bfloat16])
    x = torch.randn(rows, length + 3, device=device, dtype=dtype)[:, draw.choice([0, 3]) :][
        :, :length
    ]
    x = draw.choice([x, x.contiguous(), x.T.contiguous().T])
    exact, bits, size = (
        x.double().cpu().numpy(),
        draw.choice([8, 4]),
        draw.choice([7, 32, 128, length]),
    )

    values, scale, zero_point = quantize(x, dtype=torch.uint8, bits=bits, group_size=size)
    groups = np.pad(exact, ((0, 0), (0, -length % size))).reshape(rows, -1, size)
    span = np.maximum(groups.max(2), 0) - np.minimum(groups.min(2), 0)
    assert_matches(scale, torch.from_numpy(span / (2**bits - 1)), 1e-7)
    steps, zeros = (t.repeat_interleave(size, 1)[:, :length] for t in (scale, zero_point))
    assert torch.equal(values, ((x / steps).round() + zeros).clamp(0, 2**bits - 1).byte())
    back = dequantize(values, scale, zero_point, size)
    assert torch.equal(back, (values.int() - zeros) * steps)
    assert ((back - x).abs() <= 0.501 * steps).all()

    for order in ("big", "little"):
        packed = pack_bits(x, order)
        assert np.array_equal(packed.cpu(), np.packbits(exact > 0, axis=1, bitorder=order))
        assert torch.equal(unpack_bits(packed, length, order), x > 0)
    nibbles = (values % 16).to(draw.choice([torch.int8, torch.int16, torch.int64])) - 8
    assert_matches(unpacked(pack_int4(nibbles), 4, length), nibbles)
    assert_matches(unpack_int4(pack_int4(nibbles), length), nibbles)
    assert_matches(saturate_cast(128 * x, torch.int8), (128 * x.double()).clamp(-128, 127).char())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("length", [50, 40_000])
def test_nan_of_either_sign_reaches_its_own_scale(length, dtype, device):
    x = torch.ones(3, length, dtype=dtype, device=device)
    x[0, 3], x[1, -1] = torch.nan, -torch.nan
    for kind in (torch.int8, torch.uint8):
        assert quantize(x, dtype=kind)[1].isnan().tolist() == [True, True, False]
    assert unpack_bits(pack_bits(x), length).sum() == x.numel() - 2
