"""Saved models hold operator schemas, so a schema may only gain arguments that have defaults."""

from pathlib import Path

import torch

import torch_ops  # noqa: F401


def test_every_recorded_schema_still_works():
    lines = Path(__file__).with_name("schemas.txt").read_text().splitlines()
    recorded = {schema.name: schema for schema in map(torch._C.parse_schema, lines)}
    current = {
        s.name: s for s in torch._C._jit_get_all_schemas() if s.name.startswith("torch_ops::")
    }
    assert current.keys() == recorded.keys()
    for name, schema in current.items():
        assert schema.is_backward_compatible_with(recorded[name]), name
