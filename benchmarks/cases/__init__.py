"""The wide benchmark's cases. Importing a family registers its own."""

from cases import (
    continuous_conv,
    csr_spmv,
    integral_image,
    neighbors,
    quantized,
    sampling,
    segments,
)
from cases.draw import CASES, Case, Draw

__all__ = [
    "CASES",
    "Case",
    "Draw",
    "continuous_conv",
    "csr_spmv",
    "integral_image",
    "neighbors",
    "quantized",
    "sampling",
    "segments",
]
