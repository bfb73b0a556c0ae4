"""`python -m torch_ops` prints what was built, and what it runs on."""

import platform

import torch

from torch_ops._library import PATH, build_info

gpus = [
    "{} ({}.{})".format(torch.cuda.get_device_name(i), *torch.cuda.get_device_capability(i))
    for i in range(torch.cuda.device_count())
]
report = {
    "library": PATH,
    "built for torch": build_info.torch,
    "built for CUDA": build_info.cuda or "no: CPU only",
    "architectures": build_info.architectures or "none",
    "compiler": build_info.compiler,
    "Python": f"{platform.python_version()} on {platform.platform()}",
    "CPU": f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads",
    "GPUs": ", ".join(gpus) or "none",
}
for name, value in report.items():
    print(f"{name:16} {value}")
