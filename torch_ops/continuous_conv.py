"""Continuous convolution on point clouds. docs/continuous_conv.md has the mathematics."""

import torch
from torch import Tensor

from torch_ops._arguments import as_extents
from torch_ops.neighbors import Neighbors, box_splits_of, check_points, has_spare_room, period_of


def continuous_conv(
    features: Tensor,
    filters: Tensor,
    inp_positions: Tensor,
    out_positions: Tensor,
    extents: Tensor | float | int,
    neighbors: Neighbors,
    offset: Tensor | None = None,
    inp_importance: Tensor | None = None,
    neighbors_importance: Tensor | None = None,
    coordinate_mapping: str = "ball_to_cube_radial",
    interpolation: str = "linear",
    align_corners: bool = True,
    normalize: bool = False,
    window: str | None = None,
    check: bool = False,
) -> Tensor:
    """Sums each output point's neighbours, each through the filter as sampled at its displacement.

    Args:
        features: `[N, Cin]`, float32, float64, float16 or bfloat16. The other floating-point
            arguments have this type. All but `filters` may also be float64, and beside 16-bit
            features float32.
        filters: `[Kz, Ky, Kx, Cin, Cout]`; without Kz in 2D, and without Ky too in 1D.
        inp_positions: `[N, D]`, columns x, y, z. D is 1, 2 or 3.
        out_positions: `[M, D]`.
        extents: the filter's diameter: a number, `[P]`, `[P, 1]` or `[P, D]`, with P either 1 or M.
        neighbors: one row of input points for each output point. If it has a period, each edge
            goes to the nearest image.
        offset: `[D]`, shifts the filter by so many cells. It has no effect with `align_corners`.
        inp_importance: `[N]`, scales the input points.
        neighbors_importance: `[E]`, scales the edges.
        coordinate_mapping: "ball_to_cube_radial", "ball_to_cube_volume_preserving" or "identity".
        interpolation: "linear", "linear_border" or "nearest_neighbor".
        align_corners: puts the centres of the outer cells, not their faces, on the support's edge.
        normalize: divides each row by the sum of its edges' importance, window included.
        window: scales each edge by a function of its length that is 0 from half the extent on:
            "poly6", "spiky", "linear", "cosine", "cubic_spline" or "wendland".
        check: whether to check a tensor of extents on the GPU, and the lists once more, which waits
            for it. If not, a bad extent gives NaN.

    Returns:
        `[M, Cout]`
    """
    check_points(neighbors, inp_positions, "inp_positions")
    return torch.ops.torch_ops.continuous_conv(
        features,
        filters,
        inp_positions,
        out_positions,
        as_extents(extents, features),
        neighbors.index,
        neighbors.row_splits,
        offset,
        inp_importance,
        neighbors_importance,
        coordinate_mapping,
        interpolation,
        align_corners,
        normalize,
        window,
        check,
        period_of(neighbors),
        box_splits_of(neighbors),
        has_spare_room(neighbors),
    )


def continuous_conv_transpose(
    features: Tensor,
    filters: Tensor,
    inp_positions: Tensor,
    out_positions: Tensor,
    extents: Tensor | float | int,
    neighbors: Neighbors,
    offset: Tensor | None = None,
    out_importance: Tensor | None = None,
    neighbors_importance: Tensor | None = None,
    coordinate_mapping: str = "ball_to_cube_radial",
    interpolation: str = "linear",
    align_corners: bool = True,
    normalize: bool = False,
    window: str | None = None,
    check: bool = False,
) -> Tensor:
    """Spreads each input point over the output points around it: the adjoint of `continuous_conv`.

    The arguments are the same, and `neighbors` still has one row for each output point. But the
    filter is centred on the input points, so extents (P is 1 or N) and the sums of `normalize`
    belong to them, while `out_importance`, `[M]`, scales the output points.
    """
    check_points(neighbors, inp_positions, "inp_positions")
    return torch.ops.torch_ops.continuous_conv_transpose(
        features,
        filters,
        inp_positions,
        out_positions,
        as_extents(extents, features),
        neighbors.index,
        neighbors.row_splits,
        offset,
        out_importance,
        neighbors_importance,
        coordinate_mapping,
        interpolation,
        align_corners,
        normalize,
        window,
        check,
        period_of(neighbors),
        box_splits_of(neighbors),
        has_spare_room(neighbors),
    )


def basis_conv(
    features: Tensor, filters: Tensor, basis: Tensor, neighbors: Neighbors, check: bool = False
) -> Tensor:
    """Row i is the sum over its edges e, and k, of `basis[e, k] * features[index[e]] @ filters[k]`.

    Args:
        features: `[N, Cin]`, float32, float64, float16 or bfloat16.
        filters: `[K, Cin, Cout]` of the same type, with K from 1 to 1,024.
        basis: `[E, K]`, of that type, float64, or beside 16-bit features float32.
        neighbors: one row of input points for each output point.
        check: whether to check the lists once more, which waits for the GPU.

    Returns:
        `[M, Cout]`
    """
    check_points(neighbors, features, "features")
    return torch.ops.torch_ops.basis_conv(
        features,
        filters,
        basis,
        neighbors.index,
        neighbors.row_splits,
        check,
        has_spare_room(neighbors),
    )
