"""Open3D's operators, under its names and with its arguments."""

from torch_ops.open3d._convolutions import continuous_conv, continuous_conv_transpose
from torch_ops.open3d._lists import invert_neighbors_list, ragged_to_dense, reduce_subarrays_sum
from torch_ops.open3d._missing import missing
from torch_ops.open3d._pointnet import (
    ball_query,
    furthest_point_sampling,
    three_interpolate,
    three_interpolate_grad,
    three_nn,
)
from torch_ops.open3d._searches import (
    build_spatial_hash_table,
    fixed_radius_search,
    knn_search,
    radius_search,
)
from torch_ops.open3d._sparse_convolutions import sparse_conv, sparse_conv_transpose
from torch_ops.open3d._voxels import voxel_pooling, voxelize

__all__ = [
    "ball_query",
    "build_spatial_hash_table",
    "continuous_conv",
    "continuous_conv_transpose",
    "fixed_radius_search",
    "furthest_point_sampling",
    "invert_neighbors_list",
    "knn_search",
    "radius_search",
    "ragged_to_dense",
    "reduce_subarrays_sum",
    "sparse_conv",
    "sparse_conv_transpose",
    "three_interpolate",
    "three_interpolate_grad",
    "three_nn",
    "voxel_pooling",
    "voxelize",
]
__getattr__ = missing(__name__, __all__)
