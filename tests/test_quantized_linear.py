import copy
import random

import pytest
import torch
from conversions import compiled, exported, pickled, scripted
from references import assert_matches, unpacked

from torch_ops import kernel_choices, nn

each_width = pytest.mark.parametrize("bits", [8, 4])
each_mode = pytest.mark.parametrize("activations", ["float", "int8"])
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


def steps_and_weight(layer):
    """In float64, from the documented meaning of the state."""
    size, length = layer.group_size or max(layer.in_features, 1), layer.in_features
    values = unpacked(layer.weight, layer.bits, length).to(layer.scale.device)
    steps = layer.scale.double().repeat_interleave(size, 1)[:, :length]
    if layer.zero_point is not None:
        values = values - layer.zero_point.repeat_interleave(size, 1)[:, :length]
    return steps.abs(), values * steps


def layer_and_weight(bits, device, inputs=300, outputs=40, **options):
    linear = torch.nn.Linear(inputs, outputs, device=device)
    layer = nn.QuantizedLinear.from_float(linear, bits, **options)
    steps, weight = steps_and_weight(layer)
    assert ((weight - linear.weight).abs() <= 0.501 * steps).all()
    return layer, weight


def random_layer(bits, inputs, outputs, group_size, zero_points, device, dtype=None):
    """With all values, and scales of both signs that differ from group to group."""
    layer = nn.QuantizedLinear(
        inputs, outputs, True, bits, device, dtype, group_size, zero_points=zero_points
    )
    layer.weight.random_(-128, 128)
    layer.scale.normal_(0, 2.0**-bits / (1 + inputs) ** 0.5)
    layer.bias.detach().normal_()
    if zero_points:
        layer.zero_point.random_(-(2 ** (bits - 1)), 2 ** (bits - 1))
    return layer


def assert_right(layer, x, tolerance=None):
    out = layer(x)
    assert out.dtype == x.dtype
    assert_matches(out, x.double() @ steps_and_weight(layer)[1].T + layer.bias, tolerance)


@pytest.mark.parametrize("seed", range(60))
def test_random_layers(seed, device):
    draw = random.Random(seed)
    inputs = draw.choice([draw.randint(0, 700), 32 * draw.randint(1, 150), 16 * draw.randint(1, 9)])
    dtype, outputs = draw.choice(FLOATS), draw.randint(1, 400)
    options = draw.choice([None, 32, 64, 128, -1]), draw.random() < 0.5, device, draw.choice(FLOATS)
    layer = random_layer(draw.choice([8, 4]), inputs, outputs, *options)
    rows = draw.choice([(), (1,), (0,), (3, 2), (draw.randint(1, 70),), (2, draw.randint(1, 300))])
    x = torch.randn(*rows, inputs + 1, device=device, dtype=dtype)[..., 1:]
    assert_right(layer, x.contiguous() if draw.random() < 0.7 else x)


@each_width
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("group_size", "zero_points"), [(32, True), (128, False), (-1, True)])
@pytest.mark.parametrize("kernel", ["widening", "library"])
def test_layer_kernels(kernel, group_size, zero_points, dtype, bits, device):
    """On the GPU the chunk sets a block's rows and columns; the last is all of a row."""
    layer = random_layer(bits, 4384, 131, group_size, zero_points, device, dtype)
    for rows, chunk in ((1, 5000), (19, 16), (31, 5000), (70, 64), (100, 1300), (300, 5000)):
        with kernel_choices([kernel], chunk) as choices:
            assert_right(layer, torch.randn(rows, 4384, device=device, dtype=dtype))
        if f"kernel={kernel}" not in choices[0]:
            assert device == "cuda"
            pytest.skip("the widening kernel needs a build for sm_80")


