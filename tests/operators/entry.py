"""What test_contract.py needs to know of an operator, and helpers for saying it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import references
import torch

ops = torch.ops.torch_ops
FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


@dataclass
class Operator:
    name: str
    # size -> the inputs by name, as float64 or integer CPU tensors. Sizes 0 and 1 are used.
    sample: Callable
    # Inputs -> outputs, of which the first is the differentiable one. TorchScript must compile it.
    call: Callable
    reference: Callable
    # Inputs -> a torch.ops operator and its arguments.
    raw: Callable
    # An expected message -> the inputs to replace, given the good ones. raw and call must raise.
    bad: dict[str, Callable]
    # The inputs whose type may be 16 bits beside float32 ones; they have gradients of any order,
    # and a NaN in the first one must stay with its own outputs.
    payload: tuple[str, ...] = ()
    dtypes: tuple[torch.dtype, ...] = FLOATS
    # length -> inputs with a sum of about that many positive terms, forward or backward.
    long_sum: Callable | None = None
    # Whether the outputs' sizes follow from the inputs' sizes.
    static: bool = True
    differentiable: bool = True
    # Whether autocast runs it in 16 bits. Otherwise float32 stays float32.
    autocasts: bool = False
    # Puts outputs whose order is unspecified into the reference's order.
    canonical: Callable = lambda *outputs: outputs
    # Ways to break the inputs' data that, with check=False, give NaN and do no harm.
    unchecked: list[Callable] = field(default_factory=list)


def rand(*shape):
    return torch.rand(shape, dtype=torch.float64)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def changed(name, position, value):
    def change(inputs):
        tensor = inputs[name].clone()
        tensor[position] = value
        return {name: tensor}

    return change


def ragged(rows):
    """Row splits with short, long and empty rows."""
    return references.splits_of([(3, 0, 1, 11, 2)[i % 5] for i in range(rows)])


BROKEN_SPLITS = {
    r"row_splits\[0\] is 1": changed("row_splits", 0, 1),
    r"row_splits\[2\] is -7": changed("row_splits", 2, -7),
    r"row_splits\[3\] is 1000000000": changed("row_splits", 3, 10**9),
}
