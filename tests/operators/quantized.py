from functools import partial

import references
import torch
from torch import Tensor

import torch_ops
from operators.entry import FLOATS, Operator, ops, rand, randn


def random_bytes(*shape, dtype=torch.int8):
    return torch.randint(256, shape).to(dtype)


def quantized_sample(size, bits, groups):
    return {
        "a": random_bytes(size, 48, dtype=torch.uint8),
        "b": random_bytes(size + size // 2, 48 * bits // 8),
        "a_scale": rand(size) / 64,
        "b_scale": rand(size + size // 2, groups) / 64,
        "bias": randn(size + size // 2),
    }


def scaled_int8(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor):
    return torch_ops.quantized_inner_product(a, b, a_scale=a_scale, b_scale=b_scale, bias=bias)


def grouped_int4(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor):
    return torch_ops.quantized_inner_product(
        a, b, bits=4, a_scale=a_scale, b_scale=b_scale, bias=bias, a_bits=8, group_size=16
    )


def quantized_entry(call, bits, groups):
    def raw(a, b, a_scale, b_scale, bias):
        return ops.quantized_inner_product.default, (
            a,
            b,
            None,
            bits,
            None,
            a_scale,
            b_scale,
            None,
            None,
            bias,
            8,
        )

    return Operator(
        name=call.__name__,
        sample=partial(quantized_sample, bits=bits, groups=groups),
        call=call,
        reference=partial(references.quantized_product, bits=bits),
        raw=raw,
        payload=("b_scale", "a_scale", "bias"),
        bad={
            "a must have dtype int8 or uint8, got int32": lambda x: {"a": x["a"].int()},
            r"b must have shape \[rows, \d+\]": lambda x: {"b": x["b"][:, 1:]},
            r"a_scale must be one number, or have shape \[13\]": lambda x: {"a_scale": x["bias"]},
            "bias must have dtype .* got int64": lambda x: {"bias": x["bias"].long()},
        },
    )


def layer_sample(size):
    return {
        "x": randn(size, 96),
        "weight": random_bytes(size + 2, 48),
        "scale": randn(size + 2, 3) / 8,
        "bias": randn(size + 2),
        "zero_point": random_bytes(size + 2, 3) >> 4,
    }


def quantized_layer(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, zero_point: Tensor):
    return torch.ops.torch_ops._quantized_linear(x, weight, scale, bias, 4, 32, zero_point, False)


def float_layer(x, weight, scale, bias, zero_point):
    steps = references.unpacked(weight, 4).unflatten(1, (3, 32)) - zero_point[..., None]
    return x @ (steps * scale[..., None]).flatten(1).T + bias


def codes_sample(size):
    return {
        "a": random_bytes(size, 5, dtype=torch.uint8),
        "b": random_bytes(3 * size + 4, 5, dtype=torch.uint8),
    }


def differing_bits(a: Tensor, b: Tensor):
    return torch_ops.quantized_inner_product(a, b, bits=1)


def hamming_topk(queries: Tensor, database: Tensor):
    return torch_ops.hamming_topk(queries, database, 4)


OPERATORS = [
    quantized_entry(scaled_int8, bits=8, groups=1),
    quantized_entry(grouped_int4, bits=4, groups=3),
    Operator(
        name="quantized_layer",
        sample=layer_sample,
        call=quantized_layer,
        reference=float_layer,
        raw=lambda *inputs: (ops._quantized_linear.default, (*inputs[:4], 4, 32, inputs[4], False)),
        payload=("x",),
        autocasts=True,
        bad={
            "weight must have dtype int8, got uint8": lambda x: {"weight": x["weight"].byte()},
            r"scale must have shape \[15, 3\]": lambda x: {"scale": x["scale"][:, 1:]},
            r"bias must have shape \[15\]": lambda x: {"bias": x["bias"][1:]},
        },
    ),
    Operator(
        name="differing_bits",
        sample=codes_sample,
        call=differing_bits,
        reference=references.hamming,
        raw=lambda a, b: (ops.quantized_inner_product.default, (a, b, None, 1)),
        dtypes=FLOATS[:1],
        differentiable=False,
        bad={r"b must have shape \[N, K\] or \[K\]": lambda x: {"b": x["b"][None]}},
    ),
    Operator(
        name="hamming_topk",
        sample=lambda size: dict(
            zip(("queries", "database"), codes_sample(size).values(), strict=True)
        ),
        call=hamming_topk,
        reference=partial(references.hamming_topk, k=4),
        raw=lambda *inputs: (ops.hamming_topk.default, (*inputs, 4)),
        dtypes=FLOATS[:1],
        differentiable=False,
        bad={
            "size of the database, 3, got 4": lambda x: {"database": x["database"][:3]},
            r"database must have shape \[N, 5\]": lambda x: {"database": x["database"][:, 1:]},
            "queries must have dtype int8 or uint8": lambda x: {"queries": x["queries"].float()},
        },
    ),
]
