"""The operators as layers."""

from torch_ops.nn.continuous_conv import ContinuousConv, ContinuousConvTranspose

__all__ = ["ContinuousConv", "ContinuousConvTranspose"]
