"""Fast CPU and CUDA operators for PyTorch."""

from torch_ops._library import include_path, library_path  # isort: skip (the others need it)

from torch_ops import _batching, nn, pyg  # noqa: F401 (it registers rules)
from torch_ops._cmake import cmake_prefix_path
from torch_ops.choices import kernel_choices
from torch_ops.continuous_conv import basis_conv, continuous_conv, continuous_conv_transpose
from torch_ops.csr_spmv import CsrMatrix, csr_spmv
from torch_ops.integral_image import box_filter, box_sum, integral_image
from torch_ops.neighbors import (
    Neighbors,
    batch_to_row_splits,
    invert_neighbors,
    neighbors_from_lists,
)
from torch_ops.quantized import (
    dequantize,
    hamming_topk,
    pack_bits,
    pack_int4,
    quantize,
    quantized_inner_product,
    saturate_cast,
    unpack_bits,
    unpack_int4,
)
from torch_ops.quantized_models import QuantizationReport, quantize_model
from torch_ops.sampling import farthest_point_sample, knn_interpolate, voxel_downsample
from torch_ops.search import knn_search, radius_search
from torch_ops.segments import segment_reduce

__version__ = "0.3.0"

__all__ = [
    "CsrMatrix",
    "Neighbors",
    "QuantizationReport",
    "basis_conv",
    "batch_to_row_splits",
    "box_filter",
    "box_sum",
    "cmake_prefix_path",
    "continuous_conv",
    "continuous_conv_transpose",
    "csr_spmv",
    "dequantize",
    "farthest_point_sample",
    "hamming_topk",
    "include_path",
    "integral_image",
    "invert_neighbors",
    "kernel_choices",
    "knn_interpolate",
    "knn_search",
    "library_path",
    "neighbors_from_lists",
    "nn",
    "pack_bits",
    "pack_int4",
    "pyg",
    "quantize",
    "quantize_model",
    "quantized_inner_product",
    "radius_search",
    "saturate_cast",
    "segment_reduce",
    "unpack_bits",
    "unpack_int4",
    "voxel_downsample",
]
