"""Loading a state dict wholly or not at all."""

from typing import Any

import torch
from torch import Tensor

# How layers of other kinds name what takes the place of a weight.
_FOREIGN = (
    "weight",
    "kernel",
    "values",
    "offset",
    "qweight",
    "scale",
    "zero_point",
    "parametrizations",
    "_packed",
)


class CheckedLayer(torch.nn.Module):
    """Raises on the state of another kind of layer, also with `strict=False`, and stays as it was.

    torch would cast floats to integers, and load whichever tensors fit before it raises.
    """

    def _encoding(self) -> tuple[str, ...]:
        """The names of tensors that mean nothing without each other."""
        return ()

    def _check_state(self, state: dict[str, Tensor]) -> None:
        """Sees all of the encoding, in the right shapes."""

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # As the last hook, since one of the user's may turn the state into ours.
        with self._register_load_state_dict_pre_hook(self._check_loaded):
            super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _check_loaded(self, state: dict[str, Any], prefix: str, *_: Any) -> None:
        given = {key.removeprefix(prefix): x for key, x in state.items() if key.startswith(prefix)}
        try:
            self._check_given(given)
        except RuntimeError as error:
            layer = f"{type(self).__name__} {prefix.removesuffix('.')}".strip()
            raise RuntimeError(f"the state dict does not fit {layer}: {error}") from None

    def _check_given(self, given: dict[str, Any]) -> None:
        own = {name: x for name, x in (self._parameters | self._buffers).items() if x is not None}
        for name, value in given.items():
            if name in own:
                _check_tensor(name, value, own[name])
            elif name.startswith(_FOREIGN) and name.split(".")[0] not in self._modules:
                raise RuntimeError(f"it has {name}, where the layer has {', '.join(own)}")
        encoding = [name for name in self._encoding() if name in own]
        missing = [name for name in encoding if name not in given]
        # Parameters alone are what a checkpoint of the trained tensors holds.
        if missing and any(name in given and name in self._buffers for name in encoding):
            raise RuntimeError(
                f"it lacks {' and '.join(missing)}, but {', '.join(encoding)} belong together"
            )
        if not missing:
            self._check_state(given)


def _check_tensor(name: str, value: Any, own: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise RuntimeError(f"{name} must be a tensor, got {type(value).__name__}")
    kinds = [
        (torch.float16, torch.bfloat16, torch.float32, torch.float64),
        (torch.int32, torch.int64),
    ]
    if value.dtype != own.dtype and not any(
        {value.dtype, own.dtype} <= set(kind) for kind in kinds
    ):
        advice = (
            ". Load it into a float layer, and convert that with from_float"
            if value.is_floating_point() and own.dtype == torch.int8
            else ""
        )
        raise RuntimeError(f"{name} must have dtype {own.dtype}, got {value.dtype}{advice}")
    if value.shape != own.shape or value.layout != torch.strided:
        raise RuntimeError(
            f"size mismatch: {name} must be dense and of shape {list(own.shape)}, "
            f"got {list(value.shape)}"
        )
