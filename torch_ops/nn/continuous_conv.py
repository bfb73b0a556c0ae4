"""Continuous convolution layers."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_ops._arguments import Period, as_extents, sizes_of, whole, whole_or_none
from torch_ops.continuous_conv import continuous_conv, continuous_conv_transpose
from torch_ops.neighbors import Neighbors, extents_of, invert_neighbors, is_symmetric
from torch_ops.nn._state import CheckedLayer
from torch_ops.search import radius_search

_CHOICES = {
    "coordinate_mapping": ("ball_to_cube_radial", "ball_to_cube_volume_preserving", "identity"),
    "interpolation": ("linear", "linear_border", "nearest_neighbor"),
    "window": (None, "poly6", "spiky", "linear", "cosine", "cubic_spline", "wendland"),
    "metric": ("L2", "L1", "Linf"),
}


def _search_radius(extents: Tensor) -> Tensor:
    if extents.dim() == 2 and extents.size(1) == 1:
        extents = extents.squeeze(1)
    if extents.dim() > 1:
        raise RuntimeError(
            "a layer searches only with one extent for all axes. Pass neighbors with extents of "
            f"shape {list(extents.shape)}"
        )
    return extents.detach().to(torch.promote_types(extents.dtype, torch.float32)) / 2


def _diameters(
    extents: Tensor | float | int | None, neighbors: Neighbors | None, by_point: bool, like: Tensor
) -> Tensor:
    if extents is not None:
        return as_extents(extents, like)
    if neighbors is None:
        raise RuntimeError("extents must be given, or neighbors from a radius search, got neither")
    return as_extents(extents_of(neighbors, by_point), like)


def _checks_extents(
    extents: Tensor | float | int | None, neighbors: Neighbors | None, capacity: int | None
) -> bool:
    """A layer that has waited for the GPU in its search also checks extents that are there."""
    if extents is None or neighbors is not None or capacity is not None:
        return False
    return isinstance(extents, Tensor) and extents.is_cuda


def _refuse_search_options(
    inp_row_splits: Tensor | None,
    out_row_splits: Tensor | None,
    period: Period,
    capacity: int | None,
) -> None:
    if capacity is not None:
        raise RuntimeError("pass the capacity to the search that makes neighbors")
    if period is not None:
        raise RuntimeError("pass the period to the search that makes neighbors, which carries it")
    if inp_row_splits is not None or out_row_splits is not None:
        raise RuntimeError(
            "inp_row_splits and out_row_splits are for the layer's own search, and cannot keep "
            "the clouds of given neighbors apart. Pass them to the search that makes neighbors, "
            "and not to the layer"
        )


class _ContinuousConvBase(CheckedLayer):
    offset: Tensor | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        bias: bool = True,
        coordinate_mapping: str = "ball_to_cube_radial",
        interpolation: str = "linear",
        align_corners: bool = True,
        normalize: bool = False,
        window: str | None = None,
        offset: Tensor | Sequence[float] | None = None,
        metric: str = "L2",
        ignore_query_point: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        dimensions: int | None = None,
    ) -> None:
        super().__init__()
        in_channels, out_channels = (
            whole(in_channels, "in_channels"),
            whole(out_channels, "out_channels"),
        )
        dimensions = whole_or_none(dimensions, "dimensions")
        size = tuple(sizes_of(kernel_size, "kernel_size", 3 if dimensions is None else dimensions))
        if len(size) not in (1, 2, 3) or dimensions not in (None, len(size)) or min(size) < 1:
            raise ValueError(
                "kernel_size must be one positive size, or one for each of up to three dimensions, "
                f"got {kernel_size} and dimensions={dimensions}"
            )
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = size
        self.coordinate_mapping = coordinate_mapping
        self.interpolation = interpolation
        self.align_corners = align_corners
        self.normalize = normalize
        self.window = window
        self.metric = metric
        self.ignore_query_point = ignore_query_point
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, got {getattr(self, name)!r}")

        weight = torch.empty(*size, in_channels, out_channels, device=device, dtype=dtype)
        self.weight = torch.nn.Parameter(weight)
        self.bias = torch.nn.Parameter(weight.new_empty(out_channels)) if bias else None
        if offset is not None:
            offset = torch.as_tensor(offset, device=weight.device, dtype=weight.dtype)
            if align_corners or offset.shape != (len(size),):
                raise ValueError(
                    "offset must hold one value for each axis, and needs align_corners=False, "
                    f"got shape {list(offset.shape)} and align_corners={align_corners}"
                )
            offset = offset.detach().clone()
        self.register_buffer("offset", offset)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws weight and bias as `torch.nn.Conv3d` does: uniformly within 1 / sqrt(fan in)."""
        bound = 1 / math.sqrt(max(1, self.in_channels * math.prod(self.kernel_size)))
        torch.nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            torch.nn.init.uniform_(self.bias, -bound, bound)

    def extra_repr(self) -> str:
        changed = {name: getattr(self, name) != choices[0] for name, choices in _CHOICES.items()}
        changed["align_corners"] = not self.align_corners
        changed["normalize"] = self.normalize
        changed["ignore_query_point"] = self.ignore_query_point
        parts = [f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}"]
        parts += ["bias=False"] if self.bias is None else []
        parts += [f"{name}={getattr(self, name)!r}" for name in changed if changed[name]]
        if self.offset is not None and not self.offset.is_meta:
            parts.append(f"offset={tuple(self.offset.tolist())}")
        return ", ".join(parts)

    def _search(
        self,
        points: Tensor,
        queries: Tensor,
        radius: Tensor,
        points_row_splits: Tensor | None,
        queries_row_splits: Tensor | None,
        period: Period,
        capacity: int | None,
    ) -> Neighbors:
        dtype = torch.promote_types(torch.promote_types(points.dtype, queries.dtype), torch.float32)
        return radius_search(
            points.detach().to(dtype),
            queries.detach().to(dtype),
            radius,
            self.metric,
            self.ignore_query_point,
            points_row_splits,
            queries_row_splits,
            period,
            capacity=capacity,
        )

    def _add_bias(self, out: Tensor) -> Tensor:
        bias = self.bias
        # The cast keeps the output in autocast's type.
        return out if bias is None else out + bias.to(out.dtype)


