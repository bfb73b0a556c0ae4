"""Libraries that the import compiles, in a folder of the user's own.

A library gets its final name in one step, when it is complete. So a build that is killed leaves
nothing that could be loaded, and the lock only spares other processes the same work.
"""

import fcntl
import hashlib
import os
import platform
import re
import shutil
import struct
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import IO

import torch

from torch_ops._machine import say

PACKAGE = Path(__file__).absolute().parent
# An installed package carries the sources. In a checkout they lie beside it.
SOURCES = PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent / "csrc"


def sources_digest() -> str:
    digest = hashlib.sha256()
    sources = sorted(x for x in SOURCES.rglob("[!.]*") if x.suffix in (".h", ".cpp", ".cu", ".cuh"))
    for source in [PACKAGE / "_build.py", *sources]:
        digest.update(source.read_bytes())
    return digest.hexdigest()


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "torch_ops"


def is_whole(library: Path) -> bool:
    """Loading one that a full disk or a copy has cut short would kill the process."""
    if not library.is_file():
        return False
    with library.open("rb") as file:
        # An ELF file ends with its table of sections.
        start, size, count = struct.unpack("=40xQ10xHH2x", file.read(64).ljust(64, b"\xff"))
    return 0 < start + size * count <= library.stat().st_size


def cached_path(architectures: str) -> Path:
    """Where the library of these sources, this torch and these GPUs belongs."""
    facts = (torch.version.git_version, torch.version.cuda, platform.machine(), architectures)
    digest = hashlib.sha256(repr((facts, sources_digest())).encode())
    name = (
        f"torch{torch.__version__}-{'cuda' if architectures else 'cpu'}-{digest.hexdigest()[:16]}"
    )
    return cache_home() / name / "libtorch_ops.so"


def _compile(architectures: str, work: Path, log: Path) -> Path:
    environment = {
        "MAX_JOBS": str(min(len(os.sched_getaffinity(0)), 16)),
        **os.environ,
        # ninja lies beside Python, also in an environment that was never activated.
        "PATH": os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")]),
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
    }
    command = [sys.executable, str(PACKAGE / "_build.py"), str(SOURCES), architectures]
    with (
        log.open("wb") as kept,
        subprocess.Popen(
            command, cwd=work, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as build,
    ):
        for line in build.stdout or ():
            kept.write(line)
            if step := re.match(rb"\[(\d+)/(\d+)\] ", line):
                say(f"compiling, {int(step[1])} of {int(step[2])} files")
    if build.returncode != 0:
        lines = log.read_text(errors="replace").splitlines()
        errors = [line[:300] for line in lines if re.search("error|fatal", line, re.IGNORECASE)]
        raise ImportError(
            f"torch_ops did not compile against torch {torch.__version__}. It needs torch 2.11 or "
            f"later and a C++20 compiler. From {log}:\n" + "\n".join(errors[:5] or lines[-5:])
        )
    return work / "torch_ops" / "libtorch_ops.so"


def _take(lock: IO[str]) -> bool:
    """Waits for the lock. False on a file system without locks, as some clusters have."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        say(f"waiting for another process that compiles into {Path(lock.name).parent}")
        fcntl.flock(lock, fcntl.LOCK_EX)
    except OSError:
        return False
    return True


def compile_into_cache(architectures: str) -> Path:
    """The library's path. Of several processes that start together, one compiles."""
    path = cached_path(architectures)
    if is_whole(path):
        return path
    folder = path.parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / "lock").open("w")
    except OSError as error:
        raise ImportError(
            f"torch_ops has to compile its library, but cannot write to {folder}. Set "
            "XDG_CACHE_HOME to a folder that it can write to"
        ) from error
    with lock:
        is_alone = _take(lock)
        if is_whole(path):
            return path
        # A lock may hold on this host only.
        prefix = f"work-{platform.node()}."
        for abandoned in folder.glob(f"{prefix}????????") if is_alone else ():
            shutil.rmtree(abandoned, ignore_errors=True)
        target = f"the GPU architectures {architectures}" if architectures else "the CPU alone"
        say(f"compiling for torch {torch.__version__} and {target}, into {folder}")
        say("this takes a few minutes, once")
        with tempfile.TemporaryDirectory(prefix=prefix, dir=folder) as work:
            _compile(architectures, Path(work), folder / "build.log").replace(path)
    return path
