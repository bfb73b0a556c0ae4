"""Products of sparse CSR matrices with dense vectors and matrices."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_ops import _sparse_input as inputs
from torch_ops._arguments import real
from torch_ops._sparse_input import followed_values, is_eager


def csr_spmv(
    crow_indices: Tensor, col_indices: Tensor, values: Tensor, x: Tensor, check: bool = True
) -> Tensor:
    """`A @ x` with no preparation. For many products with one structure, use `CsrMatrix`.

    Args:
        crow_indices: `[rows + 1]`, integers, rising from 0 to the number of entries.
        col_indices: `[entries]`, integers from 0 to n - 1. In any order, repeats included.
        values: `[entries]`, float32, float64, float16 or bfloat16, or integers.
        x: `[n]` or `[n, k]`, of that float type.
        check: whether bad structure raises, which waits for the GPU. If not, it gives NaN.

    Returns:
        `[rows]` or `[rows, k]`
    """
    return torch.ops.torch_ops.csr_spmv(crow_indices, col_indices, values, x, check)


def _absent() -> Tensor | None:
    """TorchScript takes an attribute's type from its first value, whatever the annotation."""
    return None


class CsrMatrix:
    """A sparse matrix that is checked and planned once, for `A @ x` and `A.T @ y`.

    The pattern is copied, and so are values that need no gradient. Values that do are read anew at
    each product, so the matrix follows their updates.

    Args:
        matrix: a 2-d torch tensor of any layout, or a SciPy sparse matrix. Integer values become
            float64, and take an x of any float type.
        dtype, device: of this matrix, by default those of the given one.
    """

    __jit_unused_properties__ = ("shape", "dtype", "device")
    __array_ufunc__ = None  # or NumPy would take it for a scalar

    def __init__(
        self,
        matrix: Any,
        dtype: Any = None,  # TorchScript cannot name these two types in a class
        device: Any = None,
        _parts: tuple[Tensor, Tensor, Tensor, int] | None = None,
        _transposed: bool = False,
    ) -> None:
        # These names are the pickle format. The plan travels with the tensors, and is never saved.
        self._transposed = _transposed
        self._fixed = False  # whether the pattern can never change
        self._constant = False  # whether the values cannot either
        self._order = _absent()  # where each entry is among the values that users give
        self._picks = _absent()  # where each entry is in _values, unless in CSR order
        self._like = _absent()  # of the type and device that _values are to be given
        self._single = _absent()  # integer values in float32
        crow, col, values, columns = self._read(matrix) if _parts is None else _parts
        self._crow_indices = crow
        self._col_indices = col
        self._values = values
        self._columns = columns
        if _parts is None:
            self._adopt(matrix, dtype, device)

    @staticmethod
    @torch.jit.unused
    def from_csr(
        crow_indices: Tensor, col_indices: Tensor, values: Tensor, shape: Any
    ) -> "CsrMatrix":
        """Differentiable in `values`. A row's columns may come in any order, and repeats add up."""
        rows, columns = inputs.checked_shape(shape)
        crow = inputs.own_index(crow_indices, "crow_indices")
        if crow.size(0) != rows + 1:
            raise ValueError(
                f"crow_indices must have shape [{rows + 1}] for {rows} rows, got {list(crow.shape)}"
            )
        matrix = CsrMatrix(
            None, None, None, (crow, inputs.own_index(col_indices, "col_indices"), values, columns)
        )
        return matrix._first_with(values)

    @staticmethod
    @torch.jit.unused
    def from_coo(rows: Tensor, columns: Tensor, values: Tensor, shape: Any) -> "CsrMatrix":
        """Differentiable in `values`. Entries may come in any order, and repeats add up."""
        height, width = inputs.checked_shape(shape)
        rows, columns = inputs.own_index(rows, "rows"), inputs.own_index(columns, "columns")
        if columns.shape != rows.shape:
            raise ValueError(
                f"columns must have shape {list(rows.shape)} like rows, got {list(columns.shape)}"
            )
        for name, index, size in (("rows", rows, height), ("columns", columns, width)):
            if (
                is_eager(index)
                and not index.is_meta
                and len(bad := ((index < 0) | (index >= size)).nonzero())
            ):
                first = int(bad[0])
                raise RuntimeError(
                    f"{name} must lie in [0, {size}), but {name}[{first}] is {int(index[first])}"
                )
        order = (rows.long() * width + columns).argsort(stable=True)
        crow = inputs.own_index(
            torch.ops.torch_ops._row_splits(rows[order], height, "rows"), "rows"
        )
        matrix = CsrMatrix(None, None, None, (crow, columns[order], values, width))
        matrix._order = inputs.own_index(order, "order")
        return matrix._first_with(values)

    @torch.jit.unused
    def _first_with(self, values: Tensor) -> "CsrMatrix":
        self._fix()
        matrix = self.with_values(values)
        matrix._plan()
        return matrix

    @torch.jit.unused
    def _read(self, matrix: Any) -> tuple[Tensor, Tensor, Tensor, int]:
        parts, is_integral = inputs.read_matrix(matrix)
        self._single = parts[2].float() if is_integral else None
        return parts

    @torch.jit.unused
    def _adopt(self, matrix: Any, dtype: Any, device: Any) -> None:
        self._fix()
        self._plan()
        self._constant = self._fixed and not getattr(matrix, "requires_grad", False)
        if getattr(matrix, "requires_grad", False):
            self._values = matrix
            if matrix.layout == torch.strided:
                rows = inputs.rows_of(self._crow_indices, self.nnz)
                self._picks = rows * self._columns + self._col_indices
            else:
                inputs.check_gradient_order(matrix)
        if dtype is not None or device is not None:
            vars(self).update(vars(self.to(dtype=dtype, device=device)))

    @torch.jit.unused
    def _fix(self) -> None:
        """For a pattern that was just copied."""
        self._fixed = is_eager(self._col_indices)
        for index in (self._crow_indices, self._col_indices) if self._fixed else ():
            # As torch._dynamo.mark_static_address does, which takes seconds to import. A compiler's
            # CUDA graph then reads these very tensors, with their plan, and not copies of them.
            index._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]

    @torch.jit.unused
    def _plan(self) -> None:
        if self._fixed:
            like = self._values
            if like.requires_grad or self._picks is not None or self._like is not None:
                like = torch.empty((), dtype=self.dtype, device=self.device).expand(self.nnz)
            torch.ops.torch_ops._csr_plan(
                self._crow_indices, self._col_indices, like, self._columns, True
            )

    @torch.jit.unused
    def __setstate__(self, state: Any) -> None:
        vars(self).update({"_order": None, "_picks": None, "_like": None, "_single": None} | state)
        self._fix()
        self._plan()

    def _with(self, values: Tensor, transposed: bool) -> "CsrMatrix":
        matrix = CsrMatrix(
            None,
            None,
            None,
            (self._crow_indices, self._col_indices, values, self._columns),
            transposed,
        )
        matrix._fixed = self._fixed
        matrix._order = self._order
        return matrix

    def _current_values(self) -> Tensor:
        """In CSR order."""
        values, picks, like = self._values, self._picks, self._like
        if not torch.jit.is_scripting() and values.dim() == 2:
            values = followed_values(values, self._crow_indices, self._col_indices, picks)
        elif picks is not None:
            values = values.flatten().index_select(0, picks.to(values.device))
        return values if like is None else values.to(like.device, like.dtype)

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
        return self._col_indices.size(0)

    @property
    def dtype(self) -> torch.dtype:
        """Of the values."""
        return (self._values if self._like is None else self._like).dtype

    @property
    def device(self) -> torch.device:
        """Of the values and the structure."""
        return (self._values if self._like is None else self._like).device

    @property
    def T(self) -> "CsrMatrix":
        """The transpose. It shares this matrix's memory, and is planned at its first product."""
        return self._view(not self._transposed)

    def _view(self, transposed: bool) -> "CsrMatrix":
        view = self._with(self._values, transposed)
        view._constant = self._constant
        view._picks = self._picks
        view._like = self._like
        view._single = self._single
        return view

    def _product(self, values: Tensor, x: Tensor) -> Tensor:
        return torch.ops.torch_ops._csr_product(
            self._crow_indices,
            self._col_indices,
            values,
            x,
            self._columns,
            self._transposed,
            True,
            self._constant,
            False,
            self._fixed,
        )

    def matmul(self, x: Tensor) -> Tensor:
        """`A @ x`, for x of shape `[n]` or `[..., n, k]`.

        TorchScript and `torch.compile(fullgraph=True)` know `@` only for tensors, and need this.
        """
        if x.dim() <= 2:
            return self._times(x)
        columns = x.movedim(-2, 0)
        shape = [self.size(0)] + list(columns.shape[1:])  # noqa: RUF005
        return self._times(columns.flatten(1)).reshape(shape).movedim(0, -2)

    def rmatmul(self, x: Tensor) -> Tensor:
        """`x @ A`, for x of shape `[..., rows]`."""
        if x.dim() == 0 or x.size(-1) != self.size(0):
            raise RuntimeError(f"x must have shape [..., {self.size(0)}], got {list(x.shape)}")
        if x.dim() == 1:
            return self.T._times(x)
        shape = list(x.shape[:-1]) + [self.size(1)]  # noqa: RUF005
        return self.T._times(x.flatten(0, -2).t()).t().reshape(shape)

    def _times(self, x: Tensor) -> Tensor:
        single = self._single
        if single is not None and x.is_floating_point() and x.dtype != torch.float64:
            return self._product(single, x.float()).to(x.dtype)
        return self._product(self._current_values(), x)

    def __matmul__(self, x: Tensor) -> Tensor:
        return self.matmul(x)

    def __rmatmul__(self, x: Tensor) -> Tensor:
        return self.rmatmul(x)

    def matmul_into(self, y: Tensor, x: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
        """Sets y to `alpha * A @ x + beta * y`, and returns it. With a beta of 0, y is not read.

        It has no gradient.
        """
        if not torch.jit.is_scripting():
            alpha, beta = real(alpha, "alpha"), real(beta, "beta")
            # A compiler refuses an output that is also an input, and would fix the two numbers.
            if torch.compiler.is_compiling():
                return self._combine(y, x, alpha, beta)
        if self._single is not None and x.dtype != torch.float64:
            return self._combine(y, x, alpha, beta)
        torch.ops.torch_ops._csr_product_into(
            y,
            self._crow_indices,
            self._col_indices,
            self._current_values(),
            x,
            self._columns,
            self._transposed,
            self._constant,
            alpha,
            beta,
            self._fixed,
        )
        return y

    def _combine(self, y: Tensor, x: Tensor, alpha: float, beta: float) -> Tensor:
        product = self.matmul(x)
        if y.shape != product.shape or y.dtype != x.dtype:
            raise RuntimeError(
                f"y must have shape {list(product.shape)} and the dtype of x, "
                f"got {list(y.shape)} and {y.dtype}"
            )
        return y.copy_(product * alpha if beta == 0 else product * alpha + y * beta)

    def with_values(self, values: Tensor) -> "CsrMatrix":
        """The same structure and plan with other values, `[nnz]`, in which it is differentiable.

        They are in the order given to `from_csr` or `from_coo`, and otherwise in the CSR order of
        the matrix as it was made, also for `A.T`.
        """
        if values.dim() != 1 or values.size(0) != self.nnz:
            raise ValueError(f"values must have shape [{self.nnz}], got {list(values.shape)}")
        matrix = self._with(values, self._transposed)
        order = self._order
        if values.requires_grad:
            matrix._picks = order
        else:
            own = values if values.is_floating_point() or values.is_complex() else values.double()
            matrix._values = (
                own.clone() if order is None else own.index_select(0, order.to(own.device))
            )
            if own.dtype != values.dtype:
                matrix._single = matrix._values.float()
        if not torch.jit.is_scripting():
            matrix._constant = self._fixed and not values.requires_grad and is_eager(values)
        return matrix

    @torch.jit.unused
    def _in_csr_order(self, entries: Tensor) -> Tensor:
        """A copy, also of the transpose's."""
        return (
            entries[self._col_indices.argsort(stable=True)] if self._transposed else entries.clone()
        )

    @torch.jit.unused
    def crow_indices(self) -> Tensor:
        """`[rows + 1]`, int64. This and the next two are copies, in CSR order."""
        if not self._transposed:
            return self._crow_indices.to(torch.int64, copy=True)
        rows = self._col_indices.sort().values.long()
        return torch.searchsorted(rows, torch.arange(self.size(0) + 1, device=rows.device))

    @torch.jit.unused
    def col_indices(self) -> Tensor:
        """`[nnz]`, int64."""
        if not self._transposed:
            return self._col_indices.to(torch.int64, copy=True)
        return self._in_csr_order(inputs.rows_of(self._crow_indices, self.nnz))

    @torch.jit.unused
    def values(self) -> Tensor:
        """`[nnz]`, differentiable."""
        return self._in_csr_order(self._current_values())

    @torch.jit.unused
    def diagonal(self) -> Tensor:
        """`[min(rows, columns)]`, differentiable. Repeated entries add up."""
        rows = inputs.rows_of(self._crow_indices, self.nnz)
        values = self._current_values().where(rows == self._col_indices, 0)
        ones = values.new_ones(self._columns)
        return csr_spmv(self._crow_indices, self._col_indices, values, ones, False)[
            : min(self.shape)
        ]

    @torch.jit.unused
    def to_linear_operator(self) -> Any:
        """For SciPy's solvers. Each product copies its NumPy arrays to the device and back."""
        from scipy.sparse.linalg import LinearOperator

        wide = torch.promote_types(self.dtype, torch.float32)

        @torch.no_grad()
        def product(matrix: CsrMatrix, x: Any) -> Any:
            if x.dtype.kind == "c":
                return product(matrix, x.real) + 1j * product(matrix, x.imag)
            return (
                (matrix @ torch.tensor(x.copy(), dtype=self.dtype, device=self.device))
                .to("cpu", wide)
                .numpy()
            )

        forward, back = partial(product, self), partial(product, self.T)
        return LinearOperator(
            tuple(self.shape), forward, back, forward, str(wide).removeprefix("torch."), back
        )

    @torch.jit.unused
    def to(self, *args: Any, **kwargs: Any) -> "CsrMatrix":
        """The matrix on another device or in another float type; the arguments of `Tensor.to`."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        matrix = self._view(self._transposed)
        if like.device != self._col_indices.device:
            matrix._crow_indices = self._crow_indices.to(like.device)
            matrix._col_indices = self._col_indices.to(like.device)
            matrix._order = None if self._order is None else self._order.to(like.device)
            matrix._fix()
        if self._values.requires_grad or self._picks is not None or self._like is not None:
            matrix._like = like
        else:
            matrix._values = self._values.to(like)
            matrix._constant &= matrix._fixed and is_eager(like)
        keeps_integers = self._single is not None and like.dtype == torch.float64
        matrix._single = matrix._values.float() if keeps_integers else None
        if matrix._col_indices is not self._col_indices:
            matrix._plan()
        return matrix

    @torch.jit.unused
    def __repr__(self) -> str:
        shape = f"{self.size(0)} x {self.size(1)}"
        return f"CsrMatrix({shape}, nnz={self.nnz}, dtype={self.dtype}, device={self.device})"


torch.serialization.add_safe_globals([CsrMatrix])