@each_width
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_value_is_widened_exactly(dtype, bits, device):
    half = 2 ** (bits - 1)
    levels = torch.arange(-half, half, device=device)
    values = levels.repeat(256 // len(levels)).expand(len(levels), -1)
    layer = nn.QuantizedLinear.from_integers(
        values, torch.full_like(levels, 0.25, dtype=dtype), levels, bits=bits
    )
    x = torch.eye(256, device=device, dtype=dtype)
    expected = (values - levels[:, None]).T / 4
    assert torch.equal(torch.cat([layer(rows) for rows in x.split(16)]), expected.to(dtype))


@each_width
@pytest.mark.parametrize("rows", [1, 40])
def test_an_outlier_does_not_drown_its_row(rows, bits, device):
    layer, _ = layer_and_weight(bits, device, 768)
    layer.weight[:, 0] = 0
    x = torch.randn(rows, 768, device=device)
    x[:, 0] = 1e4
    assert_right(layer, x)


@each_width
@pytest.mark.parametrize("size", [2.0**-32, 2.0**14])
def test_float16_beside_weights_that_it_could_not_hold(size, bits, device):
    layer = random_layer(bits, 256, 20, 64, True, device)
    layer.scale *= size * 64
    layer.bias.detach().zero_()
    assert_right(layer, (torch.randn(3, 256, device=device) / size**0.4 / 4).half())


@pytest.mark.parametrize("rows", [1, 30])
def test_a_long_row_keeps_its_digits(rows, device):
    layer = nn.QuantizedLinear(1 << 19, 2, device=device)
    layer.weight.fill_(101)
    assert_right(layer, torch.full((rows, 1 << 19), 0.1, device=device), 5e-6)


@pytest.mark.parametrize("group_size", [32, None, -1])
@pytest.mark.parametrize("zero_points", [False, True])
def test_four_bits_have_sixteen_levels(zero_points, group_size, device):
    layer, _ = layer_and_weight(4, device, group_size=group_size, zero_points=zero_points)
    assert unpacked(layer.weight, 4).unique().tolist() == list(range(-8, 8))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 2}, "bits must be 8 or 4"),
        ({"group_size": 48}, "group_size must be 32, 64, 128"),
        ({"activations": "int4"}, "activations must be"),
        ({"activations": "int8", "group_size": 32}, "8 bits in groups need"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        nn.QuantizedLinear(96, 2, **options)


@each_width
@each_mode
def test_from_unsigned_integers(activations, bits, device):
    values = torch.randint(2**bits, (9, 160), dtype=torch.uint8, device=device)
    size, groups = (64, 3) if bits == 4 else (160, 1)
    scale, bias = torch.rand(9, groups, device=device).half(), torch.randn(9, device=device)
    x = torch.randint(-127, 128, (4, 160), device=device).float()
    x[:, 0] = 127  # so that rounding changes nothing
    for zero_point in (None, torch.randint(2**bits, scale.shape, device=device)):
        layer = nn.QuantizedLinear.from_integers(
            values, scale, zero_point, bias, bits, size, activations
        )
        zeros = 0 if zero_point is None else zero_point.repeat_interleave(size, 1)[:, :160]
        weight = (values.double() - zeros) * scale.repeat_interleave(size, 1)[:, :160]
        assert_matches(layer(x), x.double() @ weight.T + bias)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"values": torch.full((2, 64), 8)}, "values must be from -8 to 7"),
        ({"values": torch.ones(2, 64)}, "values must be a matrix of integers"),
        ({"zero_point": torch.full((2, 2), -9)}, "zero_point must be from -8 to 7"),
        ({"zero_point": torch.zeros(2, 2)}, "zero_point must hold integers"),
        ({"scale": torch.full((2, 2), torch.nan)}, "finite"),
        ({"group_size": None}, r"scale must have shape \[2, 1\]"),
        ({"bias": torch.ones(1)}, r"bias must have shape \[2\]"),
    ],
)
def test_integers_that_do_not_fit(changes, message):
    good = {"values": torch.ones(2, 64).char(), "scale": torch.ones(2, 2), "group_size": 32}
    with pytest.raises(ValueError, match=message):
        nn.QuantizedLinear.from_integers(**good | changes, bits=4)


def test_zero_points_belong_to_the_state():
    plain, shifted = (nn.QuantizedLinear(64, 2, bits=4, zero_points=z) for z in (False, True))
    for layer, state, message in (
        (plain, shifted.state_dict(), "it has zero_point"),
        (shifted, plain.state_dict(), "lacks zero_point"),
        (shifted, shifted.state_dict() | {"zero_point": shifted.zero_point + 9}, "from -8 to 7"),
    ):
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(state, strict=False)


@each_width
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(301,), (0, 64), (5, 64), (3, 20, 384)], ids=str)
def test_rounds_each_row_of_x(shape, dtype, bits, device):
    layer, weight = layer_and_weight(bits, device, shape[-1], activations="int8")
    x = torch.randn(shape, dtype=dtype, device=device)
    real = x.to(torch.promote_types(dtype, torch.float32))
    scale = real.abs().amax(-1, keepdim=True) / real.new_tensor(127)
    out = layer(x)
    assert out.dtype == dtype
    assert_matches(out, ((real / scale).round().double() * scale) @ weight.T + layer.bias)


@each_width
def test_nan_and_zero_rows(bits, device):
    layer, _ = layer_and_weight(bits, device, activations="int8")
    x = torch.randn(4, 300, device=device)
    x[0, 7], x[1, 299], x[2] = float("nan"), float("inf"), 0
    out = layer(x)
    assert out[:2].isnan().all() and torch.equal(out[2], layer.bias) and out[3].isfinite().all()


@each_width
@each_mode
def test_gradients_are_those_of_a_float_layer(activations, bits, device):
    layer, weight = layer_and_weight(bits, device, activations=activations, zero_points=True)
    x, grad = (
        torch.randn(6, 300, device=device, requires_grad=True),
        torch.randn(6, 40, device=device),
    )
    layer(x).backward(grad)
    assert_matches(x.grad, grad.double() @ weight)
    assert_matches(layer.bias.grad, grad.sum(0))


@each_width
@pytest.mark.parametrize("convert", [scripted, pickled, compiled, exported])
@each_mode
def test_a_converted_layer_trains_alike(activations, convert, bits, device):
    layer, _ = layer_and_weight(bits, device, activations=activations, zero_points=bits == 4)
    x = torch.randn(2, 6, 300, device=device, requires_grad=True)
    outputs = [model(x) for model in (convert(copy.deepcopy(layer), (x.detach(),)), layer)]
    assert_matches(*outputs)
    assert_matches(*(torch.autograd.grad(out.square().sum(), x)[0] for out in outputs))


@each_width
def test_state_dict(bits, device):
    layer, _ = layer_and_weight(bits, "cpu")
    shapes = {name: (tuple(x.shape), x.dtype) for name, x in layer.state_dict().items()}
    assert shapes == {
        "bias": ((40,), torch.float32),
        "weight": ((40, 300 * bits // 8), torch.int8),
        "scale": ((40, 1 if bits == 8 else 3), torch.float32),
    }
    fresh, x = nn.QuantizedLinear(300, 40, bits=bits, device=device), torch.randn(3, 300)
    fresh.load_state_dict(layer.state_dict())
    assert_matches(fresh(x.to(device)), layer(x))


def test_half_precision_keeps_the_scales(device):
    layer, _ = layer_and_weight(8, device)
    x, scale = torch.randn(3, 300, device=device), layer.scale.clone()
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(layer(x), layer(x.bfloat16()))
    assert torch.equal(layer.half().scale, scale) and layer.bias.dtype == torch.float16
