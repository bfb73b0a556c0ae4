"""The operators that test_contract.py holds to the library's promises. A new one adds an entry."""

from operators import (
    continuous_conv,
    csr_spmv,
    integral_image,
    neighbors,
    quantized,
    sampling,
    segments,
)

FAMILIES = (segments, neighbors, sampling, continuous_conv, integral_image, csr_spmv, quantized)
OPERATORS = [op for family in FAMILIES for op in family.OPERATORS]
