"""Inner products of 8-, 4- and 1-bit integers, and the conversions to and from them."""

import torch
from torch import Tensor

from torch_ops._arguments import as_tensor


def _scale(value: Tensor | float | None) -> Tensor | None:
    if isinstance(value, Tensor):
        return value
    return None if value is None else as_tensor(value)


def _zero_point(value: Tensor | int | None, dtype: torch.dtype) -> Tensor | None:
    if isinstance(value, Tensor):
        return value
    if value is None:
        return None
    low = 0 if dtype == torch.uint8 else -128
    if value < low or value > low + 255:
        raise ValueError(f"a zero point must be from {low} to {low + 255}, got {value}")
    return torch.full([], value, dtype=dtype, device="cpu")


def quantized_inner_product(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    bits: int = 8,
    out_dtype: torch.dtype | None = None,
    a_scale: Tensor | float | None = None,
    b_scale: Tensor | float | None = None,
    a_zero_point: Tensor | int | None = None,
    b_zero_point: Tensor | int | None = None,
    bias: Tensor | None = None,
    a_bits: int | None = None,
    group_size: int | None = None,
    length: int | None = None,
    dot: bool = False,
) -> Tensor:
    """`(c + (a - a_zero_point) @ (b - b_zero_point).T) * a_scale * b_scale + bias`.

    Args:
        a: `[..., M, K]` or `[K]`, packed. int8 holds signed values, and uint8 unsigned ones.
        b: `[N, K]` or `[K]`, likewise.
        c: int32 or int64, broadcast to the result.
        bits: 8; 4, as `pack_int4` packs; or 1, as `pack_bits` does, for the bits that differ.
        out_dtype: by default int32, int64 with `c`, and float32 with a scale or bias. A narrower
            integer type saturates.
        a_scale, b_scale: a number, or one for each row. With 4 bits, b's may be `[N, groups]`.
        a_zero_point, b_zero_point: likewise, of their operand's dtype.
        bias: `[N]`.
        a_bits: 8 for a full `a` beside a 4-bit `b`.
        group_size: needed if the last group is shorter than the others.
        length: K, if it does not fill the last byte.
        dot: with `bits=1`, the dot product of the bits as ±1.

    Returns:
        `[..., M, N]`, without the axis of an operand that is a vector.
    """
    return torch.ops.torch_ops.quantized_inner_product(
        a,
        b,
        c,
        bits,
        out_dtype,
        _scale(a_scale),
        _scale(b_scale),
        _zero_point(a_zero_point, a.dtype),
        _zero_point(b_zero_point, b.dtype),
        bias,
        a_bits,
        group_size,
        length,
        dot,
    )


def hamming_topk(queries: Tensor, database: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each query's `k` nearest codes: exact, nearest first, ties to the lower index.

    Args:
        queries: `[..., bytes]`, packed bits.
        database: `[N, bytes]`, with N at least k.

    Returns:
        The int32 distances and the int64 indices, both `[..., k]`.
    """
    return torch.ops.torch_ops.hamming_topk(queries, database, k)


def saturate_cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Clamps to an integer type's range, and then truncates toward zero. NaN becomes 0."""
    return torch.ops.torch_ops.saturate_cast(x, dtype)


def quantize(
    x: Tensor,
    scale: Tensor | float | None = None,
    zero_point: Tensor | int | None = None,
    dtype: torch.dtype = torch.int8,
    bits: int = 8,
    per: str = "row",
    group_size: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`round(x / scale) + zero_point`, with halves to even, clamped to the range of `bits`.

    Args:
        x: `[..., K]`, of a float type.
        scale: a number, `[...]` or `[..., groups]`. Without one, the scale is derived so that
            nothing is clamped: around 0 for int8, and with a zero point for uint8.
        zero_point: likewise, of `dtype`.
        dtype: int8 or uint8.
        bits: 8 or 4. The values are not packed.
        per: whether a derived scale is one for each "row" or for the whole "tensor".
        group_size: gives each group of so many elements of a row its own scale.

    Returns:
        The values, the scale and the zero point: the arguments of `dequantize`.
    """
    return torch.ops.torch_ops.quantize(
        x, _scale(scale), _zero_point(zero_point, dtype), dtype, bits, per, group_size
    )


def dequantize(
    values: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | int | None = None,
    group_size: int | None = None,
) -> Tensor:
    """`(values - zero_point) * scale`, in the scale's type, or float32 if it is a number.

    `group_size` is needed if the last group is shorter than the others.
    """
    return torch.ops.torch_ops.dequantize(
        values, as_tensor(scale), _zero_point(zero_point, values.dtype), group_size
    )


def pack_bits(x: Tensor) -> Tensor:
    """`x > 0` along the last axis as uint8, in the order of `numpy.packbits`."""
    return torch.ops.torch_ops.pack_bits(x)


def unpack_bits(packed: Tensor, length: int | None = None) -> Tensor:
    """The bits as bool. Give `length` if it does not fill the last byte."""
    return torch.ops.torch_ops.unpack_bits(packed, length)


def pack_int4(x: Tensor) -> Tensor:
    """Two values to a byte, the first in the low nibble. Values out of range raise.

    uint8 is packed as uint8, from 0 to 15, and the signed types as int8, from -8 to 7.
    """
    return torch.ops.torch_ops.pack_int4(x)


def unpack_int4(packed: Tensor, length: int | None = None) -> Tensor:
    """One value to a byte. Give `length` if it is odd."""
    return torch.ops.torch_ops.unpack_int4(packed, length)
