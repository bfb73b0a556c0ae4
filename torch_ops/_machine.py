"""What this machine can build. Like _build.py, it imports nothing else of the package."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import torch

# Machine code for Turing, Ampere and Hopper, and PTX with the tensor-core paths for all others.
PORTABLE = "7.5;8.0+PTX;9.0a"


def _output(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


def visible_gpus() -> list[str]:
    """Their compute capabilities. Asking torch would start CUDA, which a fork then cannot use."""
    if shutil.which("nvidia-smi") is None:
        return []
    listed = _output("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    found = set(re.findall(r"^\d+\.\d$", listed, re.MULTILINE))
    return sorted(name for name in found if float(name) >= 7.5)  # an older card may drive a display


def wanted_architectures() -> str:
    """TORCH_CUDA_ARCH_LIST, else the visible GPUs, else the portable default. "" for no CUDA."""
    if torch.version.cuda is None or os.environ.get("TORCH_OPS_CUDA") == "0":
        return ""
    names = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    if names in ([], ["native"]):
        names = visible_gpus()
    # Hopper's fastest instructions exist only in code for that chip alone.
    hopper = {"9.0": ["9.0a"], "9.0+PTX": ["9.0a", "9.0+PTX"]}
    targets = dict.fromkeys(target for name in names for target in hopper.get(name, [name]))
    return ";".join(targets) or PORTABLE


def find_nvcc() -> Path | None:
    """Where torch's extension builder looks."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = (
        Path(home, "bin/nvcc") if home else Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc")
    )
    return nvcc if nvcc.is_file() else None


def buildable_architectures() -> str:
    """The wanted ones, or "" without nvcc. A compiler that is missing or does not fit raises."""
    compiler = os.environ.get("CXX") or "c++"
    if shutil.which(compiler.split()[0]) is None:
        raise ImportError(
            f"torch_ops needs a C++20 compiler, but there is no {compiler}. Install g++ 11 or "
            "later, or name another compiler in CXX"
        )
    nvcc, wanted = find_nvcc(), wanted_architectures()
    if nvcc is None or not wanted:
        return ""
    release = "".join(re.findall(r"release (\d+\.\d+)", _output(nvcc, "--version")))
    if release.split(".")[0] != str(torch.version.cuda).split(".")[0]:
        raise ImportError(
            f"torch {torch.__version__} uses CUDA {torch.version.cuda}, but {nvcc} is of CUDA "
            f"{release or 'unknown'}. Install the CUDA {torch.version.cuda} toolkit and set "
            "CUDA_HOME to it, or set TORCH_OPS_CUDA=0 to build for the CPU alone"
        )
    return wanted
