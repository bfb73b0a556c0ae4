"""Which of a model's layers have their `weight` read by another module, from the modules' bytecode.

Such code would take a quantized layer's integers for floats, or cast its input to their type.
"""

import dis
import inspect
from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import Any

import torch

Path = (
    tuple[str, ...] | None
)  # the attributes from `self` to a layer; None where the code hides them

_CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)
# These read weights only to choose a fused path, which a quantized layer turns off.
_HARMLESS = (torch.nn.TransformerEncoderLayer, torch.nn.TransformerEncoder)


def layers_that_are_read(model: torch.nn.Module) -> set[torch.nn.Module]:
    found: set[torch.nn.Module] = set()
    for parent in model.modules():
        kind: type = type(parent)
        for path in _paths(kind):
            if path is None:
                found.update(_own_layers(parent))
                continue
            layer: Any = parent
            for name in path:
                layer = getattr(layer, name, None)
            if isinstance(layer, torch.nn.Module) and layer is not parent:
                found.add(layer)
    return found


def _own_layers(parent: torch.nn.Module) -> Iterator[torch.nn.Module]:
    for child in parent.children():
        yield from _own_layers(child) if isinstance(child, _CONTAINERS) else [child]


@cache
def _paths(kind: type) -> frozenset[Path]:
    """Over `forward`, and the methods and the functions of the same file that it can reach."""
    paths: set[Path] = set()
    bases = [base for base in kind.__mro__ if base not in (torch.nn.Module, object, *_HARMLESS)]
    seen: set[Any] = set()

    def visit_method(name: str) -> None:
        for base in bases:
            member = vars(base).get(name)
            visit(
                getattr(member, "fget", getattr(member, "__func__", member)),
                inspect.isfunction(member) or isinstance(member, property),
            )

    def visit(function: Any, has_self: bool) -> None:
        if not inspect.isfunction(function) or (function := inspect.unwrap(function)) in seen:
            return
        seen.add(function)
        outer = function.__code__
        own = outer.co_varnames[0] if has_self and outer.co_argcount else None
        for code in _with_inner(outer):
            paths.update(_reads(code, own))
            for name in code.co_names:
                visit_method(name)
                other = function.__globals__.get(name)
                if inspect.isfunction(other) and other.__module__ == function.__module__:
                    visit(other, False)

    visit_method("forward")
    return frozenset(paths)


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _reads(code: CodeType, own: str | None) -> Iterator[Path]:
    path: Path = None
    for step in dis.get_instructions(code):
        if step.argval == "weight" and step.opname in ("LOAD_ATTR", "LOAD_CONST"):
            yield path if step.opname == "LOAD_ATTR" and not step.is_jump_target else None
        if step.opname == "LOAD_ATTR":
            path = None if path is None or step.is_jump_target else (*path, step.argval)
        elif step.opname != "EXTENDED_ARG":
            # One instruction may load two variables.
            name = (
                step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval
            )
            is_load = "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF"
            path = () if is_load and name == own else None
