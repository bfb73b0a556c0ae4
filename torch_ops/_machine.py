"""What this machine can build. Like _build.py, it imports nothing else of the package."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import torch

# Machine code for Turing to Blackwell, and PTX with the tensor-core paths for all others.
BEFORE_BLACKWELL = "7.5;8.0+PTX;9.0a"
PORTABLE = f"{BEFORE_BLACKWELL};10.0;12.0"
OLDEST_GPU, OLDEST_NVCC = 7.5, (12, 5)

# torch's names for them.
_FAMILIES = {
    "Kepler+Tesla": "3.7",
    "Kepler": "3.5+PTX",
    "Maxwell+Tegra": "5.3",
    "Maxwell": "5.0 5.2+PTX",
    "Pascal": "6.0 6.1+PTX",
    "Volta+Tegra": "7.2",
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere+Tegra": "8.7",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell+Tegra": "11.0",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
}
_NAME = re.compile(r"(\d+\.\d)[af]?(\+PTX)?")


def say(message: str) -> None:
    print(f"torch_ops: {message}", file=sys.stderr, flush=True)


def _output(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


def _capability(name: str) -> float:
    """0 for what is no architecture."""
    return float(match[1]) if (match := _NAME.fullmatch(name)) else 0


def _all_gpus() -> list[str]:
    """Their compute capabilities. Asking torch would start CUDA, which a fork then cannot use."""
    if shutil.which("nvidia-smi") is None:
        return []
    listed = _output("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    return sorted(set(re.findall(r"^\d+\.\d$", listed, re.MULTILINE)))


def visible_gpus() -> list[str]:
    """Those that we can use. An older card may drive a display."""
    return [name for name in _all_gpus() if float(name) >= OLDEST_GPU]


def _listed() -> list[str]:
    names = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    return [
        part for name in names if name != "native" for part in _FAMILIES.get(name, name).split()
    ]


def wanted_architectures() -> str:
    """TORCH_CUDA_ARCH_LIST, else the visible GPUs, else the portable default. "" for no CUDA."""
    if torch.version.cuda is None or os.environ.get("TORCH_OPS_CUDA") == "0":
        return ""
    names = [name for name in _listed() if _capability(name) >= OLDEST_GPU] or visible_gpus()
    if any(0 < _capability(name) < OLDEST_GPU and "PTX" in name for name in _listed()):
        names = names if any("PTX" in name for name in names) else [f"{OLDEST_GPU}+PTX", *names]
    # Hopper's fastest instructions exist only in code for that chip alone.
    hopper = {"9.0": ["9.0a"], "9.0+PTX": ["9.0a", "9.0+PTX"], "9.0a+PTX": ["9.0a", "9.0+PTX"]}
    targets = dict.fromkeys(target for name in names for target in hopper.get(name, [name]))
    return ";".join(targets) or PORTABLE


def find_nvcc() -> Path | None:
    """In CUDA_HOME if that is set. Else in NVIDIA's wheel for torch's CUDA, or on the system."""
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        places = [Path(home, "bin/nvcc")]
    else:
        wheel = f"nvidia/cu{_major(torch.version.cuda)}/bin/nvcc"
        places = [Path(folder, wheel) for folder in sys.path if folder]
        places.append(Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"))
    return next((nvcc for nvcc in places if nvcc.is_file()), None)


def _major(release: str | None) -> str:
    return str(release).split(".")[0]


def _how_to_get_nvcc() -> str:
    if _major(torch.version.cuda) == "12":
        return "Install the CUDA toolkit, 12.5 to 12.9, and set CUDA_HOME to it"
    release = next(
        (wheel.version for wheel in metadata.distributions(name="cuda-toolkit")),
        f"{torch.version.cuda}.*",
    )
    return (
        f'Run `pip install "cuda-toolkit[nvcc,cccl,crt,nvvm]=={release}"` and leave CUDA_HOME unset'
    )


def _check_release(nvcc: Path) -> None:
    release = "".join(re.findall(r"release (\d+\.\d+)", _output(nvcc, "--version")))
    if _major(release) != _major(torch.version.cuda):
        fault = f"torch {torch.__version__} uses CUDA {torch.version.cuda}"
    elif tuple(map(int, release.split("."))) < OLDEST_NVCC:
        fault = "torch_ops needs nvcc {}.{} or later".format(*OLDEST_NVCC)
    else:
        return
    raise ImportError(
        f"{fault}, but {nvcc} is of CUDA {release or 'unknown'}. {_how_to_get_nvcc()}, or set "
        "TORCH_OPS_CUDA=0 to build for the CPU alone"
    )


def buildable_architectures(tell: Callable[[str], None] = say) -> str:
    """The wanted ones that nvcc knows, or "" without it. A compiler that does not fit raises."""
    compiler = os.environ.get("CXX") or "c++"
    if shutil.which(compiler.split()[0]) is None:
        raise ImportError(
            f"torch_ops needs a C++20 compiler, but there is no {compiler}. Install g++ 11 or "
            "later, or name another compiler in CXX"
        )
    nvcc, wanted = find_nvcc(), wanted_architectures().split(";")
    if nvcc is None and any(wanted) and visible_gpus():
        tell(f"this machine has a GPU but no nvcc, so only the CPU will work. {_how_to_get_nvcc()}")
    if nvcc is None or not any(wanted):
        return ""
    if (
        (gpus := _all_gpus())
        and not visible_gpus()
        and not any(_capability(name) >= OLDEST_GPU for name in _listed())
    ):
        raise ImportError(
            f"torch_ops needs a GPU of compute capability {OLDEST_GPU} or later, but this machine "
            f"has {', '.join(gpus)}. Set TORCH_OPS_CUDA=0 to build for the CPU alone, or "
            "TORCH_CUDA_ARCH_LIST for another machine"
        )
    _check_release(nvcc)
    known = [int(n) / 10 for n in re.findall(r"compute_(\d+)", _output(nvcc, "--list-gpu-arch"))]
    names = [name for name in wanted if _capability(name) in known]
    unknown = [name for name in wanted if name not in names]
    for name in unknown:
        # The driver compiles PTX for any later GPU.
        if not any("PTX" in other and _capability(other) < _capability(name) for other in names):
            names.append(f"{8.0 if _capability(name) > 8 else OLDEST_GPU}+PTX")
    if skipped := [name for name in _listed() if _capability(name) < OLDEST_GPU] + unknown:
        tell(f"skipping {' '.join(skipped)}, which torch_ops or this nvcc cannot build for")
    return ";".join(names)
