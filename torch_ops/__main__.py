"""`python -m torch_ops` prints what was built, and what it runs on."""

import ctypes
import platform

import torch

from torch_ops import __version__
from torch_ops._library import LIBRARY
from torch_ops._machine import find_nvcc

gpus = [
    "{} ({}.{})".format(torch.cuda.get_device_name(i), *torch.cuda.get_device_capability(i))
    for i in range(torch.cuda.device_count())
]
compiler = ctypes.c_char_p.in_dll(ctypes.CDLL(str(LIBRARY.path)), "torch_ops_compiler")
report = {
    "torch_ops": __version__,
    "library": LIBRARY.path,
    "built for torch": torch.__version__,  # no other is ever loaded
    "built for CUDA": torch.version.cuda if LIBRARY.architectures else "no: CPU only",
    "architectures": LIBRARY.architectures or "none",
    "compiler": (compiler.value or b"").decode(),
    "nvcc here": find_nvcc() or "none",
    "Python": f"{platform.python_version()} on {platform.platform()}",
    "CPU": f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads",
    "GPUs": ", ".join(gpus) or "none",
}
for name, value in report.items():
    print(f"{name:16} {value}")
