"""Convolution layers whose filter is a sum over a fixed basis: see docs/basis_conv.md."""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from torch_ops._arguments import Period, whole
from torch_ops.continuous_conv import basis_conv
from torch_ops.neighbors import (
    Neighbors,
    box_splits_of,
    displacement_of,
    has_spare_room,
    period_of,
)
from torch_ops.nn.continuous_conv import (
    _checks_extents,
    _ContinuousConvBase,
    _diameters,
    _refuse_search_options,
    _search_radius,
)


def _inverse_radii(diameters: Tensor, unit: float, neighbors: Neighbors, like: Tensor) -> Tensor:
    """2 / (extent unit), to multiply `like`, `[E, D]`. It is NaN unless the extent is positive."""
    rows, shape = neighbors.row_splits.size(0) - 1, list(diameters.shape)
    if diameters.dim() == 1:
        diameters = diameters.unsqueeze(1)
    if diameters.dim() > 0 and (
        diameters.dim() > 2
        or (diameters.size(0) != 1 and diameters.size(0) != rows)
        or (diameters.size(1) != 1 and diameters.size(1) != like.size(1))
    ):
        raise RuntimeError(
            "extents must be a number or have shape [P], [P, 1] or [P, D], where P is 1 or the "
            f"number of output points, {rows}, got invalid shape {shape}"
        )
    inverse = 2 / unit / diameters.to(like.dtype).masked_fill(diameters <= 0, math.nan)
    if inverse.dim() == 0 or inverse.size(0) == 1:
        return inverse
    return torch.ops.torch_ops._segment_expand(
        inverse, neighbors.row_splits, like.size(0), has_spare_room(neighbors)
    )


class _BasisConvBase(_ContinuousConvBase):
    dimensions: int

    def _unit(self) -> float:
        """In radii."""
        return 1.0

    def _basis(self, q: Tensor) -> Tensor:
        """`[E, K]` from the displacements in that unit, `[E, D]`."""
        raise NotImplementedError

    def forward(
        self,
        features: Tensor,
        inp_positions: Tensor,
        out_positions: Tensor,
        extents: Tensor | float | int | None = None,
        neighbors: Neighbors | None = None,
        neighbors_importance: Tensor | None = None,
        inp_row_splits: Tensor | None = None,
        out_row_splits: Tensor | None = None,
        period: Period = None,
        capacity: int | None = None,
    ) -> Tensor:
        """Without `neighbors` it searches within half the extent: see `torch_ops.radius_search`.

        With those of a radius search, `extents` default to twice that radius.
        """
        if inp_positions.dim() != 2 or inp_positions.size(1) != self.dimensions:
            raise RuntimeError(
                f"inp_positions must have shape [N, {self.dimensions}], got invalid shape "
                f"{list(inp_positions.shape)}. Pass the clouds' dimensions when making the layer"
            )
        diameters = _diameters(extents, neighbors, False, features)
        if diameters.is_cpu or _checks_extents(extents, neighbors, capacity):
            _check_positive(diameters)
        if neighbors is None:
            neighbors = self._search(
                inp_positions,
                out_positions,
                _search_radius(diameters),
                inp_row_splits,
                out_row_splits,
                period,
                capacity,
            )
        else:
            _refuse_search_options(inp_row_splits, out_row_splits, period, capacity)

        # Positions are subtracted in their own type, or a wider one.
        real = torch.promote_types(features.dtype, torch.float32)
        wide = torch.promote_types(
            torch.promote_types(inp_positions.dtype, out_positions.dtype), real
        )
        points, queries = inp_positions.to(wide), out_positions.to(wide)
        q = displacement_of(neighbors, points, queries).to(real)
        basis = self._basis(q * _inverse_radii(diameters, self._unit(), neighbors, q))
        window = self.window
        if window is not None:
            factors = torch.ops.torch_ops._window(
                points,
                queries,
                diameters.to(wide),
                neighbors.index,
                neighbors.row_splits,
                window,
                period_of(neighbors),
                box_splits_of(neighbors),
                has_spare_room(neighbors),
            )
            basis = basis * factors.to(real).unsqueeze(1)
        if neighbors_importance is not None:
            if neighbors_importance.dim() != 1 or neighbors_importance.size(0) != basis.size(0):
                raise RuntimeError(
                    f"neighbors_importance must have shape [{basis.size(0)}], got invalid shape "
                    f"{list(neighbors_importance.shape)}"
                )
            basis = basis * neighbors_importance.to(real).unsqueeze(1)
        return self._add_bias(basis_conv(features, self.weight.flatten(0, -3), basis, neighbors))


def _check_positive(extents: Tensor) -> None:
    if not torch.jit.is_scripting() and (
        torch.compiler.is_compiling()
        or (extents.is_cuda and torch.cuda.is_current_stream_capturing())
    ):
        return
    if not bool((extents > 0).all()):
        raise RuntimeError(f"extents must be positive, got {float(extents.min())}")


def spread_points(count: int, dimensions: int, seed: int) -> Tensor:
    """One at the origin, and the others at a mean distance of 1, in float64.

    They descend from a random start on the energy Σ |x|² + Σ 1 / |x - y| over all pairs.
    """
    generator = torch.Generator().manual_seed(seed)
    points = torch.randn(count, dimensions, generator=generator, dtype=torch.float64, device="cpu")
    points[0] = 0
    if count == 1:
        return points
    steps = 400
    for step in range(steps):
        apart = points[:, None] - points
        squares = apart.square().sum(2, keepdim=True).clamp_min(1e-12)
        force = (apart / squares**1.5).sum(1) - 2 * points
        # Each moves by at most a limit that falls, since close pairs push without bound.
        limit = 0.2 * (1 - step / steps) ** 2
        points[1:] += (force * (limit / force.norm(dim=1, keepdim=True)).clamp_max(0.05))[1:]
    return points / points[1:].norm(dim=1).mean()


