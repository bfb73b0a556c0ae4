"""A linear layer with 8- or 4-bit weights."""

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ops._arguments import whole
from torch_ops.nn._linear import LayerWeight, check_features, on_nested, weight_and_bias
from torch_ops.nn._state import CheckedLayer
from torch_ops.quantized import pack_int4, quantize


class QuantizedLinear(CheckedLayer):
    """`x @ ((weight - zero_point) * scale).T + bias`, with integer weights, which are not trained.

    Make one with `from_float` or `from_integers`; the constructor gives zeros to load a state into.

    Args:
        bits: 8 or 4.
        group_size: the weights of a row that share a scale: 32, 64, 128, or -1 for all. By default
            all for 8 bits, and 128 for 4.
        activations: "float" leaves x as it is. "int8" rounds each of its rows, which is faster on
            many rows, and ruins those that have outliers. Gradients pass straight through that.
        zero_points: whether each scale has one.

    Attributes:
        weight: int8, `[out_features, in_features]`, or for 4 bits as `pack_int4` packs that.
        scale: `[out_features, groups]`. It stays float32.
        zero_point: int8, likewise, or None
        bias: `[out_features]` or None
        group_size: 0 for whole rows
    """

    __jit_unused_properties__ = ("weight",)

    scale: Tensor
    zero_point: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        bits: int = 8,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        group_size: int | None = None,
        activations: str = "float",
        zero_points: bool = False,
    ) -> None:
        super().__init__()
        self.in_features = whole(in_features, "in_features")
        self.out_features = whole(out_features, "out_features")
        self.bits, self.group_size = checked_format(bits, group_size, activations, self.in_features)
        self.activations = activations
        weight = torch.zeros(
            self.out_features,
            (self.in_features * self.bits + 7) // 8,
            dtype=torch.int8,
            device=device,
        )
        groups = (
            self.out_features,
            -(-self.in_features // self.group_size) if self.group_size else 1,
        )
        self.register_buffer("weight", weight)
        self.register_buffer("scale", weight.new_ones(groups, dtype=torch.float32))
        self.register_buffer("zero_point", weight.new_zeros(groups) if zero_points else None)
        zeros = torch.zeros(self.out_features, device=device, dtype=dtype)
        self.bias = torch.nn.Parameter(zeros) if bias else None

    @classmethod
    def from_float(
        cls,
        linear: torch.nn.Module,
        bits: int = 8,
        group_size: int | None = None,
        activations: str = "float",
        zero_points: bool = False,
    ) -> "QuantizedLinear":
        """From what an `nn.Linear`, or a `Conv1D` of transformers, would compute now."""
        weight, bias = weight_and_bias(linear, "linear")
        layer = cls(
            weight.size(1),
            weight.size(0),
            bias is not None,
            bits,
            weight.device,
            weight.dtype,
            group_size,
            activations,
            zero_points,
        )
        if weight.dtype == torch.float64 and not weight.is_meta:
            _check_range(weight, weight.float())
        narrow = weight.float() if weight.dtype == torch.float64 else weight
        layer._fill(*_rounded(narrow, layer.bits, layer.group_size or None, zero_points), bias)
        return layer.train(linear.training)

    @classmethod
    def from_integers(
        cls,
        values: Tensor,
        scale: Tensor,
        zero_point: Tensor | None = None,
        bias: Tensor | None = None,
        bits: int = 8,
        group_size: int | None = None,
        activations: str = "float",
    ) -> "QuantizedLinear":
        """The layer whose weight is `(values - zero_point) * scale`.

        Args:
            values: `[out_features, in_features]`, not packed. uint8 holds unsigned values,
                and the signed types hold signed ones.
            scale: `[out_features, groups]`, or `[out_features]` for whole rows.
            zero_point: likewise, within the range of the values.
        """
        if values.dim() != 2 or values.is_floating_point() or values.dtype == torch.bool:
            raise ValueError(
                f"values must be a matrix of integers, got {values.dtype} {list(values.shape)}"
            )
        if not scale.is_floating_point() or not scale.float().isfinite().all():
            raise ValueError("scale must hold floats that are finite in float32")
        if group_size is None and scale.numel() == len(values):
            group_size = -1
        is_signed = values.dtype.is_signed
        layer = cls(
            values.size(1),
            values.size(0),
            bias is not None,
            bits,
            values.device,
            None if bias is None else bias.dtype,
            group_size,
            activations,
            zero_point is not None or not is_signed,
        )
        if zero_point is None and not is_signed:
            zero_point = torch.zeros_like(scale, dtype=torch.uint8)
        for name, given in (("scale", scale), ("zero_point", zero_point)):
            if (
                given is not None
                and (given[:, None] if given.dim() == 1 else given).shape != layer.scale.shape
            ):
                raise ValueError(
                    f"{name} must have shape {list(layer.scale.shape)}, got {list(given.shape)}. "
                    "Pass the group_size that it was made with"
                )
        if bias is not None and bias.shape != values.shape[:1]:
            raise ValueError(f"bias must have shape [{len(values)}], got {list(bias.shape)}")
        if zero_point is not None:
            zero_point = _as_signed(zero_point, "zero_point", layer.bits, is_signed)
        layer._fill(_as_signed(values, "values", layer.bits, is_signed), scale, zero_point, bias)
        return layer

    @torch.no_grad()
    def _fill(
        self, values: Tensor, scale: Tensor, zero_point: Tensor | None, bias: Tensor | None
    ) -> None:
        self._plain_weight(None).copy_(pack_int4(values) if self.bits == 4 else values)
        self.scale.copy_(scale.reshape_as(self.scale))
        if self.zero_point is not None and zero_point is not None:
            self.zero_point.copy_(zero_point.reshape_as(self.scale))
        if self.bias is not None and bias is not None:
            self.bias.copy_(bias).requires_grad_(bias.requires_grad)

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
        return "weight", "scale", "zero_point"

    def _check_state(self, state: dict[str, Tensor]) -> None:
        given = state.get("zero_point")
        if (
            self.bits == 4
            and given is not None
            and not given.is_meta
            and ((given < -8) | (given > 7)).any()
        ):
            raise RuntimeError("zero_point must be from -8 to 7 beside 4 bits")

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        # transformers has no hook for this, and would load the integers into a float layer.
        for frame, _ in traceback.walk_stack(None):
            if (frame.f_globals.get("__name__"), frame.f_code.co_name) == (
                "transformers.modeling_utils",
                "save_pretrained",
            ):
                raise RuntimeError(
                    "from_pretrained could not load a QuantizedLinear. Save the model with "
                    "safetensors.torch.save_model, and load that into one that was quantized alike"
                )
        super()._save_to_state_dict(*args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Layers that were pickled in format version 1 round x.
        state["_buffers"].setdefault("zero_point", None)
        super().__setstate__({"activations": "int8", **state})

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        # model.half() would round the scales, and flush the small ones to 0.
        scale = self.scale
        super()._apply(fn, *args, **kwargs)
        if self.scale.dtype != scale.dtype:
            self.scale = scale.to(self.scale.device)
        return self

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return (
            f"{sizes}, bias={self.bias is not None}, bits={self.bits}, "
            f"group_size={self.group_size or -1}, activations={self.activations!r}, "
            f"zero_points={self.zero_point is not None}"
        )

    def forward(self, x: Tensor) -> Tensor:
        """`[..., in_features]` to `[..., out_features]`, in the type of x."""
        return self._linear(x, self.bias)

    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if not torch.jit.is_scripting() and x.is_nested:
            return on_nested(self, x, bias)
        weight = self.weight if torch.jit.is_scripting() else self._plain_weight(None)
        check_features(x, self.in_features)
        rounds_x = self.activations == "int8"
        return torch.ops.torch_ops._quantized_linear(
            x, weight, self.scale, bias, self.bits, self.group_size, self.zero_point, rounds_x
        )


def checked_format(
    bits: int, group_size: int | None, activations: str, in_features: int = 0
) -> tuple[int, int]:
    """The bits, and the size of the groups or 0."""
    if (bits := whole(bits, "bits")) not in (8, 4):
        raise ValueError(f"bits must be 8 or 4, got {bits}")
    if activations not in ("float", "int8"):
        raise ValueError(f'activations must be "float" or "int8", got {activations!r}')
    size = (128 if bits == 4 else 0) if group_size is None else whole(group_size, "group_size")
    if size not in (32, 64, 128, -1, 0, in_features):
        raise ValueError(f"group_size must be 32, 64, 128, or -1 for whole rows, got {size}")
    if size not in (32, 64, 128) or (bits == 8 and size == in_features):
        return bits, 0
    if bits == 8 and activations == "int8":
        raise ValueError(f'8 bits in groups need activations="float", got group_size={size}')
    return bits, size


def _rounded(
    weight: Tensor, bits: int, group_size: int | None, zero_points: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Signed values, each within half a step of its weight, with their scales and zero points."""
    if zero_points:
        values, scale, zero_point = quantize(
            weight, dtype=torch.uint8, bits=bits, group_size=group_size
        )
        half = 2 ** (bits - 1)
        return (values - half).view(torch.int8), scale, (zero_point - half).view(torch.int8)
    if bits == 8 or weight.numel() == 0:
        return *quantize(weight, bits=bits, group_size=group_size)[:2], None
    # There is one more level below zero than above. The scale's sign turns it to the longer side.
    size = group_size or weight.size(1)
    groups = torch.nn.functional.pad(weight, (0, -weight.size(1) % size)).unflatten(1, (-1, size))
    below, above = -groups.amin(2).float(), groups.amax(2).float()
    step = (below.maximum(above) / 8).maximum(below.minimum(above) / 7.49)
    step = step.clamp_min(torch.finfo(torch.float32).tiny)
    scale = torch.where(above > below, -step, step)
    values = torch.ops.torch_ops._round_values(weight, scale, None, torch.int8, 4, size, False)
    return values, scale, None


def _as_signed(integers: Tensor, name: str, bits: int, is_signed: bool) -> Tensor:
    if integers.is_floating_point():
        raise ValueError(f"{name} must hold integers, got {integers.dtype}")
    half = 2 ** (bits - 1)
    low, high = (-half, half - 1) if is_signed else (0, 2 * half - 1)
    least, most = map(int, integers.aminmax()) if integers.numel() else (0, 0)
    if least < low or most > high:
        raise ValueError(
            f"{name} must be from {low} to {high} for {'signed' if is_signed else 'uint8'} values "
            f"of {bits} bits, got {least} to {most}"
        )
    return integers.to(torch.int8) if is_signed else (integers.byte() - half).view(torch.int8)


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
