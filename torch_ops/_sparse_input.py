"""From the forms in which users have a sparse matrix to plain CSR."""

from typing import Any

import torch
from torch import Tensor

from torch_ops._arguments import sizes_of

Parts = tuple[Tensor, Tensor, Tensor, int]  # offsets, columns, values and width
_CHANGED = (
    "the tensor that this CsrMatrix follows has another pattern now. Make a new CsrMatrix, or "
    "train the values alone with from_csr or from_coo"
)


@torch.jit.unused
def is_eager(like: Tensor) -> bool:
    """A compiler may use the memory of its results again, and a CUDA graph refills it."""
    if torch.compiler.is_compiling():
        return False
    return not (like.is_cuda and torch.cuda.is_current_stream_capturing())


def is_integral(values: Tensor) -> bool:
    return not values.is_floating_point() and not values.is_complex()


def own_index(index: Tensor, name: str) -> Tensor:
    """A copy, in int32 where that is known not to change it."""
    if not isinstance(index, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(index).__name__}")
    if index.dim() != 1 or not is_integral(index) or index.dtype == torch.bool:
        raise RuntimeError(
            f"{name} must be a vector of integers, got {index.dtype} of shape {list(index.shape)}"
        )
    narrow = index.to(torch.int32, copy=True, memory_format=torch.contiguous_format)
    if index.element_size() < 4 or index.dtype == torch.int32 or index.is_meta:
        return narrow
    wide = index.to(torch.int64, copy=True, memory_format=torch.contiguous_format)
    return narrow if is_eager(index) and torch.equal(narrow, wide) else wide


def checked_shape(shape: Any) -> list[int]:
    sizes = sizes_of(shape, "shape", 1)
    if len(sizes) != 2 or sizes[0] < 0 or sizes[1] < 0:
        raise ValueError(f"shape must hold the numbers of rows and of columns, got {shape}")
    return sizes


def as_csr(matrix: Tensor) -> Tensor:
    """Differentiably. Repeated entries are added in a type in which they neither wrap nor round."""
    if matrix.layout == torch.sparse_csr and matrix.dense_dim() == 0:
        return matrix
    if matrix.layout in (torch.sparse_bsr, torch.sparse_bsc):
        matrix = matrix.to_sparse_coo()
    if matrix.is_mkldnn or (matrix.layout != torch.strided and matrix.dense_dim() > 0):
        matrix = matrix.to_dense()
    if matrix.layout != torch.sparse_coo or matrix.dtype == torch.bool or matrix.is_coalesced():
        return matrix.to_sparse_csr()
    return (
        matrix.to(torch.promote_types(matrix.dtype, torch.float64))
        .coalesce()
        .to_sparse_csr()
        .to(matrix.dtype)
    )


@torch.jit.unused
def followed_values(matrix: Tensor, crow: Tensor, col: Tensor, picks: Tensor | None) -> Tensor:
    """In CSR order, of a tensor that should still have this pattern; at `picks` if dense."""
    if picks is not None:
        values = matrix.flatten().index_select(0, picks.to(matrix.device))
        changed = values.count_nonzero() != matrix.count_nonzero()
    else:
        csr = as_csr(matrix)
        values, now = csr.values(), (csr.crow_indices(), csr.col_indices())
        if (now[0].shape, now[1].shape) != (crow.shape, col.shape):
            raise RuntimeError(_CHANGED)
        changed = (now[0] != crow.to(csr.device)).any() | (now[1] != col.to(csr.device)).any()
    if not is_eager(values):
        return values.masked_fill(changed, torch.nan)
    if not values.is_meta and changed:
        raise RuntimeError(_CHANGED)
    return values


def read_matrix(matrix: Any) -> tuple[Parts, bool]:
    """Parts that share no memory with the matrix, and whether its values were integers."""
    if not isinstance(matrix, Tensor) and hasattr(matrix, "__array_interface__"):
        matrix = torch.tensor(matrix.copy())
    if not isinstance(matrix, Tensor) and not hasattr(matrix, "tocsr"):
        raise TypeError(f"matrix must be a tensor or a SciPy matrix, got {type(matrix).__name__}")
    if matrix.ndim != 2:
        raise ValueError(f"matrix must have two axes, got shape {list(matrix.shape)}")
    if isinstance(matrix, Tensor):
        integral = is_integral(matrix)
        matrix = matrix.detach() if matrix.requires_grad else matrix
        csr = as_csr(matrix.double() if integral and matrix.dtype != torch.bool else matrix)
        crow, col, values = csr.crow_indices(), csr.col_indices(), csr.values().clone()
    else:
        integral = matrix.dtype.kind in "biu"
        dtype = "float64" if integral else matrix.dtype
        if matrix.format == "coo" and matrix.dtype.kind in "iuf":
            matrix = type(matrix)(
                (matrix.data.astype("float64"), (matrix.row, matrix.col)), matrix.shape
            )
        csr = matrix.tocsr()
        crow, col, values = (
            torch.tensor(array)
            for array in (csr.indptr, csr.indices, csr.data.astype(dtype, copy=False))
        )
    if len(crow) != matrix.shape[0] + 1:
        raise ValueError(f"matrix must have {matrix.shape[0] + 1} crow_indices, got {len(crow)}")
    indices = own_index(crow, "crow_indices"), own_index(col, "col_indices")
    return (*indices, values.double() if integral else values, int(matrix.shape[1])), integral


def rows_of(crow_indices: Tensor, entries: int) -> Tensor:
    return torch.repeat_interleave(crow_indices.diff().long(), output_size=entries)


def check_gradient_order(matrix: Tensor) -> None:
    """The backward of torch's compressed constructors assumes sorted, distinct entries."""
    if matrix.is_leaf or matrix.layout == torch.sparse_coo:
        return
    by_row = matrix.layout in (torch.sparse_csr, torch.sparse_bsr)
    offsets = matrix.crow_indices() if by_row else matrix.ccol_indices()
    index = matrix.col_indices() if by_row else matrix.row_indices()
    if ((index.diff() <= 0) & (rows_of(offsets, len(index)).diff() == 0)).any():
        raise RuntimeError(
            "matrix needs a gradient and has unsorted or repeated indices, for which torch gives "
            "its values the gradients of other entries. Use CsrMatrix.from_csr or from_coo"
        )
