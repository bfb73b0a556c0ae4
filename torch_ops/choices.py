"""Seeing and forcing the choice of kernels."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch_ops._arguments import whole
from torch_ops._library import library_path

_KERNELS = (
    *("table", "fused", "full_blocks", "narrow", "shared", "split", "library", "ordered"),
    *("one_cell", "by_cells", "cpu", "groups", "warps", "block", "rounds"),
    *("slices", "panels", "rows", "columns", "tiles", "slabs", "thin"),
    *("wgmma_small", "wgmma_large", "wgmma_grouped"),
    *("mma_few", "mma_medium", "mma_large", "mma_general", "widening"),
)

_watch = ctypes.CDLL(str(library_path())).torch_ops_watch_choices
_watch.argtypes = [ctypes.c_char_p, ctypes.c_int64]
_watch.restype = ctypes.c_char_p


@contextmanager
def kernel_choices(force: Sequence[str] = (), chunk: int | None = None) -> Iterator[list[str]]:
    """Gives a list which, once the block ends, has a line for each choice made in the process.

    Args:
        force: names of kernels, each of which is taken wherever it can do the work.
        chunk: the most rows of a convolution or an image's tile, or points of a search, to work on
            at a time.

    Blocks do not nest. docs/kernels.md lists the kernels.
    """
    names = [force] if isinstance(force, str) else list(force)
    if unknown := [name for name in names if name not in _KERNELS]:
        raise ValueError(f"force must hold some of {', '.join(_KERNELS)}, got {unknown}")
    if chunk is not None and whole(chunk, "chunk") < 1:
        raise ValueError(f"chunk must be at least 1, got {chunk}")
    lines: list[str] = []
    _watch(f" {' '.join(names)} ".encode(), int(chunk or 0))
    try:
        yield lines
    finally:
        lines += _watch(None, 0).decode().splitlines()
