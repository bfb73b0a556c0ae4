"""Open3D's operators, under its names and with its arguments."""

from torch_ops.open3d._convolutions import continuous_conv, continuous_conv_transpose
from torch_ops.open3d._lists import invert_neighbors_list, reduce_subarrays_sum
from torch_ops.open3d._missing import missing
from torch_ops.open3d._searches import (
    build_spatial_hash_table,
    fixed_radius_search,
    knn_search,
    radius_search,
)

__all__ = [
    "build_spatial_hash_table",
    "continuous_conv",
    "continuous_conv_transpose",
    "fixed_radius_search",
    "invert_neighbors_list",
    "knn_search",
    "radius_search",
    "reduce_subarrays_sum",
]
__getattr__ = missing(__name__, __all__)
