"""Conversions that the families' Python functions share.

Python's and NumPy's scalars count as numbers. Flags do not, although Python would read True as 1.
"""

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def _is_plain(value: Any) -> bool:
    """A Python number, or a compiler's symbol for one, whose attributes cannot be asked for."""
    return type(value) in (float, int) or isinstance(value, torch.SymFloat | torch.SymInt)


def _is_flag(value: Any) -> bool:
    if _is_plain(value) or not hasattr(value, "ndim"):
        return isinstance(value, bool)
    # A compiler knows a NumPy scalar's type only as a tensor's.
    if torch.compiler.is_compiling():
        value = torch.as_tensor(value)
    return "bool" in str(value.dtype)


def _is_single(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else getattr(value, "ndim", 1) == 0


def _is_sequence(value: Any) -> bool:
    return not _is_plain(value) and (isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0)


def _refuse(value: Any, name: str, wanted: str) -> TypeError:
    if getattr(value, "ndim", 0) > 0 and not isinstance(value, Tensor):
        advice = ". Convert it with torch.from_numpy" if "tensor" in wanted else ""
        return TypeError(
            f"{name} must be {wanted}, got a NumPy array of shape {list(value.shape)}{advice}"
        )
    return TypeError(f"{name} must be {wanted}, got the {type(value).__name__} {value!r}")


@torch.jit.unused
def real(value: Any, name: str, wanted: str = "a number") -> float:
    """A Python number, which under `torch.compile` may stand for any."""
    if _is_plain(value):
        return value
    if _is_flag(value) or not (_is_single(value) or isinstance(value, numbers.Real)):
        raise _refuse(value, name, wanted)
    return float(value)


@torch.jit.unused
def _whole(value: Any, name: str) -> int:
    if type(value) is int or isinstance(value, torch.SymInt):
        return value  # type: ignore[return-value]
    if isinstance(value, Tensor) and torch.jit.is_tracing():
        return value  # type: ignore[return-value]
    if not _is_flag(value) and (_is_single(value) or isinstance(value, numbers.Integral)):
        number = value.item() if hasattr(value, "ndim") else operator.index(value)
        if isinstance(number, int | torch.SymInt):
            return number  # type: ignore[return-value]
    raise _refuse(value, name, "an integer")


def whole(value: int, name: str) -> int:
    """A Python integer."""
    return value if torch.jit.is_scripting() else _whole(value, name)


def whole_or_none(value: int | None, name: str) -> int | None:
    return None if value is None else whole(value, name)


@torch.jit.unused
def sizes_of(value: Any, name: str, repeats: int) -> list[int]:
    """From a sequence of integers, or from one, which is repeated."""
    if _is_sequence(value):
        return [_whole(size, name) for size in value]
    return [_whole(value, name)] * repeats


@torch.jit.unused
def _filled(shape: list[int], value: float, device: torch.device, dtype: torch.dtype) -> Tensor:
    # A compiler takes a factor as an input of its graph, but compiles a fill's value in.
    if torch.compiler.is_compiling():
        return (torch.ones(shape, dtype=torch.float64, device=device) * value).to(dtype)
    return torch.full(shape, value, dtype=dtype, device=device)


_CPU = torch.device("cpu")


@torch.jit.unused
def _as_tensor(value: Any, name: str, like: Tensor, dtype: torch.dtype) -> Tensor:
    if not torch.compiler.is_compiling():
        return (
            value
            if isinstance(value, Tensor)
            else torch.full([], real(value, name, "a number or a tensor"), dtype=dtype, device=_CPU)
        )
    if not _is_plain(value) and getattr(value, "ndim", 1) == 0 and not isinstance(value, Tensor):
        value = torch.as_tensor(value).to(dtype)
    # A compiler's CUDA graph would replay a number on the CPU with its value at the capture.
    if isinstance(value, Tensor):
        return value.to(like.device) if value.dim() == 0 else value
    return _filled([], real(value, name, "a number or a tensor"), like.device, dtype)


def as_tensor(
    value: Tensor | float | int, name: str, like: Tensor, dtype: torch.dtype = torch.float64
) -> Tensor:
    """A number becomes a 0-d CPU tensor, which the operators read by value beside `like`."""
    if not torch.jit.is_scripting():
        return _as_tensor(value, name, like, dtype)
    if isinstance(value, Tensor):
        return value
    return torch.full([], float(value), dtype=dtype, device="cpu")


@torch.jit.unused
def _check_extent(extent: Any) -> None:
    # To a compiler a NumPy scalar is a tensor, whose value it does not know.
    if isinstance(extent, Tensor) or (torch.compiler.is_compiling() and not _is_plain(extent)):
        return
    if not real(extent, "extents", "a number or a tensor") > 0:
        raise RuntimeError(f"extents must be positive, got {extent}")


def as_extents(extents: Tensor | float | int, like: Tensor) -> Tensor:
    """A number is checked here, since a compiler moves it to where the operators cannot."""
    if not torch.jit.is_scripting():
        _check_extent(extents)
    return as_tensor(extents, "extents", like)


Period = Tensor | float | int | list[float] | None


def as_period(period: Period, device: torch.device) -> Tensor | None:
    """A vector or matrix on `device`. Outside TorchScript, None in a sequence is an open axis."""
    if period is None:
        return None
    if isinstance(period, Tensor):
        if period.dtype == torch.bool:
            raise RuntimeError(_flags_are_no_period())
        return torch.atleast_1d(period).to(device)
    if not torch.jit.is_scripting():
        return _period_of(period, device)
    if isinstance(period, float):
        lengths = [period]
    elif isinstance(period, int):
        lengths = [float(period)]
    else:
        lengths = period
    _check_lengths(lengths)
    return torch.cat([torch.full([1], x, dtype=torch.float64, device=device) for x in lengths])


def _check_lengths(lengths: list[float]) -> None:
    for length in lengths:
        if not length >= 0:
            raise RuntimeError(f"period must be positive, or 0 for an open axis, got {length}")
    if len(lengths) == 0:
        raise RuntimeError("period must have one length, or one for each axis, got none")


def _flags_are_no_period() -> str:
    return "period must hold the box's lengths, with None or 0 for an open axis, got flags"


@torch.jit.unused
def _period_of(period: Any, device: torch.device) -> Tensor:
    given = list(period) if _is_sequence(period) else [period]
    if any(_is_sequence(box) and not _is_single(box) for box in given):
        boxes = [_period_of(box, device) for box in given]
        if any(box.shape != boxes[0].shape for box in boxes):
            raise RuntimeError("period must have as many lengths for each cloud, got ragged rows")
        return torch.stack(boxes)
    if any(_is_flag(length) for length in given):
        raise RuntimeError(_flags_are_no_period())
    # Tensors keep their gradients, and are checked by the search.
    lengths = [0.0 if x is None or isinstance(x, Tensor) else real(x, "period") for x in given]
    _check_lengths(lengths)
    # Unlike a copy from the host, these fills can be captured in a CUDA graph.
    return torch.cat(
        [
            x.reshape(1).to(device, torch.float64)
            if isinstance(x, Tensor)
            else _filled([1], length, device, torch.float64)
            for x, length in zip(given, lengths, strict=True)
        ]
    )
