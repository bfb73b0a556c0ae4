"""Open3D's convolution layers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ops._arguments import real, sizes_of, whole
from torch_ops.nn._state import CheckedLayer
from torch_ops.open3d._arguments import constant, refuse_options, scalar
from torch_ops.open3d._convolutions import continuous_conv, continuous_conv_transpose
from torch_ops.open3d._search_layers import FixedRadiusSearch, RadiusSearch
from torch_ops.open3d.classes import RaggedTensor, unpacked

Function = Callable[[Tensor], Tensor]
Initializer = Callable[[Tensor], object]
Cloud = Tensor | RaggedTensor

_ABSENT = torch.empty(0, device="cpu")


def _uniform(tensor: Tensor) -> None:
    torch.nn.init.uniform_(tensor, -0.05, 0.05)


def _given(tensor: Tensor | None = None) -> Tensor:
    return _ABSENT if tensor is None else tensor


def _lengths(value: Any, name: str, positions: Tensor) -> Tensor:
    """A number stays on the CPU, where the operators read it without waiting."""
    dtype = torch.promote_types(positions.dtype, torch.float32)
    if isinstance(value, Tensor):
        return value.detach().to(dtype)
    is_array = isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0
    return torch.as_tensor(value if is_array else real(value, name), dtype=dtype, device="cpu")


class _Convolution(CheckedLayer):
    offset: Tensor

    def _make_state(
        self,
        in_channels: int,
        filters: int,
        kernel_size: Sequence[int],
        activation: Function | None,
        use_bias: bool,
        kernel_initializer: Initializer,
        bias_initializer: Initializer,
        normalize: bool,
        offset: Any,
        allow_tf32: bool,
    ) -> None:
        in_channels, filters = whole(in_channels, "in_channels"), whole(filters, "filters")
        if len(sizes_of(kernel_size, "kernel_size", 1)) != 3:
            raise ValueError(f"kernel_size must hold the sizes along z, y and x, got {kernel_size}")
        self.in_channels = in_channels
        self.filters = filters
        self.kernel_size = kernel_size
        self.activation = activation
        self.use_bias = use_bias
        self.kernel_initializer = kernel_initializer
        self.bias_initializer = bias_initializer
        self.normalize = normalize
        self.allow_tf32 = allow_tf32
        self.register_buffer(
            "offset", torch.as_tensor(offset, dtype=torch.float32).detach().clone()
        )
        self.kernel = torch.nn.Parameter(torch.empty(*kernel_size, in_channels, filters))
        self.bias = torch.nn.Parameter(torch.empty(filters)) if use_bias else None
        with torch.no_grad():
            kernel_initializer(self.kernel)
            if self.bias is not None:
                bias_initializer(self.bias)

    def _convolve(self, operator: Callable[..., Tensor], check: bool, **values: Any) -> Tensor:
        """Calls the operator, and leaves what Open3D leaves for its users to look at."""
        values.update(filters=self.kernel, offset=self.offset, normalize=self.normalize)
        out = operator(**values, check=check)
        mean = values["neighbors_index"].numel() / max(out.shape[0], 1)
        # Small clouds wait for the host, and a module's own assignment is slow.
        vars(self).update(_conv_values=values, _conv_output=out, _avg_neighbors=mean)
        return out

    def _finish(self, out: Tensor) -> Tensor:
        if (bias := self.bias) is not None:
            out = out + bias
        return out if self.activation is None else self.activation(out)

    def __getstate__(self) -> dict[str, Any]:
        # The last call's tensors belong to a graph, which cannot be copied.
        state = super().__getstate__()
        return {
            k: v
            for k, v in state.items()
            if k not in ("_conv_values", "_conv_output", "_dense_output")
        }


class ContinuousConv(_Convolution):
    """Open3D's layer. Unlike the operator's, `align_corners` and `normalize` default to True.

    Attributes:
        kernel: `[*kernel_size, in_channels, filters]`
        nns: the result of the last search, with distances if there is a window.
    """

    nns: Any

    def __init__(
        self,
        in_channels: int,
        filters: int,
        kernel_size: Sequence[int],
        activation: Function | None = None,
        use_bias: bool = True,
        kernel_initializer: Initializer = _uniform,
        bias_initializer: Initializer = torch.nn.init.zeros_,
        align_corners: bool = True,
        coordinate_mapping: str = "ball_to_cube_radial",
        interpolation: str = "linear",
        normalize: bool = True,
        radius_search_ignore_query_points: bool = False,
        radius_search_metric: str = "L2",
        offset: Any = None,
        window_function: Function | None = None,
        use_dense_layer_for_center: bool = False,
        dense_kernel_initializer: Initializer = torch.nn.init.xavier_uniform_,
        allow_tf32: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        refuse_options(self, kwargs)
        self.align_corners = align_corners
        self.coordinate_mapping = coordinate_mapping
        self.interpolation = interpolation
        self.radius_search_ignore_query_points = radius_search_ignore_query_points
        self.radius_search_metric = radius_search_metric
        self.window_function = window_function
        self.use_dense_layer_for_center = use_dense_layer_for_center
        self.dense_kernel_initializer = dense_kernel_initializer
        has_window = window_function is not None
        options = (radius_search_metric, radius_search_ignore_query_points, has_window)
        self.fixed_radius_search = FixedRadiusSearch(*options)
        self.radius_search = RadiusSearch(*options, normalize_distances=has_window)
        if use_dense_layer_for_center:
            self.dense = torch.nn.Linear(in_channels, filters, bias=False)
            with torch.no_grad():
                dense_kernel_initializer(self.dense.weight)
        self._make_state(
            in_channels,
            filters,
            kernel_size,
            activation,
            use_bias,
            kernel_initializer,
            bias_initializer,
            normalize,
            (0, 0, 0) if offset is None else offset,
            allow_tf32,
        )

    def _search(
        self, inp_positions: Tensor, out_positions: Tensor, extents: Tensor
    ) -> Tensor | None:
        """Sets `nns`, and returns the window's values."""
        if extents.dim() > 1:
            raise RuntimeError(
                "without the user's own lists, extents must be a number or have shape [M], "
                f"got invalid shape {list(extents.shape)}"
            )
        is_fixed = extents.numel() == 1
        radius = constant(scalar(extents) if is_fixed else extents) / 2
        if is_fixed and self.window_function and not 1e-18 < float(radius) < 1e18:
            # Only this search normalises distances before their squares leave float32's range.
            is_fixed, radius = False, radius.expand(len(out_positions))
        search = self.fixed_radius_search if is_fixed else self.radius_search
        vars(self)["nns"] = search(inp_positions, out_positions, radius)
        if self.window_function is None:
            return None
        distance = self.nns.neighbors_distance
        if is_fixed:
            distance = distance / (radius * radius if self.radius_search_metric == "L2" else radius)
        return self.window_function(distance)

    def forward(
        self,
        inp_features: Tensor,
        inp_positions: Tensor,
        out_positions: Tensor,
        extents: float | Tensor,
        inp_importance: Tensor | None = None,
        fixed_radius_search_hash_table: Any = None,
        user_neighbors_index: Tensor | None = None,
        user_neighbors_row_splits: Tensor | None = None,
        user_neighbors_importance: Tensor | None = None,
    ) -> Tensor:
        """It searches within half the extent, unless given lists; those get no window."""
        extents = _lengths(extents, "extents", inp_positions)
        index, row_splits, importance = (
            user_neighbors_index,
            user_neighbors_row_splits,
            user_neighbors_importance,
        )
        searches = index is None and row_splits is None and importance is None
        if not searches and (index is None or row_splits is None):
            raise RuntimeError(
                "user_neighbors_index and user_neighbors_row_splits must be given together, and "
                "user_neighbors_importance only with both"
            )
        if searches:
            importance = self._search(inp_positions, out_positions, extents)
            index, row_splits, _ = self.nns
        out = self._convolve(
            continuous_conv,
            not searches or extents.is_cuda,
            out_positions=out_positions,
            extents=extents if extents.dim() > 1 else extents.reshape(-1, 1),
            inp_positions=inp_positions,
            inp_features=inp_features,
            inp_importance=_given(inp_importance),
            neighbors_index=index,
            neighbors_importance=_given(importance),
            neighbors_row_splits=row_splits,
            align_corners=self.align_corners,
            coordinate_mapping=self.coordinate_mapping,
            interpolation=self.interpolation,
        )
        if self.use_dense_layer_for_center:
            self._dense_output = self.dense(inp_features)
            out = out + self._dense_output
        return self._finish(out)


