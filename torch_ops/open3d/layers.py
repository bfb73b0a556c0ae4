"""Open3D's layers, with its state dicts."""

from torch_ops.open3d._convolution_layers import ContinuousConv, SparseConv, SparseConvTranspose
from torch_ops.open3d._missing import missing
from torch_ops.open3d._search_layers import FixedRadiusSearch, KNNSearch, RadiusSearch
from torch_ops.open3d._voxels import VoxelPooling

__all__ = [
    "ContinuousConv",
    "FixedRadiusSearch",
    "KNNSearch",
    "RadiusSearch",
    "SparseConv",
    "SparseConvTranspose",
    "VoxelPooling",
]
__getattr__ = missing(__name__, __all__)
