"""Products of sparse CSR matrices with dense vectors and matrices."""

from typing import Any

import torch
from torch import Tensor


def csr_spmv(
    crow_indices: Tensor, col_indices: Tensor, values: Tensor, x: Tensor, check: bool = True
) -> Tensor:
    """`A @ x` with no preparation. For many products with one structure, use `CsrMatrix`.

    Args:
        crow_indices: `[rows + 1]`, int32 or int64, rising from 0 to the number of entries.
        col_indices: `[entries]`, int32 or int64, from 0 to n - 1. In any order, repeats included.
        values: `[entries]`, float32, float64, float16 or bfloat16.
        x: `[n]` or `[n, k]`, of that type.
        check: whether bad structure raises, which waits for the GPU. If not, it gives NaN.

    Returns:
        `[rows]` or `[rows, k]`
    """
    return torch.ops.torch_ops.csr_spmv(crow_indices, col_indices, values, x, check)


def _narrowed(index: Tensor) -> Tensor:
    """A copy, in int32 unless that would change it."""
    narrow = index.to(torch.int32, copy=True, memory_format=torch.contiguous_format)
    fits = index.is_meta or index.dtype == torch.int32 or torch.equal(narrow, index)
    return narrow if fits else index.clone(memory_format=torch.contiguous_format)


@torch.jit.unused
def copied_parts(matrix: Any) -> tuple[Tensor, Tensor, Tensor, int]:
    """Offsets, columns and values that share no memory with the matrix, and its width."""
    if not isinstance(matrix, Tensor) and not hasattr(matrix, "tocsr"):
        raise TypeError(f"matrix must be a tensor or a SciPy matrix, got {type(matrix).__name__}")
    if matrix.ndim != 2:
        raise ValueError(f"matrix must have two axes, got shape {list(matrix.shape)}")
    if isinstance(matrix, Tensor):
        csr = matrix if matrix.layout == torch.sparse_csr else matrix.to_sparse_csr()
        crow, col, values = csr.crow_indices(), csr.col_indices(), csr.values().clone()
    else:
        csr = matrix.tocsr()
        crow, col, values = (torch.tensor(array) for array in (csr.indptr, csr.indices, csr.data))
    if len(crow) != matrix.shape[0] + 1:
        raise ValueError(f"matrix must have {matrix.shape[0] + 1} crow_indices, got {len(crow)}")
    if not values.is_floating_point() and not values.is_complex():
        values = values.double()
    return _narrowed(crow), _narrowed(col), values, matrix.shape[1]


@torch.jit.unused
def _is_eager(values: Tensor) -> bool:
    """A compiler may use the memory of its results again, and a CUDA graph refills it."""
    if torch.compiler.is_compiling():
        return False
    return not (values.is_cuda and torch.cuda.is_current_stream_capturing())


class CsrMatrix:
    """A sparse matrix that is checked and planned once, for `A @ x` and `A.T @ y`.

    Args:
        matrix: a 2-d torch tensor of any layout, or a SciPy sparse matrix. It is copied. Integer
            values become float64.
    """

    __jit_unused_properties__ = ("shape", "dtype", "device")

    def __init__(
        self,
        matrix: Any,
        _parts: tuple[Tensor, Tensor, Tensor, int] | None = None,
        _transposed: bool = False,
    ) -> None:
        crow, col, values, columns = copied_parts(matrix) if _parts is None else _parts
        # These names are the pickle format. The plan travels with the tensors, and is never saved.
        self._crow_indices = crow
        self._col_indices = col
        self._values = values
        self._columns = columns
        self._transposed = _transposed
        self._constant = False  # whether the values can never change
        if _parts is None:
            self._settle()

    @torch.jit.unused
    def _settle(self) -> None:
        self._constant = _is_eager(self._values)
        if self._constant:
            ops = torch.ops.torch_ops
            ops._csr_plan(self._crow_indices, self._col_indices, self._values, self._columns)

    def _with(self, values: Tensor, transposed: bool) -> "CsrMatrix":
        parts = (self._crow_indices, self._col_indices, values, self._columns)
        return CsrMatrix(None, parts, transposed)

    @property
    def shape(self) -> torch.Size:
        """Rows and columns."""
        return torch.Size([self.size(0), self.size(1)])

    def size(self, dim: int) -> int:
        """`shape[dim]`, also in TorchScript."""
        rows = self._crow_indices.size(0) - 1
        return ([self._columns, rows] if self._transposed else [rows, self._columns])[dim]

    @property
    def nnz(self) -> int:
        """The number of stored entries."""
        return self._values.size(0)

    @property
    def dtype(self) -> torch.dtype:
        """Of the values."""
        return self._values.dtype

    @property
    def device(self) -> torch.device:
        """Of the values and the structure."""
        return self._values.device

    @property
    def T(self) -> "CsrMatrix":
        """The transpose. It shares this matrix's memory, and is planned at its first product."""
        transpose = self._with(self._values, not self._transposed)
        transpose._constant = self._constant
        return transpose

    def matmul(self, x: Tensor) -> Tensor:
        """`A @ x`, for x of shape `[n]` or `[n, k]`.

        TorchScript and `torch.compile(fullgraph=True)` know `@` only for tensors, and need this.
        """
        return torch.ops.torch_ops._csr_product(
            self._crow_indices,
            self._col_indices,
            self._values,
            x,
            self._columns,
            self._transposed,
            True,
            self._constant,
            False,
        )

    def __matmul__(self, x: Tensor) -> Tensor:
        return self.matmul(x)

    def matmul_into(self, y: Tensor, x: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
        """Sets y to `alpha * A @ x + beta * y`, and returns it. With a beta of 0, y is not read.

        It has no gradient.
        """
        torch.ops.torch_ops._csr_product_into(
            y,
            self._crow_indices,
            self._col_indices,
            self._values,
            x,
            self._columns,
            self._transposed,
            self._constant,
            alpha,
            beta,
        )
        return y

    def with_values(self, values: Tensor) -> "CsrMatrix":
        """The same structure and plan with a differentiable copy of `values`, `[nnz]`.

        They are in the CSR order of the matrix as it was made, also for `A.T`.
        """
        if values.dim() != 1 or values.size(0) != self.nnz:
            raise ValueError(f"values must have shape [{self.nnz}], got {list(values.shape)}")
        matrix = self._with(values.clone(), self._transposed)
        if not torch.jit.is_scripting():
            matrix._settle()
        return matrix

    @torch.jit.unused
    def to(self, *args: Any, **kwargs: Any) -> "CsrMatrix":
        """The matrix on another device or in another float type; the arguments of `Tensor.to`."""
        values = self._values.to(*args, **kwargs)
        crow, col = self._crow_indices.to(values.device), self._col_indices.to(values.device)
        matrix = CsrMatrix(None, (crow, col, values, self._columns), self._transposed)
        matrix._settle()
        matrix._constant &= self._constant or values is not self._values
        return matrix

    @torch.jit.unused
    def __repr__(self) -> str:
        shape = f"{self.size(0)} x {self.size(1)}"
        return f"CsrMatrix({shape}, nnz={self.nnz}, dtype={self.dtype}, device={self.device})"


torch.serialization.add_safe_globals([CsrMatrix])
