"""`import torch_ops.open3d as ml3d` in place of `open3d.ml.torch`. See docs/open3d.md."""

from torch_ops.open3d import classes, layers, ops
from torch_ops.open3d._install import from_open3d, install
from torch_ops.open3d._missing import missing

__all__ = ["classes", "install", "layers", "ops"]
__getattr__ = missing(__name__, ["classes", "layers", "ops"], from_open3d)
