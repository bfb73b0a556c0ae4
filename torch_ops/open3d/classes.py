"""Open3D's ragged tensor."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torch_ops.open3d._arguments import check_shape
from torch_ops.open3d._missing import missing

__all__ = ["RaggedTensor"]
__getattr__ = missing(__name__, __all__)


def _elementwise(function: Callable[[Tensor, Any], Tensor]) -> Callable[..., "RaggedTensor"]:
    def method(self: "RaggedTensor", other: Any) -> "RaggedTensor":
        if isinstance(other, RaggedTensor):
            if not torch.equal(self.row_splits, other.row_splits.to(self.row_splits.device)):
                raise ValueError("both ragged tensors must have the same row_splits")
            other = other.values
        return RaggedTensor(function(self.values, other), self.row_splits)

    return method


class RaggedTensor:
    """Rows of different lengths: row i is `values[row_splits[i]:row_splits[i + 1]]`.

    Make one with `from_row_splits`. Arithmetic acts on the values.
    """

    def __init__(self, values: Tensor, row_splits: Tensor) -> None:
        self.values = values
        self.row_splits = row_splits

    @classmethod
    def from_row_splits(
        cls, values: Any, row_splits: Any, validate: bool = True, copy: bool = True
    ) -> "RaggedTensor":
        """From tensors, arrays or lists. The row splits go to the device of the values."""
        values = values if isinstance(values, Tensor) else torch.as_tensor(values)
        row_splits = torch.as_tensor(row_splits, device=values.device)
        if validate:
            check_shape("row_splits", row_splits, "rows + 1")
            if row_splits.dtype not in (torch.int32, torch.int64):
                raise RuntimeError(f"row_splits must have dtype int64, got {row_splits.dtype}")
            ends = row_splits[:1].tolist() + row_splits[-1:].tolist()
            if ends != [0, len(values)] or (row_splits.diff() < 0).any():
                raise RuntimeError(
                    f"row_splits must rise from 0 to {len(values)}, got {row_splits}"
                )
        ragged = cls(values, row_splits.long())
        return ragged.clone() if copy else ragged

    @property
    def dtype(self) -> torch.dtype:
        """Of the values."""
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        """Of the values."""
        return self.values.device

    @property
    def shape(self) -> list[int | None]:
        """The ragged axis is None."""
        return [len(self), None, *self.values.shape[1:]]

    @property
    def requires_grad(self) -> bool:
        """Of the values."""
        return self.values.requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.values.requires_grad = wanted

    def clone(self) -> "RaggedTensor":
        """A copy that gradients flow through."""
        return RaggedTensor(self.values.clone(), self.row_splits.clone())

    def to_list(self) -> list[Tensor]:
        """The rows."""
        return list(self.values.split(self.row_splits.diff().tolist())) if len(self) > 0 else []

    def __len__(self) -> int:
        return len(self.row_splits) - 1

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.to_list())

    def __getitem__(self, row: int) -> Tensor:
        row = range(len(self))[row]
        return self.values[self.row_splits[row] : self.row_splits[row + 1]]

    def __repr__(self) -> str:
        return f"RaggedTensor(values={self.values}, row_splits={self.row_splits})"

    __add__, __iadd__ = _elementwise(operator.add), _elementwise(operator.iadd)
    __sub__, __isub__ = _elementwise(operator.sub), _elementwise(operator.isub)
    __mul__, __imul__ = _elementwise(operator.mul), _elementwise(operator.imul)
    __truediv__, __itruediv__ = _elementwise(operator.truediv), _elementwise(operator.itruediv)
    __floordiv__, __ifloordiv__ = _elementwise(operator.floordiv), _elementwise(operator.ifloordiv)


def unpacked(
    cloud: Tensor | RaggedTensor, row_splits: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """The values and row splits of a layer's argument."""
    if (
        isinstance(cloud, RaggedTensor)
        and row_splits is not None
        and not torch.equal(row_splits.cpu(), cloud.row_splits.cpu())
    ):
        raise RuntimeError(
            "a RaggedTensor brings its own row splits, but others were given beside it"
        )
    return (
        (cloud.values, cloud.row_splits) if isinstance(cloud, RaggedTensor) else (cloud, row_splits)
    )
