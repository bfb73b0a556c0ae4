"""Taking the place of `open3d.ml.torch`."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

_NAME = "open3d.ml.torch"
# The parts of that package that only pass on Open3D-ML's models, data and training.
_THEIRS = ("configs", "dataloaders", "datasets", "models", "modules", "pipelines", "vis")


def _ours() -> ModuleType:
    return sys.modules["torch_ops.open3d"]


def _put(name: str, module: ModuleType) -> None:
    sys.modules[name] = module
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


def install() -> None:
    """Makes `import open3d.ml.torch` give `torch_ops.open3d`, in this process.

    The rest of Open3D stays as it is, and need not be installed.
    """
    ours = _ours()
    if sys.modules.get(_NAME) is ours:
        return
    if _NAME in sys.modules:
        raise RuntimeError(f"install() must come before the first import of {_NAME}")
    if "open3d" not in sys.modules and importlib.util.find_spec("open3d") is None:
        for name in ("open3d", "open3d.ml"):
            _put(name, importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True)))
    folders = importlib.import_module("open3d.ml").__path__
    ours.__path__.extend(str(Path(folder, "torch")) for folder in folders)
    _put(_NAME, ours)
    for part in ("classes", "layers", "ops"):
        sys.modules[f"{_NAME}.{part}"] = getattr(ours, part)


def from_open3d(name: str) -> ModuleType | None:
    """After `install`, what Open3D's own package has beside its operators. It is imported late."""
    if name not in (*_THEIRS, "contrib") or sys.modules.get(_NAME) is not _ours():
        return None
    full = f"open3d.ml.{name}" if name == "contrib" else f"{_NAME}.{name}"
    return importlib.import_module(full) if importlib.util.find_spec(full) else None
