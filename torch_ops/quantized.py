"""Inner products of 8-, 4- and 1-bit integers, and the conversions to and from them."""

from typing import Any

import torch
from torch import Tensor

from torch_ops._arguments import as_tensor, whole, whole_or_none


def _scale(
    value: Tensor | float | None, name: str, like: Tensor, dtype: torch.dtype
) -> Tensor | None:
    if isinstance(value, Tensor):
        return as_tensor(value, name, like)
    return None if value is None else as_tensor(value, name, like, dtype)


def _zero_point(value: Tensor | int | None, name: str, dtype: torch.dtype) -> Tensor | None:
    """A number has to fit the values' type, if that has 8 bits."""
    if isinstance(value, Tensor):
        return value
    if value is None:
        return None
    number = whole(value, name)
    if dtype != torch.uint8 and dtype != torch.int8:
        return torch.full([], number, dtype=torch.int64, device="cpu")
    low = 0 if dtype == torch.uint8 else -128
    if number < low or number > low + 255:
        raise ValueError(f"a zero point must be from {low} to {low + 255}, got {number}")
    return torch.full([], number, dtype=dtype, device="cpu")


def _type_of(scale: Tensor | float) -> torch.dtype:
    return scale.dtype if isinstance(scale, Tensor) else torch.float32


def _is_float64(value: Tensor | float | None) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float64


@torch.jit.unused
def _noted_group_size(scale: Any) -> int | None:
    return getattr(scale, "_group_size", None)


@torch.jit.unused
def _with_group_size(scale: Tensor, group_size: int) -> Tensor:
    # A compiler lets only a call's single result take an attribute.
    scale = scale.clone() if torch.compiler.is_compiling() else scale
    scale._group_size = group_size  # type: ignore[attr-defined]
    return scale


def _group_size(
    given: int | None, by_group: Tensor | None, name: str, axes: int, length: int
) -> int | None:
    """For a scale or zero point of values with so many axes, the last of which has this length.

    Two scales for 192 values fit groups of 96 and groups of 128, so their number does not tell.
    """
    if given is not None:
        return whole(given, "group_size")
    if by_group is None or by_group.dim() != axes or axes == 0 or by_group.size(-1) <= 1:
        return None
    if not torch.jit.is_scripting():
        noted = _noted_group_size(by_group)
        if noted is not None:
            return noted
    groups = by_group.size(-1)
    size = length // groups

    if size * groups == length and (size + 1) * (groups - 1) < length:
        raise RuntimeError(
            f"{name} has {groups} groups for {length} elements, which fits groups of {size} and "
            f"larger ones with a shorter last. Pass the group_size that they were made with"
        )
    return None


def _group_size_of(
    x: Tensor, scale: Tensor | None, zero_point: Tensor | None, given: int | None
) -> int | None:
    length = x.size(-1) if x.dim() > 0 else 1
    given = _group_size(given, scale, "scale", x.dim(), length)
    return _group_size(given, zero_point, "zero_point", x.dim(), length)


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
        a_zero_point, b_zero_point: likewise, integers within the range of their operand's dtype.
        bias: `[N]`.
        a_bits: 8 for a full `a` beside a 4-bit `b`.
        group_size: of b's groups; see `dequantize` for when it may be left out.
        length: K, if it does not fill the last byte. For bits, that byte has the "big" order.
        dot: with `bits=1`, the dot product of the bits as ±1.

    Returns:
        `[..., M, N]`, without the axis of an operand that is a vector.
    """
    bits, length = whole(bits, "bits"), whole_or_none(length, "length")
    if out_dtype is None and (_is_float64(a_scale) or _is_float64(b_scale) or _is_float64(bias)):
        out_dtype = torch.float64
    elif out_dtype is None and (a_scale is not None or b_scale is not None):
        out_dtype = torch.float32
    b_scales = _scale(b_scale, "b_scale", a, torch.float64)
    b_zero_points = _zero_point(b_zero_point, "b_zero_point", b.dtype)
    if bits == 4 and b.dim() > 0:
        elements = 2 * b.size(-1) if length is None else length
        group_size = _group_size(group_size, b_scales, "b_scale", b.dim(), elements)
        group_size = _group_size(group_size, b_zero_points, "b_zero_point", b.dim(), elements)
    return torch.ops.torch_ops.quantized_inner_product(
        a,
        b,
        c,
        bits,
        out_dtype,
        _scale(a_scale, "a_scale", a, torch.float64),
        b_scales,
        _zero_point(a_zero_point, "a_zero_point", a.dtype),
        b_zero_points,
        bias,
        whole_or_none(a_bits, "a_bits"),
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
    return torch.ops.torch_ops.hamming_topk(queries, database, whole(k, "k"))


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
        scale: a number, `[...]` or `[..., groups]`, finite and not 0. Without one, the scale is
            derived so that nothing is clamped: around 0 for int8, and with a zero point for uint8.
        zero_point: likewise, of any integer type.
        dtype: int8 or uint8.
        bits: 8 or 4. The values are not packed.
        per: whether a derived scale is one for each "row" or for the whole "tensor".
        group_size: gives each group of so many elements of a row its own scale.

    Returns:
        The values, the scale and the zero point: the arguments of `dequantize`.
    """
    real = torch.float64 if x.dtype == torch.float64 else torch.float32
    scales, zero_points = (
        _scale(scale, "scale", x, real),
        _zero_point(zero_point, "zero_point", dtype),
    )
    group_size = _group_size_of(x, scales, zero_points, group_size)
    values, used_scale, used_zero_point = torch.ops.torch_ops.quantize(
        x, scales, zero_points, dtype, whole(bits, "bits"), per, group_size
    )
    if not torch.jit.is_scripting() and group_size is not None:
        used_scale = _with_group_size(used_scale, group_size)
    return values, used_scale, used_zero_point


def dequantize(
    values: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | int | None = None,
    group_size: int | None = None,
) -> Tensor:
    """`(values - zero_point) * scale`, in the scale's type, or float32 if it is a number.

    `group_size` may be left out beside the very scale that `quantize` returned, and where only one
    size fits.
    """
    dtype = _type_of(scale)
    scales = as_tensor(scale, "scale", values, dtype)
    zero_points = _zero_point(zero_point, "zero_point", values.dtype)
    group_size = _group_size_of(values, scales, zero_points, group_size)
    return torch.ops.torch_ops.dequantize(values, scales, zero_points, group_size, dtype)


def pack_bits(x: Tensor, bitorder: str = "big") -> Tensor:
    """`x > 0` along the last axis as uint8, as `numpy.packbits` packs it.

    The first value is a byte's highest bit, or with "little" its lowest, as in faiss's own codes.
    """
    return torch.ops.torch_ops.pack_bits(x, bitorder)


def unpack_bits(packed: Tensor, length: int | None = None, bitorder: str = "big") -> Tensor:
    """The bits as bool. Give `length` if it does not fill the last byte."""
    return torch.ops.torch_ops.unpack_bits(packed, whole_or_none(length, "length"), bitorder)


def pack_int4(x: Tensor) -> Tensor:
    """Two values to a byte, the first in the low nibble. Values out of range raise.

    Unsigned types are packed as uint8, from 0 to 15, and signed ones as int8, from -8 to 7.
    """
    return torch.ops.torch_ops.pack_int4(x)


def unpack_int4(packed: Tensor, length: int | None = None) -> Tensor:
    """One value to a byte. Give `length` if it is odd."""
    return torch.ops.torch_ops.unpack_int4(packed, whole_or_none(length, "length"))
