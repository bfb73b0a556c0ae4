"""cuSPARSE's preprocessed SpMV, which torch does not offer, from the library that it loads."""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_double, c_float, c_int64, c_size_t, c_void_p
from pathlib import Path

import torch
from torch import Tensor

CSR_ALGORITHMS = (2, 3)  # CUSPARSE_SPMV_CSR_ALG1 and CUSPARSE_SPMV_CSR_ALG2
INDEX_32I = 2


def prepare(matrix: Tensor, x: Tensor, algorithm: int) -> Callable[[], Tensor]:
    """A function that computes `matrix @ x`, for int32 indices, on the default stream."""
    maps = Path("/proc/self/maps").read_text().split()
    library = ctypes.CDLL(next(path for path in maps if "/libcusparse.so" in path))

    def call(name: str, *arguments: object) -> None:
        pointers = [c_void_p(a.data_ptr()) if isinstance(a, Tensor) else a for a in arguments]
        if status := getattr(library, f"cusparse{name}")(*pointers):
            raise RuntimeError(f"cusparse{name} returned {status}")

    kind, scalar = (0, c_float) if x.dtype == torch.float32 else (1, c_double)
    y = x.new_empty(matrix.size(0))
    handle, a, dense_x, dense_y, size = *(c_void_p() for _ in range(4)), c_size_t()
    parts = matrix.crow_indices(), matrix.col_indices(), matrix.values()
    call("Create", byref(handle))
    call(
        "CreateCsr",
        byref(a),
        *map(c_int64, (*matrix.shape, len(parts[2]))),
        *parts,
        INDEX_32I,
        INDEX_32I,
        0,
        kind,
    )
    call("CreateDnVec", byref(dense_x), c_int64(len(x)), x, kind)
    call("CreateDnVec", byref(dense_y), c_int64(len(y)), y, kind)
    common = handle, 0, byref(scalar(1)), a, dense_x, byref(scalar(0)), dense_y, kind, algorithm
    call("SpMV_bufferSize", *common, byref(size))
    buffer = torch.empty(size.value + 1, dtype=torch.uint8, device=x.device)
    call("SpMV_preprocess", *common, buffer)

    def product() -> Tensor:
        call("SpMV", *common, buffer)
        return y

    return product
