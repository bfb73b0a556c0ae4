"""The ways in which torch turns a model into another. Each takes it and example inputs."""

import io

import pytest
import torch


def scripted(model, inputs=()):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(model), file)
    file.seek(0)
    return torch.jit.load(file)


def pickled(model, inputs=()):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def compiled(model, inputs=()):
    return torch.compile(model, fullgraph=True, dynamic=True)


def exported(model, inputs):
    return torch.export.export(model, inputs).module()
