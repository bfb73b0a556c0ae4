"""A linear layer with 8- or 4-bit weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ops._arguments import whole
from torch_ops.nn._linear import LayerWeight, as_rows, on_nested, weight_and_bias
from torch_ops.nn._state import CheckedLayer
from torch_ops.quantized import pack_int4, quantize


class QuantizedLinear(CheckedLayer):
    """`x @ weight.T + bias` in integers. Each row of x is quantized to int8 as it comes.

    Make one with `from_float`; the constructor gives zeros to load a state dict into. Gradients
    pass straight through the rounding of x, and the weight is not trained.

    Attributes:
        weight: int8, `[out_features, in_features]`, or for 4 bits as `pack_int4` packs that.
        scale: `[out_features, 1]`, or for 4 bits one for each group of 128. It stays float32.
        bias: `[out_features]` or None
    """

    __jit_unused_properties__ = ("weight",)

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
        in_features, out_features = (
            whole(in_features, "in_features"),
            whole(out_features, "out_features"),
        )
        bits = whole(bits, "bits")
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
    def from_float(cls, linear: torch.nn.Module, bits: int = 8) -> "QuantizedLinear":
        """From what an `nn.Linear`, or a `Conv1D` of transformers, would compute now."""
        weight, bias = weight_and_bias(linear, "linear")
        layer = cls(
            weight.size(1), weight.size(0), bias is not None, bits, weight.device, weight.dtype
        )
        single = weight.float()
        if weight.dtype == torch.float64 and not weight.is_meta:
            _check_range(weight, single)
        values, scale, _ = quantize(single, bits=bits, group_size=layer.group_size or None)
        layer._plain_weight(None).copy_(pack_int4(values) if bits == 4 else values)
        layer.scale.copy_(scale.view_as(layer.scale))
        if layer.bias is not None and bias is not None:
            layer.bias.detach().copy_(bias.detach())
            layer.bias.requires_grad_(bias.requires_grad)
        return layer.train(linear.training)

    @property
    def weight(self) -> Tensor:
        """The buffer, in a form that torch's transformer layers do not take for a float one."""
        if "weight" not in self._buffers:
            raise AttributeError("weight")
        return LayerWeight.of(self, self._plain_weight(None))

    @torch.jit.unused
    def _plain_weight(self, function: Any) -> Tensor:
        return self._buffers["weight"]  # type: ignore[return-value]

    def _encoding(self) -> tuple[str, ...]:
        return "weight", "scale"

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
        return self._linear(x, self.bias)

    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if not torch.jit.is_scripting() and x.is_nested:
            return on_nested(self, x, bias)
        weight = self.weight if torch.jit.is_scripting() else self._plain_weight(None)
        rows = as_rows(x, self.in_features)
        out = torch.ops.torch_ops._quantized_linear(
            rows, weight, self.scale, bias, self.bits, self.group_size
        )
        return out.view(list(x.shape[:-1]) + [self.out_features])  # noqa: RUF005


def _check_range(weight: Tensor, single: Tensor) -> None:
    overflows = (single.isinf() & weight.isfinite()).any()
    underflows = (
        weight.ne(0).any(1) & (single.abs() < 127 * torch.finfo(torch.float32).tiny).all(1)
    ).any()
    if overflows or underflows:
        raise RuntimeError(
            "the weight of linear must be within the range of float32, which the scales have, got "
            f"magnitudes from {weight.abs().min():.3g} to {weight.abs().max():.3g}"
        )