class ContinuousConv(_ContinuousConvBase):
    """A learned filter of `kernel_size` cells, centred on each output point.

    Args:
        in_channels, out_channels: of the features.
        kernel_size: one size, or the sizes along z, y and x (y and x in 2D).
        dimensions: of the clouds, 1, 2 or 3. By default the number of sizes, and 3 for one size.
        bias: whether to add a learned bias.
        coordinate_mapping, interpolation, align_corners, normalize, window, offset:
            see `torch_ops.continuous_conv`.
        metric, ignore_query_point: for the layer's own search; see `torch_ops.radius_search`.

    Attributes:
        weight: `[Kz, Ky, Kx, in_channels, out_channels]`
        bias: `[out_channels]` or None
    """

    def forward(
        self,
        features: Tensor,
        inp_positions: Tensor,
        out_positions: Tensor,
        extents: Tensor | float | int | None = None,
        neighbors: Neighbors | None = None,
        inp_importance: Tensor | None = None,
        neighbors_importance: Tensor | None = None,
        inp_row_splits: Tensor | None = None,
        out_row_splits: Tensor | None = None,
        period: Period = None,
        capacity: int | None = None,
    ) -> Tensor:
        """Without `neighbors` it searches within half the extent: see `torch_ops.radius_search`.

        With those of a radius search, `extents` default to twice that radius.
        """
        diameters = _diameters(extents, neighbors, False, features)
        check = _checks_extents(extents, neighbors, capacity)
        if neighbors is None:
            radius = _search_radius(diameters)
            neighbors = self._search(
                inp_positions,
                out_positions,
                radius,
                inp_row_splits,
                out_row_splits,
                period,
                capacity,
            )
        else:
            _refuse_search_options(inp_row_splits, out_row_splits, period, capacity)
        out = continuous_conv(
            features,
            self.weight,
            inp_positions,
            out_positions,
            diameters,
            neighbors,
            self.offset,
            inp_importance,
            neighbors_importance,
            self.coordinate_mapping,
            self.interpolation,
            self.align_corners,
            self.normalize,
            self.window,
            check,
        )
        return self._add_bias(out)


