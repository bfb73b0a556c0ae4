"""What the two linear layers share: taking another's weights, and standing in for `nn.Linear`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils._pytree import tree_map_only


def weight_and_bias(layer: torch.nn.Module, name: str) -> tuple[Tensor, Tensor | None]:
    """`[out, in]` and `[out]`, as the layer's next call would use them. It is left as it was."""
    forward = getattr(getattr(layer, "forward", None), "__func__", None)
    is_conv1d = (getattr(forward, "__module__", None), getattr(forward, "__qualname__", None)) == (
        "transformers.pytorch_utils",
        "Conv1D.forward",
    )
    if forward is not torch.nn.Linear.forward and not is_conv1d:
        raise TypeError(
            f"{name} must be a torch.nn.Linear or a Conv1D of transformers, with that class's "
            f"own forward, got {type(layer).__name__}. Copy the weight that it applies into a "
            "torch.nn.Linear"
        )
    hooks = list(layer._forward_pre_hooks.values())
    if layer._forward_hooks or not all(
        isinstance(hook, BasePruningMethod | WeightNorm | SpectralNorm) for hook in hooks
    ):
        raise TypeError(
            f"{name} must have no forward hooks but those of pruning, weight_norm and "
            "spectral_norm, since others may change its result. Remove them, and register them on "
            "the new layer"
        )
    # The hooks set attributes, and a spectral norm in training moves its buffers.
    attributes, buffers = dict(vars(layer)), [(x, x.clone()) for x in layer.buffers()]
    try:
        for hook in hooks:
            hook(layer, ())
        weight, bias = layer.weight, layer.bias
    finally:
        vars(layer).update(attributes)
        for buffer, before in buffers:
            if not buffer.is_meta and not torch.equal(buffer, before):
                buffer.data.copy_(before)
    assert isinstance(weight, Tensor) and (bias is None or isinstance(bias, Tensor))
    return (weight.detach().T if is_conv1d else weight.detach()), bias


@torch.jit.unused
def on_nested(layer: Any, x: Tensor, bias: Tensor | None) -> Tensor:
    """A TransformerEncoder whose first layer is float hands the others its sequences unpadded."""
    parts = x.unbind()
    out = layer._linear(torch.cat(parts), bias).split([len(part) for part in parts])
    return torch.nested.as_nested_tensor(list(out), layout=x.layout)


def check_features(x: Tensor, features: int) -> None:
    if x.dim() == 0 or x.size(-1) != features:
        raise RuntimeError(f"x must have shape [..., {features}], got {list(x.shape)}")


def as_rows(x: Tensor, features: int) -> Tensor:
    check_features(x, features)
    return x.unsqueeze(0).flatten(0, -2)


class LayerWeight(Tensor):
    """A layer's `weight`, for a parent that reads it in place of calling the layer.

    torch's transformer layers skip their fused float kernels if a weight has `__torch_function__`,
    and attention hands its projection's weight to a function, which here calls the layer after all.
    """

    layer: Any

    @staticmethod
    def of(layer: Any, tensor: Tensor) -> Tensor:
        if type(tensor) not in (Tensor, torch.nn.Parameter):  # torch.export's stand-ins
            return tensor
        weight = tensor.as_subclass(LayerWeight)
        weight.layer = layer
        return weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and len(args) > 1 and isinstance(args[1], cls):
            return args[1].layer._linear(args[0], args[2] if len(args) > 2 else kwargs.get("bias"))
        if func is F.multi_head_attention_forward and isinstance(args[11], cls):
            layer = args[11].layer
            identity = torch.eye(layer.in_features, dtype=args[0].dtype, device=args[0].device)
            without_projection: Any = (*args[:11], identity, None, *args[13:])
            heads, attention = func(*without_projection, **kwargs)
            return layer._linear(heads, args[12]), attention
        args, kwargs = tree_map_only(cls, lambda x: x.layer._plain_weight(func), (args, kwargs))
        return func(*args, **kwargs)
