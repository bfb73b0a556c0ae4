"""A linear layer with a sparse weight."""

from typing import Any

import torch
from torch import Tensor

from torch_ops.csr_spmv import copied_parts


class SparseLinear(torch.nn.Module):
    """`x @ weight.T + bias`, where only the entries of a fixed pattern are stored and trained.

    Args:
        weight: `[out_features, in_features]`, in any form that `CsrMatrix` takes. It gives the
            pattern and the first values.
        bias: whether to add a learned bias, which starts at 0.

    Attributes:
        values: `[nnz]`, the parameter, in CSR order.
        crow_indices, col_indices: the pattern, as buffers.
        bias: `[out_features]` or None
    """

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
        crow, col, values, self.in_features = copied_parts(weight)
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
        cls, dense: torch.nn.Linear | Tensor, bias: Tensor | None = None
    ) -> "SparseLinear":
        """From the entries that are not 0 of a pruned `nn.Linear`, or of a weight and its bias."""
        if isinstance(dense, torch.nn.Linear):
            return cls.from_dense(dense.weight, dense.bias if bias is None else bias)
        layer = cls(dense.detach(), bias=bias is not None)
        if bias is not None and layer.bias is not None:
            layer.bias.detach().copy_(bias.detach())
        return layer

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

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        # Such a tensor has no version counter by which its plan could notice a new pattern.
        if self.col_indices.is_inference():
            self.col_indices = self.col_indices.clone()

    def forward(self, x: Tensor) -> Tensor:
        """`[..., in_features]` to `[..., out_features]`."""
        if x.dim() == 0 or x.size(-1) != self.in_features:
            raise RuntimeError(f"x must have shape [..., {self.in_features}], got {list(x.shape)}")
        rows = x.unsqueeze(0).flatten(0, -2)
        out = (
            torch.ops.torch_ops._csr_product(
                self.crow_indices,
                self.col_indices,
                self.values,
                rows.t(),
                self.in_features,
                False,
                True,
                False,
                False,
            )
            .t()
            .contiguous()
        )
        bias = self.bias
        if bias is not None:
            out = out + bias
        return out.view(list(x.shape[:-1]) + [self.out_features])  # noqa: RUF005
