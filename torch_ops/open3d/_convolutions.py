"""Open3D's two convolutions."""

import torch
from torch import Tensor

from torch_ops.open3d._arguments import check_shape, constant, optional, scalar


def _geometry(
    inp_positions: Tensor,
    out_positions: Tensor,
    extents: Tensor,
    index: Tensor,
    row_splits: Tensor,
    offset: Tensor,
    align_corners: bool,
) -> tuple[Tensor | None, ...]:
    """The arguments that follow the filters in our operators, on the positions' device."""
    check_shape("inp_positions", inp_positions, "N", 3)
    check_shape("extents", extents, "P", "1 or 3")
    check_shape("offset", offset, 3)
    device = inp_positions.device
    # A single number on the CPU needs no copy.
    extents = scalar(extents) if extents.numel() == 1 and extents.is_cpu else extents.to(device)
    return (
        constant(inp_positions),
        constant(out_positions),
        constant(extents),
        index.to(device),
        row_splits.to(device),
        None if align_corners else constant(offset).to(inp_positions),
    )


def continuous_conv(
    filters: Tensor,
    out_positions: Tensor,
    extents: Tensor,
    offset: Tensor,
    inp_positions: Tensor,
    inp_features: Tensor,
    inp_importance: Tensor,
    neighbors_index: Tensor,
    neighbors_importance: Tensor,
    neighbors_row_splits: Tensor,
    align_corners: bool = False,
    coordinate_mapping: str = "ball_to_cube_radial",
    normalize: bool = False,
    interpolation: str = "linear",
    max_temp_mem_MB: int = 64,
    allow_tf32: bool = False,
    check: bool = True,
) -> Tensor:
    """`torch_ops.continuous_conv` on plain lists. Without `check`, bad lists give NaN."""
    return torch.ops.torch_ops.continuous_conv(
        inp_features,
        filters,
        *_geometry(
            inp_positions,
            out_positions,
            extents,
            neighbors_index,
            neighbors_row_splits,
            offset,
            align_corners,
        ),
        optional(inp_importance, inp_features),
        optional(neighbors_importance, inp_features),
        coordinate_mapping,
        interpolation,
        align_corners,
        normalize,
        None,
        check,
    )


def continuous_conv_transpose(
    filters: Tensor,
    out_positions: Tensor,
    out_importance: Tensor,
    extents: Tensor,
    offset: Tensor,
    inp_positions: Tensor,
    inp_features: Tensor,
    inp_neighbors_index: Tensor,
    inp_neighbors_importance_sum: Tensor,
    inp_neighbors_row_splits: Tensor,
    neighbors_index: Tensor,
    neighbors_importance: Tensor,
    neighbors_row_splits: Tensor,
    align_corners: bool = False,
    coordinate_mapping: str = "ball_to_cube_radial",
    normalize: bool = False,
    interpolation: str = "linear",
    max_temp_mem_MB: int = 64,
    allow_tf32: bool = False,
    check: bool = True,
) -> Tensor:
    """`torch_ops.continuous_conv_transpose` on plain lists, with the caller's normalisers."""
    check_shape("inp_features", inp_features, "N", "Cin")
    check_shape("inp_neighbors_index", inp_neighbors_index, neighbors_index.numel())
    check_shape("inp_neighbors_row_splits", inp_neighbors_row_splits, len(inp_features) + 1)
    importance = optional(neighbors_importance, inp_features)
    sums = optional(inp_neighbors_importance_sum, inp_features)
    if sums is not None:
        check_shape("inp_neighbors_importance_sum", sums, len(inp_features))
    elif normalize and importance is None:
        sums = inp_neighbors_row_splits.diff().to(inp_features.device)
    if normalize and sums is not None:
        divisors = sums.masked_fill(sums == 0, 1).unsqueeze(1)
        inp_features = (inp_features / divisors).to(inp_features.dtype)
    return torch.ops.torch_ops.continuous_conv_transpose(
        inp_features,
        filters,
        *_geometry(
            inp_positions,
            out_positions,
            extents,
            neighbors_index,
            neighbors_row_splits,
            offset,
            align_corners,
        ),
        optional(out_importance, inp_features),
        importance,
        coordinate_mapping,
        interpolation,
        align_corners,
        normalize and sums is None,
        None,
        check,
    )
