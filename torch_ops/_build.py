"""What to compile and how. It imports nothing of the package, so that setup.py can load it."""

import os
from pathlib import Path
from typing import Any

import torch
from setuptools import Extension
from torch.utils import cpp_extension

# Machine code for Turing, Ampere and Hopper, and PTX with the tensor-core paths for all others.
PORTABLE_ARCHITECTURES = "7.5;8.0+PTX;9.0"

CXX_FLAGS = [
    "-std=c++20",
    "-O3",
    "-g0",
    "-fopenmp",  # without it at::parallel_for runs on one thread
    "-ffp-contract=off",  # distances must round as written, under every instruction set
    "-fno-math-errno",
    "-fno-trapping-math",  # lets a choice between floats vectorise
    "-fvisibility=hidden",
    "-Wall",
    "-Wextra",
    "-Wno-psabi",  # wide vectors cross no library boundary
]
NVCC_FLAGS = [
    "-std=c++20",
    "-O3",
    "--extended-lambda",
    "-DTHRUST_CUB_WRAPPED_NAMESPACE=torch_ops",  # share no symbol with torch's copy of CUB
    "-Xcompiler=-fvisibility=hidden",
    "-Xptxas=--warn-on-spills",
]


def has_cuda() -> bool:
    """Whether both torch and the machine have what a CUDA build needs."""
    home = cpp_extension.CUDA_HOME
    return torch.version.cuda is not None and home is not None and Path(home, "bin/nvcc").exists()


def architectures() -> str:
    """TORCH_CUDA_ARCH_LIST, else the visible GPUs, else the portable default."""
    if not has_cuda():
        return ""
    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    if wanted in ("", "native"):
        visible = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
        wanted = ";".join(f"{major}.{minor}" for major, minor in sorted(visible))
    # Hopper's fastest instructions exist only in code for that chip alone.
    hopper = {"9.0": ["9.0a"], "9.0+PTX": ["9.0a", "9.0+PTX"]}
    names = (wanted or PORTABLE_ARCHITECTURES).replace(";", " ").split()
    return ";".join(dict.fromkeys(target for name in names for target in hopper.get(name, [name])))


def extensions(csrc: Path) -> list[Extension]:
    """The operator library and the module that reports how it was built."""
    cuda = has_cuda()
    os.environ["TORCH_CUDA_ARCH_LIST"] = architectures()
    # As system headers, torch's own stay out of our warnings.
    system_includes = [f"-isystem{path}" for path in cpp_extension.include_paths()]

    sources = sorted(csrc.glob("*/**/*.cpp")) + (sorted(csrc.glob("**/*.cu")) if cuda else [])
    make: Any = cpp_extension.CUDAExtension if cuda else cpp_extension.CppExtension
    library = make(
        "torch_ops.libtorch_ops",
        [str(source) for source in sources],
        include_dirs=[str(csrc.resolve())],
        define_macros=[("TORCH_OPS_WITH_CUDA", None)] if cuda else [],
        extra_compile_args={"cxx": CXX_FLAGS + system_includes, "nvcc": NVCC_FLAGS},
        extra_link_args=["-fopenmp"],
        py_limited_api=True,  # leaves libtorch_python out of the link
    )
    facts = {
        "TORCH": torch.__version__,
        "CUDA": torch.version.cuda if cuda else "",
        "ARCHITECTURES": architectures().replace(";", ",").replace(" ", ","),
    }
    report = Extension(
        "torch_ops._build_info",
        [str(csrc / "build_info.cpp")],
        define_macros=[(f"BUILT_FOR_{name}", str(value)) for name, value in facts.items()],
        extra_compile_args=["-std=c++20", "-O1", "-g0", "-fvisibility=hidden", *system_includes],
        language="c++",
    )
    return [library, report]


class BuildExtension(cpp_extension.BuildExtension):
    """Keeps one folder of objects for each torch, and lets ninja decide what is stale."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, no_python_abi_suffix=True, **kwargs)

    def finalize_options(self) -> None:
        super().finalize_options()
        self.build_temp: str = f"{self.build_temp}-torch{torch.__version__}"
        self.force = True