class KPConv(_BasisConvBase):
    """A rigid kernel point convolution (Thomas et al., ICCV 2019), with linear influence.

    Args:
        in_channels, out_channels: of the features.
        kernel_points: `[K, D]` in units of the radius, which is half the extent. Or their number:
            one is then at the centre, and the others repel each other at 1.5 `influence` from it.
        influence: how far a kernel point reaches, in the same units.
        seed: of the generated points.
        dimensions: of the clouds, 1, 2 or 3. By default that of `kernel_points`, or 3.
        bias, window, metric, ignore_query_point: see `ContinuousConv`.

    Attributes:
        weight: `[K, in_channels, out_channels]`
        bias: `[out_channels]` or None
        kernel_points: `[K, D]`, a buffer
    """

    kernel_points: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_points: int | Tensor | Sequence[Sequence[float]] = 15,
        influence: float = 0.4,
        bias: bool = True,
        window: str | None = None,
        seed: int = 0,
        metric: str = "L2",
        ignore_query_point: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        dimensions: int | None = None,
    ) -> None:
        if isinstance(influence, bool) or not 0 < influence < math.inf:
            raise ValueError(f"influence must be positive and finite, got {influence}")
        if dimensions not in (None, 1, 2, 3):
            raise ValueError(f"dimensions must be 1, 2 or 3, got {dimensions}")
        if isinstance(kernel_points, Sequence) or getattr(kernel_points, "ndim", 0) > 0:
            points = torch.as_tensor(kernel_points, dtype=torch.float64, device="cpu").detach()
        elif 1 <= (count := whole(cast(int, kernel_points), "kernel_points")) <= 1024:
            points = 1.5 * influence * spread_points(count, dimensions or 3, whole(seed, "seed"))
        else:
            raise ValueError(f"kernel_points must be from 1 to 1024, got {count}")
        allowed = (1, 2, 3) if dimensions is None else (dimensions,)
        if points.dim() != 2 or not len(points) or points.size(1) not in allowed:
            raise ValueError(
                f"kernel_points must have shape [K, D], with D in {allowed}, "
                f"got {list(points.shape)}"
            )
        if not points.isfinite().all():
            raise ValueError("kernel_points must be finite, got NaN or infinity")
        super().__init__(
            in_channels,
            out_channels,
            (len(points),),
            bias,
            window=window,
            metric=metric,
            ignore_query_point=ignore_query_point,
            device=device,
            dtype=dtype,
        )
        self.dimensions = points.size(1)
        self.influence = float(influence)
        self._first_points: list[list[float]] = points.tolist()
        self.register_buffer("kernel_points", points.to(self.weight, copy=True))

    def reset_parameters(self) -> None:
        """Also restores the kernel points, as a layer from the meta device needs."""
        super().reset_parameters()
        if hasattr(self, "kernel_points"):
            self.kernel_points.copy_(self.kernel_points.new_tensor(self._first_points))

    def extra_repr(self) -> str:
        count = self.kernel_size[0]
        own = f"kernel_points={count}, influence={self.influence}, dimensions={self.dimensions}"
        return super().extra_repr().replace(f"kernel_size={self.kernel_size}", own)

    def _unit(self) -> float:
        return self.influence

    def _basis(self, q: Tensor) -> Tensor:
        points = self.kernel_points.to(q.dtype)
        return torch.ops.torch_ops._influences(q, points / self.influence)


class FourierConv(_BasisConvBase):
    """A filter that is a Fourier series along each axis (Winchenbach and Thuerey, ICLR 2024).

    Args:
        in_channels, out_channels: of the features.
        kernel_size: the terms along each axis, or along z, y and x (y and x in 2D).
        dimensions, bias, window, metric, ignore_query_point: see `ContinuousConv`.

    Attributes:
        weight: `[Kz, Ky, Kx, in_channels, out_channels]`
        bias: `[out_channels]` or None
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int] = 4,
        bias: bool = True,
        window: str | None = None,
        metric: str = "L2",
        ignore_query_point: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        dimensions: int | None = None,
    ) -> None:
        super().__init__(
            in_channels,
            out_channels,
            kernel_size,
            bias,
            window=window,
            metric=metric,
            ignore_query_point=ignore_query_point,
            device=device,
            dtype=dtype,
            dimensions=dimensions,
        )
        if math.prod(self.kernel_size) > 1024:
            raise ValueError(f"kernel_size must give at most 1024 terms, got {self.kernel_size}")
        self.dimensions = len(self.kernel_size)

    def _basis(self, q: Tensor) -> Tensor:
        basis = q[:, :0]
        for axis in range(self.dimensions):
            # Term n has frequency ⌈n / 2⌉. A quarter turn makes term 0 and the odd ones cosines.
            n = torch.arange(self.weight.size(axis), device=q.device).to(q.dtype)
            phases = (n.clamp_min(1) % 2) * (math.pi / 2)
            angles = torch.addcmul(phases, q[:, -1 - axis, None], (n / 2).ceil() * math.pi)
            terms = angles.sin() * ((2 - n.clamp_max(1)) * math.pi).rsqrt()
            basis = terms if axis == 0 else (basis.unsqueeze(2) * terms.unsqueeze(1)).flatten(1)
        return basis
