"""Finds or compiles the library for this torch, and loads it into `torch.ops.torch_ops`."""

from pathlib import Path
from typing import NamedTuple

import torch
import torch.compiler.config

from torch_ops import _machine
from torch_ops._cache import (
    PACKAGE,
    SOURCES,
    cached_path,
    compile_into_cache,
    is_whole,
    sources_digest,
)


class Library(NamedTuple):
    path: Path
    architectures: str  # "" for the CPU alone


def _installed() -> Library | None:
    """The one that came with the package, if it still fits."""
    try:
        from torch_ops import _build_info as built
    except ImportError:
        return None
    # torch's C++ interface changes between releases, and a mismatch can load and then crash.
    if built.torch != str(torch.__version__) or built.cuda not in ("", torch.version.cuda):
        return None
    if not is_whole(PACKAGE / "libtorch_ops.so"):
        return None
    gains_cuda = (
        not built.cuda
        and _machine.find_nvcc()
        and _machine.visible_gpus()
        and _machine.wanted_architectures()
    )
    return (
        None
        if gains_cuda
        else Library(PACKAGE / "libtorch_ops.so", built.architectures.replace(",", ";"))
    )


def _cached() -> Library:
    # One that another machine left will do, so a compute node needs no compiler.
    wanted = _machine.wanted_architectures()
    if _machine.find_nvcc() is not None or not wanted:
        candidates = [wanted]
    else:
        candidates = [wanted, _machine.PORTABLE, _machine.BEFORE_BLACKWELL, ""]
    for architectures in candidates:
        if is_whole(path := cached_path(architectures)):
            return Library(path, architectures)
    architectures = _machine.buildable_architectures(lambda message: None)
    if not is_whole(cached_path(architectures)):
        _machine.buildable_architectures()  # tells what it leaves out
    return Library(compile_into_cache(architectures), architectures)


LIBRARY = _installed() or _cached()
torch.ops.load_library(LIBRARY.path)
# torch.compile's cache on disk knows our operators only by name, but holds their gradients.
torch.compiler.config.cache_key_tag += f" torch_ops-{sources_digest()[:16]}"


def library_path() -> Path:
    """The shared library with all operators. It needs no Python, so a C++ program can link it."""
    return LIBRARY.path


def include_path() -> Path:
    """The folder of `torch_ops.h`, for such a program."""
    return SOURCES