class ContinuousConvTranspose(_ContinuousConvBase):
    """Like `ContinuousConv`, with the filter centred on each input point, which owns its extent."""

    def forward(
        self,
        features: Tensor,
        inp_positions: Tensor,
        out_positions: Tensor,
        extents: Tensor | float | int | None = None,
        neighbors: Neighbors | None = None,
        out_importance: Tensor | None = None,
        neighbors_importance: Tensor | None = None,
        inp_row_splits: Tensor | None = None,
        out_row_splits: Tensor | None = None,
        period: Period = None,
        capacity: int | None = None,
    ) -> Tensor:
        """Without `neighbors` it searches within half the extent: see `torch_ops.radius_search`.

        With those of a radius search, `extents` default to twice that radius.
        """
        diameters = _diameters(extents, neighbors, True, features)
        check = _checks_extents(extents, neighbors, capacity)
        if neighbors is None:
            radius = _search_radius(diameters)
            if radius.numel() == 1:
                neighbors = self._search(
                    inp_positions,
                    out_positions,
                    radius,
                    inp_row_splits,
                    out_row_splits,
                    period,
                    capacity,
                )
            else:
                by_input = self._search(
                    out_positions,
                    inp_positions,
                    radius,
                    out_row_splits,
                    inp_row_splits,
                    period,
                    capacity,
                )
                neighbors = invert_neighbors(by_input)[0]
        else:
            _refuse_search_options(inp_row_splits, out_row_splits, period, capacity)
        out = continuous_conv_transpose(
            features,
            self.weight,
            inp_positions,
            out_positions,
            diameters,
            neighbors,
            self.offset,
            out_importance,
            neighbors_importance,
            self.coordinate_mapping,
            self.interpolation,
            self.align_corners,
            self.normalize,
            self.window,
            check,
        )
        return self._add_bias(out)


class MomentumConservingConv(_ContinuousConvBase):
    """A convolution whose outputs sum to zero over each cloud (Prantl et al., NeurIPS 2022).

    Point i gets the sum of (f_i + f_j) G(x_j - x_i) over the points j within half the extent, where
    G(-d) = -G(d). So what i gets from j, j loses to i. No option can break that.

    Args:
        See `ContinuousConv`.

    Attributes:
        weight: `[*kernel_size, in_channels, out_channels]`. The filter is its antisymmetric part.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        coordinate_mapping: str = "ball_to_cube_radial",
        align_corners: bool = True,
        window: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        dimensions: int | None = None,
    ) -> None:
        super().__init__(
            in_channels,
            out_channels,
            kernel_size,
            bias=False,
            coordinate_mapping=coordinate_mapping,
            align_corners=align_corners,
            window=window,
            ignore_query_point=True,
            device=device,
            dtype=dtype,
            dimensions=dimensions,
        )

    def extra_repr(self) -> str:
        return (
            super()
            .extra_repr()
            .replace(", bias=False", "")
            .replace(", ignore_query_point=True", "")
        )

    def _convolve(
        self,
        features: Tensor,
        filters: Tensor,
        positions: Tensor,
        extent: Tensor,
        neighbors: Neighbors,
        check: bool,
    ) -> Tensor:
        return continuous_conv(
            features,
            filters,
            positions,
            positions,
            extent,
            neighbors,
            coordinate_mapping=self.coordinate_mapping,
            align_corners=self.align_corners,
            window=self.window,
            check=check,
        )

    def forward(
        self,
        features: Tensor,
        positions: Tensor,
        extent: Tensor | float | int | None = None,
        row_splits: Tensor | None = None,
        period: Period = None,
        neighbors: Neighbors | None = None,
        capacity: int | None = None,
    ) -> Tensor:
        """`[N, in_channels]` at `[N, D]` to `[N, out_channels]`, with one extent for all points.

        It can share the `neighbors` of `radius_search(positions, positions, radius)`.
        """
        if neighbors is not None and not is_symmetric(neighbors):
            raise RuntimeError(
                "neighbors must be known to be symmetric, or momentum is not conserved. Search "
                "with one tensor as points and queries, one radius, no max_neighbors and no mask"
            )
        diameter = _diameters(extent, neighbors, False, features)
        check = _checks_extents(extent, neighbors, capacity)
        if diameter.numel() != 1:
            raise RuntimeError(
                f"extent must be one number, got invalid shape {list(diameter.shape)}"
            )
        if neighbors is None:
            radius = _search_radius(diameter)
            neighbors = self._search(
                positions, positions, radius, row_splits, row_splits, period, capacity
            )
        else:
            _refuse_search_options(row_splits, row_splits, period, capacity)
        filters = (self.weight - self.weight.flip(list(range(self.weight.dim() - 2)))) / 2
        of_others = self._convolve(features, filters, positions, diameter, neighbors, check)
        # A point's own features meet the sum of its edges' matrices: a convolution of ones.
        ones = features.new_ones([features.size(0), 1])
        matrices = self._convolve(
            ones, filters.flatten(-2).unsqueeze(-2), positions, diameter, neighbors, False
        )
        matrices = matrices.unflatten(1, [self.in_channels, self.out_channels])
        return of_others + (features.unsqueeze(2) * matrices).sum(1).to(of_others.dtype)
