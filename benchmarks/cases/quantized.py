"""Quantized products and layers beside float ones, and conversions beside elementwise torch."""

import math
from functools import partial
from typing import Any

import torch
from harness import Call, words
from torch import Tensor

import torch_ops
from cases.csr_spmv import layer_case, linear_layer
from cases.draw import FLOATS, TORCH, Case, Draw, case
from torch_ops import quantized_inner_product

GROUP = 128


def product_shape(draw: Draw, multiple: int) -> tuple[int, ...]:
    """M, N and K, which is a multiple of `multiple`."""
    k = multiple * draw.between(1, min(8192, 2 * math.isqrt(draw.size)) / multiple)
    k = max(k, multiple * (min(math.isqrt(draw.size), 512) // multiple))
    n = 8 * max(1, draw.size // (16 * k)) + draw.pick(0, 0, 0, 3)
    return draw.shape(draw.between(1, min(n, 4096 if draw.device == "cuda" else 256)), n, k)


def fast_float(draw: Draw) -> torch.dtype:
    return torch.bfloat16 if draw.device == "cuda" else torch.float32


def signs_of(draw: Draw, codes: Tensor) -> Tensor:
    """As ±1, in a type whose products are exact up to 2,048 bits."""
    dtype = torch.float16 if draw.device == "cuda" else torch.float32
    return 2 * torch_ops.unpack_bits(codes).to(dtype) - 1


@case("quantized_inner_product int8", "quantized_inner_product scaled")
def int8_product(draw: Draw) -> Case:
    m, n, k = product_shape(draw, draw.pick(1, 8, 64))
    a = draw.laid_out(draw.integers(-128, 128, m, k, dtype=torch.int8))
    b = draw.integers(-128, 128, n, k, dtype=torch.int8)
    is_scaled = draw.name.endswith("scaled")
    dtype = fast_float(draw) if is_scaled else torch.float32
    floats = b.to(dtype).T
    twins: dict[str, Call] = {f"{words(dtype)} `mm`": lambda: a.to(dtype) @ floats}
    if draw.device == "cpu" or (m > 16 and n % 8 == k % 8 == 0):
        twins["`_int_mm`"] = lambda: torch._int_mm(a.contiguous(), b.T)
    if not is_scaled:
        return Case(partial(quantized_inner_product, a, b), twins)

    a_scale, b_scale = (draw.normal(rows).abs().requires_grad_() for rows in (m, n))

    def scaled(product: Call) -> Tensor:
        return (product() * a_scale[:, None] * b_scale).to(dtype)

    ours = partial(quantized_inner_product, a, b, out_dtype=dtype, a_scale=a_scale, b_scale=b_scale)
    twins = {name: partial(scaled, product) for name, product in twins.items()}
    return Case(ours, twins, (a_scale, b_scale), dtype=dtype)


@case("quantized_inner_product 4-bit")
def int4_product(draw: Draw) -> Case:
    m, n, k = product_shape(draw, GROUP)
    dtype = fast_float(draw)
    a = draw.laid_out(draw.integers(-128, 128, m, k, dtype=torch.int8))
    b, b_scale, _ = torch_ops.quantize(draw.normal(n, k), bits=4, group_size=GROUP)
    floats = torch_ops.dequantize(b, b_scale, group_size=GROUP).to(dtype).T
    a_scale = draw.normal(m).abs().requires_grad_()
    scales: dict[str, Any] = {"a_scale": a_scale, "b_scale": b_scale, "group_size": GROUP}
    packed = torch_ops.pack_int4(b)
    return Case(
        partial(quantized_inner_product, a, packed, bits=4, a_bits=8, out_dtype=dtype, **scales),
        {f"{words(dtype)} `mm`": lambda: (a * a_scale[:, None]).to(dtype) @ floats},
        (a_scale,),
        dtype=dtype,
    )


@case("quantized_inner_product 1-bit", "hamming_topk")
def codes(draw: Draw) -> Case:
    bits = draw.pick(64, 256, 384, 1024)
    count = max(16, 2 * draw.size // bits)
    wanted, *_ = draw.shape(draw.between(1, min(1024, bits)), count, bits)
    a, b = (draw.integers(0, 256, rows, bits // 8, dtype=torch.uint8) for rows in (wanted, count))
    a = draw.laid_out(a)
    left, right = signs_of(draw, a), signs_of(draw, b).T
    if draw.name != "hamming_topk":
        ours = partial(quantized_inner_product, a, b, bits=1, dot=True)
        return Case(ours, {"`mm` of ±1": partial(torch.mm, left, right)})
    k = min(count, draw.pick(1, 10, 100))
    draw.note(f"k = {k}")

    def twin() -> tuple[Tensor, Tensor]:
        dots, index = (left @ right).topk(k)
        return (bits - dots) / 2, index

    # topk breaks ties in its own way.
    nearest = partial(torch_ops.hamming_topk, a, b, k)
    return Case(nearest, {"`mm` of ±1, `topk`": twin}, view=lambda result: result[0])


@case("nn.QuantizedLinear 8-bit", "nn.QuantizedLinear 4-bit")
def layer(draw: Draw) -> Case:
    bits = 4 if "4" in draw.name else 8
    linear, x = linear_layer(draw, draw.noted(torch.float32, fast_float(draw)))
    quantized = torch_ops.nn.QuantizedLinear.from_float(linear, bits)
    values = torch_ops.unpack_int4(quantized.weight, x.size(-1)) if bits == 4 else quantized.weight
    weight = torch_ops.dequantize(values, quantized.scale, group_size=quantized.group_size or None)
    linear.weight.requires_grad_(False).copy_(weight)
    return layer_case(quantized, linear, x)


def symmetric(x: Tensor, largest: int = 127) -> tuple[Tensor, Tensor]:
    """Values and a scale for each row."""
    wide = torch.promote_types(x.dtype, torch.float32)
    scale = x.abs().amax(-1, keepdim=True).to(wide) / largest
    return (x / scale).round().to(torch.int8), scale


@case("nn.QuantizedLinear.from_float", "quantize_model")
def from_float(draw: Draw) -> Case:
    outputs, inputs = draw.matrix_shape()
    dtype = draw.noted(torch.float32, torch.bfloat16)
    linear = torch.nn.Linear(inputs, outputs, bias=False, device=draw.device, dtype=dtype)

    def ours() -> tuple[Tensor, Tensor]:
        model: Any = torch.nn.Sequential(linear)
        if draw.name == "quantize_model":
            torch_ops.quantize_model(model)
            return model[0].weight, model[0].scale
        quantized = torch_ops.nn.QuantizedLinear.from_float(linear)
        return quantized.weight, quantized.scale

    return Case(ours, {TORCH: partial(symmetric, linear.weight)}, tolerance=0.01)


def floats(draw: Draw, multiple: int = 1, spread: float = 1) -> Tensor:
    shape = draw.matrix_shape(multiple)
    return draw.laid_out(spread * draw.normal(*shape, dtype=draw.noted(*FLOATS))).detach()


@case("quantize")
def quantize(draw: Draw) -> Case:
    group_size = GROUP if draw.flag("in groups") else None
    bits = 4 if draw.flag("4 bits") else 8
    x = floats(draw, group_size or 1)

    def twin() -> tuple[Tensor, Tensor]:
        values, scale = symmetric(x.unflatten(1, (-1, GROUP)) if group_size else x, 127 >> 8 - bits)
        return values.flatten(1), scale.squeeze(-1)

    ours = partial(torch_ops.quantize, x, bits=bits, group_size=group_size)
    # A value halfway between two steps may round to either.
    return Case(ours, {TORCH: twin}, reads=(x,), view=lambda result: result[:2], tolerance=0.05)


@case("dequantize")
def dequantize(draw: Draw) -> Case:
    group_size = GROUP if draw.flag("in groups") else None
    rows, width = draw.matrix_shape(group_size or 1)
    dtype = draw.noted(*FLOATS)
    values = draw.laid_out(draw.integers(-128, 128, rows, width, dtype=torch.int8))
    groups = [width // GROUP] if group_size else []
    scale = draw.normal(rows, *groups, dtype=dtype).abs().requires_grad_()

    def twin() -> Tensor:
        if group_size is None:
            return values * scale[:, None]
        return (values.unflatten(1, (-1, GROUP)) * scale[:, :, None]).flatten(1)

    ours = partial(torch_ops.dequantize, values, scale, group_size=group_size)
    return Case(ours, {TORCH: twin}, (scale,), reads=(values, scale), dtype=dtype)


@case("saturate_cast")
def saturate_cast(draw: Draw) -> Case:
    x, dtype = floats(draw, spread=100), draw.pick(torch.int8, torch.uint8, torch.int16)
    draw.note(f"to {words(dtype)}")
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    twins: dict[str, Call] = {TORCH: lambda: x.clamp(low, high).to(dtype)}
    return Case(partial(torch_ops.saturate_cast, x, dtype), twins, reads=(x,))


@case("pack_bits", "pack_bits little", "unpack_bits", "unpack_bits little")
def bits(draw: Draw) -> Case:
    is_little = draw.name.endswith("little")
    options: dict[str, Any] = {"bitorder": "little"} if is_little else {}
    masks = (2 ** (draw.arange(8) if is_little else draw.arange(7, -1, -1))).byte()
    if draw.name.startswith("pack"):
        x = floats(draw, 8)

        def packed() -> Tensor:
            return ((x > 0).unflatten(1, (-1, 8)) * masks).sum(2, dtype=torch.uint8)

        return Case(partial(torch_ops.pack_bits, x, **options), {TORCH: packed}, reads=(x,))
    rows, width = draw.matrix_shape(8)
    codes = draw.laid_out(draw.integers(0, 256, rows, width // 8, dtype=torch.uint8))
    twins: dict[str, Call] = {TORCH: lambda: (codes[:, :, None] & masks).bool().flatten(1)}
    return Case(partial(torch_ops.unpack_bits, codes, **options), twins, reads=(codes,))


@case("pack_int4", "unpack_int4")
def nibbles(draw: Draw) -> Case:
    x = draw.integers(-8, 8, *draw.matrix_shape(2), dtype=torch.int8)
    if draw.name == "pack_int4":
        x = draw.laid_out(x)
        twins: dict[str, Call] = {TORCH: lambda: x[:, ::2] & 15 | x[:, 1::2] << 4}
        return Case(partial(torch_ops.pack_int4, x), twins, reads=(x,), waits=True)
    packed = draw.laid_out(torch_ops.pack_int4(x))
    twins = {TORCH: lambda: torch.stack([packed << 4 >> 4, packed >> 4], 2).flatten(1)}
    return Case(partial(torch_ops.unpack_int4, packed), twins, reads=(packed,))
