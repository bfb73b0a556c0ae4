"""The programs in examples/cpp and the header, built through the CMake package and run."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from deploy import Model, compile_package

import torch_ops

TESTS = Path(__file__).parent
PROJECT = f"""
cmake_minimum_required(VERSION 3.18)
project(tests CXX)
find_package(torch_ops REQUIRED)
add_subdirectory("{TESTS.parent / "examples" / "cpp"}" examples)
add_executable(header_test "{TESTS / "header_test.cpp"}")
target_link_libraries(header_test PRIVATE torch_ops::torch_ops)
"""


def output_of(*command):
    environment = os.environ | {"CMAKE_BUILD_PARALLEL_LEVEL": "2"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    if shutil.which("cmake") is None:
        pytest.skip("needs CMake")
    folder = tmp_path_factory.mktemp("cpp")
    (folder / "CMakeLists.txt").write_text(PROJECT)
    prefix = f"-DCMAKE_PREFIX_PATH={torch_ops.cmake_prefix_path()}"
    output_of("cmake", "-S", folder, "-B", folder / "build", prefix)
    output_of("cmake", "--build", folder / "build")
    return folder / "build"


def numbers(output):
    return [float(line.split()[-1]) for line in output.splitlines()]


def test_every_function_of_the_header(built):
    assert output_of(built / "header_test") == ""


@pytest.mark.parametrize(
    "command",
    [("train",), ("run_script", TESTS / "stored/1/model.pt")],
    ids=["train", "run_script"],
)
def test_training(command, built):
    program = built / "examples" / command[0]
    losses = numbers(output_of(program, *command[1:]))
    assert len(losses) == 5 and losses[-1] < 0.95 * losses[0]
    assert "libpython" not in output_of("ldd", program)


def test_a_compiled_package_gives_the_models_results(built, tmp_path):
    model = Model()
    compile_package(model, "cpu", tmp_path / "model.pt2")
    torch.manual_seed(0)
    expected = [
        model(torch.rand(size, 3), torch.rand(8, 6, size // 10)).square().mean().item()
        for size in (50, 300)
    ]
    actual = numbers(output_of(built / "examples" / "run_package", tmp_path / "model.pt2"))
    assert actual == pytest.approx(expected, 1e-4)
