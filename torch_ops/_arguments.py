"""Conversions that the families' Python functions share."""

import torch
from torch import Tensor


def as_tensor(value: Tensor | float | int) -> Tensor:
    """A number becomes a 0-d CPU tensor, which the operators read by value on any device."""
    if isinstance(value, Tensor):
        return value
    return torch.full([], float(value), dtype=torch.float64, device="cpu")


Period = Tensor | float | int | list[float] | None


def as_period(period: Period, device: torch.device) -> Tensor | None:
    """A vector on `device`. Outside TorchScript, None in a sequence is an open axis."""
    if period is None:
        return None
    if isinstance(period, Tensor):
        return torch.atleast_1d(period).to(device)
    if isinstance(period, float):
        lengths = [period]
    elif isinstance(period, int):
        lengths = [float(period)]
    elif torch.jit.is_scripting():
        lengths = period
    else:
        lengths = _lengths(period)
    for length in lengths:
        if not length >= 0:
            raise RuntimeError(f"period must be positive, or 0 for an open axis, got {length}")
    if len(lengths) == 0:
        raise RuntimeError("period must have one length, or one for each axis, got none")
    # Unlike a copy from the host, these fills can be captured in a CUDA graph.
    return torch.cat([torch.full([1], x, dtype=torch.float64, device=device) for x in lengths])


@torch.jit.unused
def _lengths(period: list[float]) -> list[float]:
    return [0.0 if length is None else float(length) for length in period]
