"""What to compile and how. It imports nothing of the package, so that setup.py can load it.

As a script it compiles the library into the current folder: `_build.py CSRC ARCHITECTURES`.
"""

import os
import platform
import runpy
import sys
from pathlib import Path
from typing import Any

import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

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


def _system_includes() -> list[str]:
    # As system headers, torch's own stay out of our warnings.
    return [f"-isystem{path}" for path in cpp_extension.include_paths()]


def code_flags(architectures: str) -> list[str]:
    """Beside 9.0a, 9.0+PTX is only PTX, or Hopper might take the slower machine code."""
    names = architectures.replace(".", "").split(";")
    flags = []
    for name in names:
        number = name.removesuffix("+PTX")
        flags += (
            [] if f"{number}a" in names else [f"-gencode=arch=compute_{number},code=sm_{number}"]
        )
        flags += [] if name == number else [f"-gencode=arch=compute_{number},code=compute_{number}"]
    return list(dict.fromkeys(flags))


def _cuda_extension(name: str, sources: list[str], **options: Any) -> Extension:
    """With a toolkit of the system, of NVIDIA's wheels, or of conda, activated or not."""
    nvcc = runpy.run_path(str(Path(__file__).with_name("_machine.py")))["find_nvcc"]()
    home = nvcc.parents[1]
    cpp_extension.CUDA_HOME = str(home)
    os.environ["PATH"] += f"{os.pathsep}{home / 'nvvm' / 'bin'}"
    if compiler := [word for word in os.environ.get("CXX", "").split() if word[0] != "-"]:
        options["extra_compile_args"]["nvcc"].append(f"-ccbin={compiler[-1]}")  # not a launcher
    # On the command line, so that ninja compiles again when they change.
    options["extra_compile_args"]["nvcc"] += os.environ.pop("NVCC_APPEND_FLAGS", "").split()
    make: Any = cpp_extension.CUDAExtension
    extension: Extension = make(name, sources, **options)
    extension.include_dirs += map(str, home.glob(f"targets/{platform.machine()}-*/include"))
    # The wheels have no libcudart.so.
    runtime = f":libcudart.so.{str(torch.version.cuda).split('.')[0]}"
    extension.libraries = [runtime if x == "cudart" else x for x in extension.libraries]
    return extension


def library(csrc: Path, architectures: str) -> Extension:
    """The operators. Without architectures they are for the CPU alone."""
    cuda = bool(architectures)
    sources = sorted(csrc.glob("*/**/*.cpp")) + (sorted(csrc.glob("**/*.cu")) if cuda else [])
    make: Any = _cuda_extension if cuda else cpp_extension.CppExtension
    return make(
        "torch_ops.libtorch_ops",
        [str(source) for source in sources],
        include_dirs=[str(csrc.resolve())],
        define_macros=[("TORCH_OPS_WITH_CUDA", None)] if cuda else [],
        extra_compile_args={
            "cxx": CXX_FLAGS + _system_includes(),
            "nvcc": NVCC_FLAGS + (code_flags(architectures) if cuda else []),
        },
        extra_link_args=["-fopenmp"],
        py_limited_api=True,  # leaves libtorch_python out of the link
    )


def report(csrc: Path, architectures: str) -> Extension:
    """The module that says what an installed library was built for."""
    facts = {
        "TORCH": torch.__version__,
        "CUDA": torch.version.cuda if architectures else "",
        "ARCHITECTURES": architectures.replace(";", ","),
    }
    return Extension(
        "torch_ops._build_info",
        [str(csrc / "build_info.cpp")],
        define_macros=[(f"BUILT_FOR_{name}", str(value)) for name, value in facts.items()],
        extra_compile_args=["-std=c++20", "-O1", "-g0", "-fvisibility=hidden", *_system_includes()],
        language="c++",
    )


class BuildExtension(cpp_extension.BuildExtension):
    """Keeps one folder of objects for each torch, and lets ninja decide what is stale."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, no_python_abi_suffix=True, **kwargs)

    def finalize_options(self) -> None:
        super().finalize_options()
        self.build_temp: str = f"{self.build_temp}-torch{torch.__version__}"
        self.force = True


if __name__ == "__main__":
    setup(
        name="torch_ops",
        ext_modules=[library(Path(sys.argv[1]), sys.argv[2])],
        cmdclass={"build_ext": BuildExtension},
        script_args=["--quiet", "build_ext", "--build-lib=.", "--build-temp=objects"],
    )
