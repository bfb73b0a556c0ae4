"""From Open3D's conventions for arguments to ours."""

from collections import namedtuple
from typing import Any

from torch import Tensor


def check_shape(name: str, tensor: Tensor, *shape: int | str) -> None:
    """A name in `shape` stands for any size."""
    sizes = tensor.shape
    fits = len(sizes) == len(shape)
    for axis, wanted in enumerate(shape):
        fits = fits and (isinstance(wanted, str) or wanted == sizes[axis])
    if not fits:
        raise RuntimeError(
            f"{name} must have shape [{', '.join(map(str, shape))}], "
            f"got invalid shape {list(sizes)}"
        )


def constant(tensor: Tensor) -> Tensor:
    """Open3D differentiates by features and filters alone, and models were tuned on that."""
    return tensor.detach() if tensor.requires_grad else tensor


def scalar(tensor: Tensor) -> Tensor:
    """The one element, with no axes."""
    return tensor.squeeze() if tensor.ndim else tensor


def optional(tensor: Tensor | None, like: Tensor) -> Tensor | None:
    """Shape `[0]` means absent."""
    return None if tensor is None or tensor.shape == (0,) else constant(tensor).to(like.device)


def result_type(name: str, *fields: str) -> Any:
    """Open3D names the type of a result after its operator, so pickle needs another name for it."""
    kind: Any = namedtuple(name, fields, module=__name__)  # type: ignore[misc]
    kind.__qualname__ = f"_{name}"
    globals()[kind.__qualname__] = kind
    return kind
