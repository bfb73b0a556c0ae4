"""Quantizing all linear layers of a model."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

import torch

from torch_ops._weight_readers import layers_that_are_read
from torch_ops.nn.quantized import QuantizedLinear, checked_format


@dataclass
class QuantizationReport:
    """What `quantize_model` did. Layers go by name, and bytes count parameters and buffers."""

    bytes_before: int
    bytes_after: int = 0
    quantized: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # each with the reason

    @property
    def bytes_saved(self) -> int:
        return self.bytes_before - self.bytes_after

    def __str__(self) -> str:
        sizes = f"{self.bytes_before / 1e6:,.1f} MB to {self.bytes_after / 1e6:,.1f} MB"
        lines = [f"left {name}: {reason}" for name, reason in self.skipped.items()]
        return "\n".join([f"quantized {len(self.quantized)} layers, from {sizes}", *lines])


def quantize_model(
    model: torch.nn.Module,
    bits: int = 8,
    group_size: int | None = None,
    activations: str = "float",
    zero_points: bool | None = None,
    skip: Collection[str] = (),
) -> QuantizationReport:
    """Swaps each `nn.Linear`, and each `Conv1D` of transformers, for a `QuantizedLinear`, in place.

    It leaves a layer whose parameters are tied to another's, whose weight another module's
    `forward` reads, or which `QuantizedLinear.from_float` refuses.

    Args:
        bits, activations: see `QuantizedLinear`.
        group_size: likewise, but by default 32 for 4 bits.
        zero_points: by default only for 4 bits.
        skip: names of modules to leave, with all that they hold.
    """
    if _is_linear(model):
        raise TypeError(
            "model must hold its linear layers. For one, use QuantizedLinear.from_float"
        )
    group_size = 32 if group_size is None and bits == 4 else group_size
    checked_format(bits, group_size, activations)
    has_zero_points = bits == 4 if zero_points is None else zero_points
    report = QuantizationReport(_bytes_of(model))
    # By name from here on, so that each float layer is freed as soon as it is swapped.
    for names, reason in _candidates(model, [skip] if isinstance(skip, str) else skip):
        if reason is not None:
            report.skipped[names[0]] = reason
            continue
        try:
            layer = QuantizedLinear.from_float(
                model.get_submodule(names[0]), bits, group_size, activations, has_zero_points
            )
        except TypeError as refusal:
            report.skipped[names[0]] = str(refusal).split(". ")[0]
            continue
        for name in names:
            model.set_submodule(name, layer)
        report.quantized.append(names[0])
    report.bytes_after = _bytes_of(model)
    return report


def _is_linear(module: torch.nn.Module) -> bool:
    kinds = {(kind.__module__, kind.__name__) for kind in type(module).__mro__}
    return isinstance(module, torch.nn.Linear) or ("transformers.pytorch_utils", "Conv1D") in kinds


def _own_tensors(module: torch.nn.Module) -> list[torch.Tensor]:
    tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    return [x for x in tensors if x.layout == torch.strided and not torch.nn.parameter.is_lazy(x)]


def _memory_of(tensor: torch.Tensor) -> object:
    """The same for tied tensors, but not for parts of one flat buffer."""
    return (
        id(tensor) if tensor.is_meta or not tensor.numel() else (tensor.device, tensor.data_ptr())
    )


def _bytes_of(model: torch.nn.Module) -> int:
    return sum({_memory_of(x): x.nbytes for m in model.modules() for x in _own_tensors(m)}.values())


def _candidates(
    model: torch.nn.Module, skip: Collection[str]
) -> list[tuple[list[str], str | None]]:
    """All names of each linear layer, and any reason to leave it."""
    modules = dict(model.named_modules(remove_duplicate=False))
    if unknown := [name for name in skip if name not in modules]:
        raise ValueError(f"skip must hold names of the model's modules, got {unknown}")
    names = defaultdict(list)
    for name, module in modules.items():
        if _is_linear(module):
            names[module].append(name)
    unwanted = {inner for name in skip for inner in modules[name].modules()}
    owners = Counter(_memory_of(x) for module in model.modules() for x in _own_tensors(module))
    read = layers_that_are_read(model)

    def reason(layer: torch.nn.Module) -> str | None:
        if layer in unwanted:
            return "it is in skip"
        if any(owners[_memory_of(x)] > 1 for part in layer.modules() for x in _own_tensors(part)):
            return "its parameters are tied to another module's"
        return "another module reads its weight" if layer in read else None

    return [(its_names, reason(layer)) for layer, its_names in names.items()]
