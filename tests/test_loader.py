"""Which library an import chooses, on pretended machines. tests/install compiles for real."""

import errno
import os
import platform
import shutil

import pytest
import torch

from torch_ops import _cache, _library, _machine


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
    machine("nvcc", "Cuda compilation tools, release 13.2, V13.2.1")
    assert _machine.buildable_architectures() == _machine.PORTABLE
    machine("nvidia-smi", "9.0\n8.6\n6.1\n9.0")
    assert _machine.buildable_architectures() == "8.6;9.0a"
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5 8.0+PTX")
    assert _machine.buildable_architectures() == "7.5;8.0+PTX"
    monkeypatch.setattr(torch.version, "cuda", None)
    assert _machine.buildable_architectures() == ""


def test_an_nvcc_of_another_cuda(machine, monkeypatch):
    machine("nvcc", "Cuda compilation tools, release 11.8, V11.8.89")
    with pytest.raises(ImportError, match=r"is of CUDA 11\.8\. Install the CUDA 13\.0 toolkit"):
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
    path.touch()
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
        (work / "library").touch()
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
