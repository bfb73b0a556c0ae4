"""Which library an import chooses, on pretended machines. tests/install compiles for real."""

import errno
import os
import platform
import shutil

import pytest
import torch

from torch_ops import _build, _cache, _library, _machine, library_path

KNOWN = " ".join(f"compute_{n}" for n in (75, 80, 86, 89, 90, 100, 120))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Has torch for CUDA 13.0 and a C++ compiler. Calling it adds a program that prints a text."""
    (tmp_path / "bin").mkdir()
    for name in ("CXX", "TORCH_CUDA_ARCH_LIST", "TORCH_OPS_CUDA"):
        monkeypatch.delenv(name, raising=False)
    for name, folder in {"PATH": "bin", "CUDA_HOME": "", "XDG_CACHE_HOME": "cache"}.items():
        monkeypatch.setenv(name, str(tmp_path / folder))
    monkeypatch.setattr(torch.version, "cuda", "13.0")

    def add(name, text=""):
        program = tmp_path / "bin" / name
        program.write_text(f"#!/bin/sh\necho '{text}'\n")
        program.chmod(0o755)

    add("c++")
    return add


def test_architectures(machine, monkeypatch):
    assert _machine.buildable_architectures() == ""
    machine("nvcc", "Cuda compilation tools, release 13.2, V13.2.1 " + KNOWN)
    assert _machine.buildable_architectures() == _machine.PORTABLE
    machine("nvidia-smi", "9.0\n8.6\n6.1\n9.0")
    assert _machine.buildable_architectures() == "8.6;9.0a"
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5 8.0+PTX")
    assert _machine.buildable_architectures() == "7.5;8.0+PTX"
    monkeypatch.setattr(torch.version, "cuda", None)
    assert _machine.buildable_architectures() == ""


@pytest.mark.parametrize(
    ("listed", "built", "skipped"),
    [
        ("7.0 7.5 8.0 8.6 8.9 9.0+PTX", "7.5;8.0;8.6;8.9;9.0a;9.0+PTX", "7.0"),
        ("Ampere;Hopper", "8.0;8.6+PTX;9.0a;9.0+PTX", None),
        ("6.1+PTX", "7.5+PTX", "6.1+PTX"),
        ("8.6 15.0 nonsense", "8.6;8.0+PTX", "nonsense 15.0"),
        ("9.0+PTX;15.0", "9.0a;9.0+PTX", "15.0"),
    ],
)
def test_lists_as_people_have_them(listed, built, skipped, machine, monkeypatch, capsys):
    machine("nvcc", f"release 13.0 {KNOWN}")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    assert _machine.buildable_architectures() == built
    lines = capsys.readouterr().err.splitlines()
    assert [line.split(",")[0] for line in lines] == [f"torch_ops: skipping {skipped}"] * bool(
        skipped
    )


def test_hopper_gets_one_machine_code():
    codes = [flag.split("code=")[-1] for flag in _build.code_flags("8.0+PTX;9.0a;9.0+PTX")]
    assert codes == ["sm_80", "compute_80", "sm_90a", "compute_90"]


def test_gpus_that_are_too_old_or_too_new(machine):
    machine("nvcc", f"release 13.0 {KNOWN}")
    machine("nvidia-smi", "15.0")
    assert _machine.buildable_architectures() == "8.0+PTX"
    machine("nvidia-smi", "7.0")
    with pytest.raises(ImportError, match=r"7\.5 or later, but this machine has 7\.0"):
        _library._cached()


def test_nvcc_from_pip(machine, monkeypatch, tmp_path, capsys):
    machine("nvidia-smi", "8.0")
    assert _machine.buildable_architectures() == ""
    assert 'pip install "cuda-toolkit[nvcc' in capsys.readouterr().err
    machine("nvcc", "release 11.8")
    monkeypatch.delenv("CUDA_HOME"), monkeypatch.delenv("CUDA_PATH", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    folder = shutil.copytree(tmp_path / "bin", tmp_path / "nvidia" / "cu13" / "bin")
    assert _machine.find_nvcc() == folder / "nvcc"


def test_an_nvcc_that_is_too_old(machine, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    machine("nvcc", "release 12.4")
    with pytest.raises(ImportError, match=r"needs nvcc 12\.5 or later"):
        _library._cached()


@pytest.mark.parametrize("size", [0, 30, 1 << 20])
def test_a_truncated_library_is_compiled_again(size, machine):
    path = _cache.cached_path("")
    path.parent.mkdir(parents=True)
    path.write_bytes(library_path().read_bytes()[:size])
    with pytest.raises(ImportError, match="did not compile"):
        _library._cached()


def test_an_nvcc_of_another_cuda(machine, monkeypatch):
    machine("nvcc", "Cuda compilation tools, release 11.8, V11.8.89")
    with pytest.raises(ImportError, match=r"is of CUDA 11\.8\. Run `pip install .cuda-toolkit"):
        _library._cached()
    monkeypatch.setenv("TORCH_OPS_CUDA", "0")
    assert _machine.buildable_architectures() == ""


def test_no_compiler(machine):
    os.remove(shutil.which("c++"))
    with pytest.raises(ImportError, match=r"needs a C\+\+20 compiler"):
        _library._cached()


def test_a_node_without_compilers_takes_what_another_built(machine):
    os.remove(shutil.which("c++"))
    machine("nvidia-smi", "8.0")
    path = _cache.cached_path(_machine.PORTABLE)
    path.parent.mkdir(parents=True)
    path.symlink_to(library_path())
    assert _library._cached() == (path, _machine.PORTABLE)


def test_another_torch_gets_another_library(machine, monkeypatch):
    paths = {_cache.cached_path(""), _cache.cached_path("8.0"), _cache.cached_path("9.0a")}
    monkeypatch.setattr(torch, "__version__", "3.0.0")
    assert len(paths | {_cache.cached_path("")}) == 4
    assert _library._installed() is None


def test_a_cache_that_cannot_be_written(machine, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(ImportError, match="Set XDG_CACHE_HOME"):
        _library._cached()


def test_a_file_system_without_locks(machine, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, "not implemented")

    def compile_nothing(architectures, work, log):
        (work / "library").symlink_to(library_path())
        return work / "library"

    monkeypatch.setattr(_cache.fcntl, "flock", unsupported)
    monkeypatch.setattr(_cache, "_compile", compile_nothing)
    others = _cache.cached_path("").with_name(f"work-{platform.node()}.12345678")
    others.mkdir(parents=True)
    assert _library._cached().path.is_file() and others.is_dir()


def test_a_failed_build_leaves_no_library(machine):
    with pytest.raises(ImportError, match=r"did not compile .*build\.log"):
        _library._cached()
    assert sorted(x.name for x in _cache.cached_path("").parent.iterdir()) == ["build.log", "lock"]


def test_other_sources_get_other_compiled_graphs(tmp_path, monkeypatch):
    """torch.compile's cache would otherwise keep an earlier release's gradients."""
    assert _cache.sources_digest()[:16] in torch.compiler.config.cache_key_tag
    monkeypatch.setattr(_cache, "SOURCES", shutil.copytree(_cache.SOURCES, tmp_path / "csrc"))
    (tmp_path / "csrc" / "quantized" / "autograd.cpp").write_text("")
    assert _cache.sources_digest()[:16] not in torch.compiler.config.cache_key_tag
