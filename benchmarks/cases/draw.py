"""What a case is, and how it draws its shapes, types and layouts."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from harness import Call, dimensions
from torch import Tensor

T = TypeVar("T")

TORCH = "plain torch"
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, torch.float32, torch.float64, *HALVES)
LAYOUTS = ("contiguous", "contiguous", "transposed", "sliced")


@dataclass
class Case:
    """A call of ours, and its twins: the same result as a user would get it from plain torch."""

    ours: Call
    twins: dict[str, Call]
    leaves: tuple[Tensor, ...] = ()  # what the backward is to; without any there is no such row
    reads: tuple[Tensor, ...] = ()  # the inputs of one pass over memory, which is held to a copy
    checked: Call | None = None  # ours with the check that waits for the GPU
    waits: bool = False  # ours has such a check that cannot be left out, so its peers wait too
    twin_leaves: tuple[Tensor, ...] = ()
    backward_twins: dict[str, Call] = field(default_factory=dict)
    view: Callable[[Any], Any] = lambda result: result  # the part of both results that must agree
    dtype: torch.dtype = torch.float32  # in which either side rounds
    tolerance: float = 0  # where the two differ by more than that rounding

    @property
    def rounding(self) -> float:
        return 0.05 if self.dtype in HALVES else 1e-3


class Draw:
    """The choices of one case. Those worth knowing are noted, and describe its rows."""

    def __init__(self, name: str, size: int, device: str, seed: int) -> None:
        self.name, self.device = name, device
        self.random = random.Random(f"{seed} {name} {size}")
        self.size = self.between(size // 2, size)
        self.notes: list[object] = []
        torch.manual_seed(self.random.getrandbits(32))

    def note(self, *things: object) -> None:
        self.notes.extend(things)

    def between(self, low: float, high: float) -> int:
        """Evenly in the logarithm, and `high` if that is the lower."""
        high = max(1, high)
        low = min(low, high)
        return round(low * (high / low) ** self.random.random())

    def pick(self, *options: T) -> T:
        return self.random.choice(options)

    def noted(self, *options: T) -> T:
        choice = self.pick(*options)
        self.note(choice)
        return choice

    def flag(self, note: str) -> bool:
        """True one time in three."""
        if is_set := self.pick(True, False, False):
            self.note(note)
        return is_set

    def matmul_type(self) -> torch.dtype:
        """Few processors multiply float16 matrices, and torch's fallback would eat the budget."""
        return self.noted(*(t for t in FLOATS if self.device == "cuda" or t != torch.float16))

    def shape(self, *sizes: int) -> tuple[int, ...]:
        self.note(dimensions(*sizes))
        return sizes

    def matrix_shape(self, multiple: int = 1) -> tuple[int, ...]:
        """Rows are a multiple of `multiple` long, and half the time of 128."""
        step = self.pick(multiple, 128)
        width = -(-self.between(8, min(self.size, 16384)) // step) * step
        return self.shape(max(1, self.size // width), width)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device)

    def integers(
        self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int64
    ) -> Tensor:
        return torch.randint(low, high, shape, dtype=dtype, device=self.device)

    def arange(self, *bounds: int) -> Tensor:
        return torch.arange(*bounds, device=self.device)

    def row_splits(self, rows: int, mean: int) -> Tensor:
        """Of uneven rows, none of them empty."""
        lengths = self.integers(1, 2 * mean, rows)
        return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))

    def laid_out(self, tensor: Tensor, layouts: tuple[str, ...] = LAYOUTS) -> Tensor:
        """The same values in a drawn layout. Floats become leaves."""
        layout = self.pick(*layouts)
        if layout == "transposed" and tensor.dim() > 1:
            tensor = tensor.mT.contiguous().mT
        elif layout == "channels last":
            tensor = tensor.movedim(-3, -1).contiguous().movedim(-1, -3)
        elif layout == "sliced":
            wider = tensor.new_zeros(*tensor.shape[:-1], tensor.size(-1) + 3)
            tensor = wider[..., 1:-2].copy_(tensor)
        if not tensor.is_contiguous() or tensor.storage_offset():
            self.note(layout)
        return tensor.detach().requires_grad_(tensor.is_floating_point())


Builder = Callable[[Draw], Case]
CASES: dict[str, tuple[str, Builder]] = {}


def case(*names: str) -> Callable[[Builder], Builder]:
    """Registers a builder under each name: a public one, and after a space any variant of it."""

    def register(builder: Builder) -> Builder:
        CASES.update(dict.fromkeys(names, (builder.__module__.rpartition(".")[2], builder)))
        return builder

    return register


def floats_of(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor for tensor in tensors if tensor.requires_grad)


def rows_of(row_splits: Tensor, entries: int) -> Tensor:
    return torch.repeat_interleave(row_splits.diff().long(), output_size=entries)


def splits_of(sorted_rows: Tensor, count: int) -> Tensor:
    return torch.searchsorted(sorted_rows, torch.arange(count + 1, device=sorted_rows.device))
