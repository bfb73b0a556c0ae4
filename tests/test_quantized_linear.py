import copy

import pytest
import torch
from conversions import compiled, exported, pickled, scripted
from references import assert_matches, unpacked

from torch_ops import nn

each_width = pytest.mark.parametrize("bits", [8, 4])


def layer_and_weight(bits, device, inputs=300):
    linear = torch.nn.Linear(inputs, 40, device=device)
    layer = nn.QuantizedLinear.from_float(linear, bits)
    steps = layer.scale.repeat_interleave(layer.group_size or inputs, 1)[:, :inputs]
    weight = unpacked(layer.weight, bits, inputs).to(device) * steps.double()
    assert ((weight - linear.weight).abs() <= 0.501 * steps).all()
    return layer, weight


@each_width
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16], ids=str
)
@pytest.mark.parametrize("shape", [(301,), (0, 64), (5, 64), (3, 20, 384)], ids=str)
def test_rounds_each_row_of_x(shape, dtype, bits, device):
    layer, weight = layer_and_weight(bits, device, shape[-1])
    x = torch.randn(shape, dtype=dtype, device=device)
    real = x.to(torch.promote_types(dtype, torch.float32))
    scale = real.abs().amax(-1, keepdim=True) / real.new_tensor(127)
    out = layer(x)
    assert out.dtype == dtype
    assert_matches(out, ((real / scale).round().double() * scale) @ weight.T + layer.bias)


@each_width
def test_nan_and_zero_rows(bits, device):
    layer, _ = layer_and_weight(bits, device)
    x = torch.randn(4, 300, device=device)
    x[0, 7], x[1, 299], x[2] = float("nan"), float("inf"), 0
    out = layer(x)
    assert out[:2].isnan().all() and torch.equal(out[2], layer.bias) and out[3].isfinite().all()


@each_width
def test_gradients_pass_straight_through(bits, device):
    layer, weight = layer_and_weight(bits, device)
    x, grad = (
        torch.randn(6, 300, device=device, requires_grad=True),
        torch.randn(6, 40, device=device),
    )
    layer(x).backward(grad)
    assert_matches(x.grad, grad.double() @ weight)
    assert_matches(layer.bias.grad, grad.sum(0))


@each_width
@pytest.mark.parametrize("convert", [scripted, pickled, compiled, exported])
def test_a_converted_layer_trains_alike(convert, bits, device):
    layer, _ = layer_and_weight(bits, device)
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
