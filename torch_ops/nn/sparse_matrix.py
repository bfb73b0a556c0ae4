"""A constant `CsrMatrix` as a part of a module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ops.csr_spmv import CsrMatrix

_NAMES = ("crow_indices", "col_indices", "values", "shape")


class SparseMatrix(torch.nn.Module):
    """Holds a planned matrix, which moves with the module and is in its state dict.

    Args:
        matrix: a `CsrMatrix`, or anything that one takes. Its values are copied, and not trained.

    Attributes:
        matrix: the `CsrMatrix`. Loading a state replaces it by one of that shape, with any pattern.
    """

    def __init__(self, matrix: Any) -> None:
        super().__init__()
        given = matrix if isinstance(matrix, CsrMatrix) else CsrMatrix(matrix)
        self.matrix = CsrMatrix.from_csr(
            given.crow_indices(), given.col_indices(), given.values().detach(), given.shape
        )

    def forward(self, x: Tensor) -> Tensor:
        """`matrix @ x`"""
        return self.matrix.matmul(x)

    def extra_repr(self) -> str:
        return repr(self.matrix)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        self.matrix = self.matrix.to(
            fn(torch.empty(0, dtype=self.matrix.dtype, device=self.matrix.device))
        )
        return super()._apply(fn, *args, **kwargs)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        m = self.matrix
        parts = m.crow_indices(), m.col_indices(), m.values(), torch.tensor(m.shape)
        destination.update({prefix + name: x for name, x in zip(_NAMES, parts, strict=True)})

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        *args: Any,
    ) -> None:
        keys = [prefix + name for name in _NAMES]
        others = {key: x for key, x in state_dict.items() if key not in keys}
        super()._load_from_state_dict(others, prefix, local_metadata, strict, missing_keys, *args)
        missing = [key for key in keys if key not in state_dict]
        if missing == keys:
            missing_keys += keys
            return
        if missing:
            raise RuntimeError(f"the state dict does not fit SparseMatrix: it lacks {missing}")
        old, (crow, col, values, shape) = self.matrix, (state_dict[key] for key in keys)
        if shape.tolist() != list(old.shape):
            raise RuntimeError(
                f"the state dict does not fit SparseMatrix: it has shape {shape.tolist()}, "
                f"where the layer has {list(old.shape)}"
            )
        self.matrix = CsrMatrix.from_csr(
            crow.to(old.device),
            col.to(old.device),
            values.detach().to(old.device, old.dtype),
            old.shape,
        )
