"""The CMake package. It holds this environment's paths, so it is written into the cache."""

import hashlib
import os
from pathlib import Path

import torch

from torch_ops._cache import cache_home
from torch_ops._library import include_path, library_path

_CONFIG = """\
if(NOT TARGET torch_ops::torch_ops)
  add_library(torch_ops::torch_ops INTERFACE IMPORTED)
  target_compile_features(torch_ops::torch_ops INTERFACE cxx_std_20)
  target_include_directories(torch_ops::torch_ops INTERFACE {includes})
  target_link_libraries(torch_ops::torch_ops INTERFACE {libraries})
  # torch's backends register themselves, so nothing names their symbols. The old kind of run path
  # also holds for what those libraries need, and comes before the system's own NCCL or CUDA.
  target_link_options(torch_ops::torch_ops INTERFACE
    LINKER:--no-as-needed LINKER:--disable-new-dtags {run_paths})
endif()
"""


def _quoted(items: list[Path] | list[str]) -> str:
    return " ".join(f"[==[{item}]==]" for item in items)


def cmake_prefix_path() -> Path:
    """For `CMAKE_PREFIX_PATH`. `find_package(torch_ops)` then gives `torch_ops::torch_ops`.

    That target brings this environment's LibTorch along, and needs no CUDA toolkit.
    """
    home = Path(torch.__file__).parent
    names = ("torch", "torch_cuda", "torch_cpu", "c10")
    libraries = [path for name in names if (path := home / f"lib/lib{name}.so").is_file()]
    folders = [home / "lib", *sorted(home.parent.glob("nvidia/*/lib"))]
    text = _CONFIG.format(
        includes=_quoted(
            [include_path(), home / "include", home / "include/torch/csrc/api/include"]
        ),
        libraries=_quoted([library_path(), *libraries]),
        run_paths=_quoted([f"LINKER:-rpath,{folder}" for folder in folders]),
    )
    folder = cache_home() / f"cmake-{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f"draft-{os.getpid()}"
    draft.write_text(text, encoding="utf-8")
    draft.replace(folder / "torch_opsConfig.cmake")
    return folder