class _SparseConvolution(_Convolution):
    def __init__(
        self,
        in_channels: int,
        filters: int,
        kernel_size: Sequence[int],
        activation: Function | None = None,
        use_bias: bool = True,
        kernel_initializer: Initializer = _uniform,
        bias_initializer: Initializer = torch.nn.init.zeros_,
        normalize: bool = False,
        offset: Any = None,
        allow_tf32: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        refuse_options(self, kwargs)
        if len(set(kernel_size)) != 1:
            raise ValueError(f"kernel_size must be cubic, got {kernel_size}")
        if offset is None:
            offset = [0 if kernel_size[0] % 2 else -0.5] * 3
        self.fixed_radius_search = FixedRadiusSearch("Linf")
        self._make_state(
            in_channels,
            filters,
            kernel_size,
            activation,
            use_bias,
            kernel_initializer,
            bias_initializer,
            normalize,
            offset,
            allow_tf32,
        )

    def _search(
        self, cloud: Cloud, centres: Cloud, voxel_size: float | Tensor
    ) -> tuple[Any, Tensor]:
        """The points under each centre's filter, and the filter's extent."""
        points, points_row_splits = unpacked(cloud)
        queries, queries_row_splits = unpacked(centres)
        size = _lengths(voxel_size, "voxel_size", points)
        if size.numel() != 1:
            raise RuntimeError(
                f"voxel_size must be one number, got invalid shape {list(size.shape)}"
            )
        size = size.reshape(())
        extent = self.kernel_size[0] * size
        # A cloud that searches itself is sorted only once, which on a large one is worth a wait.
        is_large = not torch.compiler.is_compiling() and len(queries) >= 1 << 16
        if not is_large or self.offset.any():
            queries = queries - self.offset.to(queries) * size
        found = self.fixed_radius_search(
            points,
            queries,
            0.51 * extent,
            points_row_splits,
            queries_row_splits,
        )
        return found, extent.reshape(1, 1)

    def _on_grid(
        self,
        operator: Callable[..., Tensor],
        inp_features: Cloud,
        inp_positions: Cloud,
        out_positions: Cloud,
        **values: Any,
    ) -> Cloud:
        if isinstance(inp_features, RaggedTensor) and not isinstance(inp_positions, RaggedTensor):
            raise RuntimeError("inp_positions must be ragged as inp_features is, or the clouds mix")
        positions, row_splits = unpacked(out_positions)
        out = self._convolve(
            operator,
            values["extents"].is_cuda,
            inp_features=unpacked(inp_features)[0],
            inp_positions=unpacked(inp_positions)[0],
            out_positions=positions,
            neighbors_importance=_given(),
            align_corners=False,
            coordinate_mapping="identity",
            interpolation="nearest_neighbor",
            **values,
        )
        out = self._finish(out)
        return out if row_splits is None else RaggedTensor(out, row_splits)


class SparseConv(_SparseConvolution):
    """A convolution on the occupied cells of a grid. `nns` holds the last search."""

    def forward(
        self,
        inp_features: Cloud,
        inp_positions: Cloud,
        out_positions: Cloud,
        voxel_size: float | Tensor,
        inp_importance: Cloud | None = None,
        fixed_radius_search_hash_table: Any = None,
    ) -> Cloud:
        """Ragged arguments are a batch, and give a ragged result."""
        self.nns, extents = self._search(inp_positions, out_positions, voxel_size)
        return self._on_grid(
            continuous_conv,
            inp_features,
            inp_positions,
            out_positions,
            extents=extents,
            inp_importance=_given() if inp_importance is None else unpacked(inp_importance)[0],
            neighbors_index=self.nns.neighbors_index,
            neighbors_row_splits=self.nns.neighbors_row_splits,
        )


class SparseConvTranspose(_SparseConvolution):
    """The transpose of `SparseConv`. `nns_inp` holds the last search, with a row for each input."""

    def forward(
        self,
        inp_features: Cloud,
        inp_positions: Cloud,
        out_positions: Cloud,
        voxel_size: float | Tensor,
        out_importance: Cloud | None = None,
        fixed_radius_search_hash_table: Any = None,
    ) -> Cloud:
        """Ragged arguments are a batch, and give a ragged result."""
        self.nns_inp, extents = self._search(out_positions, inp_positions, voxel_size)
        by_input = self.nns_inp[:2]
        index, row_splits, _ = torch.ops.torch_ops.invert_neighbors(
            *by_input, len(unpacked(out_positions)[0]), False
        )
        return self._on_grid(
            continuous_conv_transpose,
            inp_features,
            inp_positions,
            out_positions,
            extents=extents,
            out_importance=_given() if out_importance is None else unpacked(out_importance)[0],
            inp_neighbors_index=by_input[0],
            inp_neighbors_importance_sum=_given(),
            inp_neighbors_row_splits=by_input[1],
            neighbors_index=index,
            neighbors_row_splits=row_splits,
        )
