"""A linear layer with 8- or 4-bit weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ops.quantized import pack_int4, quantize


class QuantizedLinear(torch.nn.Module):
    """`x @ weight.T + bias` in integers. Each row of x is quantized to int8 as it comes.

    Make one with `from_float`; the constructor gives zeros to load a state dict into. Gradients
    pass straight through the rounding of x, and the weight is not trained.

    Attributes:
        weight: int8, `[out_features, in_features]`, or for 4 bits as `pack_int4` packs that.
        scale: `[out_features, 1]`, or for 4 bits one for each group of 128. It stays float32.
        bias: `[out_features]` or None
    """

    weight: Tensor
    scale: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        bits: int = 8,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if bits not in (8, 4):
            raise ValueError(f"bits must be 8 or 4, got {bits}")
        self.in_features = in_features
        self.out_features = out_features
        self.bits = bits
        self.group_size = 128 if bits == 4 else 0
        groups = -(-in_features // self.group_size) if bits == 4 else 1
        weight = torch.zeros(
            out_features, (in_features * bits + 7) // 8, dtype=torch.int8, device=device
        )
        self.register_buffer("weight", weight)
        self.register_buffer("scale", weight.new_ones(out_features, groups, dtype=torch.float32))
        zeros = torch.zeros(out_features, device=device, dtype=dtype)
        self.bias = torch.nn.Parameter(zeros) if bias else None

    @classmethod
    def from_float(cls, linear: torch.nn.Linear, bits: int = 8) -> "QuantizedLinear":
        """A layer with the quantized weight and a copy of the bias of `linear`."""
        weight, bias = linear.weight.detach(), linear.bias
        layer = cls(
            weight.size(1), weight.size(0), bias is not None, bits, weight.device, weight.dtype
        )
        values, scale, _ = quantize(weight.float(), bits=bits, group_size=layer.group_size or None)
        layer.weight.copy_(pack_int4(values) if bits == 4 else values)
        layer.scale.copy_(scale.view_as(layer.scale))
        if layer.bias is not None:
            layer.bias.detach().copy_(bias.detach())
            layer.bias.requires_grad_(bias.requires_grad)
        return layer.train(linear.training)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        # model.half() would round the scales, and flush the small ones to 0.
        scale = self.scale
        super()._apply(fn, *args, **kwargs)
        if self.scale.dtype != scale.dtype:
            self.scale = scale.to(self.scale.device)
        return self

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, bits={self.bits}"

    def forward(self, x: Tensor) -> Tensor:
        """`[..., in_features]` to `[..., out_features]`, in the type of x."""
        if x.dim() == 0 or x.size(-1) != self.in_features:
            raise RuntimeError(f"x must have shape [..., {self.in_features}], got {list(x.shape)}")
        out = torch.ops.torch_ops._quantized_linear(
            x.unsqueeze(0).flatten(0, -2),
            self.weight,
            self.scale,
            self.bias,
            self.bits,
            self.group_size,
        )
        return out.view(list(x.shape[:-1]) + [self.out_features])  # noqa: RUF005
