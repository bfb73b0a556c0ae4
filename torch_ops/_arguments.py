"""Conversions that the families' Python functions share."""

import torch
from torch import Tensor


def as_tensor(value: Tensor | float | int) -> Tensor:
    """A number becomes a 0-d CPU tensor, which the operators read by value on any device."""
    if isinstance(value, Tensor):
        return value
    return torch.full([], float(value), dtype=torch.float64, device="cpu")
