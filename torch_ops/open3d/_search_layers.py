"""Open3D's search layers. They hold no state."""

from typing import Any

import torch
from torch import Tensor

from torch_ops.open3d._arguments import refuse_options
from torch_ops.open3d._searches import fixed_radius_search, knn_search, radius_search
from torch_ops.open3d.classes import RaggedTensor, unpacked


class _Search(torch.nn.Module):
    def __init__(
        self,
        metric: str = "L2",
        ignore_query_point: bool = False,
        return_distances: bool = False,
        index_dtype: torch.dtype = torch.int32,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        refuse_options(self, kwargs)
        self.metric = metric
        self.ignore_query_point = ignore_query_point
        self.return_distances = return_distances
        self.index_dtype = index_dtype

    def _options(self) -> tuple[torch.dtype, str, bool, bool]:
        return self.index_dtype, self.metric, self.ignore_query_point, self.return_distances


class FixedRadiusSearch(_Search):
    """`ops.fixed_radius_search` as a layer."""

    def __init__(
        self,
        metric: str = "L2",
        ignore_query_point: bool = False,
        return_distances: bool = False,
        max_hash_table_size: int = 32 * 2**20,
        index_dtype: torch.dtype = torch.int32,
        **kwargs: Any,
    ) -> None:
        super().__init__(metric, ignore_query_point, return_distances, index_dtype, **kwargs)
        self.max_hash_table_size = max_hash_table_size

    def forward(
        self,
        points: Tensor | RaggedTensor,
        queries: Tensor | RaggedTensor,
        radius: float | Tensor,
        points_row_splits: Tensor | None = None,
        queries_row_splits: Tensor | None = None,
        hash_table_size_factor: float = 1 / 64,
        hash_table: Any = None,
    ) -> Any:
        """Ragged clouds bring their own row splits."""
        points, points_row_splits = unpacked(points, points_row_splits)
        queries, queries_row_splits = unpacked(queries, queries_row_splits)
        return fixed_radius_search(
            points,
            queries,
            radius,
            points_row_splits,
            queries_row_splits,
            None,
            None,
            None,
            *self._options(),
        )


class RadiusSearch(_Search):
    """`ops.radius_search` as a layer."""

    def __init__(
        self,
        metric: str = "L2",
        ignore_query_point: bool = False,
        return_distances: bool = False,
        normalize_distances: bool = False,
        index_dtype: torch.dtype = torch.int32,
        **kwargs: Any,
    ) -> None:
        super().__init__(metric, ignore_query_point, return_distances, index_dtype, **kwargs)
        self.normalize_distances = normalize_distances

    def forward(
        self,
        points: Tensor,
        queries: Tensor,
        radii: Tensor,
        points_row_splits: Tensor | None = None,
        queries_row_splits: Tensor | None = None,
    ) -> Any:
        """Without row splits there is one cloud."""
        return radius_search(
            points,
            queries,
            radii,
            points_row_splits,
            queries_row_splits,
            *self._options(),
            self.normalize_distances,
        )


class KNNSearch(_Search):
    """`ops.knn_search` as a layer."""

    def forward(
        self,
        points: Tensor,
        queries: Tensor,
        k: int,
        points_row_splits: Tensor | None = None,
        queries_row_splits: Tensor | None = None,
    ) -> Any:
        """Without row splits there is one cloud."""
        return knn_search(
            points, queries, k, points_row_splits, queries_row_splits, *self._options()
        )
