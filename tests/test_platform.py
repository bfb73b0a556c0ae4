"""What needs a process of its own: the block primitives, other processors, and the build report."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.cpp_extension import CUDA_HOME

TESTS = Path(__file__).parent


def run(*command, **environment):
    return subprocess.run(
        command,
        env={**os.environ, **environment},
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def block_test(folder, target):
    program = folder / "block_test"
    built = run(
        f"{CUDA_HOME}/bin/nvcc",
        "-std=c++20",
        target,
        f"-I{TESTS.parent / 'csrc'}",
        TESTS / "block_test.cu",
        "-o",
        program,
    )
    assert built.returncode == 0, built.stdout
    return program


@pytest.mark.cuda
def test_block_primitives(tmp_path):
    assert run(block_test(tmp_path, "-arch=native")).stdout == "0 failures\n"


@pytest.mark.cuda
def test_code_for_another_gpu_is_an_error(tmp_path):
    other = 80 if torch.cuda.get_device_capability()[0] == 7 else 75
    result = run(block_test(tmp_path, f"-gencode=arch=compute_{other},code=sm_{other}"))
    assert "The library was not built for this GPU" in result.stdout


@pytest.mark.parametrize(
    ("capability", "families"), [("default", "test_"), ("avx2", "(quantized or one_cell)")]
)
def test_cpu_kernels_of_older_processors(capability, families):
    if capability == "avx2" and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("the other tests run these kernels, or this processor cannot")
    selection = (
        "-k",
        f"(matches_reference or random or one_cell) and {families} and not cuda",
        "-p",
        "no:cacheprovider",
    )
    result = run(
        sys.executable, "-m", "pytest", "-q", *selection, TESTS, ATEN_CPU_CAPABILITY=capability
    )
    assert result.returncode == 0, result.stdout


def test_build_report():
    assert torch.__version__ in run(sys.executable, "-m", "torch_ops").stdout
