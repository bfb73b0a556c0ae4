"""From Open3D's conventions for arguments to ours."""

from collections import namedtuple
from typing import Any

from torch import Tensor
from torch.autograd import forward_ad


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


# Options of Open3D's other layers, of ours and of torch's, which would change the result.
_OPTIONS = {
    *("metric", "ignore_query_point", "return_distances", "normalize_distances"),
    *("max_neighbors", "period"),
    *("radius_search_metric", "radius_search_ignore_query_points", "use_dense_layer_for_center"),
    *("align_corners", "coordinate_mapping", "interpolation", "window", "window_function", "bias"),
    *("stride", "padding", "dilation", "groups", "dimensions", "device", "dtype"),
}


def refuse_options(layer: object, further: dict[str, Any]) -> None:
    """Open3D's layers swallow any keyword. Harmless ones, such as `name`, are accepted."""
    if options := sorted(_OPTIONS & further.keys()):
        raise TypeError(
            f"{type(layer).__name__} has no option {options[0]}, which Open3D ignores silently"
        )


def constant(tensor: Tensor) -> Tensor:
    """Open3D differentiates by features and filters alone, and models were tuned on that."""
    is_dual = forward_ad._current_level >= 0
    return tensor.detach() if tensor.requires_grad or is_dual else tensor


def squares_leave_range(radii: Tensor) -> bool:
    """Whether float32 cannot hold the square of one of these."""
    return bool(radii.log10().abs_().nan_to_num_(0, 0).gt(18).any())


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
