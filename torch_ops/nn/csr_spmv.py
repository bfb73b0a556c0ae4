"""A linear layer with a sparse weight."""

from typing import Any

import torch
from torch import Tensor

from torch_ops._sparse_input import read_matrix
from torch_ops.nn._linear import LayerWeight, as_rows, on_nested, weight_and_bias
from torch_ops.nn._state import CheckedLayer

_FACTS = {
    "shape",
    "dtype",
    "device",
    "ndim",
    "is_cuda",
    "is_meta",
    "requires_grad",
    "size",
    "dim",
    "__repr__",
}


def _is_traced() -> bool:
    if torch.jit.is_scripting():
        return False
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


class SparseLinear(CheckedLayer):
    """`x @ weight.T + bias`, where only the entries of a fixed pattern are stored and trained.

    Args:
        weight: `[out_features, in_features]`, in any form that `CsrMatrix` takes. It gives the
            pattern and the first values. From integers and without a `dtype`, the layer is float64
            and takes an x of any float type.
        bias: whether to add a learned bias, which starts at 0.

    Attributes:
        values: `[nnz]`, the parameter, in CSR order.
        crow_indices, col_indices: the pattern, as buffers.
        bias: `[out_features]` or None
    """

    __jit_unused_properties__ = ("weight",)

    crow_indices: Tensor
    col_indices: Tensor

    def __init__(
        self,
        weight: Any,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        (crow, col, values, self.in_features), is_integral = read_matrix(weight)
        self._takes_any_type = is_integral and dtype is None
        self.out_features = len(crow) - 1
        self.values = torch.nn.Parameter(values.detach().to(device=device, dtype=dtype))
        self.bias = torch.nn.Parameter(self.values.new_zeros(self.out_features)) if bias else None
        self.register_buffer("crow_indices", crow.to(device))
        self.register_buffer("col_indices", col.to(device))
        torch.ops.torch_ops._csr_plan(
            self.crow_indices, self.col_indices, self.values.detach(), self.in_features
        )

    @classmethod
    def from_dense(
        cls, dense: torch.nn.Module | Tensor, bias: Tensor | None = None
    ) -> "SparseLinear":
        """From the entries that are not 0 of a weight, with its bias.

        An `nn.Linear`, or a `Conv1D` of transformers, gives both as its next call would use them.
        """
        if not isinstance(dense, Tensor):
            weight, own_bias = weight_and_bias(dense, "dense")
            return cls.from_dense(weight, own_bias if bias is None else bias).train(dense.training)
        layer = cls(dense, bias=bias is not None)
        if bias is not None and layer.bias is not None:
            if bias.shape != layer.bias.shape:
                raise RuntimeError(
                    f"bias must have shape [{layer.out_features}], got {list(bias.shape)}"
                )
            layer.bias.detach().copy_(bias.detach())
        return layer

    @property
    def weight(self) -> Tensor:
        """Stands for the weight in `F.linear` and in torch's transformer layers. It has no data."""
        return LayerWeight.of(self, self._hollow_weight())

    def _hollow_weight(self) -> Tensor:
        return self.values.new_full((), torch.nan).expand(self.out_features, self.in_features)

    def _plain_weight(self, function: Any) -> Tensor:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name not in _FACTS:
            raise RuntimeError(
                f"SparseLinear has no dense weight for {name}: call the layer, or use its values"
            )
        return self._hollow_weight().requires_grad_(self.values.requires_grad)

    def reset_parameters(self) -> None:
        """Draws as `nn.Linear` does, with each row's own number of entries as its fan in."""
        counts = self.crow_indices.diff()
        bounds = counts.clamp_min(1).rsqrt()
        self.values.detach().uniform_(-1, 1).mul_(bounds.repeat_interleave(counts))
        if self.bias is not None:
            self.bias.detach().uniform_(-1, 1).mul_(bounds)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, nnz={len(self.values)}, bias={self.bias is not None}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_takes_any_type": False} | state)

    def _encoding(self) -> tuple[str, ...]:
        return "values", "crow_indices", "col_indices"

    def _check_state(self, state: dict[str, Tensor]) -> None:
        crow, col = state["crow_indices"], state["col_indices"]
        like = col.new_empty((), dtype=torch.float32).expand(len(col))
        torch.ops.torch_ops._csr_plan(crow.to(col.device), col, like, self.in_features)

    def forward(self, x: Tensor) -> Tensor:
        """`[..., in_features]` to `[..., out_features]`."""
        return self._linear(x, self.bias)

    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if not torch.jit.is_scripting() and x.is_nested:
            return on_nested(self, x, bias)
        rows = as_rows(x, self.in_features)
        values: Tensor = self.values
        converts = self._takes_any_type and x.is_floating_point() and x.dtype != values.dtype
        if converts:
            rows = rows.to(torch.promote_types(x.dtype, torch.float32))
            values = values.to(rows.dtype)
        # A traced graph must serve any batch.
        is_single = not _is_traced() and rows.size(0) == 1
        if is_single and bias is not None and bias.dtype == values.dtype:
            out = self._product(values, rows.squeeze(0), bias)
        else:
            out = self._product(values, rows.t(), None).t().contiguous()
            out = out if bias is None else out + bias
        out = out.to(x.dtype) if converts else out
        return out.view(list(x.shape[:-1]) + [self.out_features])  # noqa: RUF005

    def _product(self, values: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
        # The buffers can be written to, so the pattern is not `fixed`: kernels read it as it is.
        return torch.ops.torch_ops._csr_product(
            self.crow_indices,
            self.col_indices,
            values,
            x,
            self.in_features,
            False,
            True,
            False,
            False,
            False,
            bias,
        )
