"""The operators as layers."""

from torch_ops.nn.basis_conv import FourierConv, KPConv
from torch_ops.nn.continuous_conv import (
    ContinuousConv,
    ContinuousConvTranspose,
    MomentumConservingConv,
)
from torch_ops.nn.csr_spmv import SparseLinear
from torch_ops.nn.integral_image import BoxFilter, IntegralImage
from torch_ops.nn.quantized import QuantizedLinear
from torch_ops.nn.sparse_matrix import SparseMatrix

__all__ = [
    "BoxFilter",
    "ContinuousConv",
    "ContinuousConvTranspose",
    "FourierConv",
    "IntegralImage",
    "KPConv",
    "MomentumConservingConv",
    "QuantizedLinear",
    "SparseLinear",
    "SparseMatrix",
]
