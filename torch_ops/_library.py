"""Loads the compiled operators into `torch.ops.torch_ops`."""

from pathlib import Path

import torch

PATH = Path(__file__).with_name("libtorch_ops.so")
_HOW_TO_BUILD = (
    "In its source folder run `pip install --no-build-isolation .`, or `make build` to work there."
)

try:
    import torch_ops._build_info as build_info
except ImportError as error:
    raise ImportError(f"torch_ops is not compiled for this Python. {_HOW_TO_BUILD}") from error

# torch's C++ interface changes between releases, and a mismatch can load and then crash.
if build_info.torch != str(torch.__version__):
    raise ImportError(
        f"torch_ops was compiled for torch {build_info.torch}, but this is torch "
        f"{torch.__version__}. {_HOW_TO_BUILD}"
    )

torch.ops.load_library(PATH)
